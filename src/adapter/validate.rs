//! Matches an adapter's tensors with a model's matrices, and checks that the adapter is for that model.

use std::collections::BTreeMap;

use super::stored::{COPY_AGAIN, module_tensors};
use super::{Adapter, BaseModel, ParamSpec, TargetModule};
use crate::util::error::{Error, Result};

impl Adapter {
    /// Returns whether the adapter has the SVF logits, or both LoRA factors, of `module`.
    pub(crate) fn adapts(&self, module: &TargetModule) -> bool {
        module_tensors(self.manifest.lora, module).iter().all(|info| self.tensors.contains_key(&info.name))
    }

    /// Returns the flat tensors for a `module` that the adapter [adapts](Self::adapts): the logits, or `A` and then
    /// `B`.
    pub(crate) fn tensors_for(&self, module: &TargetModule) -> Vec<&[f32]> {
        module_tensors(self.manifest.lora, module).iter().map(|info| self.tensors[&info.name].as_slice()).collect()
    }

    /// Returns the adapter as one flat vector in the order of `modules`, with zeros for those that it does not adapt.
    pub(crate) fn flatten(&self, modules: &[TargetModule]) -> Vec<f32> {
        let mut flat = Vec::new();
        for module in modules {
            for info in module_tensors(self.manifest.lora, module) {
                match self.tensors.get(&info.name) {
                    Some(values) => flat.extend(values),
                    None => flat.resize(flat.len() + info.num_elements(), 0.0),
                }
            }
        }
        flat
    }

    /// Returns the `modules` that any of `adapters` adapts by SVF, and that therefore need a decomposition.
    pub(crate) fn svf_targets(adapters: &[&Self], modules: impl Iterator<Item = TargetModule>) -> Vec<TargetModule> {
        let needs_svd = |module: &TargetModule| {
            adapters.iter().any(|adapter| adapter.manifest.lora.is_none() && adapter.adapts(module))
        };
        modules.filter(needs_svd).collect()
    }

    /// Returns the name of the first tensor that belongs to none of `modules`, or has the wrong length for its module.
    pub(crate) fn first_mismatch(&self, modules: &[TargetModule]) -> Option<&str> {
        let adapted = modules.iter().filter(|module| self.adapts(module));
        let expected = adapted.flat_map(|module| module_tensors(self.manifest.lora, module));
        self.first_unexpected_tensor(&expected.map(|info| (info.name.clone(), info.num_elements())).collect())
    }

    fn first_unexpected_tensor(&self, expected_lengths: &BTreeMap<String, usize>) -> Option<&str> {
        for (name, values) in &self.tensors {
            if expected_lengths.get(name) != Some(&values.len()) {
                return Some(name);
            }
        }
        None
    }

    /// Returns an error if the adapter was trained on other weights than those of `model`, or is already merged into
    /// them.
    pub(crate) fn check_base_model(&self, model: &BaseModel) -> Result<()> {
        // The digest reads every tensor, so it is computed only for a merged model.
        if !model.merged_adapters.is_empty() && model.merged_adapters.contains(&self.digest()) {
            let problem = format!("the adapter is already merged into {}, and would be applied twice", model.source);
            return Err(self.error(problem, "leave it out, or give the model that it was trained on"));
        }
        let trained_on = &self.manifest.base_model;
        if let Some(expected) = &trained_on.fingerprint
            && let Some(found) = &model.fingerprint
            && expected != found
        {
            let problem = format!(
                "the adapter was made for another model: {} (fingerprint {expected}), not {} (fingerprint {found})",
                trained_on.source, model.source
            );
            let help = "use it with the weights that it was trained on, or carry it to a model of the same shape with \
                `temper transfer`";
            return Err(self.error(problem, help));
        }
        Ok(())
    }

    /// Returns an error if the adapter is for another `model`, or has a tensor that fits nothing in it.
    ///
    /// An adapter that replaces whole tensors is held against the model's `params`, and any other against its
    /// `modules`.
    pub(crate) fn check_compatible(
        &self,
        model: &BaseModel,
        modules: &[TargetModule],
        params: &[ParamSpec],
    ) -> Result<()> {
        self.check_base_model(model)?;
        let mismatch = if self.manifest.kind.is_dense() {
            self.first_unexpected_tensor(
                &params.iter().map(|param| (param.name.clone(), param.num_elements())).collect(),
            )
        } else {
            self.first_mismatch(modules)
        };
        let Some(name) = mismatch else { return Ok(()) };
        let trained_on = &self.manifest.base_model;
        let help = if trained_on.fingerprint.is_some() {
            // It is the right model, so the adapter's files are damaged.
            COPY_AGAIN.to_owned()
        } else if trained_on.source.is_empty() {
            "use it with the model that it was trained on".to_owned()
        } else {
            format!("use it with the model that it was trained on, which it names as {:?}", trained_on.source)
        };
        Err(self.tensor_error(name, "the model has no matrix of this name and size", &help))
    }

    /// Returns an input error that is located at one of the adapter's tensors.
    pub(crate) fn tensor_error(&self, name: &str, problem: &str, help: &str) -> Error {
        Error::input(format!("{}, tensor `{name}`", self.files.tensors.display()), problem, help)
    }
}
