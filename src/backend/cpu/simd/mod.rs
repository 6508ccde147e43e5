//! Vectors of sixteen f32 lanes on each instruction set.
//!
//! Each instruction set has a token type that implements [`Simd`]. A value of that type proves that the processor has
//! the instructions, since only its `detect` makes one. That proof justifies every `unsafe` block around an intrinsic,
//! and lets the kernels themselves be safe code. Each way to multiply bytes likewise has an [`IntegerSimd`] token.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod impl_simd;
mod integer;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod prefetch;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use integer::{IntegerSimd, Vector};
#[cfg(target_arch = "aarch64")]
pub use neon::{Neon, NeonMull, NeonSdot};
pub use portable::Portable;
pub use prefetch::{prefetch_l1, prefetch_l2};
pub use vector::{CacheLine, LANES, Simd};
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx2Madd, Avx512, Avx512Bf16, Avx512Madd, Avx512Vnni, AvxVnni};
