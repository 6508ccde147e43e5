//! Tests of whole models that need more than the public interface, on the tiny checkpoints in `models/`.

mod adapters;
mod equivalence;
mod fixture;
mod fuzz;
mod gpu;
mod gradients;
mod ilql;
mod layers;
mod losses;
mod objectives;
mod parity;

use std::path::{Path, PathBuf};

pub use fixture::reinforce_config;
use fixture::*;

use crate::backend::TransformerOps;
use crate::config::Precision;
use crate::pretrained::ModelFiles;
use crate::util::random::stream;
