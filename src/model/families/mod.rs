//! Maps the `config.json` of each family of models onto the one decoder. A field is honoured, or refused by name.
//!
//! To add a family, write a function that reads its config, and list it in `registry`.

mod common;
mod deepseek;
mod gpt;
mod hf_config;
mod llama;
mod moe;
mod registry;
mod rope;
