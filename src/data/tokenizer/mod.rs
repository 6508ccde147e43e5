//! A model's tokenizer together with its chat template, on top of the `tokenizers` library.
//!
//! Beyond what `AutoTokenizer` does, it encodes long texts in bounded memory (`encoder`), keeps a control token that a
//! turn merely spells from becoming that token (`control_tokens`), and finds the loss mask of a conversation with any
//! template (`encode_sample`).

mod added_tokens;
mod base;
mod control_tokens;
mod encode_chat;
mod encode_sample;
mod encode_text;
pub(super) mod encoder;
pub(super) mod encoder_input;
mod files;
mod grammar;
mod literal_controls;
mod load;
mod template_files;
mod tokenizer_class;
mod tokenizer_config;
mod word_cache;

pub use base::Tokenizer;
pub use encode_sample::TemplateIssues;
pub use load::TokenizerModelInfo;
pub use template_files::template_in_config;
