//! Adapters as a forward pass sees them.

use std::collections::HashMap;

use super::Site;
use crate::backend::{Kernels, Rows, Tape, indices, ops};

/// One adapter, or a population of them whose members each serve some rows of a batch. The default changes nothing.
pub struct Overlay<B: Kernels, T: Tape<B> = B> {
    /// By matrix name.
    pub(super) changes: HashMap<String, Change<B, T>>,
}

pub(super) enum Change<B: Kernels, T: Tape<B>> {
    /// `deltas` has a row of `ρ - 1` for each member.
    Stretch { basis: B::Weight, deltas: Rows<T> },
    /// The members' factors side by side. A member's row of `gates` is its scale at its own ranks, and else 0.
    LowRank { down: B::Weight, up: B::Weight, gates: Rows<T> },
    /// The factors of a single member, as tensors that can take a gradient.
    TrainedLowRank { down: Rows<T>, up: Rows<T>, scale: f32 },
}

impl<B: Kernels, T: Tape<B>> Default for Overlay<B, T> {
    fn default() -> Self {
        Self { changes: HashMap::new() }
    }
}

impl<B: Kernels, T: Tape<B>> Overlay<B, T> {
    /// `x W'ᵀ`, where `W'` is the frozen `weight` of `site` as adapted by each row's member.
    pub fn linear(&self, site: &Site, weight: &B::Weight, x: Rows<T>, members: &[u32]) -> Rows<T> {
        let frozen = |x| ops::linear::<B, T>(x, weight);
        let by_row = |table: &Rows<T>| match table.dims() {
            [1, _] => table.clone(),
            _ => table.clone().select(0, indices(members, &table.device())),
        };
        match self.changes.get(&site.name) {
            None => frozen(x),
            Some(Change::Stretch { basis, deltas }) => {
                let stretch = |x| ops::stretch::<B, T>(x, basis, by_row(deltas));
                if site.is_tall() { frozen(stretch(x)) } else { stretch(frozen(x)) }
            }
            Some(Change::LowRank { down, up, gates }) => {
                frozen(x.clone()) + ops::linear::<B, T>(ops::linear::<B, T>(x, down) * by_row(gates), up)
            }
            Some(Change::TrainedLowRank { down, up, scale }) => {
                frozen(x.clone()) + (x.matmul(down.clone().transpose()) * *scale).matmul(up.clone().transpose())
            }
        }
    }
}

impl<B: Kernels, T: Tape<B>> Change<B, T> {
    /// The tensors that training changes, in the order of the adapter's parameters.
    pub fn leaves(&self) -> Vec<&Rows<T>> {
        match self {
            Self::Stretch { deltas, .. } => vec![deltas],
            Self::LowRank { .. } => Vec::new(),
            Self::TrainedLowRank { down, up, .. } => vec![down, up],
        }
    }
}
