//! A selection of experts, held against a model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::ModelConfig;
use super::sparse::MoeConfig;
use crate::adapter::esft::ExpertSelection;
use crate::adapter::{Adapter, AdapterKind, ModuleKind, ParamSpec};
use crate::util::error::{Error, Result};

impl ModelConfig {
    /// Refuses a dense model, for what was asked at `place`.
    pub fn require_moe(&self, place: impl Display) -> Result<&MoeConfig> {
        self.moe.as_ref().ok_or_else(|| {
            let remedy = "use a mixture-of-experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct, or adapt this one with svf or lora";
            Error::input(place, format!("this {} model is dense, and has no experts to select", self.model_type), remedy)
        })
    }

    /// Refuses a selection, from the file at `place`, that is not one of this model's experts.
    pub fn check_selection(&self, selection: &ExpertSelection, place: &dyn Display) -> Result<()> {
        let MoeConfig { layers, router, shared_intermediate_size: shared_width, .. } = self.require_moe(place)?;
        let refuse = |problem: String, remedy: &str| Err(Error::input(place, problem, remedy));
        for (layer, ids) in &selection.experts {
            if !layers.contains(layer) {
                let remedy = format!("list the layers {layers:?}, or use the model that the selection was made for");
                return refuse(format!("the model has no layer {layer} with experts"), &remedy);
            }
            if let Some(id) = ids.iter().find(|&&id| id >= router.num_experts) {
                return refuse(
                    format!("layer {layer} has no expert {id}"),
                    &format!("use ids from 0 to {}", router.num_experts - 1),
                );
            }
            if BTreeSet::from_iter(ids).len() < ids.len() {
                return refuse(format!("layer {layer} lists an expert twice"), "list each once");
            }
        }
        if let Some(layer) = layers.iter().find(|layer| !selection.experts.contains_key(layer)) {
            return refuse(
                format!("layer {layer} is missing"),
                "list it, with [] if none of its experts is to be trained",
            );
        }
        let takes_shared = selection.shared_experts && shared_width.is_some();
        if selection.experts.values().all(Vec::is_empty) && !takes_shared && !selection.non_expert_modules {
            return refuse("nothing is selected".into(), "list at least one expert");
        }
        Ok(())
    }

    /// The one that an adapter names, or else the experts that it adapts.
    pub fn selection_of(&self, adapter: &Adapter) -> ExpertSelection {
        if let Some(named) = &adapter.manifest.selection {
            return named.clone();
        }
        let experts = self.moe.iter().flat_map(|sparse| &sparse.layers).map(|&layer| (layer, Vec::new())).collect();
        let mut found = ExpertSelection { experts, shared_experts: false, non_expert_modules: false };
        for site in self.target_modules().filter(|site| adapter.adapts(site)) {
            match site.kind {
                ModuleKind::Expert(id) if !found.contains(&site) => {
                    found.experts.entry(site.layer).or_default().push(id)
                }
                role => found.shared_experts |= role == ModuleKind::SharedExpert,
            }
        }
        found
    }

    /// The tensors that ESFT trains.
    pub fn esft_params(&self, selection: &ExpertSelection) -> Vec<ParamSpec> {
        let experts = self.target_modules().filter(|site| site.in_expert());
        let is_held = BTreeMap::from_iter(experts.map(|site| (site.weight_name(), selection.contains(&site))));
        let is_trained = |slot: &ParamSpec| is_held.get(&slot.name).copied().unwrap_or(selection.non_expert_modules);
        self.param_specs().into_iter().filter(is_trained).collect()
    }

    /// Refuses an adapter of experts unless it has exactly the tensors that its selection names.
    pub fn check_esft_adapter(&self, adapter: &Adapter) -> Result<()> {
        let Some(selection) =
            adapter.manifest.selection.as_ref().filter(|_| adapter.manifest.kind == AdapterKind::Experts)
        else {
            return Ok(());
        };
        self.check_selection(selection, &adapter.location())?;
        let expected = BTreeSet::from_iter(self.esft_params(selection).into_iter().map(|slot| slot.name));
        let missing = expected
            .iter()
            .find(|name| !adapter.tensors.contains_key(*name))
            .map(|name| format!("it selects `{name}`, which the adapter lacks"));
        let extra = || {
            adapter
                .tensors
                .keys()
                .find(|name| !expected.contains(*name))
                .map(|name| format!("it does not select the adapter's `{name}`"))
        };
        missing.or_else(extra).map_or(Ok(()), |problem| {
            Err(adapter.error(problem, "take the config and all tensor files from one and the same run"))
        })
    }
}
