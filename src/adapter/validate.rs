//! An adapter's tensors, held against a model's matrices.

use super::stored::COPY_AGAIN;
use super::{Adapter, AdapterDefinition, BaseModel};
use super::{Lora, ParamSpec, TargetModule};
use crate::util::error::{Error, Result};
use std::collections::BTreeMap;

/// The names and lengths of a site's tensors, in the order of the flat parameters.
pub(super) fn parts(lora: Option<Lora>, site: &TargetModule) -> Vec<(String, usize)> {
    match lora {
        None => vec![(site.name.clone(), site.num_singular_values())],
        Some(lora) => {
            let infos = lora.parameter_infos(std::slice::from_ref(site));
            infos.into_iter().map(|info| (info.name.clone(), info.num_elements())).collect()
        }
    }
}

impl Adapter {
    pub(crate) fn adapts(&self, site: &TargetModule) -> bool {
        parts(self.manifest.lora, site).iter().all(|(name, _)| self.tensors.contains_key(name))
    }

    /// Its tensors for a site that it adapts: the logits, or `A` and `B`.
    pub(crate) fn tensors_for(&self, site: &TargetModule) -> Vec<&[f32]> {
        parts(self.manifest.lora, site).iter().map(|(name, _)| &self.tensors[name][..]).collect()
    }

    /// Those of a model's `sites` that `adapters` need decomposed.
    pub(crate) fn svf_targets(adapters: &[&Self], sites: impl Iterator<Item = TargetModule>) -> Vec<TargetModule> {
        sites
            .filter(|site| adapters.iter().any(|adapter| adapter.manifest.lora.is_none() && adapter.adapts(site)))
            .collect()
    }

    /// The first tensor that is not that of one of `sites`, by name or by length.
    pub(crate) fn first_mismatch(&self, sites: &[TargetModule]) -> Option<&str> {
        let adapted = sites.iter().filter(|site| self.adapts(site));
        let lengths: BTreeMap<_, _> = adapted.flat_map(|site| parts(self.manifest.lora, site)).collect();
        self.tensors.iter().find(|(name, values)| lengths.get(*name) != Some(&values.len())).map(|(name, _)| &name[..])
    }

    pub(crate) fn check_base_model(&self, model: &BaseModel) -> Result<()> {
        let own = &self.manifest.base_model;
        if !model.merged_adapters.is_empty() && model.merged_adapters.contains(&self.digest()) {
            let problem = format!("the adapter is already merged into {}, and would be applied twice", model.source);
            return Err(self.error(problem, "leave it out, or give the model that it was trained on"));
        }
        if let (Some(made_for), Some(given)) = (&own.fingerprint, &model.fingerprint)
            && made_for != given
        {
            return Err(self.error(
                format!(
                    "the adapter was made for another model: {} (fingerprint {made_for}), not {} (fingerprint {given})",
                    own.source, model.source
                ),
                "use it with the weights that it was trained on, or carry it to a model of the same shape with `temper transfer`",
            ));
        }
        Ok(())
    }

    /// Refuses an adapter that was made for another `model`, or has a tensor that fits none of its `sites` and `slots`.
    pub(crate) fn check_compatible(
        &self,
        model: &BaseModel,
        sites: &[TargetModule],
        slots: &[ParamSpec],
    ) -> Result<()> {
        self.check_base_model(model)?;
        let misfit = if self.manifest.kind.is_dense() {
            let lengths = BTreeMap::from_iter(slots.iter().map(|slot| (&slot.name, slot.num_elements())));
            self.tensors
                .iter()
                .find(|(name, values)| lengths.get(name) != Some(&values.len()))
                .map(|(name, _)| &name[..])
        } else {
            self.first_mismatch(sites)
        };
        let Some(name) = misfit else { return Ok(()) };
        let own = &self.manifest.base_model;
        let remedy = match own.fingerprint {
            Some(_) => COPY_AGAIN.to_owned(),
            None if own.source.is_empty() => "use it with the model that it was trained on".to_owned(),
            None => format!("use it with the model that it was trained on, which it names as {:?}", own.source),
        };
        Err(self.tensor_error(name, "the model has no matrix of this name and size", &remedy))
    }

    /// An error placed at one of its tensors.
    pub(crate) fn tensor_error(&self, name: &str, problem: &str, remedy: &str) -> Error {
        Error::input(format!("{}, tensor `{name}`", self.origin[1].display()), problem, remedy)
    }

    /// One flat vector in the order of `sites`, with zeros for those that it leaves alone.
    pub(crate) fn flatten(&self, sites: &[TargetModule]) -> Vec<f32> {
        let parts = sites.iter().flat_map(|site| parts(self.manifest.lora, site));
        parts.flat_map(|(name, length)| self.tensors.get(&name).cloned().unwrap_or_else(|| vec![0.0; length])).collect()
    }
}
