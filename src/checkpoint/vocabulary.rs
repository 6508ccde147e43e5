//! GPT-2's tokenizer from its two older files, for checkpoints that have no `tokenizer.json`.

use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer};

use super::FETCH_AGAIN;
use crate::error::{Error, Result};
use crate::panics::contained;

pub const END_OF_TEXT: &str = "<|endoftext|>";

pub fn byte_pairs(vocabulary: &Path, merges: &Path) -> Result<Tokenizer> {
    let damaged = |cause: &dyn std::fmt::Display| {
        let place = format!("{} and {}", vocabulary.display(), merges.display());
        Error::input(place, format!("they are not the files of a GPT-2 tokenizer: {cause}"), FETCH_AGAIN)
    };
    let model = contained(|| BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build());
    let mut tokenizer =
        Tokenizer::new(model.ok_or_else(|| damaged(&"a merge is malformed"))?.map_err(|cause| damaged(&cause))?);
    if tokenizer.token_to_id(END_OF_TEXT).is_none() {
        return Err(damaged(&format!("there is no {END_OF_TEXT}")));
    }
    let bytes = ByteLevel::new(false, false, true);
    tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
    tokenizer.add_special_tokens([AddedToken::from(END_OF_TEXT, true)]).map_err(|cause| damaged(&cause))?;
    Ok(tokenizer)
}
