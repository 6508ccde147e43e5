//! From text to token ids, a window at a time.
//!
//! The `tokenizers` library needs over a hundred bytes of memory for each byte of text. A long text is therefore read in
//! overlapping windows, which are joined where both give the same tokens, and reading can stop at a limit.

use std::fmt::Display;
use std::ops::Range;

use tokenizers::normalizer::Range as Referential;
use tokenizers::{
    Encoding, Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token, Tokenizer,
};

use crate::util::error::{Error, Result};
use crate::util::limits;
use crate::util::panics::catch_panic;

pub(super) const WINDOW_BYTES: usize = 64 << 10;
const OVERLAP_BYTES: usize = 4 << 10;
const REMEDY: &str = "change the text, or check that tokenizer.json belongs to this model";

/// Text, and where in it a control token is only text.
#[derive(Clone, Copy)]
pub(super) struct Text<'a> {
    pub string: &'a str,
    /// For each byte, whether it is from a turn and not from the template. It may end early.
    pub typed: &'a [bool],
    pub control_tokens: &'a [u32],
}

impl<'a> Text<'a> {
    /// Text in which every added token counts.
    pub fn raw(string: &'a str) -> Self {
        Self { string, typed: &[], control_tokens: &[] }
    }

    fn part(self, bytes: Range<usize>) -> Self {
        let typed = &self.typed[bytes.start.min(self.typed.len())..bytes.end.min(self.typed.len())];
        Self { string: &self.string[bytes], typed, ..self }
    }

    fn is_typed_control(&self, token: &Located) -> bool {
        let mut typed = self.typed.iter().take(token.bytes.end).skip(token.bytes.start);
        self.control_tokens.contains(&token.id) && typed.any(|&is_typed| is_typed)
    }
}

/// A token, and the bytes of the text that it stands for.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Located {
    pub id: u32,
    pub bytes: Range<usize>,
}

/// The tokens that some bytes of a text have when they are tokenised alone.
struct Window {
    bytes: Range<usize>,
    tokens: Vec<Located>,
}

impl Window {
    /// The index of the first token that starts at `byte` or later.
    fn index_at(&self, byte: usize) -> usize {
        self.tokens.partition_point(|token| token.bytes.start < byte)
    }

    fn tokens_in(&self, bytes: &Range<usize>) -> &[Located] {
        self.tokens.get(self.index_at(bytes.start)..self.index_at(bytes.end)).unwrap_or_default()
    }
}

/// Where one window hands over to the next.
struct Seam {
    /// Where the next window begins.
    next_start: usize,
    /// The tokens from this byte on are taken from it.
    byte: usize,
}

pub(super) struct Encoder {
    pub library: Tokenizer,
    /// Rows of the model's embedding.
    pub vocabulary: usize,
}

impl Encoder {
    /// The tokens of a whole text, with nothing added.
    pub fn ids(&self, text: Text, place: &dyn Display) -> Result<Vec<u32>> {
        Ok(self.ids_within(text, usize::MAX, place)?.unwrap_or_default())
    }

    /// `None` if more than `limit` tokens are found before the end is in sight. A text of one window is always read whole.
    pub fn ids_within(&self, text: Text, limit: usize, place: &dyn Display) -> Result<Option<Vec<u32>>> {
        if text.string.len() <= WINDOW_BYTES && text.typed.is_empty() {
            let encoding = checked(|| self.library.encode_fast(text.string, false), place)?;
            encoding.get_ids().iter().try_for_each(|&id| self.check_id(id, place))?;
            return Ok(Some(encoding.get_ids().to_vec()));
        }
        let mut ids = Vec::new();
        let is_whole = self.read(text, limit, place, |token| ids.push(token.id))?;
        Ok(is_whole.then_some(ids))
    }

    /// Gives `take` each token in turn. Returns `false` if it stopped because there are more than `limit`.
    pub fn read(&self, text: Text, limit: usize, place: &dyn Display, mut take: impl FnMut(&Located)) -> Result<bool> {
        let mut window = self.window(text, 0, WINDOW_BYTES, place)?;
        // The tokens before this byte have been taken.
        let mut done = 0;
        let mut count = 0;
        while window.bytes.end < text.string.len() {
            if count + window.tokens_in(&(done..window.bytes.end - OVERLAP_BYTES)).len() > limit {
                return Ok(false);
            }
            let Some(seam) = self.seam(text, &window, place)? else {
                let width = window.bytes.len() + window.bytes.len().min(limits::MAX_UNBROKEN_BYTES as usize / 4);
                let what = "a stretch of text in which the tokenizer finds no place to cut";
                limits::check(
                    place,
                    what,
                    width as u64,
                    limits::MAX_UNBROKEN_BYTES,
                    "remove it, or split the row there",
                )?;
                window = self.window(text, window.bytes.start, width, place)?;
                continue;
            };
            for token in window.tokens_in(&(done..seam.byte)) {
                self.check_id(token.id, place)?;
                take(token);
                count += 1;
            }
            done = seam.byte;
            window = self.window(text, seam.next_start, WINDOW_BYTES, place)?;
        }
        for token in &window.tokens[window.index_at(done)..] {
            self.check_id(token.id, place)?;
            take(token);
        }
        Ok(true)
    }

