//! Causal grouped-query attention over a paged KV cache, which never holds the scores, as in FlashAttention.
//!
//! A *query* is one head of one row. The queries that share a KV head are numbered `row * num_kv_groups + group`, and
//! cut into *tiles* of [`PAGE_SIZE`](crate::backend::PAGE_SIZE). One cube pairs a tile with one page of keys at a time,
//! with a unit for each pair of a query and a key. Prefill, decoding and training all use the same kernel.

mod backward;
mod forward;
mod head_layout;
mod kv_pages;
mod plan;
mod tile;

pub use backward::attention_backward;
pub use forward::attention;
pub use kv_pages::KvPages;
pub use plan::AttentionPlan;
