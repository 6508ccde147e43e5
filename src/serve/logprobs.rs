//! Log-probabilities in the two shapes of OpenAI's interface.

use serde_json::{Map, Value, json};

use crate::data::Tokenizer;
use crate::generate::{ScoredToken, TokenLogProbs};

/// Returns the `logprobs` of a choice of `/v1/chat/completions`.
pub fn for_chat(log_probs: &[TokenLogProbs], tokenizer: &Tokenizer) -> Value {
    let entry = |&ScoredToken { token, score }: &ScoredToken| json!({ "token": tokenizer.token_text(token), "logprob": score, "bytes": tokenizer.token_bytes(token) });
    let mut content = Vec::new();
    for TokenLogProbs { chosen, top } in log_probs {
        let mut position = entry(chosen);
        position["top_logprobs"] = top.iter().map(entry).collect();
        content.push(position);
    }
    json!({ "content": content, "refusal": null })
}

/// Returns the `logprobs` of a choice of `/v1/completions`, whose first token begins at the character `text_offset`.
pub fn for_text(log_probs: &[TokenLogProbs], mut text_offset: usize, tokenizer: &Tokenizer) -> Value {
    let mut tokens = Vec::new();
    let mut text_offsets = Vec::new();
    let mut top_logprobs = Vec::new();
    for TokenLogProbs { chosen, top } in log_probs {
        tokens.push(tokenizer.token_text(chosen.token));
        text_offsets.push(text_offset);
        // A character counts for the token that has its first byte.
        text_offset += tokenizer.token_bytes(chosen.token).iter().filter(|&byte| byte >> 6 != 0b10).count();
        // Parts of characters all have the same text, under which the likeliest stands.
        let mut by_text = Map::new();
        for alternative in top {
            by_text.entry(tokenizer.token_text(alternative.token)).or_insert(alternative.score.into());
        }
        top_logprobs.push(by_text);
    }
    let token_logprobs: Vec<f32> = log_probs.iter().map(|position| position.chosen.score).collect();
    json!({ "tokens": tokens, "token_logprobs": token_logprobs, "top_logprobs": top_logprobs, "text_offset": text_offsets })
}
