//! The tuned CPU backend: Burn's Flex tensors, with Temper's own SIMD kernels reading and writing their memory.
//!
//! `transformer_ops` implements the kernel trait and is the place to start reading. It calls:
//!
//! - `gemm` for products with a `packed_weight`, and `sgemm` for those of two plain f32 matrices;
//! - `attention` and `attention_backward`, over the paged KV cache of `kv_pages`;
//! - `rowwise` for norms, activations, RoPE and softmax.
//!
//! Each is compiled for every `simd::Simd`, and `isa` chooses the instruction set at run time. The optimiser's kernels
//! are in `parameter_ops`, and those of recurrent layers in `recurrent_ops` and `delta_rule`.
#![allow(unsafe_code, reason = "SIMD intrinsics, buffers that are not zeroed, and advice to the allocator")]

pub mod adamw;
mod allocator;
mod attention;
mod attention_backward;
mod buffer;
mod contiguous;
pub mod delta_rule;
mod gemm;
mod int4;
mod isa;
mod kv_pages;
mod math;
mod packed_weight;
mod parameter_ops;
mod recurrent_ops;
mod rowwise;
mod sgemm;
mod simd;
pub mod svf;
#[cfg(test)]
mod tests;
mod transformer_ops;
mod weight_memory;

pub use allocator::keep_freed_memory;
pub use isa::{Isa, with_portable_isa};

#[cfg(target_endian = "big")]
compile_error!("Temper's kernels and file formats assume a little-endian processor");
