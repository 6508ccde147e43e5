//! Finds the tokenizer of a Megatron checkpoint.

use std::path::{Path, PathBuf};

use tokenizers::Tokenizer;

use super::layout::ShardLayout;
use super::yaml::NemoYaml;
use crate::checkpoint::hub::Repository;
use crate::checkpoint::tokenizer_file::{END_OF_TEXT, read_gpt2_bpe, read_tokenizer_json};
use crate::util::error::{Error, Result};
use crate::util::files::list_dir;
use crate::util::monitor::Monitor;

/// The repository from which GPT-2's tokenizer is downloaded, if a checkpoint only names it.
const GPT2_REPO_ID: &str = "openai-community/gpt2";

/// The values of `tokenizer.type` that mean GPT-2's tokenizer.
const GPT2_TOKENIZER_TYPES: [&str; 3] = ["GPT2BPETokenizer", "gpt2", "megatron-gpt-345m"];

const HELP: &str = "put the model's tokenizer.json, or its vocab.json and merges.txt, beside its YAML file";

/// Reads the tokenizer files that come with the checkpoint, or else GPT-2's own if that is what the YAML asks for.
pub fn find_tokenizer(layout: &ShardLayout, yaml: &NemoYaml, monitor: &dyn Monitor) -> Result<Tokenizer> {
    if let Some(path) = find_by_suffix(layout, "tokenizer.json") {
        return read_gpt2_like_json(&path);
    }
    let vocab_name = configured_file_name(yaml, "tokenizer.vocab_file");
    let merges_name = configured_file_name(yaml, "tokenizer.merge_file");
    if let Some(vocab_path) = find_configured_file(layout, vocab_name, "vocab.json")
        && let Some(merges_path) = find_configured_file(layout, merges_name, "merges.txt")
    {
        return read_gpt2_bpe(&vocab_path, &merges_path);
    }

    let tokenizer_type = yaml.text("tokenizer.type").unwrap_or_default();
    if !GPT2_TOKENIZER_TYPES.contains(&tokenizer_type) {
        let problem = format!("the files of the tokenizer {tokenizer_type:?} are not here");
        return Err(yaml.key_error("tokenizer.type", problem, HELP));
    }
    if let Some(name) = vocab_name
        && !name.contains("gpt2")
    {
        monitor.warning(&format!(
            "the vocabulary {name:?} is not here, so that of {GPT2_REPO_ID} is used; if it is another, {HELP}"
        ));
    }
    let repository = Repository::parse(GPT2_REPO_ID).expect("the name is valid");
    match repository.fetch("tokenizer.json", monitor)? {
        Some(path) => read_gpt2_like_json(&path),
        None => Err(Error::input(GPT2_REPO_ID, "it has no tokenizer.json", HELP)),
    }
}

/// Reads a `tokenizer.json` that must have GPT-2's end token.
fn read_gpt2_like_json(path: &Path) -> Result<Tokenizer> {
    let tokenizer = read_tokenizer_json(path)?;
    if tokenizer.token_to_id(END_OF_TEXT).is_none() {
        let problem = format!("it has no {END_OF_TEXT}, so it is no tokenizer of GPT-2's kind");
        return Err(Error::input(path.display(), problem, HELP));
    }
    Ok(tokenizer)
}

/// Returns the last part of a path in the YAML. The rest is of no use, as it is from the machine that trained the
/// model.
fn configured_file_name<'a>(yaml: &'a NemoYaml, key: &str) -> Option<&'a str> {
    yaml.text(key)?.rsplit(['/', ':']).next()
}

/// Finds a file by the name that the YAML gives it, or else by its usual name.
fn find_configured_file(layout: &ShardLayout, configured_name: Option<&str>, usual_name: &str) -> Option<PathBuf> {
    if let Some(name) = configured_name
        && !name.is_empty()
        && let Some(path) = find_by_suffix(layout, name)
    {
        return Some(path);
    }
    find_by_suffix(layout, usual_name)
}

/// Finds a file beside the shards whose name ends with `suffix`. A `.nemo` archive prefixes its files with a hash.
fn find_by_suffix(layout: &ShardLayout, suffix: &str) -> Option<PathBuf> {
    for dir in layout.config_dirs() {
        if let Some(name) = list_dir(&dir.path).iter().find(|name| name.ends_with(suffix)) {
            return Some(dir.path.join(name));
        }
    }
    None
}
