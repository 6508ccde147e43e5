//! A user's file of the tokens that may follow each token.

use std::path::Path;

use serde_json::{Map, Value};

use crate::adapter::value_heads::TransitionMask;
use crate::data::Tokenizer;
use crate::util::error::{Error, Result, excerpt};
use crate::util::text::{decode, read_decompressed};

pub fn read_transitions(path: &Path, tokenizer: &Tokenizer, vocabulary: usize) -> Result<TransitionMask> {
    const SHAPE: &str =
        "write an object that lists for a token those that may follow it, as in {\"a\": [\"b\", \"c\"]}";
    let (text, _) = decode(path, read_decompressed(path)?)?;
    let listed: Map<String, Value> =
        serde_json::from_str(&text).map_err(|cause| Error::input(path.display(), cause, SHAPE))?;
    let mut transitions = TransitionMask::new();
    for (key, followers) in listed {
        let place = format!("{}, key {}", path.display(), excerpt(&key));
        let token = |value: &Value| {
            let by_id = value.as_u64().filter(|&id| id < vocabulary as u64).map(|id| id as u32);
            by_id.or_else(|| tokenizer.single_token_id(value.as_str()?)).ok_or_else(|| {
                let remedy = "write the text of a single token, with any space before it; in a list its id will do too";
                Error::input(&place, format!("{value} is not one of the model's tokens"), remedy)
            })
        };
        let followers = followers.as_array().filter(|followers| !followers.is_empty());
        let followers = followers.ok_or_else(|| Error::input(&place, "it has no list with a token in it", SHAPE))?;
        let followers = followers.iter().map(token).collect::<Result<Vec<_>>>()?;
        transitions.entry(token(&key.into())?).or_default().extend(followers);
    }
    Ok(transitions)
}
