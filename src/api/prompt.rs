//! What a model is asked to continue.

use crate::adapter::critic::Decoding;
use crate::adapter::{Adapter, Usage};
use crate::data::{Conversation, Message};

/// What a model is asked to continue.
#[derive(Debug, Clone)]
pub struct Prompt(pub(super) Asked);

impl Prompt {
    /// A conversation of one turn by the user.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat([Message::new("user", text)])
    }

    /// A conversation, which the model's chat template writes out.
    pub fn chat(turns: impl IntoIterator<Item = Message>) -> Self {
        Self(Asked::Chat(Vec::from_iter(turns).into()))
    }

    /// Text as it is.
    pub fn raw(text: impl Into<String>) -> Self {
        Self(Asked::Raw(text.into()))
    }

    /// An input within the system turn and the prompt that `adapter` was trained with. It goes with
    /// [`GenerateOptions::as_trained`](crate::GenerateOptions::as_trained).
    pub fn as_trained(adapter: &Adapter, input: impl Into<String>) -> Self {
        let usage = &adapter.manifest.usage;
        Self(Asked::Raw(input.into()).framed(usage, is_raw(usage, adapter.decoding())))
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Asked {
    Chat(Conversation),
    Raw(String),
}

impl Asked {
    /// What dispatch goes by: the text, or the user's latest turn.
    pub fn request(&self) -> &str {
        match self {
            Self::Raw(text) => text,
            Self::Chat(conversation) => conversation.request(),
        }
    }

    /// As `usage` prompts. A text becomes the user's turn, unless it `stays_raw`.
    pub fn framed(&self, usage: &Usage, stays_raw: bool) -> Self {
        match self {
            Self::Raw(_) if stays_raw => self.clone(),
            Self::Raw(text) => Self::Chat(usage.conversation(text)),
            Self::Chat(conversation) => Self::Chat(usage.applied(conversation.clone())),
        }
    }
}

/// Whether value heads with this `saved` decoding learned from texts with no template, and `usage` asks for none.
pub(crate) fn is_raw(usage: &Usage, saved: Option<&Decoding>) -> bool {
    saved.is_some_and(|saved| saved.raw) && usage.system.is_none()
}
