//! What a model is asked to continue.

use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::data::{Conversation, Message};

/// What a model is asked to continue.
#[derive(Debug, Clone)]
pub struct Prompt {
    pub(super) input: PromptInput,
    /// Whether the input goes to the model as it is, whatever prompt format the adapter was trained with.
    pub(super) is_formatted: bool,
}

impl Prompt {
    /// Creates a conversation of one turn by the user.
    ///
    /// With an adapter it gets the system turn and the prompt of that adapter's training, unless
    /// [`GenerateOptions::as_trained`](crate::GenerateOptions#structfield.as_trained) is off.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat([Message::new("user", text)])
    }

    /// Creates a conversation, which the model's chat template renders.
    ///
    /// An adapter's prompt goes around the user's last turn, and its system turn is added unless the conversation has
    /// one.
    pub fn chat(turns: impl IntoIterator<Item = Message>) -> Self {
        let messages: Vec<Message> = turns.into_iter().collect();
        Self { input: PromptInput::Chat(messages.into()), is_formatted: false }
    }

    /// Creates a text that is continued as it is, with no chat template and nothing of an adapter's prompt.
    pub fn raw(text: impl Into<String>) -> Self {
        Self { input: PromptInput::Raw(text.into()), is_formatted: true }
    }

    /// Puts an input within the system turn and the prompt that `adapter` was trained with, whichever adapter then
    /// answers.
    ///
    /// With [`GenerateOptions::as_trained`](crate::GenerateOptions::as_trained) it puts the same task to the base
    /// model.
    pub fn as_trained(adapter: &Adapter, input: impl Into<String>) -> Self {
        let format = &adapter.manifest.prompt_format;
        let style = PromptStyle::from_training(format, adapter.decoding());
        Self { input: PromptInput::Raw(input.into()).formatted(format, style), is_formatted: true }
    }
}

/// Whether a text goes through the chat template.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PromptStyle {
    /// A text becomes the user's turn in a conversation.
    Chat,
    /// A text is continued as it is.
    Raw,
}

impl PromptStyle {
    /// Returns the style that was trained on by an adapter with this `format`, or by value heads with this `saved`
    /// decoding. A system turn always needs the chat template.
    pub fn from_training(format: &PromptFormat, saved: Option<&IlqlDecoding>) -> Self {
        let trained_on_raw_text = format.raw || saved.is_some_and(|saved| saved.raw);
        if trained_on_raw_text && format.system.is_none() { Self::Raw } else { Self::Chat }
    }
}

/// The content of a prompt, before it is tokenised.
#[derive(Debug, Clone)]
pub(crate) enum PromptInput {
    /// A conversation to which the model adds a turn.
    Chat(Conversation),
    /// A conversation whose last turn the model continues, as with `continue_final_message` in `transformers`.
    Continued(Conversation),
    /// A text with no chat template.
    Raw(String),
}

impl PromptInput {
    /// Returns what dispatch reads: the text, or the user's latest turn.
    pub fn dispatch_text(&self) -> &str {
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

    pub fn has_tools(&self) -> bool {
        self.conversation().is_some_and(|conversation| conversation.tools.is_some())
    }

    pub fn style(&self) -> PromptStyle {
        match self {
            Self::Raw(_) => PromptStyle::Raw,
            Self::Chat(_) | Self::Continued(_) => PromptStyle::Chat,
        }
    }

    /// Returns this input within the system turn and the prompt of `format`.
    ///
    /// In the chat style, a text becomes the user's turn. In the raw style a text stays as it is, and for an adapter
    /// that was trained on plain text, a lone turn of the user becomes a text.
    pub fn formatted(&self, format: &PromptFormat, style: PromptStyle) -> Self {
        match self {
            Self::Raw(_) if style == PromptStyle::Raw => self.clone(),
            Self::Raw(text) => Self::Chat(format.conversation(text)),
            Self::Chat(conversation) => {
                let is_plain_text_adapter = style == PromptStyle::Raw && format.if_recorded().is_some();
                match lone_user_turn(conversation) {
                    Some(text) if is_plain_text_adapter => Self::Raw(text.to_owned()),
                    _ => Self::Chat(format.apply_to(conversation.clone())),
                }
            }
            Self::Continued(conversation) => Self::Continued(format.apply_to(conversation.clone())),
        }
    }
}

/// Returns the user's text, if the conversation has that one turn and no tools.
fn lone_user_turn(conversation: &Conversation) -> Option<&str> {
    match &conversation.messages[..] {
        [only] if only.role == "user" && conversation.tools.is_none() => Some(&only.content),
        _ => None,
    }
}
