//! Small trained changes to a frozen model. This module knows matrices only by name and shape.

mod decompose;
mod file;
mod svf;

use std::collections::HashMap;

pub use decompose::{Factors, decomposition_bytes};
pub use file::{Adapter, BaseModel, Usage};
use serde::{Deserialize, Serialize};
pub use svf::Svf;

use crate::backend::{Kernels, Rows, Tape, ops};

/// A matrix of the model that can be adapted.
#[derive(Debug, Clone)]
pub struct Site {
    /// As in the checkpoint, without `.weight`.
    pub name: String,
    pub layer: usize,
    pub in_mlp: bool,
    pub outputs: usize,
    pub inputs: usize,
}

impl Site {
    /// The number of singular values.
    pub fn rank(&self) -> usize {
        self.outputs.min(self.inputs)
    }

    pub fn weight_name(&self) -> String {
        format!("{}.weight", self.name)
    }

    /// Whether the small square factor of the decomposition acts on the inputs (V) and not on the outputs (U).
    fn is_tall(&self) -> bool {
        self.outputs >= self.inputs
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdapterKind {
    #[default]
    Svf,
}

/// Which matrices of a block are adapted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Targets {
    #[default]
    Mlp,
    Attention,
    #[serde(alias = "all")]
    Both,
}

impl Targets {
    pub fn include(self, site: &Site) -> bool {
        self == Self::Both || site.in_mlp == (self == Self::Mlp)
    }
}

/// An adapter as one forward pass sees it. The default changes nothing.
pub struct Overlay<B: Kernels, T: Tape<B> = B> {
    stretches: HashMap<String, (B::Weight, Rows<T>)>,
}

impl<B: Kernels, T: Tape<B>> Default for Overlay<B, T> {
    fn default() -> Self {
        Self { stretches: HashMap::new() }
    }
}

impl<B: Kernels, T: Tape<B>> Overlay<B, T> {
    /// `x W'ᵀ`, where `W'` is the frozen `weight` of `site` as adapted.
    pub fn linear(&self, site: &Site, weight: &B::Weight, x: Rows<T>) -> Rows<T> {
        let frozen = |x| ops::linear::<B, T>(x, weight);
        match self.stretches.get(&site.name) {
            None => frozen(x),
            Some((basis, delta)) if site.is_tall() => frozen(ops::stretch::<B, T>(x, basis, delta.clone())),
            Some((basis, delta)) => ops::stretch::<B, T>(frozen(x), basis, delta.clone()),
        }
    }
}
