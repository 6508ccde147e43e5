//! The pipeline of the `tokenizers` library, changed so that untrusted control tokens are encoded as ordinary text.
//!
//! The library can only do that for all special tokens of a text or for none, but a rendered conversation has both the
//! template's control tokens and those that its turns spell.

use tokenizers::normalizer::Range as OffsetRange;
use tokenizers::{
    Encoding, Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Result, Token,
    Tokenizer,
};

use super::encoder_input::{EncoderInput, TokenSpan};

/// Encodes a text without adding special tokens, with offsets in bytes.
pub fn encode_with_literal_controls(tokenizer: &Tokenizer, input: EncoderInput) -> Result<Encoding> {
    let mut added_tokens =
        if input.untrusted.contains(&true) { find_added_tokens(tokenizer, input.text) } else { Vec::new() };
    if !added_tokens.iter().any(|token| input.is_untrusted_control(token)) {
        return tokenizer.encode(input.text, false);
    }
    added_tokens.retain(|token| !input.is_untrusted_control(token));

    // An added token is matched either before or after normalization, as its `normalized` flag says.
    let definitions = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let is_normalized = |token: &TokenSpan| definitions.get(&token.id).is_some_and(|definition| definition.normalized);
    let (normalized_tokens, verbatim_tokens): (Vec<_>, Vec<_>) = added_tokens.into_iter().partition(is_normalized);

    let mut splits = PreTokenizedString::from(input.text);
    split_out(&mut splits, &verbatim_tokens)?;
    if let Some(normalizer) = tokenizer.get_normalizer() {
        splits.normalize(|split| normalizer.normalize(split))?;
    }
    split_out(&mut splits, &normalized_tokens)?;
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut splits)?;
    }
    splits.tokenize(|word| tokenize_word(tokenizer, word.get(), input.control_ids))?;
    tokenizer.post_process(splits.into_encoding(None, 0, OffsetType::Byte)?, None, false)
}

/// Returns the added tokens that the library finds in `text`, in order.
fn find_added_tokens(tokenizer: &Tokenizer, text: &str) -> Vec<TokenSpan> {
    let splits = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
    let mut found = Vec::new();
    for (_, (start, end), tokens) in splits.get_splits(OffsetReferential::Original, OffsetType::Byte) {
        for token in tokens.as_deref().unwrap_or_default() {
            found.push(TokenSpan { id: token.id, bytes: start..end });
        }
    }
    found
}

/// Gives each of the `added_tokens`, which must be in order, a split of its own that is already tokenized.
fn split_out(splits: &mut PreTokenizedString, added_tokens: &[TokenSpan]) -> Result<()> {
    let mut added_tokens = added_tokens.iter().peekable();
    splits.split(|_, split| {
        let (split_start, split_end) = split.offsets_original();
        let slice = |bytes| split.slice(OffsetRange::Normalized(bytes)).ok_or("an added token splits a character");
        let mut new_splits = Vec::new();
        // The bytes of the normalized split before this one are already in `new_splits`.
        let mut consumed = 0;
        while let Some(token) = added_tokens.next_if(|token| token.bytes.end <= split_end) {
            let original = token.bytes.start.saturating_sub(split_start)..token.bytes.end.saturating_sub(split_start);
            let bytes = split.convert_offsets(OffsetRange::Original(original)).ok_or("an added token has no text")?;
            let token_text = slice(bytes.start.max(consumed)..bytes.end)?;
            if consumed < bytes.start {
                new_splits.push((slice(consumed..bytes.start)?, None));
            }
            let tokens = vec![Token::new(token.id, token_text.get().to_owned(), (0, token_text.len()))];
            new_splits.push((token_text, Some(tokens)));
            consumed = bytes.end;
        }
        if consumed < split.len() {
            new_splits.push((slice(consumed..split.len())?, None));
        }
        Ok(new_splits)
    })
}

/// Tokenizes one word. A Unigram model has its control tokens among its ordinary pieces, so any that it produces is
/// replaced by the tokens of its characters.
fn tokenize_word(tokenizer: &Tokenizer, word: &str, control_ids: &[u32]) -> Result<Vec<Token>> {
    let model = tokenizer.get_model();
    let mut tokens = Vec::new();
    for token in model.tokenize(word)? {
        let (token_start, token_end) = token.offsets;
        if control_ids.contains(&token.id)
            && let Some(token_text) = word.get(token_start..token_end)
        {
            for (offset, character) in token_text.char_indices() {
                let start = token_start + offset;
                let end = start + character.len_utf8();
                for piece in model.tokenize(&word[start..end])? {
                    tokens.push(Token { offsets: (start, end), ..piece });
                }
            }
        } else {
            tokens.push(token);
        }
    }
    Ok(tokens)
}
