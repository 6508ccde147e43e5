//! Everything that depends on where the arithmetic runs.
//!
//! [`Kernels`] is the small extension of Burn's `Backend` behind which speed lives. It has two bodies: `portable`, in
//! Burn tensors, and `cpu`, in SIMD. [`ops`] pairs each kernel with its one backward rule, and models call only those.

mod cpu;
mod groups;
pub mod head;
mod layout;
mod matrix;
pub mod ops;
mod part;
#[cfg(any(test, feature = "ndarray", feature = "wgpu", feature = "cuda"))]
mod portable;
pub mod select;
mod tape;
#[cfg(test)]
pub mod tests;

use burn_tensor::backend::Backend;
use burn_tensor::{Int, Tensor, TensorData};

pub use cpu::keep_freed_memory;
pub use groups::{Grouping, Pick};
pub use layout::{Heads, Layout, PAGE, Run, Span};
pub use matrix::{Matrix, Storage, Values, transposed};
pub use part::{Gradient, Part, joined};
pub use select::{Cpu, Hardware, Selected, choose_device, devices, open_device};
pub use tape::{Recorded, Rule, Tape, carry_back};

/// Activations: one row of f32 for each token.
pub type Rows<B> = Tensor<B, 2>;

/// A function of each value on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Relu,
    /// `x Φ(x)`, with the normal distribution's `Φ`.
    Gelu,
    /// The same with GPT-2's approximation of `Φ`, which is `sigmoid(a x + b x³)`.
    GeluTanh,
}

/// The `a` and `b` of [`Activation::GeluTanh`].
const GELU_CUBIC: [f32; 2] = [1.595_769, 1.595_769 * 0.044_715];
/// The normal density at 0.
const NORMAL_PEAK: f32 = 0.398_942_3;

/// The operations that take a decoder's time, forward and backward. None of them records gradients.
pub trait Kernels: Hardware {
    /// A frozen `[out, in]` matrix. Clones share their values.
    type Weight: Clone + Send + Sync + 'static;
    /// One layer's keys and values, in pages.
    type Cache: Default + Send;
    /// A [`Layout`] in the form that attention reads.
    type Plan: Send + Sync + 'static;

    /// The bytes of the host's memory that one value of a weight occupies.
    fn bytes_per_weight(storage: Storage) -> usize;

    /// With its values rounded to `storage`.
    fn weight(matrix: Matrix, storage: Storage, device: &Self::Device) -> Self::Weight;

    fn weight_rows(weight: &Self::Weight, rows: &[u32]) -> Rows<Self>;

    /// `x Wᵀ`.
    fn project(x: Rows<Self>, weight: &Self::Weight) -> Rows<Self>;

    /// `x W`, the gradient of [`Self::project`].
    fn project_transposed(x: Rows<Self>, weight: &Self::Weight) -> Rows<Self>;

    /// `x + (delta ⊙ coordinates) basis`, where `delta` is a single row or has one for each of `x`.
    fn add_along(x: Rows<Self>, coordinates: Rows<Self>, delta: Rows<Self>, basis: &Self::Weight) -> Rows<Self>;

    /// `start + a b` in f32, for a `b` that is too small or too short-lived to be worth making a weight of.
    fn add_product(start: Option<Rows<Self>>, a: Rows<Self>, b: Rows<Self>) -> Rows<Self>;

    /// `start + aᵀ b` in f32: a sum over the rows, as a matrix's gradient is.
    fn add_outer(start: Option<Rows<Self>>, a: Rows<Self>, b: Rows<Self>) -> Rows<Self>;

    /// The single row `Σ a ⊙ b`.
    fn column_dots(a: Rows<Self>, b: Rows<Self>) -> Rows<Self>;

    /// A row for every `per_row` of the picks: their weighted sum.
    fn mix_rows(parts: &[Rows<Self>], picks: &[Pick], per_row: usize) -> Rows<Self>;
    /// The dot product of each pick, without its weight, with the row of `x` that [`Self::mix_rows`] would add it to.
    fn dot_rows(parts: &[Rows<Self>], picks: &[Pick], x: Rows<Self>) -> Rows<Self>;

    /// Adds a single row to each of `x`.
    fn shift(x: Rows<Self>, row: Rows<Self>) -> Rows<Self>;
    /// Each row less its mean.
    fn centre(x: Rows<Self>) -> Rows<Self>;
    fn rms_norm(x: Rows<Self>, gain: Rows<Self>, epsilon: f32) -> Rows<Self>;

    fn rms_norm_grad(x: Rows<Self>, gain: Rows<Self>, epsilon: f32, grad: Rows<Self>) -> Rows<Self>;

    fn activate(x: Rows<Self>, activation: Activation) -> Rows<Self>;
    fn activate_grad(x: Rows<Self>, activation: Activation, grad: Rows<Self>) -> Rows<Self>;

    /// `silu(gate) ⊙ up`.
    fn gated(gate: Rows<Self>, up: Rows<Self>) -> Rows<Self>;

    fn gated_grad(gate: Rows<Self>, up: Rows<Self>, grad: Rows<Self>) -> [Rows<Self>; 2];

    /// Turns the start of every head of this `width` against what follows it. Both parts are as wide as `cos` and `sin`.
    fn rotate(x: Rows<Self>, width: usize, cos: Rows<Self>, sin: Rows<Self>) -> Rows<Self>;

    /// The log-softmax of each row.
    fn log_probs(logits: Rows<Self>) -> Rows<Self>;

    /// For each row, the log-probability of its `taken` column beside a 1 if that is the first of the likeliest; and the gradient
    /// of that log-probability.
    fn log_prob_of(logits: Rows<Self>, taken: &[u32]) -> [Rows<Self>; 2];

    fn exp(x: Rows<Self>) -> Rows<Self>;

    fn plan(layout: &Layout, heads: Heads, device: &Self::Device) -> Self::Plan;

    /// Writes keys and values to the cache, then lets each query attend to the last `window` positions of its run.
    fn attend(qkv: [Rows<Self>; 3], plan: &Self::Plan, window: Option<usize>, cache: &mut Self::Cache) -> Rows<Self>;

    /// The gradient of [`Self::attend`] from an empty cache. The scores are computed again, not kept.
    fn attend_grad(qkv: [Rows<Self>; 3], plan: &Self::Plan, window: Option<usize>, grad: Rows<Self>)
    -> [Rows<Self>; 3];
}

/// Runs `work` on a thread of the pool. Each kernel would otherwise have to be handed over and waited for.
pub fn in_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| work())
}

/// Row-major `values` as a tensor that is `width` wide.
pub fn from_host<B: Backend>(values: Vec<f32>, width: usize, device: &B::Device) -> Rows<B> {
    let shape = [values.len() / width, width];
    Tensor::from_data(TensorData::new(values, shape), device)
}

pub fn to_host<B: Backend>(x: Rows<B>) -> Vec<f32> {
    x.into_data().convert::<f32>().into_vec().expect("the data was just converted to f32")
}

pub fn indices<B: Backend>(values: &[u32], device: &B::Device) -> Tensor<B, 1, Int> {
    let values: Vec<i32> = values.iter().map(|&value| value as i32).collect();
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), device)
}
