//! Finds a model's weight files, single or sharded, and lists the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::errors::DAMAGED_FILE_HELP;
use super::file_names::{SAFETENSORS_FILE, WEIGHT_FILES, has_extension, is_safe_file_name};
use super::lazy_tensor::LazyTensor;
use super::pytorch::TorchFile;
use super::reader;
use super::source::ModelSource;
use super::weights::Weights;
use crate::util::error::{Error, Result};
use crate::util::files::read_json;
use crate::util::monitor::Monitor;

/// The content of `model.safetensors.index.json` or `pytorch_model.bin.index.json`.
#[derive(Deserialize)]
struct Index {
    /// The shard file of each tensor.
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    /// Finds a model's weight files and checks their headers and lengths. No tensor is read yet.
    pub fn open(source: &ModelSource, monitor: &dyn Monitor) -> Result<Self> {
        if let Some(megatron) = source.megatron() {
            return Ok(megatron.weights.clone());
        }
        let path = find_weight_file(source, monitor)?;
        let tensors = if has_extension(&path, "json") {
            list_sharded_tensors(&path, source, monitor)?
        } else {
            list_tensors(&path)?
        };
        let mut weights = Self::new(&path, tensors);
        weights.remove_trlx_wrapping(monitor);
        Ok(weights)
    }

    /// Opens one file: a PyTorch file if its name ends in `.bin`, and a safetensors file otherwise.
    pub fn open_file(path: &Path) -> Result<Self> {
        Ok(Self::new(path, list_tensors(path)?))
    }

    /// Drops the heads of trlX's PPO, and the prefix under which trlX keeps the language model beside its heads.
    fn remove_trlx_wrapping(&mut self, monitor: &dyn Monitor) {
        let value_head = self.split_off("v_head.");
        let frozen_head = self.split_off("frozen_head.");
        if value_head.names().chain(frozen_head.names()).next().is_some() {
            monitor.note("The checkpoint has the value head of PPO, which plays no part in generation and is left out");
        }
        self.rename_all(|name| Some(name.strip_prefix("base_model.").unwrap_or(name).to_owned()));
    }
}

/// Returns the first of [`WEIGHT_FILES`] that the model has.
fn find_weight_file(source: &ModelSource, monitor: &dyn Monitor) -> Result<PathBuf> {
    for file in WEIGHT_FILES {
        if let Some(path) = source.optional_file(file, monitor)? {
            return Ok(path);
        }
    }
    let help = "download or copy the model again; to train from random weights, set `model.init = \"random\"`";
    Err(source.missing_file_error(SAFETENSORS_FILE, help))
}

fn list_tensors(path: &Path) -> Result<BTreeMap<String, LazyTensor>> {
    if has_extension(path, "bin") { Ok(TorchFile::open(path)?.tensors) } else { reader::list_tensors(path) }
}

/// Lists the tensors of every shard that the index names.
fn list_sharded_tensors(
    index_path: &Path,
    source: &ModelSource,
    monitor: &dyn Monitor,
) -> Result<BTreeMap<String, LazyTensor>> {
    let index: Index = read_json(index_path, DAMAGED_FILE_HELP)?;
    let index_name = index_path.file_name().unwrap_or_default().display();
    let missing_shard_help = format!("{index_name} lists it, so download or copy it again");
    let shards: BTreeSet<&String> = index.weight_map.values().collect();
    let mut tensors = BTreeMap::new();
    for shard in shards {
        if !is_safe_file_name(shard) {
            let problem = format!("the shard {shard:?} is not a plain file name");
            return Err(Error::input(index_path.display(), problem, "keep the shards beside the index"));
        }
        let shard_path = source.required_file(shard, &missing_shard_help, monitor)?;
        tensors.extend(list_tensors(&shard_path)?);
    }
    Ok(tensors)
}
