//! Plumbing that knows nothing of models: errors, files, limits, progress, seeds and text.

pub mod available;
pub mod error;
pub mod files;
pub mod limits;
pub mod monitor;
pub mod panics;
pub mod random;
pub mod text;
