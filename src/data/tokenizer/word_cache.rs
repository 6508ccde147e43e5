//! Encodes the many rows of a data set faster, by remembering the tokens of each word.
//!
//! The `tokenizers` library spends most of its time on splitting and copying a text, and its own cache comes after
//! that. Here a text is cut at places that no token can span, and each piece is looked up. Those places are known only
//! for a byte-level BPE, so other tokenizers get no cache.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use tokenizers::{ModelWrapper, NormalizerWrapper, Tokenizer};

use super::encoder_input::TokenSpan;

/// The most pieces that a thread remembers. It forgets them all when it has that many.
const MAX_PIECES: usize = 1 << 16;
const MAX_PIECE_BYTES: usize = 64;
/// The characters by which a byte-level vocabulary writes a space and a newline.
const SPACE: char = 'Ġ';
const NEWLINE: char = 'Ċ';
/// A text on which the cache must give the library's tokens and offsets, or it is not used.
const PROBE: &str =
    "It's 12345 km, isn't it? We'll see (x+y) z \"a\" b.\n\nC  d\te - f\n g, café au 日本 h 7 i\nj\n89!\r\n";

type Pieces = HashMap<Box<str>, Box<[TokenSpan]>>;

pub struct WordCache {
    /// The added tokens before which a text is cut.
    added_tokens: Vec<String>,
    /// For each byte, whether one of them begins with it.
    starts_added_token: [bool; 256],
    cuts_after_newline: bool,
    cuts_between_digits: bool,
    /// The pieces that each thread of the pool has seen.
    pieces_by_thread: Vec<Mutex<Pieces>>,
}

impl WordCache {
    /// Returns `None` unless cutting a text leaves its tokens as they are.
    pub fn new(tokenizer: &Tokenizer) -> Option<Self> {
        let is_byte_level = serde_json::to_string(&tokenizer.get_pre_tokenizer()).ok()?.contains("\"ByteLevel\"");
        let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.dropout.is_none());
        let keeps_spaces = matches!(tokenizer.get_normalizer(), None | Some(NormalizerWrapper::NFC(_)));
        if !is_byte_level || !is_bpe || !keeps_spaces || tokenizer.get_encode_special_tokens() {
            return None;
        }
        let added: Vec<_> = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values().collect();
        let looks_around = added.iter().any(|token| token.lstrip || token.rstrip || token.single_word);
        let added_spans_words = added.iter().any(|token| token.content.trim_start().contains([' ', '\n']));
        let vocabulary = tokenizer.get_vocab(true);
        let any_token_has = |is_pair: fn(char, char) -> bool| {
            vocabulary
                .keys()
                .any(|token| token.chars().zip(token.chars().skip(1)).any(|(first, second)| is_pair(first, second)))
        };
        if looks_around
            || added_spans_words
            || any_token_has(|first, second| first.is_ascii_graphic() && second == SPACE)
        {
            return None;
        }
        let cuts_after_newline = !any_token_has(|first, second| first == NEWLINE && second.is_ascii_alphanumeric());
        let cuts_between_digits = !any_token_has(|first, second| first.is_ascii_digit() && second.is_ascii_digit());

        // A token whose first byte is also within an added token could be found in the middle of that one.
        let mut is_within_added_token = [false; 256];
        for byte in added.iter().flat_map(|token| token.content.bytes().skip(1)) {
            is_within_added_token[usize::from(byte)] = true;
        }
        let mut added_tokens = Vec::new();
        let mut starts_added_token = [false; 256];
        for token in added.iter().filter(|token| !token.normalized) {
            let first_byte = usize::from(*token.content.as_bytes().first()?);
            if !is_within_added_token[first_byte] {
                added_tokens.push(token.content.clone());
                starts_added_token[first_byte] = true;
            }
        }
        added_tokens.sort();
        let pieces_by_thread = (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect();
        let cache =
            Self { added_tokens, starts_added_token, cuts_after_newline, cuts_between_digits, pieces_by_thread };

        let added_token = cache.added_tokens.first().map_or("", String::as_str);
        let probe = format!("{added_token}{PROBE}{added_token}user a{added_token} b {added_token}\n{PROBE}");
        (cache.encode(tokenizer, &probe)? == encode_whole(tokenizer, &probe)?).then_some(cache)
    }

