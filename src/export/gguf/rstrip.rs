//! Added tokens that take in the whitespace after them, as those of Phi-3 and Phi-4 do.
//!
//! GGUF has no key for that. llama.cpp goes by the model's name: if it contains `phi3`, then nearly all added tokens
//! strip, and otherwise none does.

use tokenizers::tokenizer::AddedToken;

/// These never strip.
const EXEMPT_TOKENS: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];
/// llama.cpp fails to load a model whose tokens strip unless it has all of these.
pub const REQUIRED_TOKENS: [&str; 4] = ["<unk>", "<s>", "</s>", "<|endoftext|>"];
/// The parts of a name for which llama.cpp changes how it tokenises.
const MEANINGFUL_NAMES: [&str; 3] = ["phi3", "phi-3", "modern-bert"];

/// Returns whether llama.cpp must strip, or else the first of the `tokens` that it cannot treat as the tokenizer does.
pub fn must_strip<'a>(tokens: &[&'a AddedToken]) -> Result<bool, &'a AddedToken> {
    let strips = tokens.iter().any(|token| token.rstrip);
    for &token in tokens {
        let strips_in_llama_cpp = strips && !EXEMPT_TOKENS.contains(&token.content.as_str());
        if token.lstrip || token.single_word || token.rstrip != strips_in_llama_cpp {
            return Err(token);
        }
    }
    Ok(strips)
}

/// Returns a name like `name` under which llama.cpp strips only if it must.
pub fn model_name(name: &str, must_strip: bool) -> String {
    let mut name = name.to_owned();
    for part in MEANINGFUL_NAMES {
        while let Some(start) = name.to_ascii_lowercase().find(part) {
            name.insert(start + part.len() - 1, ' ');
        }
    }
    if must_strip { format!("{name} (phi3)") } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_says_phi3_only_if_the_tokens_strip() {
        assert_eq!(model_name("DelPhi3-helper", false), "DelPhi 3-helper");
        assert_eq!(model_name("support", true), "support (phi3)");
    }

    #[test]
    fn tokens_may_strip_only_as_those_of_phi3_do() {
        let token = |content: &str, rstrip| AddedToken::from(content, true).rstrip(rstrip);
        assert_eq!(must_strip(&[&token("<|end|>", false)]), Ok(false));
        assert_eq!(must_strip(&[&token("<|end|>", true), &token("<s>", false)]), Ok(true));
        assert!(must_strip(&[&token("<|end|>", true), &token("<|user|>", false)]).is_err());
    }
}
