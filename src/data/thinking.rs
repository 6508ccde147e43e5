//! The `<think>` blocks of reasoning models. The built-in graders read only what follows such a block.

pub const OPEN_TAG: &str = "<think>";
pub const CLOSE_TAG: &str = "</think>";
/// The remark in the grade of a reply whose thinking block never closes.
pub const UNCLOSED_REMARK: &str = "its thinking never ends";

/// Whether a reply begins with thoughts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Thinking {
    /// The model does not think, or the prompt has closed the block.
    Off,
    /// The model may open a block itself.
    Possible,
    /// The prompt ends with the opening tag, so the reply has to close the block.
    OpenedByPrompt,
}

/// Returns the text after the last closing tag, whose opening tag may have been in the prompt.
///
/// Returns `None` if a block is opened and never closed.
pub fn strip_thinking(text: &str) -> Option<&str> {
    let rest = text.rsplit_once(CLOSE_TAG).map_or(text, |(_, rest)| rest);
    if rest.contains(OPEN_TAG) { None } else { Some(rest) }
}

/// What a prefill and the reply that continues it say after their thinking block.
pub struct FinalAnswer {
    text: String,
    /// The byte offset in `text` at which the model's own words start.
    reply_start: usize,
}

impl FinalAnswer {
    /// Returns `None` if a thinking block is opened and never closed.
    pub fn new(prefill: &str, reply: &str) -> Option<Self> {
        let text = strip_thinking(&format!("{prefill}{reply}"))?.to_owned();
        Some(Self { reply_start: text.len().saturating_sub(reply.len()), text })
    }

    /// Returns the answer with what is left of the prefill, which may hold a marker such as "The answer is".
    pub fn with_prefill(&self) -> &str {
        &self.text
    }

    /// Returns only the part of the answer that the model wrote.
    pub fn reply(&self) -> &str {
        &self.text[self.reply_start..]
    }
}
