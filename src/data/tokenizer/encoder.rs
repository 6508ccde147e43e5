//! Encodes text of any length as token ids, one window at a time.
//!
//! The `tokenizers` library needs over a hundred bytes of memory for each byte of text. A long text is therefore
//! encoded in overlapping windows, which are joined where both give the same tokens, and encoding can stop at a limit.

use std::fmt::Display;
use std::ops::Range;
use std::sync::OnceLock;

use tokenizers::{AddedToken, Encoding};

use super::encoder_input::{EncoderInput, TokenSpan};
use super::literal_controls::encode_with_literal_controls;
use super::word_cache::WordCache;
use crate::util::error::{Error, Result};
use crate::util::limits;
use crate::util::panics::catch_panic;

pub const WINDOW_BYTES: usize = 64 << 10;
const OVERLAP_BYTES: usize = 4 << 10;
const HELP: &str = "change the text, or check that tokenizer.json belongs to this model";

/// Encodes without adding special tokens, and checks that the model has every id.
pub struct Encoder {
    pub inner: tokenizers::Tokenizer,
    /// The number of rows of the model's embedding.
    pub vocab_size: usize,
    /// It is set once many texts are expected, and holds `None` if it does not suit this tokenizer.
    pub word_cache: OnceLock<Option<WordCache>>,
}

/// How far [`Encoder::for_each_token`] got.
#[derive(Debug, PartialEq)]
pub enum Progress {
    Finished,
    /// It stopped because the text has more tokens than the limit.
    OverLimit,
}

/// The tokens that some bytes of a text have when they are encoded alone. All offsets are those of the whole text.
struct Window {
    bytes: Range<usize>,
    tokens: Vec<TokenSpan>,
}

impl Window {
    /// Returns the index of the first token that starts at `byte` or later.
    fn first_token_from(&self, byte: usize) -> usize {
        self.tokens.partition_point(|token| token.bytes.start < byte)
    }

    fn tokens_starting_in(&self, bytes: Range<usize>) -> &[TokenSpan] {
        self.tokens.get(self.first_token_from(bytes.start)..self.first_token_from(bytes.end)).unwrap_or_default()
    }
}

/// Where two windows are joined.
struct Junction {
    /// The byte at which the second window begins.
    next_window_start: usize,
    /// The tokens that start at this byte or later are taken from the second window.
    switch_byte: usize,
}

impl Encoder {
    /// Encodes a whole text.
    pub fn encode(&self, input: EncoderInput, location: &dyn Display) -> Result<Vec<u32>> {
        Ok(self.encode_within(input, usize::MAX, location)?.unwrap_or_default())
    }

    /// Encodes a text, or returns `None` if it finds more than `max_tokens` before the last window. The result may
    /// therefore be longer than `max_tokens`, and a text of one window is always encoded whole.
    pub fn encode_within(
        &self,
        input: EncoderInput,
        max_tokens: usize,
        location: &dyn Display,
    ) -> Result<Option<Vec<u32>>> {
        if input.text.len() <= WINDOW_BYTES && input.untrusted.is_empty() && self.word_cache().is_none() {
            let encoding = guarded(|| self.inner.encode_fast(input.text, false), location)?;
            self.check_ids(encoding.get_ids(), location)?;
            return Ok(Some(encoding.get_ids().to_vec()));
        }
        let mut ids = Vec::new();
        match self.for_each_token(input, max_tokens, location, |token| ids.push(token.id))? {
            Progress::Finished => Ok(Some(ids)),
            Progress::OverLimit => Ok(None),
        }
    }

    /// Encodes, as [`Self::encode_within`] does, a text that follows another. It does not get the space that some
    /// tokenizers put before a text.
    pub fn encode_continuation(
        &self,
        input: EncoderInput,
        max_tokens: usize,
        location: &dyn Display,
    ) -> Result<Option<Vec<u32>>> {
        // The text is encoded after a one-byte prefix, the first of these with which its start does not merge.
        for prefix in ["\n", "0", "."] {
            let Ok(prefix_ids) = self.encode(EncoderInput::trusted(prefix), location) else { continue };
            let text = [prefix, input.text].concat();
            let untrusted = [&[false], input.untrusted].concat();
            let prefixed = EncoderInput { text: &text, untrusted: &untrusted, ..input };
            let Some(ids) = self.encode_within(prefixed, max_tokens.saturating_add(prefix_ids.len()), location)? else {
                return Ok(None);
            };
            if let Some(text_ids) = ids.strip_prefix(prefix_ids.as_slice()) {
                return Ok(Some(text_ids.to_vec()));
            }
        }
        self.encode_within(input, max_tokens, location)
    }

    /// Returns whether more than `max_tokens` are found before the last window, and before any error.
    pub fn is_far_too_long(&self, input: EncoderInput, max_tokens: usize) -> bool {
        matches!(self.for_each_token(input, max_tokens, &"", |_| ()), Ok(Progress::OverLimit))
    }

