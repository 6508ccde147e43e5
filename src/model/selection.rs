//! A selection of experts, held against a model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::Architecture;
use super::sparse::Sparse;
use crate::adapter::esft::Selection;
use crate::adapter::{Adapter, AdapterKind, Role, Slot};
use crate::error::{Error, Result};

impl Architecture {
    /// Refuses a dense model, for what was asked at `place`.
    pub fn require_sparse(&self, place: impl Display) -> Result<&Sparse> {
        self.sparse.as_ref().ok_or_else(|| {
            let remedy = "use a mixture-of-experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct, or adapt this one with svf or lora";
            Error::input(place, format!("this {} model is dense, and has no experts to select", self.family), remedy)
        })
    }

    /// Refuses a selection, from the file at `place`, that is not one of this model's experts.
    pub fn check_selection(&self, selection: &Selection, place: &dyn Display) -> Result<()> {
        let Sparse { layers, router, shared_width, .. } = self.require_sparse(place)?;
        let refuse = |problem: String, remedy: &str| Err(Error::input(place, problem, remedy));
        for (layer, ids) in &selection.experts {
            if !layers.contains(layer) {
                let remedy = format!("list the layers {layers:?}, or use the model that the selection was made for");
                return refuse(format!("the model has no layer {layer} with experts"), &remedy);
            }
            if let Some(id) = ids.iter().find(|&&id| id >= router.experts) {
                return refuse(
                    format!("layer {layer} has no expert {id}"),
                    &format!("use ids from 0 to {}", router.experts - 1),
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
    pub fn selection_of(&self, adapter: &Adapter) -> Selection {
        if let Some(named) = &adapter.manifest.selection {
            return named.clone();
        }
        let experts = self.sparse.iter().flat_map(|sparse| &sparse.layers).map(|&layer| (layer, Vec::new())).collect();
        let mut found = Selection { experts, shared_experts: false, non_expert_modules: false };
        for site in self.sites().filter(|site| adapter.adapts(site)) {
            match site.role {
                Role::Expert(id) if !found.holds(&site) => found.experts.entry(site.layer).or_default().push(id),
                role => found.shared_experts |= role == Role::SharedExpert,
            }
        }
        found
    }

    /// The tensors that ESFT trains.
    pub fn selected(&self, selection: &Selection) -> Vec<Slot> {
        let experts = self.sites().filter(|site| site.in_expert());
        let is_held = BTreeMap::from_iter(experts.map(|site| (site.weight_name(), selection.holds(&site))));
        let is_trained = |slot: &Slot| is_held.get(&slot.name).copied().unwrap_or(selection.non_expert_modules);
        self.tensors().into_iter().filter(is_trained).collect()
    }

    /// Refuses an adapter of experts unless it has exactly the tensors that its selection names.
    pub fn check_experts(&self, adapter: &Adapter) -> Result<()> {
        let Some(selection) =
            adapter.manifest.selection.as_ref().filter(|_| adapter.manifest.kind == AdapterKind::Experts)
        else {
            return Ok(());
        };
        self.check_selection(selection, &adapter.place())?;
        let expected = BTreeSet::from_iter(self.selected(selection).into_iter().map(|slot| slot.name));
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
            Err(adapter.fault(problem, "take the config and all tensor files from one and the same run"))
        })
    }
}
