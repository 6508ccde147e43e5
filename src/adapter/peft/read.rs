//! Reads a LoRA that PEFT saved.

use std::collections::BTreeMap;
use std::path::Path;

use super::config::{CONFIG_FILE, MERGE_HELP, PeftConfig, SAVE_AGAIN_HELP};
use super::sidecar::read_sidecar_files;
use super::tensor_names::{PREFIX, TENSORS_FILE, lora_a_name, lora_b_name};
use crate::adapter::{Adapter, AdapterKind, BaseModel, Lora};
use crate::checkpoint::{Weights, text_tower_name};
use crate::util::error::{Error, Result};

/// The file of the tensors in older versions of PEFT.
const PYTORCH_TENSORS_FILE: &str = "adapter_model.bin";

/// Reads the LoRA in `folder`.
///
/// PEFT allows each module its own rank and scaling, and Temper has one of each. So factors of a lower rank are padded
/// with zeros, and each module's own scaling goes into its `B`.
pub fn read(folder: &Path) -> Result<Adapter> {
    let config = PeftConfig::read(&folder.join(CONFIG_FILE))?;
    let weights = open_tensors(folder)?;

    let mut ranks = BTreeMap::new();
    let mut embedding_copies = BTreeMap::new();
    for name in weights.names() {
        if text_tower_name(name.strip_prefix(PREFIX).unwrap_or(name)).is_none() {
            // PEFT's short names match a vision tower's modules too. Training on text leaves their `B` at zero.
            if !name.contains(".lora_A.")
                && weights.read(name, weights.shape(name))?.to_f32().iter().any(|&value| value != 0.0)
            {
                return Err(weights.tensor_error(name, "it was trained, and is no part of the text model", MERGE_HELP));
            }
            continue;
        }
        if let Some(model_name) = embedding_copy_name(name, weights.shape(name)) {
            embedding_copies.insert(name_in_text_tower(model_name), weights.read(name, weights.shape(name))?);
            continue;
        }
        let Some(module) = module_of_factor(name) else {
            return Err(weights.tensor_error(name, "it is no LoRA factor of a block's matrix", MERGE_HELP));
        };
        let Some(rank) = rank_of(module, &weights) else {
            return Err(weights.tensor_error(name, "its other factor is missing or does not fit it", SAVE_AGAIN_HELP));
        };
        ranks.insert(module, rank);
    }

    let lora = Lora { rank: ranks.values().copied().max().unwrap_or(config.r), alpha: config.lora_alpha };
    let common_scaling = lora.alpha / lora.rank as f64;
    let mut tensors = BTreeMap::new();
    for (module, module_rank) in ranks {
        let read = |name: String| weights.read(&name, weights.shape(&name));
        let a = read(lora_a_name(module))?; // [module_rank, in_features]
        let b = read(lora_b_name(module))?; // [out_features, module_rank]
        let rescale = (config.scaling(module, module_rank)? / common_scaling) as f32;

        let mut padded_a = a.to_f32(); // [lora.rank, in_features]
        padded_a.resize(lora.rank * a.columns, 0.0);
        let mut padded_b = Vec::new(); // [out_features, lora.rank]
        for row in b.to_f32().chunks(module_rank) {
            padded_b.extend(row.iter().map(|value| value * rescale));
            padded_b.resize(padded_b.len() + lora.rank - module_rank, 0.0);
        }
        let module = name_in_text_tower(module);
        tensors.insert(format!("{module}.lora_A"), padded_a);
        tensors.insert(format!("{module}.lora_B"), padded_b);
    }
    if !(lora.alpha as f32).is_normal() {
        return Err(Error::input(config.path.display(), "`lora_alpha` is 0 or out of range", SAVE_AGAIN_HELP));
    }

    let base_model = BaseModel { source: config.base_model_name_or_path.unwrap_or_default(), ..BaseModel::default() };
    let mut adapter = Adapter::from_tensors(&base_model, AdapterKind::Lora, Some(lora), tensors);
    adapter.embedding_copies = embedding_copies;
    read_sidecar_files(&mut adapter, folder)?;
    Ok(adapter)
}

fn name_in_text_tower(name: &str) -> String {
    text_tower_name(name).unwrap_or_else(|| name.to_owned())
}

fn open_tensors(folder: &Path) -> Result<Weights> {
    for name in [TENSORS_FILE, PYTORCH_TENSORS_FILE] {
        let path = folder.join(name);
        if path.exists() {
            return Weights::open_file(&path);
        }
    }
    Err(Error::input(folder.join(TENSORS_FILE).display(), "the file is missing", SAVE_AGAIN_HELP))
}

/// Returns whether a tensor belongs to a decoder layer. GPT-2 calls its list of layers `h`.
fn is_in_decoder_layer(name: &str) -> bool {
    name.contains(".layers.") || name.contains(".h.")
}

/// If the tensor is a copy of the model's embedding or head, which PEFT may save too, returns the model's name for it.
fn embedding_copy_name<'a>(name: &'a str, shape: &[usize]) -> Option<&'a str> {
    let is_matrix = shape.len() == 2 && !shape.contains(&0);
    if !is_matrix || is_in_decoder_layer(name) || name.contains(".lora_") {
        return None;
    }
    name.strip_prefix(PREFIX)
}

/// If the tensor is the `A` or `B` of a module in a decoder layer, returns the model's name for that module.
fn module_of_factor(name: &str) -> Option<&str> {
    let (module, _) = name.strip_prefix(PREFIX)?.rsplit_once(".lora_")?;
    let is_factor = name == lora_a_name(module) || name == lora_b_name(module);
    if is_factor && is_in_decoder_layer(name) { Some(module) } else { None }
}

/// Returns the rank of a module's factors, or `None` if one is missing or empty, or if their shapes do not fit
/// together.
fn rank_of(module: &str, weights: &Weights) -> Option<usize> {
    let &[rank, in_features] = weights.shape(&lora_a_name(module)) else { return None };
    let &[out_features, rank_of_b] = weights.shape(&lora_b_name(module)) else { return None };
    if rank != rank_of_b || [rank, in_features, out_features].contains(&0) {
        return None;
    }
    Some(rank)
}
