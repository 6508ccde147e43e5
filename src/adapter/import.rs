//! The files of the Transformer² reference code, told apart by the names of their tensors.

use std::collections::BTreeMap;
use std::path::Path;

use super::TargetModule;
use crate::util::error::{Error, Result};

const REMEDY: &str = "give the policy_params.pt or learnable_params.pt of a run on this --model";

/// Experts on the same matrices.
pub struct ImportedAdapters {
    pub sites: Vec<TargetModule>,
    /// Flat logits. There is one expert unless there are `weights`.
    pub experts: Vec<Vec<f32>>,
    /// Those of a combination, as the parameters of a mix.
    pub weights: Option<Vec<f32>>,
}

/// Finds the experts among the `tensors` of the file at `path`. `all` is every matrix of the model, in its order.
pub fn match_tensors(
    path: &Path,
    mut tensors: BTreeMap<String, Vec<f32>>,
    all: Vec<TargetModule>,
) -> Result<ImportedAdapters> {
    let weights = tensors.remove("adaptive_weights");
    let is_listed = tensors.keys().any(|name| name.starts_with("learnable_params_module_list."));
    let (sites, experts) = if is_listed {
        // The list has no names, and the reference adapts every MLP matrix.
        let sites: Vec<TargetModule> = all.into_iter().filter(|site| site.in_mlp()).collect();
        let logits = take(path, &mut tensors, &sites, |index, _| format!("learnable_params_module_list.{index}"))?;
        (sites, vec![logits])
    } else {
        let name = |expert: usize, site: &TargetModule| match weights {
            Some(_) => format!("weights_{expert}_k_{}", site.weight_name().replace('.', "_")),
            None => site.weight_name(),
        };
        let sites: Vec<TargetModule> = all.into_iter().filter(|site| tensors.contains_key(&name(0, site))).collect();
        let mut experts = Vec::new();
        while sites.first().is_some_and(|first| tensors.contains_key(&name(experts.len(), first))) {
            experts.push(take(path, &mut tensors, &sites, |_, site| name(experts.len(), site))?);
        }
        (sites, experts)
    };
    let refuse = |problem: String| Err(Error::input(path.display(), problem, REMEDY));
    if let Some(name) = tensors.keys().next() {
        return refuse(format!("the model has no matrix for its tensor {name:?}"));
    }
    if experts.is_empty() {
        return refuse("it holds no expert".into());
    }
    let weights = match weights {
        Some(weights) if ![experts.len(), experts.len() * sites.len()].contains(&weights.len()) => {
            return refuse(format!(
                "it has {} weights for {} experts on {} matrices",
                weights.len(),
                experts.len(),
                sites.len()
            ));
        }
        // The file has a row for each expert, and a mix has a set for each matrix.
        Some(weights) => {
            let sets = weights.len() / experts.len();
            Some((0..sets).flat_map(|set| weights.iter().skip(set).step_by(sets)).copied().collect())
        }
        None => None,
    };
    Ok(ImportedAdapters { sites, experts, weights })
}

/// Removes one expert's tensors, and joins them.
fn take(
    path: &Path,
    tensors: &mut BTreeMap<String, Vec<f32>>,
    sites: &[TargetModule],
    name: impl Fn(usize, &TargetModule) -> String,
) -> Result<Vec<f32>> {
    let mut flat = Vec::new();
    for (index, site) in sites.iter().enumerate() {
        let name = name(index, site);
        let logits = tensors.remove(&name).unwrap_or_default();
        if logits.len() != site.num_singular_values() {
            let problem = format!(
                "it has {} numbers, but {} has {} singular values",
                logits.len(),
                site.name,
                site.num_singular_values()
            );
            return Err(Error::input(format!("{}, tensor `{name}`", path.display()), problem, REMEDY));
        }
        flat.extend(logits);
    }
    Ok(flat)
}