    /// A start for the next window, such that both windows agree on the middle of their overlap.
    fn seam(&self, text: Text, window: &Window, place: &dyn Display) -> Result<Option<Seam>> {
        let end = window.bytes.end;
        let boundary = |byte| text.string.floor_char_boundary(byte);
        let middle = boundary(end - OVERLAP_BYTES * 3 / 4)..boundary(end - OVERLAP_BYTES / 4);
        let expected = window.tokens_in(&middle);
        // How a run of whitespace is split depends on how it ends, however far away that is.
        if expected.is_empty() || text.string[middle.clone()].trim().is_empty() {
            return Ok(None);
        }
        let Some(first) = window.tokens_in(&(end - OVERLAP_BYTES..end)).first() else { return Ok(None) };
        // In a run of digits or of one letter, a start that is a little off can shift every token after it.
        for shift in [0, 1, -1, 2, -2, 3, -3] {
            let next_start = boundary(first.bytes.start.saturating_add_signed(shift));
            if next_start < middle.start
                && self.window(text, next_start, end - next_start, place)?.tokens_in(&middle) == expected
            {
                return Ok(Some(Seam { next_start, byte: middle.start }));
            }
        }
        Ok(None)
    }

    fn window(&self, text: Text, start: usize, width: usize, place: &dyn Display) -> Result<Window> {
        let bytes = start..text.string.floor_char_boundary(start + width);
        let encoding = checked(|| self.encode(text.part(bytes.clone())), place)?;
        let mut tokens = Vec::with_capacity(encoding.len());
        for (&id, &(from, to)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            tokens.push(Located { id, bytes: start + from..start + to });
        }
        Ok(Window { bytes, tokens })
    }

    /// The library's own steps, except that typed control tokens are not taken out of the text.
    fn encode(&self, text: Text) -> tokenizers::Result<Encoding> {
        let mut added = if text.typed.contains(&true) { self.added_tokens_in(text.string) } else { Vec::new() };
        if !added.iter().any(|token| text.is_typed_control(token)) {
            return self.library.encode(text.string, false);
        }
        added.retain(|token| !text.is_typed_control(token));
        let definitions = self.library.get_added_vocabulary().get_added_tokens_decoder();
        let (normalized, verbatim): (Vec<_>, Vec<_>) =
            added.into_iter().partition(|token| definitions.get(&token.id).is_some_and(|token| token.normalized));

        let mut pieces = PreTokenizedString::from(text.string);
        take_out(&mut pieces, &verbatim)?;
        if let Some(normalizer) = self.library.get_normalizer() {
            pieces.normalize(|piece| normalizer.normalize(piece))?;
        }
        take_out(&mut pieces, &normalized)?;
        if let Some(pre_tokenizer) = self.library.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.ordinary_tokens(word.get(), text.control_tokens))?;
        self.library.post_process(pieces.into_encoding(None, 0, OffsetType::Byte)?, None, false)
    }

    fn added_tokens_in(&self, text: &str) -> Vec<Located> {
        let pieces = self.library.get_added_vocabulary().extract_and_normalize(self.library.get_normalizer(), text);
        let mut added = Vec::new();
        for (_, (start, end), tokens) in pieces.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            added.extend(tokens.iter().flatten().map(|token| Located { id: token.id, bytes: start..end }));
        }
        added
    }

    /// The tokens of a word. A Unigram model has its control tokens among its pieces, and these are spelt out.
    fn ordinary_tokens(&self, word: &str, control_tokens: &[u32]) -> tokenizers::Result<Vec<Token>> {
        let model = self.library.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            let spelling = word.get(start..end).filter(|_| control_tokens.contains(&token.id));
            let Some(spelling) = spelling else {
                tokens.push(token);
                continue;
            };
            for (at, character) in spelling.char_indices() {
                let offsets = (start + at, start + at + character.len_utf8());
                let parts = model.tokenize(&word[offsets.0..offsets.1])?;
                tokens.extend(parts.into_iter().map(|part| Token { offsets, ..part }));
            }
        }
        Ok(tokens)
    }

    pub fn check_id(&self, id: u32, place: &dyn Display) -> Result<()> {
        if (id as usize) < self.vocabulary {
            return Ok(());
        }
        Err(Error::input(place, format!("it holds token {id}, but the model has only {}", self.vocabulary), REMEDY))
    }
}

/// Gives each of the `added` tokens, which are in order, a piece of its own.
fn take_out(pieces: &mut PreTokenizedString, added: &[Located]) -> tokenizers::Result<()> {
    let mut added = added.iter().peekable();
    pieces.split(|_, piece| {
        let (start, end) = piece.offsets_original();
        let mut parts = Vec::new();
        let mut done = 0;
        let slice = |bytes| piece.slice(Referential::Normalized(bytes)).ok_or("an added token splits a character");
        while let Some(token) = added.next_if(|token| token.bytes.end <= end) {
            let original = token.bytes.start.saturating_sub(start)..token.bytes.end.saturating_sub(start);
            let bytes = piece.convert_offsets(Referential::Original(original)).ok_or("an added token has no text")?;
            let own = slice(bytes.start.max(done)..bytes.end)?;
            let whole = Token::new(token.id, own.get().to_owned(), (0, own.len()));
            if done < bytes.start {
                parts.push((slice(done..bytes.start)?, None));
            }
            parts.push((own, Some(vec![whole])));
            done = bytes.end;
        }
        if done < piece.len() {
            parts.push((slice(done..piece.len())?, None));
        }
        Ok(parts)
    })
}

fn checked(encode: impl FnOnce() -> tokenizers::Result<Encoding>, place: &dyn Display) -> Result<Encoding> {
    let encoding = catch_panic(encode).unwrap_or_else(|| Err("the tokenizer is faulty".into()));
    encoding.map_err(|cause| Error::input(place, format!("it cannot be tokenised: {cause}"), REMEDY))
}
