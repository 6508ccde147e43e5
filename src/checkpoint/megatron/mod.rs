//! The checkpoints of NeMo's Megatron GPT, presented as a GPT-2 in the Hugging Face layout.

mod archive;
mod layout;
mod merge;
mod shards;
mod yaml;

use std::path::{Path, PathBuf};

use layout::Layout;
use serde_json::json;
use shards::Shards;
use tempfile::TempDir;
use tokenizers::Tokenizer;
use yaml::Yaml;

use super::hub::Repository;
use super::vocabulary::{self, END_OF_TEXT, byte_pairs};
use super::{FETCH_AGAIN, Weights};
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, write_atomically, write_json};
use crate::util::monitor::Monitor;

/// Where GPT-2's tokenizer comes from, if a checkpoint only names it.
const GPT2: &str = "openai-community/gpt2";

pub struct Megatron {
    pub weights: Weights,
    /// The config and the tokenizer that such a GPT-2 would have.
    pub small_files: TempDir,
}

fn scratch() -> Result<TempDir> {
    TempDir::with_prefix("temper-").map_err(|cause| Error::writing(&std::env::temp_dir(), &cause))
}

impl Megatron {
    /// `None` if `path` is no such checkpoint.
    pub fn open(path: &Path, monitor: &dyn Monitor) -> Result<Option<Self>> {
        let Some(layout) = Layout::find(path, monitor)? else { return Ok(None) };
        let yaml = Yaml::find(&layout)?;
        let (sizes, tokenizer) = (yaml.sizes()?, tokenizer(&layout, &yaml, monitor)?);
        let vocabulary = tokenizer.get_vocab_size(true);
        let weights = merge::as_gpt2(Shards::open(&layout, sizes.layers)?, &sizes, vocabulary)?;
        let end = tokenizer.token_to_id(END_OF_TEXT);
        let config = json!({
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": vocabulary,
            "n_positions": sizes.positions,
            "n_embd": sizes.hidden,
            "n_inner": sizes.intermediate,
            "n_layer": sizes.layers,
            "n_head": sizes.heads,
            "activation_function": if sizes.approximates_gelu { "gelu_new" } else { "gelu" },
            "layer_norm_epsilon": sizes.epsilon,
            "tie_word_embeddings": sizes.is_tied,
            "bos_token_id": end,
            "eos_token_id": end,
        });
        let tokens =
            json!({ "tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT });
        let small_files = scratch()?;
        let file = |name: &str| small_files.path().join(name);
        write_json(&file("config.json"), &config)?;
        write_json(&file("tokenizer_config.json"), &tokens)?;
        let text = tokenizer.to_string(false).map_err(|cause| Error::input(path.display(), cause, FETCH_AGAIN))?;
        write_atomically(&file("tokenizer.json"), text.as_bytes())?;
        Ok(Some(Self { weights, small_files }))
    }
}

/// From the files that come with the checkpoint, or else GPT-2's own if that is what the YAML asks for.
fn tokenizer(layout: &Layout, yaml: &Yaml, monitor: &dyn Monitor) -> Result<Tokenizer> {
    const REMEDY: &str = "put the model's tokenizer.json, or its vocab.json and merges.txt, beside its YAML file";
    let parse = |path: PathBuf| {
        let tokenizer = vocabulary::read(&path)?;
        let problem = format!("it has no {END_OF_TEXT}, so it is no tokenizer of GPT-2's kind");
        tokenizer.token_to_id(END_OF_TEXT).ok_or_else(|| Error::input(path.display(), problem, REMEDY))?;
        Ok(tokenizer)
    };
    let beside = |end: &str| {
        let within = |[folder, _]: [PathBuf; 2]| {
            list_dir(&folder).iter().find(|name| name.ends_with(end)).map(|name| folder.join(name))
        };
        layout.surroundings().into_iter().find_map(within)
    };
    // The YAML's paths are those of the machine that trained the model, so only their last parts are of use.
    let named = |key| yaml.text(key).map(|path| path.rsplit(['/', ':']).next().unwrap_or_default().to_owned());
    let [vocabulary, merges] =
        [("tokenizer.vocab_file", "vocab.json"), ("tokenizer.merge_file", "merges.txt")].map(|(key, usual)| {
            named(key).filter(|name| !name.is_empty()).and_then(|name| beside(&name)).or_else(|| beside(usual))
        });
    if let Some(path) = beside("tokenizer.json") {
        return parse(path);
    }
    if let Some((vocabulary, merges)) = vocabulary.zip(merges) {
        return byte_pairs(&vocabulary, &merges);
    }
    let kind = yaml.text("tokenizer.type").unwrap_or_default();
    if !["GPT2BPETokenizer", "gpt2", "megatron-gpt-345m"].contains(&&kind[..]) {
        return Err(yaml.fault("tokenizer.type", format!("the files of the tokenizer {kind:?} are not here"), REMEDY));
    }
    if let Some(name) = named("tokenizer.vocab_file").filter(|name| !name.contains("gpt2")) {
        monitor.warning(&format!(
            "the vocabulary {name:?} is not here, so that of {GPT2} is used; if it is another, {REMEDY}"
        ));
    }
    let fetched = Repository::named(GPT2).map(|hub| hub.fetch("tokenizer.json", monitor)).transpose()?.flatten();
    parse(fetched.ok_or_else(|| Error::input(GPT2, "it has no tokenizer.json", REMEDY))?)
}
