//! Expert-specialised fine-tuning (ESFT; Wang et al., 2024): which experts of a mixture-of-experts model are trained,
//! and the folders that ESFT's own code saves.

mod read;
mod selection;

pub(super) use read::read;
pub use selection::{CONFIG_FILE, ExpertSelection, TENSORS_FILE};
