//! Which rank holds which of a model's tensors.

use std::collections::HashMap;

use super::Architecture;
use crate::adapter::{Role, Site, Slot};
use crate::distributed::Ranks;

impl Architecture {
    /// The rank among [`Ranks::experts`] that holds a matrix, unless all do.
    pub fn owner(&self, site: &Site, ranks: &Ranks) -> Option<usize> {
        match (site.role, &self.sparse) {
            (Role::Expert(id), Some(sparse)) => Some(ranks.experts.owner(id, sparse.router.experts)),
            _ => None,
        }
    }

    /// The same for tensors, by name.
    pub fn owners(&self, ranks: &Ranks) -> HashMap<String, usize> {
        self.sites().filter_map(|site| Some((site.weight_name(), self.owner(&site, ranks)?))).collect()
    }

    /// The one rule, for a tensor in this layer and with this [`Self::owner`].
    fn is_held(&self, layer: Option<usize>, owner: Option<usize>, ranks: &Ranks) -> bool {
        layer.is_none_or(|layer| ranks.pipeline.part(self.layers()).contains(&layer))
            && owner.is_none_or(|owner| owner == ranks.experts.rank)
    }

    pub fn holds(&self, site: &Site, ranks: &Ranks) -> bool {
        self.is_held(Some(site.layer), self.owner(site, ranks), ranks)
    }

    /// Those of `slots` of which this rank holds some rows.
    pub fn held(&self, mut slots: Vec<Slot>, ranks: &Ranks) -> Vec<Slot> {
        let owners = self.owners(ranks);
        slots.retain(|slot| self.is_held(slot.layer, owners.get(&slot.name).copied(), ranks));
        slots
    }

    /// About how many weights that comes to.
    pub fn held_parameters(&self, ranks: &Ranks) -> f64 {
        let size =
            |slot: &Slot| slot.shape.iter().map(|&size| size as f64).product::<f64>() / slot.sharers(ranks).size as f64;
        self.held(self.tensors(), ranks).iter().map(size).sum()
    }
}
