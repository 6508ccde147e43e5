//! The `temper` command as a user meets it, offline, on the tiny checkpoints in `models/`.

mod backends;
mod bench;
mod chats;
mod classification;
mod code;
mod comparing;
mod continued;
mod data;
mod deployment;
mod errors;
mod experts;
mod exports;
mod extending;
mod extraction;
mod families;
mod figures;
mod generate;
mod gguf;
mod graders;
mod hosts;
mod hub;
mod ilql;
mod init;
mod library;
mod mishaps;
mod physics;
mod physics_data;
mod predict;
mod published;
mod quantized;
mod ranks;
mod real;
mod reports;
mod rewards;
mod runs;
mod searches;
mod serve;
mod serve_replies;
mod shards;
mod sparse;
mod steering;
mod stored;
mod supervised;
mod support;
mod system;
mod tasks;
mod terminal_chat;
mod tokens;

// Each file of tests takes these with `use super::*`.
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use support::*;
