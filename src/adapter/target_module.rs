//! What an adapter knows of a model: the names and shapes of its linear layers and tensors.

use crate::backend::WeightDtype;
use crate::distributed::{ParallelGroups, ProcessGroup};

/// A linear layer of the model that can be adapted, as in PEFT's `target_modules`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TargetModule {
    /// The name in the checkpoint without `.weight`, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    /// The index of its decoder layer.
    pub layer: usize,
    pub(crate) kind: ModuleKind,
    /// The width of its output.
    pub out_features: usize,
    /// The width of its input.
    pub in_features: usize,
}

/// The part of a decoder layer that a linear layer belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModuleKind {
    /// Attention, or the recurrent block that stands in for it.
    Attention,
    Mlp,
    /// The router of a sparse layer, or the gate of its shared expert.
    Router,
    /// The MLP beside the routed experts that every token goes through.
    SharedExpert,
    /// The routed expert of this index.
    Expert(usize),
}

impl TargetModule {
    pub(crate) fn in_mlp(&self) -> bool {
        self.kind != ModuleKind::Attention
    }

    /// Whether it belongs to a routed or a shared expert.
    pub(crate) fn in_expert(&self) -> bool {
        matches!(self.kind, ModuleKind::Expert(_) | ModuleKind::SharedExpert)
    }

    pub(crate) fn num_singular_values(&self) -> usize {
        self.out_features.min(self.in_features)
    }

    pub(crate) fn weight_name(&self) -> String {
        format!("{}.weight", self.name)
    }

    /// Whether the small square factor of its SVD acts on the inputs (V) and not on the outputs (U).
    pub(super) fn is_tall(&self) -> bool {
        self.out_features >= self.in_features
    }
}

/// The name and shape of a tensor of a model. Any but a matrix is held as a vector.
#[derive(Debug, Clone)]
pub struct ParamSpec {
    /// The name in the checkpoint.
    pub name: String,
    /// `None` outside the decoder layers.
    pub layer: Option<usize>,
    pub shape: Vec<usize>,
}

impl ParamSpec {
    /// Returns the ranks over which its rows are sharded, if it is a matrix.
    pub fn process_group<'a>(&self, groups: &'a ParallelGroups) -> &'a ProcessGroup {
        if self.layer.is_some() { &groups.tensor } else { &groups.model }
    }

    /// Returns its dtype in a model of `model_dtype`, if it is a matrix other than a router.
    pub fn dtype_in(&self, model_dtype: WeightDtype) -> WeightDtype {
        if self.layer.is_some() { model_dtype } else { model_dtype.at_least_8_bits() }
    }

    pub fn num_elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2
    }

    /// Returns its shape on a device, where a vector is a matrix of one row.
    pub(super) fn shape_2d(&self) -> [usize; 2] {
        match self.shape[..] {
            [rows, columns] => [rows, columns],
            _ => [1, self.num_elements()],
        }
    }
}
