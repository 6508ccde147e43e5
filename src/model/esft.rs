//! Relates a selection of experts, as expert-specialised fine-tuning (ESFT) makes one, to a model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::config::{ModelConfig, MoeConfig};
use crate::adapter::esft::ExpertSelection;
use crate::adapter::{Adapter, AdapterKind, ModuleKind, ParamSpec};
use crate::util::error::{Error, Result};

impl ModelConfig {
    /// Returns the model's mixture of experts, or refuses a dense model. `location` is where experts were asked for.
    pub fn require_moe(&self, location: impl Display) -> Result<&MoeConfig> {
        self.moe.as_ref().ok_or_else(|| {
            let problem = format!("this {} model is dense, and has no experts to select", self.model_type);
            let help = "use a mixture-of-experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct, \
                or adapt this one with svf or lora";
            Error::input(location, problem, help)
        })
    }

    /// Refuses a selection that does not fit this model, or that selects nothing. `location` is its file.
    pub fn check_selection(&self, selection: &ExpertSelection, location: &dyn Display) -> Result<()> {
        let moe = self.require_moe(location)?;
        let num_experts = moe.router.num_experts;
        let refuse = |problem: String, help: &str| Err(Error::input(location, problem, help));

        for (layer, ids) in &selection.experts {
            if !moe.layers.contains(layer) {
                let help =
                    format!("list the layers {:?}, or use the model that the selection was made for", moe.layers);
                return refuse(format!("the model has no layer {layer} with experts"), &help);
            }
            if let Some(id) = ids.iter().find(|&&id| id >= num_experts) {
                let help = format!("use ids from 0 to {}", num_experts - 1);
                return refuse(format!("layer {layer} has no expert {id}"), &help);
            }
            if ids.iter().collect::<BTreeSet<_>>().len() < ids.len() {
                return refuse(format!("layer {layer} lists an expert twice"), "list each once");
            }
        }
        if let Some(layer) = moe.layers.iter().find(|layer| !selection.experts.contains_key(layer)) {
            let help = "list it, with [] if none of its experts is to be trained";
            return refuse(format!("layer {layer} is missing"), help);
        }

        let selects_routed = selection.experts.values().any(|ids| !ids.is_empty());
        let selects_shared = selection.shared_experts && moe.shared_intermediate_size.is_some();
        if !selects_routed && !selects_shared && !selection.non_expert_modules {
            return refuse("nothing is selected".into(), "list at least one expert");
        }
        Ok(())
    }

    /// Returns the selection that an adapter names, or else the experts that it adapts.
    pub fn selection_of(&self, adapter: &Adapter) -> ExpertSelection {
        if let Some(selection) = &adapter.manifest.selection {
            return selection.clone();
        }
        let mut selection =
            ExpertSelection { experts: BTreeMap::new(), shared_experts: false, non_expert_modules: false };
        if let Some(moe) = &self.moe {
            selection.experts = moe.layers.iter().map(|&layer| (layer, Vec::new())).collect();
        }
        for module in self.target_modules().filter(|module| adapter.adapts(module)) {
            match module.kind {
                ModuleKind::Expert(id) if !selection.contains(&module) => {
                    selection.experts.entry(module.layer).or_default().push(id);
                }
                ModuleKind::SharedExpert => selection.shared_experts = true,
                _ => {}
            }
        }
        selection
    }

    /// Returns the parameters that ESFT trains under `selection`.
    pub fn esft_params(&self, selection: &ExpertSelection) -> Vec<ParamSpec> {
        let is_expert_weight_selected: BTreeMap<String, bool> = self
            .target_modules()
            .filter(|module| module.in_expert())
            .map(|module| (module.weight_name(), selection.contains(&module)))
            .collect();
        let mut params = self.param_specs();
        params.retain(|param| match is_expert_weight_selected.get(&param.name) {
            Some(&is_selected) => is_selected,
            None => selection.non_expert_modules,
        });
        params
    }

    /// Refuses an ESFT adapter unless it has exactly the tensors that its selection names. Other adapters pass.
    pub fn check_esft_adapter(&self, adapter: &Adapter) -> Result<()> {
        const HELP: &str = "take the config and all tensor files from one and the same run";
        if adapter.manifest.kind != AdapterKind::Experts {
            return Ok(());
        }
        let Some(selection) = &adapter.manifest.selection else {
            return Ok(());
        };
        self.check_selection(selection, &adapter.location())?;

        let expected: BTreeSet<String> = self.esft_params(selection).into_iter().map(|param| param.name).collect();
        if let Some(name) = expected.iter().find(|name| !adapter.tensors.contains_key(*name)) {
            return Err(adapter.error(format!("it selects `{name}`, which the adapter lacks"), HELP));
        }
        if let Some(name) = adapter.tensors.keys().find(|name| !expected.contains(*name)) {
            return Err(adapter.error(format!("it does not select the adapter's `{name}`"), HELP));
        }
        Ok(())
    }
}
