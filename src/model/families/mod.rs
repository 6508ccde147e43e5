//! Maps the `config.json` of each family of models onto the one decoder. A field is honoured, or refused by name.
//!
//! To add a family, write a function that reads its config, and list it in `registry`.

mod common;
mod deepseek;
mod gemma;
mod gpt;
mod granite;
mod hf_config;
mod lfm2;
mod llama;
mod moe;
mod olmo;
mod phi3;
mod qwen3_5;
mod registry;
mod rope;
mod smollm3;
