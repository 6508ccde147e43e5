//! What a model is asked to continue.

use crate::data::{Conversation, Message};

/// What a model is asked to continue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, written out by the model's chat template.
    Chat(Vec<Message>),
    /// Text as it is.
    Raw(String),
}

/// A prompt that can also name tools.
#[derive(Clone)]
pub(crate) enum Asked {
    Chat(Conversation),
    Raw(String),
}

impl Prompt {
    /// A conversation of one turn by the user.
    pub fn user(text: impl Into<String>) -> Self {
        Self::Chat(vec![Message::new("user", text)])
    }
}
