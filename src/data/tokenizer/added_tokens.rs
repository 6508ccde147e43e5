//! Applies the added tokens, and the start and end tokens, of `tokenizer_config.json` to a tokenizer.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, PostProcessorWrapper, Result, Tokenizer};

use super::tokenizer_config::{TokenKind, TokenizerConfig, parse_token};

/// Adds the tokens whose ids the files give, in the order of those ids, and then the special tokens that are still
/// missing. `legacy_added_tokens` is the content of `added_tokens.json`.
pub fn add_tokens(
    tokenizer: &mut Tokenizer,
    config: &TokenizerConfig,
    legacy_added_tokens: BTreeMap<String, u32>,
) -> Result<()> {
    let special_tokens = config.special_tokens();

    // Where several files define one id, the config wins over tokenizer.json, and that over added_tokens.json.
    let mut tokens_by_id = BTreeMap::new();
    for (content, id) in legacy_added_tokens {
        let is_special = special_tokens.iter().any(|token| token.content == content);
        tokens_by_id.insert(id, AddedToken::from(content, is_special));
    }
    tokens_by_id.extend(tokenizer.get_added_tokens_decoder());
    if let Some(Value::Object(added_tokens_decoder)) = config.get("added_tokens_decoder") {
        for (id, entry) in added_tokens_decoder {
            let token =
                parse_token(entry, TokenKind::Ordinary).ok_or_else(|| format!("added token {id} has no `content`"))?;
            let id = id.parse().map_err(|_| format!("{id:?} in `added_tokens_decoder` is no id"))?;
            tokens_by_id.insert(id, token);
        }
    }

    let mut tokens: Vec<AddedToken> = tokens_by_id.into_values().collect();
    for named in config.named_tokens() {
        if let Some(token) = tokens.iter_mut().find(|token| token.content == named.token.content) {
            token.special = true;
        }
    }
    for special_token in special_tokens {
        if !tokens.iter().any(|token| token.content == special_token.content) {
            tokens.push(special_token);
        }
    }
    tokenizer.add_tokens(tokens)?;
    Ok(())
}

/// Sets the post-processor that `add_bos_token` and `add_eos_token` ask for.
pub fn set_bos_eos_post_processor(tokenizer: &mut Tokenizer, config: &TokenizerConfig) -> Result<()> {
    let mut single = Vec::new();
    let mut special_tokens = Map::new();
    let mut push_if_requested = |pieces: &mut Vec<Value>, name: &str| {
        if config.flag(&format!("add_{name}")) == Some(true)
            && let Some(token) = config.get(name).and_then(|entry| parse_token(entry, TokenKind::Special))
            && let Some(id) = tokenizer.token_to_id(&token.content)
        {
            pieces.push(json!({ "SpecialToken": { "id": name, "type_id": 0 } }));
            special_tokens.insert(name.to_owned(), json!({ "id": name, "ids": [id], "tokens": [token.content] }));
        }
    };
    push_if_requested(&mut single, "bos_token");
    single.push(json!({ "Sequence": { "id": "A", "type_id": 0 } }));
    push_if_requested(&mut single, "eos_token");

    let mut pair = single.clone();
    pair.push(json!({ "Sequence": { "id": "B", "type_id": 1 } }));
    let processor: PostProcessorWrapper = serde_json::from_value(
        json!({ "type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special_tokens }),
    )?;
    tokenizer.with_post_processor(Some(processor));
    Ok(())
}
