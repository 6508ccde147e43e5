//! What a model is asked to continue.

use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::data::{Conversation, Message};

/// What a model is asked to continue.
#[derive(Debug, Clone)]
pub struct Prompt {
    pub(super) asked: Asked,
    /// Whether it goes to the model as it is, whatever the adapter was trained with.
    pub(super) is_final: bool,
}

impl Prompt {
    /// A conversation of one turn by the user. With an adapter it gets the system turn and the prompt of that adapter's
    /// training, unless [`GenerateOptions::as_trained`](crate::GenerateOptions#structfield.as_trained) is off.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat([Message::new("user", text)])
    }

    /// A conversation, which the model's chat template writes out. An adapter's prompt goes around the user's last turn,
    /// and its system turn is added unless the conversation has one.
    pub fn chat(turns: impl IntoIterator<Item = Message>) -> Self {
        Self { asked: Asked::Chat(Vec::from_iter(turns).into()), is_final: false }
    }

    /// Text as it is, with no chat template and nothing of an adapter's prompt.
    pub fn raw(text: impl Into<String>) -> Self {
        Self { asked: Asked::Raw(text.into()), is_final: true }
    }

    /// An input within the system turn and the prompt that `adapter` was trained with, whichever adapter then answers.
    /// With [`GenerateOptions::as_trained`](crate::GenerateOptions::as_trained) it puts the same task to the base model.
    pub fn as_trained(adapter: &Adapter, input: impl Into<String>) -> Self {
        let usage = &adapter.manifest.usage;
        Self { asked: Asked::Raw(input.into()).framed(usage, is_raw(usage, adapter.decoding())), is_final: true }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Asked {
    Chat(Conversation),
    /// The model goes on with its last turn.
    Continued(Conversation),
    Raw(String),
}

impl Asked {
    /// What dispatch goes by: the text, or the user's latest turn.
    pub fn request(&self) -> &str {
        match self {
            Self::Raw(text) => text,
            Self::Chat(conversation) | Self::Continued(conversation) => conversation.last_user_content(),
        }
    }

    pub fn conversation(&self) -> Option<&Conversation> {
        match self {
            Self::Raw(_) => None,
            Self::Chat(conversation) | Self::Continued(conversation) => Some(conversation),
        }
    }

    /// As `usage` prompts. A text becomes the user's turn, unless it `stays_raw`. For an adapter of plain text, a lone turn
    /// of the user becomes a text.
    pub fn framed(&self, usage: &PromptFormat, stays_raw: bool) -> Self {
        match self {
            Self::Raw(_) if stays_raw => self.clone(),
            Self::Raw(text) => Self::Chat(usage.conversation(text)),
            Self::Chat(Conversation { messages, tools: None, .. })
                if stays_raw
                    && usage.if_recorded().is_some()
                    && let [only] = &messages[..]
                    && only.role == "user" =>
            {
                Self::Raw(only.content.clone())
            }
            Self::Chat(conversation) => Self::Chat(usage.apply_to(conversation.clone())),
            Self::Continued(conversation) => Self::Continued(usage.apply_to(conversation.clone())),
        }
    }
}

/// Whether the adapter of `usage`, or value heads with this `saved` decoding, learned from texts with no template.
pub(crate) fn is_raw(usage: &PromptFormat, saved: Option<&IlqlDecoding>) -> bool {
    (usage.raw || saved.is_some_and(|saved| saved.raw)) && usage.system.is_none()
}
