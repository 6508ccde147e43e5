//! Exports a model and its adapter in the formats that other tools load. The model is never in memory whole.
//!
//! [`Exporter`] has one method for each format, each in the file of its name: `merged` writes a Hugging Face model
//! folder, `gguf` a file for llama.cpp and Ollama, `peft` a LoRA for PEFT, and
//! `esft` the trained experts of a mixture-of-experts model.

mod classifier;
mod esft;
mod exporter;
mod gguf;
mod merged;
mod peft;
mod tensors;
mod tokenizer_files;
mod written;

pub use exporter::Exporter;
pub use gguf::{GGUF_FILE, Quantization};
pub use written::{WrittenLora, WrittenWeights};
