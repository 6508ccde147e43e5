//! The part of a reply that follows its thinking block. Built-in graders read nothing else.

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// The remark on a reply whose block never closes.
pub const UNCLOSED: &str = "its thinking never ends";

/// All after the last closing tag, whose opening tag may have been in the prompt. `None` if a block never closes.
pub fn answer(text: &str) -> Option<&str> {
    let rest = text.rsplit_once(CLOSE).map_or(text, |(_, rest)| rest);
    (!rest.contains(OPEN)).then_some(rest)
}

/// What a prefill and the reply that continues it say after their thinking block.
pub struct Answer {
    /// With what is left of the prefill, which may hold the marker that an answer follows.
    pub whole: String,
    /// Where the model's own words start in it.
    reply_start: usize,
}

impl Answer {
    pub fn of(prefill: &str, reply: &str) -> Option<Self> {
        let whole = answer(&format!("{prefill}{reply}"))?.to_owned();
        Some(Self { reply_start: whole.len().saturating_sub(reply.len()), whole })
    }

    pub fn reply(&self) -> &str {
        &self.whole[self.reply_start..]
    }
}
