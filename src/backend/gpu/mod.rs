//! The kernels for GPUs, written once in CubeCL and compiled at run time for CUDA or for wgpu.
//!
//! Each file has its kernels, which are the functions marked `#[cube(launch)]`, and the functions that launch them.
//! Start at `matrix`, which says how they read and write. `transformer_ops` puts them behind Temper's traits.
//!
//! The kernels use shared memory but no warp operations or atomics, so they run on any device and give the same bits in
//! every run. Burn's tensor-core kernels, which `matmul::tensor_cores` calls, are chosen by timing, and need not.

mod adamw;
mod attention;
mod cross_entropy;
#[cfg(feature = "cuda")]
mod cuda;
mod delta_rule;
mod elementwise;
mod hadamard;
mod launch;
mod matmul;
mod matrix;
mod metered;
mod reduce;
mod rms_norm;
mod rope;
mod runtime;
mod sampling;
mod svf;
mod swiglu;
#[cfg(test)]
mod tests;
mod transformer_ops;
mod weight;
#[cfg(feature = "wgpu")]
mod wgpu;

#[cfg(feature = "cuda")]
pub use cuda::Cuda;
#[cfg(all(test, feature = "cuda"))]
pub use tests::simulated_card;
#[cfg(feature = "wgpu")]
pub use wgpu::Wgpu;
