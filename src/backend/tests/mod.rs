//! Tests that cover both implementations of the kernels, and helpers for the tests of the whole crate.

mod gradcheck;
mod helpers;
mod lm_head;

pub use helpers::{assert_close, noise, shared_prefix_layout};
