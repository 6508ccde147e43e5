//! Small trained changes to a frozen model. This module knows the model's matrices only by name and shape.
//!
//! An adapter has three forms: [`Adapter`] is its data on the host, as it is stored; [`TrainableAdapter`] defines its
//! named parameters and their gradients; and [`ActiveAdapters`] is what a forward pass reads.

mod active;
pub mod classification_head;
mod custom;
mod discover;
mod dropout;
pub mod esft;
mod export_record;
mod full;
mod grad_registry;
pub mod import;
mod kind;
mod linear_adapter;
mod load;
mod lora;
mod merge;
mod mix;
pub mod peft;
mod prompt_format;
pub mod prompt_template;
mod stored;
mod svd;
mod svf;
mod svf_delta;
mod target_module;
mod targets;
mod trainable;
mod validate;
pub mod value_heads;

pub use active::{ActiveAdapters, RowAdapterIds, WithBackward};
pub use custom::CustomAdapter;
pub use discover::{CLASSIFIER, NamedAdapter};
pub use dropout::Dropout;
pub use export_record::ExportRecord;
pub use full::Full;
use grad_registry::GradRegistry;
pub use kind::AdapterKind;
pub use linear_adapter::{AdapterDefinition, AdapterParameter, AdapterWeights, Init, LinearAdapter};
pub use lora::Lora;
pub use merge::DeltaWeight;
pub use mix::{Mix, MixWeighting};
pub use prompt_format::PromptFormat;
pub use stored::{Adapter, BaseModel};
pub use svd::{BaseWeights, SvdCache, num_svd_workers, svd_workspace_bytes};
pub use svf::Svf;
pub use svf_delta::InferenceWork;
pub use target_module::{ModuleKind, ParamSpec, TargetModule};
pub use targets::Targets;
pub use trainable::{AdapterImpl, ShardedAdapter, TrainableAdapter};
