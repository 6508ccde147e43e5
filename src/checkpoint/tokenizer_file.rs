//! Parses `tokenizer.json`, or the older `vocab.json` and `merges.txt`, into a `tokenizers::Tokenizer`.

use std::fmt::Display;
use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer};

use super::errors::DAMAGED_FILE_HELP;
use crate::util::error::{Error, Result};
use crate::util::files::read_text;
use crate::util::panics::catch_panic;

/// GPT-2's only special token.
pub const END_OF_TEXT: &str = "<|endoftext|>";

/// Reads a `tokenizer.json`, and turns its padding and truncation off.
pub fn read_tokenizer_json(path: &Path) -> Result<Tokenizer> {
    let damaged_error = |cause: &dyn Display| Error::input(path.display(), cause, DAMAGED_FILE_HELP);
    let text = read_text(path)?;
    let Some(parsed) = catch_panic(|| text.parse::<Tokenizer>()) else {
        return Err(damaged_error(&"it describes no tokenizer"));
    };
    let mut tokenizer = parsed.map_err(|cause| damaged_error(&cause))?;
    // Some files were saved with these on, and would silently cut or pad a prompt.
    tokenizer.with_padding(None).with_truncation(None).map_err(|cause| damaged_error(&cause))?;
    Ok(tokenizer)
}

/// Reads a byte-level BPE from a `vocab.json` and a `merges.txt`. It splits text as GPT-2 does, and has no added
/// tokens.
pub fn read_byte_level_bpe(vocab_path: &Path, merges_path: &Path) -> Result<Tokenizer> {
    let build = || BPE::from_file(&vocab_path.to_string_lossy(), &merges_path.to_string_lossy()).build();
    let model = catch_panic(build).unwrap_or_else(|| Err("a merge is malformed".into()));
    let model = model.map_err(|cause| bpe_files_error(vocab_path, merges_path, cause))?;
    let byte_level = ByteLevel::default().add_prefix_space(false).trim_offsets(false).use_regex(true);
    let mut tokenizer = Tokenizer::new(model);
    tokenizer.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
    Ok(tokenizer)
}

/// Reads GPT-2's tokenizer, with its special token, from a `vocab.json` and a `merges.txt`.
pub fn read_gpt2_bpe(vocab_path: &Path, merges_path: &Path) -> Result<Tokenizer> {
    let mut tokenizer = read_byte_level_bpe(vocab_path, merges_path)?;
    if tokenizer.token_to_id(END_OF_TEXT).is_none() {
        return Err(bpe_files_error(vocab_path, merges_path, format!("there is no {END_OF_TEXT}")));
    }
    tokenizer
        .add_special_tokens([AddedToken::from(END_OF_TEXT, true)])
        .map_err(|cause| bpe_files_error(vocab_path, merges_path, cause))?;
    Ok(tokenizer)
}

fn bpe_files_error(vocab_path: &Path, merges_path: &Path, cause: impl Display) -> Error {
    let location = format!("{} and {}", vocab_path.display(), merges_path.display());
    Error::input(location, format!("they are not the files of a GPT-2 tokenizer: {cause}"), DAMAGED_FILE_HELP)
}
