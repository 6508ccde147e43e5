//! The decoder-only transformer, the batches that it reads, and the families of checkpoints that map onto it.
//!
//! The forward pass reads as `modeling_llama.py` does. Start at `decoder`, and go down through `layer` to `attention`,
//! `mlp` and `moe`, and from there to `linear`, where adapters apply. `short_conv` and `gated_delta_net` stand
//! in for attention in some families. `kv_cache` holds the keys and values of earlier tokens, and
//! `gradient_checkpointing` drives the backward pass.
//!
//! A batch is a flat list of tokens without padding, so activations are `[rows, features]`, with a row for each token.
//! Code that is generic over `T: MaybeAutodiff<B>` serves both inference (`T = B`) and training (`T = Autodiff<B>`).

mod attention;
mod batch;
mod block_table;
mod cache_spec;
mod config;
mod context;
mod decoder;
mod esft;
mod expert_parallel;
mod families;
mod gated_delta_net;
mod gradient_checkpointing;
mod grouped_experts;
mod kv_cache;
mod layer;
mod layer_builder;
mod linear;
mod load;
mod loader;
mod memory_limits;
mod mla;
mod mlp;
mod moe;
mod multimodal;
mod named_param;
mod norm;
mod param_specs;
mod recurrent_states;
mod rope;
mod router;
mod sharding;
mod short_conv;
mod state_dict;
mod weight_dtypes;
pub mod weight_names;
mod window_pages;

pub use batch::{Batch, PackedBatch, common_prefix_len};
pub use block_table::{BlockTable, PageAllocator};
pub use cache_spec::{CacheSpec, PrefixKey};
pub use config::{GatedDeltaNetConfig, LayerType, ModelConfig, MoeConfig};
pub use decoder::Decoder;
pub use gradient_checkpointing::TrainForward;
pub use kv_cache::KvCache;
pub use memory_limits::{MAX_LOGIT_COPIES, MemoryLimits};
pub use mla::MLA_NORM_EPS;
pub use rope::RopeScaling;
pub use weight_dtypes::ParameterCounts;
