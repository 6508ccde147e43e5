//! Everything that depends on where the arithmetic runs.
//!
//! [`TransformerOps`] is the extension of Burn's `Backend` that holds the fast kernels. It has two implementations:
//! `generic`, in plain Burn tensor operations, and `cpu`, in SIMD. [`ops`] pairs each kernel with its backward rule, and
//! models call only those.

mod attention_layout;
mod autodiff;
mod cpu;
pub mod device;
#[cfg(any(test, feature = "ndarray", feature = "wgpu", feature = "cuda"))]
mod generic;
mod host;
pub mod lm_head;
mod matrix;
mod moe_dispatch;
pub mod ops;
mod param;
mod parameter_ops;
#[cfg(test)]
pub mod tests;
mod transformer_ops;

pub use attention_layout::{AttentionLayout, HeadConfig, PAGE_SIZE, PageSpan, Segment};
pub use autodiff::{BackwardFn, GenericLinearFn, LinearFn, MaybeAutodiff, backward_with_grad};
pub use cpu::adamw::{adamw_step_on_host, squared_norm_on_host};
pub use cpu::keep_freed_memory;
pub use cpu::svf::SvfMask;
pub use device::{Cpu, DefaultBackend, DeviceInfo, choose_device, list_devices, open_device};
pub use host::{contiguous, from_host, index_tensor, on_thread_pool, to_host};
pub use matrix::{HostData, HostMatrix, SourceRange, WeightDtype};
pub use moe_dispatch::{ExpertChoice, ExpertDispatch};
pub use param::{GradAccumulator, Param, all_gather_columns};
pub use parameter_ops::{AdamWStep, AdamWTensors, ParameterOps};
pub use transformer_ops::{Activation, Qkv, RoutedRow, SwigluGrads, TokenLogProbs, TransformerOps};
use transformer_ops::{GELU_TANH_CUBIC, GELU_TANH_LINEAR, NORMAL_PDF_AT_ZERO};