    /// Calls `visit` with each token in turn. It stops early if it finds more than `max_tokens` before the last window.
    pub fn for_each_token(
        &self,
        input: EncoderInput,
        max_tokens: usize,
        location: &dyn Display,
        mut visit: impl FnMut(&TokenSpan),
    ) -> Result<Progress> {
        let mut window = self.encode_window(input, 0, WINDOW_BYTES, location)?;
        // The tokens that start before this byte have been visited.
        let mut visited_until = 0;
        let mut num_visited = 0;
        while window.bytes.end < input.text.len() {
            let num_before_overlap = window.tokens_starting_in(visited_until..window.bytes.end - OVERLAP_BYTES).len();
            if num_visited + num_before_overlap > max_tokens {
                return Ok(Progress::OverLimit);
            }
            let Some(junction) = self.find_junction(input, &window, location)? else {
                window = self.grow_window(input, &window, location)?;
                continue;
            };
            for token in window.tokens_starting_in(visited_until..junction.switch_byte) {
                self.check_id(token.id, location)?;
                visit(token);
                num_visited += 1;
            }
            visited_until = junction.switch_byte;
            window = self.encode_window(input, junction.next_window_start, WINDOW_BYTES, location)?;
        }
        for token in &window.tokens[window.first_token_from(visited_until)..] {
            self.check_id(token.id, location)?;
            visit(token);
        }
        Ok(Progress::Finished)
    }

    /// Looks for a start of the next window such that both windows agree on the middle half of their overlap.
    fn find_junction(&self, input: EncoderInput, window: &Window, location: &dyn Display) -> Result<Option<Junction>> {
        let end = window.bytes.end;
        let char_boundary = |byte| input.text.floor_char_boundary(byte);
        let middle = char_boundary(end - OVERLAP_BYTES * 3 / 4)..char_boundary(end - OVERLAP_BYTES / 4);
        let expected = window.tokens_starting_in(middle.clone());
        // How a run of whitespace is split depends on how it ends, however far away that is.
        if expected.is_empty() || input.text[middle.clone()].trim().is_empty() {
            return Ok(None);
        }
        let Some(first_in_overlap) = window.tokens_starting_in(end - OVERLAP_BYTES..end).first() else {
            return Ok(None);
        };
        // In a run of digits or of one letter, a start that is a little off can shift every token after it.
        for shift in [0, 1, -1, 2, -2, 3, -3] {
            let start = char_boundary(first_in_overlap.bytes.start.saturating_add_signed(shift));
            if start >= middle.start {
                continue;
            }
            let overlap = self.encode_window(input, start, end - start, location)?;
            if overlap.tokens_starting_in(middle.clone()) == expected {
                return Ok(Some(Junction { next_window_start: start, switch_byte: middle.start }));
            }
        }
        Ok(None)
    }

    /// Encodes a longer window from the same start, for one at whose end no junction was found.
    fn grow_window(&self, input: EncoderInput, window: &Window, location: &dyn Display) -> Result<Window> {
        let growth = window.bytes.len().min(limits::MAX_UNBROKEN_BYTES as usize / 4);
        let len = window.bytes.len() + growth;
        let what = "a stretch of text in which the tokenizer finds no place to cut";
        limits::check(location, what, len as u64, limits::MAX_UNBROKEN_BYTES, "remove it, or split the row there")?;
        self.encode_window(input, window.bytes.start, len, location)
    }

    fn encode_window(&self, input: EncoderInput, start: usize, len: usize, location: &dyn Display) -> Result<Window> {
        let bytes = start..input.text.floor_char_boundary(start + len);
        let is_whole_trusted_text = bytes.len() == input.text.len() && !input.untrusted.contains(&true);
        if is_whole_trusted_text
            && let Some(cache) = self.word_cache()
            && let Some(Some(tokens)) = catch_panic(|| cache.encode(&self.inner, input.text))
        {
            return Ok(Window { bytes, tokens });
        }
        let encoding = guarded(|| encode_with_literal_controls(&self.inner, input.slice(bytes.clone())), location)?;
        let mut tokens = Vec::with_capacity(encoding.len());
        for (&id, &(token_start, token_end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            tokens.push(TokenSpan { id, bytes: start + token_start..start + token_end });
        }
        Ok(Window { bytes, tokens })
    }

    fn word_cache(&self) -> Option<&WordCache> {
        self.word_cache.get()?.as_ref()
    }

    /// Returns the definition of a token, if it is an added token.
    pub fn added_token(&self, id: u32) -> Option<&AddedToken> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    /// Checks that the model's embedding has a row for each of the `ids`.
    pub fn check_ids(&self, ids: &[u32], location: &dyn Display) -> Result<()> {
        for &id in ids {
            self.check_id(id, location)?;
        }
        Ok(())
    }

    fn check_id(&self, id: u32, location: &dyn Display) -> Result<()> {
        if id as usize >= self.vocab_size {
            let problem = format!("it holds token {id}, but the model has only {}", self.vocab_size);
            return Err(Error::input(location, problem, HELP));
        }
        Ok(())
    }
}

/// Calls the `tokenizers` library, and turns its errors and panics into an error about the text at `location`.
fn guarded(encode: impl FnOnce() -> tokenizers::Result<Encoding>, location: &dyn Display) -> Result<Encoding> {
    let encoding = catch_panic(encode).unwrap_or_else(|| Err("the tokenizer is faulty".into()));
    encoding.map_err(|cause| Error::input(location, format!("it cannot be tokenised: {cause}"), HELP))
}