    /// Returns the tokens of a text in which every added token is trusted, or `None` if the library fails on it.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str) -> Option<Vec<TokenSpan>> {
        let thread = rayon::current_thread_index().unwrap_or(0) % self.pieces_by_thread.len();
        let mut pieces = self.pieces_by_thread[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let mut tokens = Vec::with_capacity(text.len() / 3);
        let mut start = 0;
        for end in (1..=text.len()).filter(|&end| end == text.len() || self.can_cut_at(text.as_bytes(), end)) {
            let piece = &text[start..end];
            let shift = |token: &TokenSpan| TokenSpan {
                id: token.id,
                bytes: start + token.bytes.start..start + token.bytes.end,
            };
            if start == 0 && piece.starts_with(' ') {
                tokens.extend(encode_whole(tokenizer, piece)?);
            } else if let Some(known) = pieces.get(piece) {
                tokens.extend(known.iter().map(shift));
            } else {
                let encoded = encode_piece(tokenizer, piece)?;
                tokens.extend(encoded.iter().map(shift));
                if pieces.len() == MAX_PIECES {
                    pieces.clear();
                }
                if piece.len() <= MAX_PIECE_BYTES {
                    pieces.insert(piece.into(), encoded.into());
                }
            }
            start = end;
        }
        Some(tokens)
    }

    /// Returns whether a piece may begin at `offset`, which is not 0.
    ///
    /// Pre-tokenizers split a run of whitespace by what follows it, so only a single space or newline is ever cut at.
    fn can_cut_at(&self, text: &[u8], offset: usize) -> bool {
        match (text[offset - 1], text[offset]) {
            (previous, b' ') => {
                previous.is_ascii_graphic() && text.get(offset + 1).is_some_and(u8::is_ascii_alphabetic)
            }
            (b'0'..=b'9', b'0'..=b'9') => self.cuts_between_digits,
            (b'\n', next) if next.is_ascii_alphanumeric() => {
                self.cuts_after_newline && offset > 1 && text[offset - 2].is_ascii_alphanumeric()
            }
            (_, next) => {
                self.starts_added_token[usize::from(next)]
                    && self.added_tokens.iter().any(|token| text[offset..].starts_with(token.as_bytes()))
            }
        }
    }
}

fn encode_whole(tokenizer: &Tokenizer, text: &str) -> Option<Vec<TokenSpan>> {
    let encoding = tokenizer.encode(text, false).ok()?;
    let pairs = encoding.get_ids().iter().zip(encoding.get_offsets());
    Some(pairs.map(|(&id, &(start, end))| TokenSpan { id, bytes: start..end }).collect())
}

/// Encodes a piece as it is within a text. The library gives the space of a text's first token other offsets, so a
/// piece that begins with one is encoded after a letter.
fn encode_piece(tokenizer: &Tokenizer, piece: &str) -> Option<Vec<TokenSpan>> {
    if !piece.starts_with(' ') {
        return encode_whole(tokenizer, piece);
    }
    let tokens = encode_whole(tokenizer, &format!("a{piece}"))?.into_iter().filter(|token| token.bytes.start > 0);
    Some(tokens.map(|token| TokenSpan { id: token.id, bytes: token.bytes.start - 1..token.bytes.end - 1 }).collect())
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use serde_json::{Value, json};

    use super::*;
    use crate::util::random::stream;

    fn tiny_tokenizer(edit: impl FnOnce(&mut Value)) -> Tokenizer {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/models/llama/tokenizer.json");
        let mut json: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        edit(&mut json);
        json.to_string().parse().unwrap()
    }

    #[test]
    fn any_text_has_the_tokens_and_offsets_that_the_library_gives() {
        let trimming =
            json!({ "type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true, "use_regex": true });
        for tokenizer in [tiny_tokenizer(|_| ()), tiny_tokenizer(|json| json["post_processor"] = trimming)] {
            let cache = WordCache::new(&tokenizer).unwrap();
            let mut parts =
                vec![" ", " ", " ", "\n", "the", "and", "in", "t", "'s", ".", "<", "12", "é", "\u{301}", "日"];
            parts.extend(cache.added_tokens.iter().map(String::as_str).take(2));
            let mut rng = stream(0, "words", &[]);
            for length in 0..400 {
                let text: String = (0..length % 40).map(|_| *parts.choose(&mut rng).unwrap()).collect();
                assert_eq!(cache.encode(&tokenizer, &text), encode_whole(&tokenizer, &text), "{text:?}");
            }
        }
    }

    #[test]
    fn a_tokenizer_that_looks_across_a_space_gets_no_cache() {
        assert!(WordCache::new(&tiny_tokenizer(|json| json["added_tokens"][0]["rstrip"] = json!(true))).is_none());
        assert!(WordCache::new(&tiny_tokenizer(|json| json["model"]["vocab"]["ofĠthe"] = json!(9999))).is_none());
        let prepend = json!({ "type": "Prepend", "prepend": "_" });
        assert!(WordCache::new(&tiny_tokenizer(|json| json["normalizer"] = prepend)).is_none());
    }
}
