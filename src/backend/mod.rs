//! Everything that depends on where the arithmetic runs.
//!
//! [`TransformerOps`] is the extension of Burn's `Backend` that holds the fast kernels. It has three implementations:
//! `cpu` in SIMD, `gpu` in CubeCL, and `ndarray` in plain Burn tensor operations. [`ops`] pairs each kernel with its
//! backward rule, and models call only those.

mod attention_layout;
mod autodiff;
mod cpu;
mod delta_rule;
pub mod device;
mod device_info;
mod device_profile;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod gpu;
mod host;
pub mod kernel_cases;
pub mod lm_head;
mod matrix;
mod moe_dispatch;
#[cfg(any(test, feature = "ndarray"))]
mod ndarray;
pub mod ops;
mod param;
mod parameter_ops;
mod quantization;
mod recurrent_layout;
mod recurrent_ops;
mod sampling;
#[cfg(test)]
pub mod tests;
mod transformer_ops;

pub use attention_layout::{AttentionLayout, HeadConfig, PAGE_SIZE, PageSpan, Segment};
pub use autodiff::{BackwardFn, GenericLinearFn, LinearFn, MaybeAutodiff, backward_with_grad};
pub use cpu::adamw::{adamw_step_on_host, squared_norm_on_host};
pub use cpu::keep_freed_memory;
pub use cpu::svf::SvfMask;
pub use delta_rule::{DeltaRuleHeads, DeltaRuleInputs, DeltaRuleOutput};
pub use device::{Cpu, DefaultBackend, choose_device, open_device};
pub use device_info::{DEVICE_MEMORY_ENV, DeviceCounters, DeviceInfo};
pub use device_profile::{BatchSizing, DeviceMemory, DeviceProfile, GPU_KV_CACHE_GROWTH, GpuProfile};
#[cfg(all(test, feature = "cuda"))]
pub use gpu::simulated_card;
pub use host::{concat, contiguous, from_host, index_tensor, on_thread_pool, to_host};
pub use matrix::{HostData, HostMatrix, SourceRange, WeightDtype};
pub use moe_dispatch::{ExpertBatch, ExpertChoice, ExpertDispatch};
pub use param::{GradAccumulator, Param, all_gather_columns};
pub use parameter_ops::{AdamWStep, AdamWTensors, ParameterOps};
pub use recurrent_layout::{ConvLayout, PADDING, RecurrentLayout, Run};
pub use recurrent_ops::RecurrentOps;
pub use sampling::{AllowedColumns, SampleRequest, Sampled, SamplingParams};
pub use transformer_ops::{Activation, CosSin, Qkv, RoutedRow, RowGroup, SwigluGrads, TokenLogProbs, TransformerOps};
use transformer_ops::{GELU_TANH_CUBIC, GELU_TANH_LINEAR, NORMAL_PDF_AT_ZERO};
