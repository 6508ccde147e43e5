//! The LoRA folders of Hugging Face's PEFT, which Temper both reads and exports.

mod config;
mod read;
mod sidecar;
mod tensor_names;

pub use config::{CONFIG_FILE, export_config};
pub(super) use read::read;
pub(super) use sidecar::read_sidecar_files;
pub use tensor_names::{TENSORS_FILE, lora_a_name, lora_b_name};
