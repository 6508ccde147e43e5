//! Tests that cover the kernels of the CPU and of ndarray, and helpers for the tests of the whole crate.

mod gradcheck;
mod helpers;
mod lm_head;
mod quantization;

pub use helpers::{assert_close, noise, shared_prefix_layout};
