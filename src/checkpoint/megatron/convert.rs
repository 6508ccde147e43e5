//! Converts a Megatron checkpoint into the weights, config and tokenizer files of a Hugging Face GPT-2.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::Tokenizer;

use super::archive::create_temp_dir;
use super::gpt_config::GptConfig;
use super::layout::ShardLayout;
use super::merge::merge_as_gpt2;
use super::shards::Shards;
use super::tokenizer::find_tokenizer;
use super::yaml::NemoYaml;
use crate::checkpoint::errors::DAMAGED_FILE_HELP;
use crate::checkpoint::tokenizer_file::END_OF_TEXT;
use crate::checkpoint::weights::Weights;
use crate::util::error::{Error, Result};
use crate::util::files::{write_atomically, write_json};
use crate::util::monitor::Monitor;

pub struct MegatronCheckpoint {
    pub weights: Weights,
    /// Holds the `config.json`, `tokenizer.json` and `tokenizer_config.json` that the equivalent GPT-2 would have.
    pub config_dir: TempDir,
}

impl MegatronCheckpoint {
    /// Opens the checkpoint at `path`, or returns `None` if there is no Megatron checkpoint.
    pub fn open(path: &Path, monitor: &dyn Monitor) -> Result<Option<Self>> {
        let Some(layout) = ShardLayout::find(path, monitor)? else { return Ok(None) };
        let yaml = NemoYaml::find(&layout)?;
        let config = GptConfig::from_yaml(&yaml)?;
        let tokenizer = find_tokenizer(&layout, &yaml, monitor)?;
        let shards = Shards::open(&layout, config.num_layers)?;
        let weights = merge_as_gpt2(shards, &config, tokenizer.get_vocab_size(true))?;

        let config_dir = create_temp_dir()?;
        let dir = config_dir.path();
        write_json(&dir.join("config.json"), &gpt2_config_json(&config, &tokenizer))?;
        let tokenizer_config =
            json!({ "tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT });
        write_json(&dir.join("tokenizer_config.json"), &tokenizer_config)?;
        let tokenizer_json =
            tokenizer.to_string(false).map_err(|cause| Error::input(path.display(), cause, DAMAGED_FILE_HELP))?;
        write_atomically(&dir.join("tokenizer.json"), tokenizer_json.as_bytes())?;
        Ok(Some(Self { weights, config_dir }))
    }
}

fn gpt2_config_json(config: &GptConfig, tokenizer: &Tokenizer) -> Value {
    let end_of_text_id = tokenizer.token_to_id(END_OF_TEXT);
    json!({
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": tokenizer.get_vocab_size(true),
        "n_positions": config.max_position_embeddings,
        "n_embd": config.hidden_size,
        "n_inner": config.ffn_hidden_size,
        "n_layer": config.num_layers,
        "n_head": config.num_attention_heads,
        "activation_function": if config.approximate_gelu { "gelu_new" } else { "gelu" },
        "layer_norm_epsilon": config.layernorm_epsilon,
        "tie_word_embeddings": config.tie_word_embeddings,
        "bos_token_id": end_of_text_id,
        "eos_token_id": end_of_text_id,
    })
}
