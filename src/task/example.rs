//! One row of a task's data.

use std::borrow::Cow;
use std::sync::Arc;

use crate::data::{Conversation, Message, PackedRow};

/// A row of a data file, with the input and the target that were read from it.
#[derive(Debug, Clone)]
pub struct Example {
    /// What the model is asked. In a conversation, it is the turn that the last reply answers.
    pub input: String,
    /// The reference answer. It is empty if the task needs none and the row has none.
    pub target: String,
    /// Further answers that are right too. They are not trained.
    pub other_targets: Box<[String]>,
    /// The rating of a logged reply, which ILQL learns from.
    pub rating: Option<f64>,
    /// The other side of a preference pair, whose chosen side is the conversation.
    pub(super) rejected: Option<Box<RejectedReply>>,
    pub row: PackedRow,
    turns: Turns,
}

/// The end of a pair's rejected conversation. The turns before it are those of the chosen one.
#[derive(Debug, Clone)]
pub(super) struct RejectedReply {
    /// The number of messages at the end of the chosen conversation that `messages` take the place of.
    pub num_chosen_messages: usize,
    pub messages: Vec<Message>,
}

#[derive(Debug, Clone)]
enum Turns {
    None,
    /// The user says the input, and the assistant replies with the target. Large data sets are mostly of this form,
    /// which takes no memory of its own.
    Exchange {
        default_system: Option<Arc<str>>,
    },
    Conversation(Box<Conversation>),
}

impl Example {
    /// Returns an example that is not a conversation and has no rating.
    pub(super) fn new(input: String, target: String, row: PackedRow) -> Self {
        Self { input, target, other_targets: Box::default(), rating: None, rejected: None, row, turns: Turns::None }
    }

    /// Returns this example with all its turns. `default_system` is the task's system message.
    pub(super) fn with_conversation(mut self, conversation: Conversation, default_system: Option<&Arc<str>>) -> Self {
        self.turns = Turns::Exchange { default_system: default_system.cloned() };
        if self.conversation().as_deref() != Some(&conversation) {
            self.set_conversation(conversation);
        }
        self
    }

    pub(super) fn set_conversation(&mut self, mut conversation: Conversation) {
        conversation.messages.shrink_to_fit();
        self.turns = Turns::Conversation(Box::new(conversation));
    }

    /// Returns all the turns, for a row of a `chat` task or of ILQL's logs.
    pub fn conversation(&self) -> Option<Cow<'_, Conversation>> {
        match &self.turns {
            Turns::None => None,
            Turns::Exchange { default_system } => {
                let messages = vec![Message::new("user", &self.input), Message::new("assistant", &self.target)];
                let mut conversation = Conversation::from(messages);
                conversation.set_default_system(default_system.as_deref());
                Some(Cow::Owned(conversation))
            }
            Turns::Conversation(conversation) => Some(Cow::Borrowed(conversation)),
        }
    }

    /// Returns the prompt of a preference pair with its rejected reply.
    pub fn rejected_conversation(&self) -> Option<Conversation> {
        let rejected = self.rejected.as_ref()?;
        let mut conversation = self.conversation()?.into_owned();
        conversation.messages.truncate(conversation.messages.len() - rejected.num_chosen_messages);
        conversation.messages.extend_from_slice(&rejected.messages);
        Some(conversation)
    }

    /// Returns the conversation unless it is a single exchange of plain text.
    pub(super) fn stored_conversation(&self) -> Option<&Conversation> {
        match &self.turns {
            Turns::Conversation(conversation) => Some(conversation),
            Turns::None | Turns::Exchange { .. } => None,
        }
    }

    /// Returns the target, and then every other right answer.
    pub fn targets(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.target).chain(&self.other_targets).map(String::as_str)
    }

    /// Returns all that the model is given before its reply, as one text. Examples that share it ask the same question.
    ///
    /// Logs have many replies to one prompt, so the text of a rated example includes its reply.
    pub(super) fn question_text(&self) -> String {
        let Some(conversation) = self.conversation() else { return self.input.trim().to_owned() };
        let messages = match conversation.last_trained_reply() {
            Some(reply_index) if self.rating.is_none() => &conversation.messages[..reply_index],
            _ => &conversation.messages[..],
        };
        messages.iter().map(|message| message.content.trim()).collect::<Vec<_>>().join("\0")
    }

    /// Returns the user's first turn, or the input if there is none. Branches of one conversation share it.
    pub fn first_user_turn(&self) -> String {
        if let Some(conversation) = self.stored_conversation()
            && let Some(message) = conversation.messages.iter().find(|message| message.role == "user")
        {
            return message.content.trim().to_owned();
        }
        self.input.trim().to_owned()
    }
}
