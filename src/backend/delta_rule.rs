//! What the kernels of the gated delta rule take and give.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// The inputs of the gated delta rule, or their gradients.
#[derive(Clone)]
pub struct DeltaRuleInputs<T> {
    /// `[rows, num_heads * key_dim]`.
    pub q: T,
    /// `[rows, num_heads * key_dim]`.
    pub k: T,
    /// `[rows, num_heads * value_dim]`.
    pub v: T,
    /// `[rows, num_heads]`: the logarithm of the factor by which a row decays the state.
    pub log_decay: T,
    /// `[rows, num_heads]`: how far a row moves the state towards its value.
    pub beta: T,
}

impl<T> DeltaRuleInputs<T> {
    pub fn map<U>(self, mut function: impl FnMut(T) -> U) -> DeltaRuleInputs<U> {
        let Self { q, k, v, log_decay, beta } = self;
        DeltaRuleInputs {
            q: function(q),
            k: function(k),
            v: function(v),
            log_decay: function(log_decay),
            beta: function(beta),
        }
    }
}

/// The sizes of the gated delta rule. Each head's state is `[key_dim, value_dim]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeltaRuleHeads {
    pub num_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaRuleHeads {
    /// Returns the number of values in the state of one sequence.
    pub fn state_size(&self) -> usize {
        self.num_heads * self.key_dim * self.value_dim
    }
}

/// The result of [`gated_delta_rule`](super::RecurrentOps::gated_delta_rule).
pub struct DeltaRuleOutput<B: Backend> {
    /// `[rows, num_heads * value_dim]`.
    pub output: Tensor<B, 2>,
    /// `[rows, num_heads * value_dim]`: each row's `v - Sᵀk`, which the backward pass needs.
    pub residual: Tensor<B, 2>,
    pub states: Tensor<B, 2>,
}
