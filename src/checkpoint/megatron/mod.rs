//! Reads the checkpoints of NeMo's Megatron GPT, and presents them as a GPT-2 in the Hugging Face layout.
//!
//! Such a checkpoint has one PyTorch file for each tensor-parallel (TP) rank of each pipeline-parallel (PP) stage, and
//! a YAML file that describes the model. `layout` finds the files, `shards` opens them, and `merge` joins the tensors.

mod archive;
mod convert;
mod gpt_config;
mod layout;
mod merge;
mod partition;
mod shards;
mod tokenizer;
mod yaml;

pub use convert::MegatronCheckpoint;
