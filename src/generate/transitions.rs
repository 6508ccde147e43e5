//! The constraint of a transition mask: a user's file of the tokens that may follow each token.

use std::path::Path;

use serde_json::{Map, Value};

use super::constraint::{AllowedTokens, Constraint};
use crate::adapter::value_heads::TransitionMask;
use crate::data::Tokenizer;
use crate::util::error::{Error, Result, excerpt};
use crate::util::text::{decode, read_decompressed};

const FORMAT_HELP: &str =
    "write an object that lists for a token those that may follow it, as in {\"a\": [\"b\", \"c\"]}";

/// After a token that the mask lists, only its successors may come. After any other token, all may.
impl Constraint for TransitionMask {
    fn restrict(&self, prompt: &[u32], reply: &[u32], allowed: &mut AllowedTokens) {
        if let Some(last_token) = reply.last().or(prompt.last())
            && let Some(successors) = self.get(last_token)
        {
            allowed.keep_only(successors.clone());
        }
    }
}

/// Reads a JSON object that maps the text of a token to a list of its successors, each given by its text or its id.
pub fn read_transitions(path: &Path, tokenizer: &Tokenizer, vocab_size: usize) -> Result<TransitionMask> {
    let text = decode(path, read_decompressed(path)?)?.text;
    let entries: Map<String, Value> =
        serde_json::from_str(&text).map_err(|cause| Error::input(path.display(), cause, FORMAT_HELP))?;

    let mut mask = TransitionMask::new();
    for (key, successors) in entries {
        let location = format!("{}, key {}", path.display(), excerpt(&key));
        let parse = |value: &Value| parse_token(value, tokenizer, vocab_size, &location);
        let Some(successors) = successors.as_array().filter(|successors| !successors.is_empty()) else {
            return Err(Error::input(&location, "it has no list with a token in it", FORMAT_HELP));
        };
        let successors = successors.iter().map(parse).collect::<Result<Vec<u32>>>()?;
        mask.entry(parse(&Value::String(key))?).or_default().extend(successors);
    }
    Ok(mask)
}

fn parse_token(value: &Value, tokenizer: &Tokenizer, vocab_size: usize, location: &str) -> Result<u32> {
    let token = match value {
        Value::String(text) => tokenizer.single_token_id(text),
        _ => value.as_u64().filter(|&id| id < vocab_size as u64).map(|id| id as u32),
    };
    token.ok_or_else(|| {
        let help = "write the text of a single token, with any space before it; in a list its id will do too";
        Error::input(location, format!("{value} is not one of the model's tokens"), help)
    })
}
