//! Finds a model's files and reads and writes files of named tensors.
//!
//! [`ModelSource`] resolves a model's name to its files: a folder, the Hugging Face hub, or a NeMo checkpoint.
//! [`Weights`] is the lazily read `state_dict` of those files, whether they are safetensors or PyTorch pickles.

mod errors;
mod file_names;
mod hub;
mod lazy_tensor;
mod load;
mod megatron;
mod pickle;
pub mod pytorch;
mod reader;
mod source;
mod tensor_digest;
pub mod tensor_file;
mod text_tower;
pub mod tokenizer_file;
mod weights;
mod writer;

pub use file_names::{SAFETENSORS_FILE, is_nemo_file};
pub use lazy_tensor::LazyTensor;
pub use source::ModelSource;
pub use tensor_digest::TensorDigest;
pub use text_tower::{TEXT_TOWER_PREFIX, text_tower_name};
pub use weights::Weights;
pub use writer::{PYTORCH_METADATA, SafetensorsWriter};
