//! A tokenizer from its files.

use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer};

use super::FETCH_AGAIN;
use crate::util::error::{Error, Result};
use crate::util::files::read_text;
use crate::util::panics::catch_panic;

pub const END_OF_TEXT: &str = "<|endoftext|>";

/// From a `tokenizer.json`.
pub fn read(path: &Path) -> Result<Tokenizer> {
    let damaged = |cause: &dyn std::fmt::Display| Error::input(path.display(), cause, FETCH_AGAIN);
    let text = read_text(path)?;
    let parsed = catch_panic(|| text.parse::<Tokenizer>()).ok_or_else(|| damaged(&"it describes no tokenizer"))?;
    let mut tokenizer = parsed.map_err(|cause| damaged(&cause))?;
    // Some files were saved with these on, and would cut or pad a prompt in silence.
    tokenizer.with_padding(None).with_truncation(None).map_err(|cause| damaged(&cause))?;
    Ok(tokenizer)
}

/// From GPT-2's two older files, with its one special token.
pub fn byte_pairs(vocabulary: &Path, merges: &Path) -> Result<Tokenizer> {
    let mut tokenizer = byte_level(vocabulary, merges)?;
    if tokenizer.token_to_id(END_OF_TEXT).is_none() {
        return Err(no_byte_pairs(vocabulary, merges, format!("there is no {END_OF_TEXT}")));
    }
    let added = tokenizer.add_special_tokens([AddedToken::from(END_OF_TEXT, true)]);
    added.map_err(|cause| no_byte_pairs(vocabulary, merges, cause))?;
    Ok(tokenizer)
}

/// From a `vocab.json` and a `merges.txt`. It splits text as GPT-2's does, and has no added tokens.
pub fn byte_level(vocabulary: &Path, merges: &Path) -> Result<Tokenizer> {
    let model = catch_panic(|| BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build());
    let model = model.unwrap_or_else(|| Err("a merge is malformed".into()));
    let mut tokenizer = Tokenizer::new(model.map_err(|cause| no_byte_pairs(vocabulary, merges, cause))?);
    let bytes = ByteLevel::new(false, false, true);
    tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
    Ok(tokenizer)
}

fn no_byte_pairs(vocabulary: &Path, merges: &Path, cause: impl std::fmt::Display) -> Error {
    let place = format!("{} and {}", vocabulary.display(), merges.display());
    Error::input(place, format!("they are not the files of a GPT-2 tokenizer: {cause}"), FETCH_AGAIN)
}
