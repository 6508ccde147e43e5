//! An HTTP server with OpenAI's interface, over one model and many adapters.
//!
//! One thread speaks HTTP (`connections`, `routes`). It parses each body (`request`) and encodes its prompts
//! (`handler`), and sends a job for each reply to the `engine`, which batches the jobs of all clients. The engine's
//! events come back to the HTTP thread, where `replies` decodes and parses them, and `response` turns them into JSON.

mod auth;
mod catalog;
mod connections;
mod engine;
mod error;
mod fields;
mod handler;
mod job;
mod logprobs;
mod metrics;
mod options;
mod prefill_budget;
mod prefix_cache;
mod prepare;
mod replies;
mod reply_form;
pub mod request;
mod response;
mod routes;
mod server;
mod tool_choice;

pub use options::{API_KEY_VARIABLE, ServeOptions};
pub use server::Server;
