//! Recognises how a `tokenizer.json` splits text into words.
//!
//! A GGUF file cannot hold that rule. It names one of llama.cpp's, so the tokenizer's must be exactly one of those.

use serde_json::Value;

const GPT2_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_PATTERN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O_PATTERN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The pattern that the pre-tokenizer `Digits` stands for.
const DIGIT_PATTERN: &str = r"\p{N}";
/// The start of DeepSeek's pattern for words, which goes on to list every letter that has a case.
const DEEPSEEK_WORDS: &str = r"\s?[A-Za-zµÀ-ÖØ-öø-ƺ";

/// Returns llama.cpp's name for the rule of a byte-level BPE tokenizer, or `None` if it has no such rule.
///
/// The name also decides `ignore_merges`: whether a word that is in the vocabulary is taken whole.
pub fn byte_level_rule(tokenizer: &Value) -> Option<&'static str> {
    let ignore_merges = tokenizer["model"]["ignore_merges"] == true;
    match (&split_patterns(&tokenizer["pre_tokenizer"])?[..], ignore_merges) {
        ([GPT2_PATTERN], false) => Some("gpt-2"),
        ([DIGIT_PATTERN, GPT2_PATTERN], false) => Some("smollm"),
        ([LLAMA3_PATTERN], true) => Some("llama-bpe"),
        ([LLAMA3_PATTERN], false) => Some("dbrx"),
        ([QWEN2_PATTERN], false) => Some("qwen2"),
        ([QWEN3_5_PATTERN], false) => Some("qwen35"),
        ([TEKKEN_PATTERN], true) => Some("tekken"),
        ([GPT4O_PATTERN], false) => Some("gpt-4o"),
        (["[\r\n]", words, _, r"\s+$", _, DIGIT_PATTERN], false) if words.starts_with(DEEPSEEK_WORDS) => {
            Some("deepseek-llm")
        }
        _ => None,
    }
}

/// Returns the parts of a normalizer or a pre-tokenizer, in the order in which they are applied.
pub fn steps(component: &Value) -> Vec<&Value> {
    match component["normalizers"].as_array().or(component["pretokenizers"].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if component.is_null() => Vec::new(),
        None => vec![component],
    }
}

/// Returns the patterns by which a pre-tokenizer splits, if it does nothing else before it maps bytes to characters.
fn split_patterns(pre_tokenizer: &Value) -> Option<Vec<&str>> {
    let steps = steps(pre_tokenizer);
    let (byte_level, splits) = steps.split_last()?;
    if byte_level["type"] != "ByteLevel" || byte_level["add_prefix_space"] == true {
        return None;
    }
    let mut patterns = Vec::new();
    for split in splits {
        // To remove what a pattern does not match is to split by it, since these patterns match all text.
        let keeps_matches = split["behavior"] == if split["invert"] == true { "Removed" } else { "Isolated" };
        patterns.push(match split["type"].as_str()? {
            "Digits" if split["individual_digits"] == true => DIGIT_PATTERN,
            "Split" if keeps_matches => split["pattern"]["Regex"].as_str()?,
            _ => return None,
        });
    }
    if byte_level["use_regex"] != false {
        patterns.push(GPT2_PATTERN);
    }
    Some(patterns)
}
