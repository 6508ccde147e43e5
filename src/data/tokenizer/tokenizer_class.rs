//! What the tokenizer classes of `transformers` add to the files: default tokens, pre-tokenizers and leading spaces.

use serde_json::{Value, json};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Result, SplitDelimiterBehavior, Tokenizer,
};

use super::tokenizer_config::TokenizerConfig;
use crate::checkpoint::tokenizer_file::END_OF_TEXT;

/// The pattern with which Qwen2's tokenizer splits text into words.
const QWEN2_PRETOKENIZE_REGEX: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The tokenizer classes that have defaults or switches of their own.
#[derive(Clone, Copy, PartialEq)]
pub enum TokenizerClass {
    Gpt2,
    GptNeox,
    Qwen2,
    Llama,
    /// Any class that takes `tokenizer.json` as it is.
    Generic,
}

impl TokenizerClass {
    /// Returns the class that `AutoTokenizer` chooses for a model of this `model_type`.
    pub fn detect(config: &TokenizerConfig, model_type: &str, has_tokenizer_json: bool) -> Self {
        let class_name =
            config.get("tokenizer_class").and_then(Value::as_str).map(|name| name.trim_end_matches("Fast"));
        match (model_type, class_name) {
            ("mistral" | "mixtral" | "granitemoe", _) if has_tokenizer_json => Self::Generic,
            ("qwen2", _) | ("qwen3" | "qwen2_moe" | "qwen3_moe", None) | (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            ("gpt_neox" | "olmoe", None) | (_, Some("GPTNeoXTokenizer")) => Self::GptNeox,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            ("gpt2", None) | (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (_, None) if !has_tokenizer_json => Self::Gpt2,
            _ => Self::Generic,
        }
    }

    /// Returns whether the class is a byte-level BPE, which can be built from `vocab.json` and `merges.txt`.
    pub fn is_byte_level_bpe(self) -> bool {
        matches!(self, Self::Gpt2 | Self::GptNeox | Self::Qwen2)
    }

    /// Returns the text of the special token with this `name`, for a config that does not give one.
    pub fn default_token(self, name: &str) -> Option<&'static str> {
        match (self, name) {
            (Self::Gpt2 | Self::GptNeox, "bos_token" | "eos_token" | "unk_token") => Some(END_OF_TEXT),
            (Self::GptNeox, "pad_token") => Some("<|padding|>"),
            (Self::Qwen2, "eos_token" | "unk_token" | "pad_token") => Some(END_OF_TEXT),
            (Self::Llama, "bos_token") => Some("<s>"),
            (Self::Llama, "eos_token") => Some("</s>"),
            (Self::Llama, "unk_token") => Some("<unk>"),
            _ => None,
        }
    }

    /// Sets the normalizer and pre-tokenizer of a tokenizer that was built as GPT-2's from `vocab.json` and
    /// `merges.txt`. Those files do not say how text is split, so the class must.
    pub fn set_text_splitting(self, tokenizer: &mut Tokenizer) -> Result<()> {
        if self != Self::Gpt2 {
            tokenizer.with_normalizer(Some(NFC))?;
        }
        if self == Self::Qwen2 {
            let pattern = SplitPattern::Regex(QWEN2_PRETOKENIZE_REGEX.to_owned());
            let split = Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?;
            let byte_level = ByteLevel::default().use_regex(false);
            tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![split.into(), byte_level.into()])));
        }
        Ok(())
    }

    /// Applies `add_prefix_space`, and Llama's `legacy`, if the class has them.
    pub fn set_leading_space(self, tokenizer: &mut Tokenizer, config: &TokenizerConfig) -> Result<()> {
        let is_sentencepiece = matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback);
        if self == Self::Llama && is_sentencepiece {
            return set_metaspace(tokenizer, config);
        }
        if self.is_byte_level_bpe()
            && let Some(mut pre_tokenizer) = tokenizer.get_pre_tokenizer().cloned()
        {
            set_add_prefix_space(&mut pre_tokenizer, config.flag("add_prefix_space") == Some(true));
            tokenizer.with_pre_tokenizer(Some(pre_tokenizer));
        }
        Ok(())
    }
}

fn set_add_prefix_space(pre_tokenizer: &mut PreTokenizerWrapper, add_prefix_space: bool) {
    match pre_tokenizer {
        PreTokenizerWrapper::ByteLevel(byte_level) => byte_level.add_prefix_space = add_prefix_space,
        PreTokenizerWrapper::Sequence(steps) => {
            for step in steps.as_mut() {
                set_add_prefix_space(step, add_prefix_space);
            }
        }
        _ => {}
    }
}

/// Replaces the normalizer, pre-tokenizer and decoder by those that `LlamaTokenizer` builds.
fn set_metaspace(tokenizer: &mut Tokenizer, config: &TokenizerConfig) -> Result<()> {
    let prepend_scheme = if config.flag("add_prefix_space") == Some(false) {
        PrependScheme::Never
    } else if config.flag("legacy") == Some(true) {
        PrependScheme::Always
    } else {
        PrependScheme::First
    };
    let num_stripped_spaces = usize::from(prepend_scheme != PrependScheme::Never);
    let decoder: DecoderWrapper = serde_json::from_value(json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": num_stripped_spaces, "stop": 0 },
    ] }))?;
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', prepend_scheme, false))).with_decoder(Some(decoder));
    Ok(())
}
