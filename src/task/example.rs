//! One row of a task's data.

use crate::data::{Conversation, Row};

/// A row of a data file, with the input and the target that were read from it.
#[derive(Debug, Clone)]
pub struct Example {
    /// What the model is asked. In a conversation, it is the turn that the last reply answers.
    pub input: String,
    /// The reference answer. It is empty if the task needs none and the row has none.
    pub target: String,
    /// All the turns, for a row of a `chat` task or of ILQL's logs.
    pub conversation: Option<Box<Conversation>>,
    /// The rating of a logged reply, which ILQL learns from.
    pub rating: Option<f64>,
    pub row: Row,
}

impl Example {
    /// Returns an example that is not a conversation and has no rating.
    pub(super) fn new(input: String, target: String, row: Row) -> Self {
        Self { input, target, conversation: None, rating: None, row }
    }

    /// Returns all that the model is given before its reply, as one text. Examples that share it ask the same question.
    ///
    /// Logs have many replies to one prompt, so the text of a rated example includes its reply.
    pub(super) fn question_text(&self) -> String {
        let Some(conversation) = &self.conversation else { return self.input.trim().to_owned() };
        let messages = match conversation.last_trained_reply() {
            Some(reply_index) if self.rating.is_none() => &conversation.messages[..reply_index],
            _ => &conversation.messages[..],
        };
        messages.iter().map(|message| message.content.trim()).collect::<Vec<_>>().join("\0")
    }

    /// Returns the user's first turn, or the input if there is none. Branches of one conversation share it.
    pub fn first_user_turn(&self) -> String {
        if let Some(conversation) = &self.conversation
            && let Some(message) = conversation.messages.iter().find(|message| message.role == "user")
        {
            return message.content.trim().to_owned();
        }
        self.input.trim().to_owned()
    }
}
