//! The value heads of ILQL (Snell et al., 2023), which read a model's final hidden states.
//!
//! Each head is two linear layers around a ReLU. The V head has one output. A Q head has one for each token, and a
//! target network: a slowly moving copy of itself. Only the targets steer generation, so they and V are what is saved.

mod config;
mod heads;
mod stored;

use config::PREFIX;
pub use config::{IlqlDecoding, ReturnScaling, TransitionMask, ValueHeadsConfig};
pub use heads::{ValueHeadOutput, ValueHeads};
pub use stored::{SETTINGS_FILE, StoredValueHeads, TENSORS_FILE};
