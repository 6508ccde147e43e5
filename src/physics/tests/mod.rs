//! Tests that span several files of the physics module.

mod custom_network;
mod file_layouts;
mod fixtures;
mod pytorch_parity;

#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub use pytorch_parity::check_against_pytorch;
