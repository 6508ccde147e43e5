//! The GPU's kernels against their plain Burn bodies on ndarray, and through NVRTC.
//!
//! Without a device the comparisons fail. Mesa's software Vulkan will do for wgpu.

mod kernels;
#[cfg(feature = "cuda")]
mod nvrtc;
#[cfg(feature = "cuda")]
pub mod simulated_card;
