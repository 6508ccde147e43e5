//! Small trained changes to a frozen model. This module knows matrices only by name and shape.

pub mod critic;
mod decompose;
mod dropout;
pub mod esft;
mod export_record;
mod file;
mod fit;
mod full;
pub mod import;
mod lora;
mod merge;
mod mix;
mod overlay;
pub mod peft;
pub mod prompt_template;
mod shelf;
mod space;
mod svf;
mod targets;
mod usage;

pub use decompose::{Factors, Originals, decomposition_bytes};
pub use dropout::Dropout;
pub use export_record::ExportRecord;
pub use file::{Adapter, BaseModel};
pub use full::{Full, Slot};
pub use lora::Lora;
pub use merge::Update;
pub use mix::{Blend, Mix};
pub use overlay::{Callers, Overlay, Ruled};
use serde::{Deserialize, Serialize};
pub use shelf::CLASSIFIER;
pub use space::{Form, Space, Spread};
pub use svf::Svf;
pub use targets::Targets;
pub use usage::Usage;

/// A matrix of the model that can be adapted.
#[derive(Debug, Clone)]
pub struct Site {
    /// As in the checkpoint, without `.weight`.
    pub name: String,
    pub layer: usize,
    pub role: Role,
    pub outputs: usize,
    pub inputs: usize,
}

/// The part of a block that a matrix belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Attention,
    Mlp,
    /// It picks a sparse layer's experts, or gates its shared one.
    Router,
    /// The MLP beside them that every token goes through.
    SharedExpert,
    Expert(usize),
}

impl Site {
    pub fn in_mlp(&self) -> bool {
        self.role != Role::Attention
    }

    /// Whether it is a matrix of a routed or a shared expert.
    pub fn in_expert(&self) -> bool {
        matches!(self.role, Role::Expert(_) | Role::SharedExpert)
    }

    /// The number of singular values.
    pub fn rank(&self) -> usize {
        self.outputs.min(self.inputs)
    }

    /// The numbers that an expert has for it, or a LoRA.
    pub fn parameters(&self, lora: Option<Lora>) -> usize {
        lora.map_or(self.rank(), |lora| lora.lengths(self).into_iter().fold(0, usize::saturating_add))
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
    Lora,
    Mix,
    Full,
    Experts,
}

impl AdapterKind {
    /// Whether it replaces whole tensors.
    pub fn is_dense(self) -> bool {
        matches!(self, Self::Full | Self::Experts)
    }
}
