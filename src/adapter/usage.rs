//! How an adapter was prompted in training.

use serde::{Deserialize, Serialize};

/// How a task turns an input into a prompt, and what replies it allows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub system: Option<String>,
    /// The user's turn, in which `{input}` stands for the input.
    pub prompt: Option<String>,
    pub prefill: String,
    pub labels: Vec<String>,
    pub stop: Vec<String>,
    pub max_new_tokens: Option<usize>,
}

impl Usage {
    pub const INPUT: &str = "{input}";

    pub fn user_turn(&self, input: &str) -> String {
        self.prompt.as_deref().unwrap_or(Self::INPUT).replace(Self::INPUT, input)
    }
}
