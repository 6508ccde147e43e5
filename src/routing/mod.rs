//! How much a task uses each expert of a sparse model, and the selection of the experts that it uses most.
//!
//! This is the first half of expert-specialised fine-tuning (ESFT). The scores come from running the model (`measure`)
//! or from the logs of ESFT's own code (`logs`).

mod files;
mod heat_map;
mod logs;
mod measure;
mod scores;

pub use files::{HEAT_MAP_FILE, SCORES_FILE};
pub use scores::ExpertScores;
