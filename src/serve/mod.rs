//! An HTTP server with OpenAI's interface, over one model and many adapters.
//!
//! One thread speaks HTTP (`connections`, `routes`). It parses each body (`request`) and encodes its prompts
//! (`handler`), and sends a job for each reply to the `engine`, which batches the jobs of all clients. The engine's
//! events come back to the HTTP thread, where `response` turns them into JSON.

mod auth;
mod catalog;
mod connections;
mod engine;
mod error;
mod fields;
mod handler;
mod job;
mod options;
mod prefix_cache;
mod prepare;
pub mod request;
mod response;
mod routes;
mod server;

pub use options::{API_KEY_VARIABLE, ServeOptions};
pub use server::Server;
