//! Downloads models from the Hugging Face hub into its standard cache, which is shared with the Python tools.
//!
//! A cached file is used without asking the hub, so a model never changes under a user. All of a model's files come
//! from the commit that its first file came from.

mod cache;
mod checksum;
mod client;
mod download;
mod incomplete_file;
mod repository;
mod retry;
mod settings;

pub use repository::Repository;
