//! Exports a model as GGUF, the format of llama.cpp and Ollama, with the adapter merged into its weights.
//!
//! `architecture` and `vocabulary` describe the model and its tokenizer in llama.cpp's terms, and refuse what it would
//! compute otherwise. `tensor_layout` says which parameters make each tensor, `tensor_type` encodes their values, and
//! `file` is the container. `prompting` adds the templates and the decoding settings, for Ollama in a `modelfile`.
//! `write` puts all of that together.

mod architecture;
mod file;
mod model_keys;
mod modelfile;
mod pre_tokenizer;
mod prompting;
mod rstrip;
mod tensor_layout;
mod tensor_names;
mod tensor_part;
mod tensor_type;
mod vocabulary;
mod write;

pub use file::MODEL_FILE as GGUF_FILE;
pub use tensor_type::Quantization;
