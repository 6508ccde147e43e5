//! The models that can be timed. Only their sizes are real.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::util::error::Result;
use crate::util::files::write_json;

const END_TOKEN: &str = "<|endoftext|>";
/// Joins the turns as they are, so that a prompt has exactly the tokens of its text.
const CHAT_TEMPLATE: &str = "{% for message in messages %}{{ message.content }}\
    {% if message.role == 'assistant' %}<|endoftext|>{% endif %}{% endfor %}";
/// The tokenizer makes one token of each of these.
pub const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// The sizes of the model that a [`Benchmark`](crate::Benchmark) runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BenchShape {
    /// SmolLM2 with 135 million parameters.
    #[default]
    SmolLm2_135M,
    /// Qwen3 with 0.6 billion parameters.
    Qwen3_0_6B,
    /// Gemma 3 with 270 million parameters.
    Gemma3_270M,
    /// LFM2 with 350 million parameters.
    Lfm2_350M,
    /// The text model of Qwen3.5 with 0.8 billion parameters.
    Qwen3_5_0_8B,
    /// Llama 3 with 8 billion parameters.
    Llama3_8B,
    /// Two narrow layers, which even a software renderer runs in seconds.
    Tiny,
}

impl BenchShape {
    /// Returns the name that `--shape` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::SmolLm2_135M => "smollm2-135m",
            Self::Qwen3_0_6B => "qwen3-0.6b",
            Self::Gemma3_270M => "gemma3-270m",
            Self::Lfm2_350M => "lfm2-350m",
            Self::Qwen3_5_0_8B => "qwen3.5-0.8b",
            Self::Llama3_8B => "llama3-8b",
            Self::Tiny => "tiny",
        }
    }

    fn config_json(self) -> &'static str {
        match self {
            Self::SmolLm2_135M => include_str!("shapes/smollm2-135m.json"),
            Self::Qwen3_0_6B => include_str!("shapes/qwen3-0.6b.json"),
            Self::Gemma3_270M => include_str!("shapes/gemma3-270m.json"),
            Self::Lfm2_350M => include_str!("shapes/lfm2-350m.json"),
            Self::Qwen3_5_0_8B => include_str!("shapes/qwen3.5-0.8b.json"),
            Self::Llama3_8B => include_str!("shapes/llama3-8b.json"),
            Self::Tiny => include_str!("shapes/tiny.json"),
        }
    }

    /// Writes the model's config, and a tokenizer with one token for each letter, to `folder`.
    pub(super) fn write_model_files(self, folder: &Path) -> Result<()> {
        let config: Value = serde_json::from_str(self.config_json()).expect("the shapes are valid JSON");
        write_json(&folder.join("config.json"), &config)?;

        let letters = ALPHABET.iter().map(|&letter| char::from(letter).to_string());
        let tokens = ["<unk>".to_owned(), END_TOKEN.to_owned()].into_iter().chain(letters);
        let vocab: Map<String, Value> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
        let end_token = json!({
            "id": vocab[END_TOKEN], "content": END_TOKEN, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": [end_token],
            "decoder": { "type": "Fuse" },
            "model": { "type": "BPE", "unk_token": "<unk>", "vocab": vocab, "merges": [] },
        });
        write_json(&folder.join("tokenizer.json"), &tokenizer)?;
        let tokenizer_config = json!({ "eos_token": END_TOKEN, "chat_template": CHAT_TEMPLATE });
        write_json(&folder.join("tokenizer_config.json"), &tokenizer_config)
    }
}
