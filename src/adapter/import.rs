//! Imports the SVF checkpoints of the Transformer² reference code. Their three layouts differ in the tensors' names.

use std::collections::BTreeMap;
use std::path::Path;

use super::TargetModule;
use crate::util::error::{Error, Result};

const HELP: &str = "give the policy_params.pt or learnable_params.pt of a run on this --model";
/// In a saved `ParameterList`, the tensors have this prefix and an index, but no name of a matrix.
const LIST_PREFIX: &str = "learnable_params_module_list.";
/// A weighted combination of several adapters has its weights in this tensor.
const MIX_WEIGHTS: &str = "adaptive_weights";

/// One or more SVF adapters on the same matrices.
pub struct ImportedAdapters {
    /// The matrices that they adapt, in the model's order.
    pub modules: Vec<TargetModule>,
    /// The flat logits of each adapter. There is one adapter unless there are `weights`.
    pub logits: Vec<Vec<f32>>,
    /// The weights of a combination, as the parameters of a mix: `[1 or num_matrices, num_adapters]`.
    pub weights: Option<Vec<f32>>,
}

/// Finds the adapters among the `tensors` of the file at `path`. `all_modules` is every matrix of the model, in order.
pub fn match_tensors(
    path: &Path,
    mut tensors: BTreeMap<String, Vec<f32>>,
    all_modules: Vec<TargetModule>,
) -> Result<ImportedAdapters> {
    let mix_weights = tensors.remove(MIX_WEIGHTS);
    let mut modules = all_modules;
    let mut adapters = Vec::new();
    if tensors.keys().any(|name| name.starts_with(LIST_PREFIX)) {
        // The list does not say which matrices it is for, but the reference adapts every matrix of the MLPs.
        modules.retain(TargetModule::in_mlp);
        let names: Vec<String> = (0..modules.len()).map(|index| format!("{LIST_PREFIX}{index}")).collect();
        adapters.push(take_logits(path, &mut tensors, &modules, &names)?);
    } else {
        let tensor_name = |adapter: usize, module: &TargetModule| match mix_weights {
            Some(_) => format!("weights_{adapter}_k_{}", module.weight_name().replace('.', "_")),
            None => module.weight_name(),
        };
        modules.retain(|module| tensors.contains_key(&tensor_name(0, module)));
        loop {
            let names: Vec<String> = modules.iter().map(|module| tensor_name(adapters.len(), module)).collect();
            if !names.first().is_some_and(|name| tensors.contains_key(name)) {
                break;
            }
            adapters.push(take_logits(path, &mut tensors, &modules, &names)?);
        }
    }

    if let Some(name) = tensors.keys().next() {
        return Err(Error::input(path.display(), format!("the model has no matrix for its tensor {name:?}"), HELP));
    }
    if adapters.is_empty() {
        return Err(Error::input(path.display(), "it holds no expert", HELP));
    }
    let weights = match mix_weights {
        Some(weights) => Some(transpose_mix_weights(path, &weights, adapters.len(), modules.len())?),
        None => None,
    };
    Ok(ImportedAdapters { modules, logits: adapters, weights })
}

/// Removes one adapter's tensors, which have these `names`, and concatenates them.
fn take_logits(
    path: &Path,
    tensors: &mut BTreeMap<String, Vec<f32>>,
    modules: &[TargetModule],
    names: &[String],
) -> Result<Vec<f32>> {
    let mut flat = Vec::new();
    for (module, name) in modules.iter().zip(names) {
        let logits = tensors.remove(name).unwrap_or_default();
        let expected = module.num_singular_values();
        if logits.len() != expected {
            let problem =
                format!("it has {} numbers, but {} has {expected} singular values", logits.len(), module.name);
            return Err(Error::input(format!("{}, tensor `{name}`", path.display()), problem, HELP));
        }
        flat.extend(logits);
    }
    Ok(flat)
}

/// Turns the file's `[num_adapters, num_sets]` into a mix's `[num_sets, num_adapters]`. There is one set of weights for
/// the whole model, or one for each matrix.
fn transpose_mix_weights(path: &Path, weights: &[f32], num_adapters: usize, num_modules: usize) -> Result<Vec<f32>> {
    if weights.len() != num_adapters && weights.len() != num_adapters * num_modules {
        let problem = format!("it has {} weights for {num_adapters} experts on {num_modules} matrices", weights.len());
        return Err(Error::input(path.display(), problem, HELP));
    }
    let num_sets = weights.len() / num_adapters;
    let mut transposed = Vec::with_capacity(weights.len());
    for set in 0..num_sets {
        transposed.extend((0..num_adapters).map(|adapter| weights[adapter * num_sets + set]));
    }
    Ok(transposed)
}
