//! What the encoder takes and gives: text with a mask of its untrusted bytes, and tokens with their offsets.

use std::ops::Range;

/// Text to encode, and the places in it where a control token must stay ordinary text.
#[derive(Clone, Copy)]
pub struct EncoderInput<'a> {
    pub text: &'a str,
    /// For each byte, whether it comes from a turn and not from the template. Bytes beyond its end are trusted.
    pub untrusted: &'a [bool],
    /// The tokens that untrusted bytes must not form.
    pub control_ids: &'a [u32],
}

impl<'a> EncoderInput<'a> {
    /// Wraps text in which every added token that is spelt becomes that token.
    pub fn trusted(text: &'a str) -> Self {
        Self { text, untrusted: &[], control_ids: &[] }
    }

    pub fn slice(self, bytes: Range<usize>) -> Self {
        Self { untrusted: self.untrusted_in(&bytes), text: &self.text[bytes], ..self }
    }

    /// Returns whether `token` is a control token of which any byte is untrusted.
    pub fn is_untrusted_control(self, token: &TokenSpan) -> bool {
        self.control_ids.contains(&token.id) && self.untrusted_in(&token.bytes).contains(&true)
    }

    fn untrusted_in(self, bytes: &Range<usize>) -> &'a [bool] {
        let len = self.untrusted.len();
        &self.untrusted[bytes.start.min(len)..bytes.end.min(len)]
    }
}

/// A token, and the bytes of the text that it covers.
#[derive(Debug, Clone, PartialEq)]
pub struct TokenSpan {
    pub id: u32,
    pub bytes: Range<usize>,
}
