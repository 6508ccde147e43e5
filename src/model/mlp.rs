//! The dense feed-forward blocks. The experts of a sparse layer are gated MLPs too.

use burn::tensor::Tensor;

use super::linear::{Linear, RowAdapters};
use crate::backend::{Activation, BackwardFn, MaybeAutodiff, SwigluGrads, TransformerOps, ops};

/// An MLP that every token goes through: that of a dense layer, or a shared expert.
pub(super) enum DenseMlp<B: TransformerOps> {
    Gated(GatedMlp<B>),
    FusedGated(FusedGatedMlp<B>),
    Plain(PlainMlp<B>),
}

impl<B: TransformerOps> DenseMlp<B> {
    /// Maps `[rows, hidden_size]` to the same shape.
    pub fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, adapters: &RowAdapters<B>) -> Tensor<T, 2> {
        match self {
            Self::Gated(mlp) => mlp.forward(x, adapters),
            Self::FusedGated(mlp) => mlp.forward(x, adapters),
            Self::Plain(mlp) => mlp.forward(x, adapters),
        }
    }
}

/// Llama's SwiGLU block or Gemma's GeGLU block: `down_proj(activation(gate_proj(x)) * up_proj(x))`.
pub(super) struct GatedMlp<B: TransformerOps> {
    pub gate_proj: Linear<B>,
    pub activation: Activation,
    pub up_proj: Linear<B>,
    pub down_proj: Linear<B>,
}

impl<B: TransformerOps> GatedMlp<B> {
    /// Maps `[rows, hidden_size]` to the same shape.
    pub fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, adapters: &RowAdapters<B>) -> Tensor<T, 2> {
        let gate = self.gate_proj.forward(x.clone(), adapters); // [rows, intermediate_size]
        let up = self.up_proj.forward(x, adapters); // [rows, intermediate_size]
        self.down_proj.forward(ops::glu::<B, T>(gate, up, self.activation), adapters)
    }

    /// Computes [`Self::forward`] outside any autodiff graph, for an expert, which has SiLU and no biases.
    ///
    /// Also returns the backward function, which gives the gradient of `x` and accumulates those of the adapter.
    pub fn forward_with_backward(
        &self,
        x: Tensor<B, 2>,
        adapters: &RowAdapters<B>,
    ) -> (Tensor<B, 2>, impl BackwardFn<B, 1> + use<B>) {
        let (gate, gate_backward) = self.gate_proj.product_with_backward(x.clone(), adapters);
        let (up, up_backward) = self.up_proj.product_with_backward(x, adapters);
        let inner = B::swiglu(gate.clone(), up.clone());
        let (output, down_backward) = self.down_proj.product_with_backward(inner, adapters);

        let backward = move |grad_output: Tensor<B, 2>| {
            let [grad_inner] = down_backward(grad_output);
            let SwigluGrads { grad_gate, grad_up } = B::swiglu_backward(gate, up, grad_inner);
            let [grad_x_through_gate] = gate_backward(grad_gate);
            let [grad_x_through_up] = up_backward(grad_up);
            [grad_x_through_gate + grad_x_through_up]
        };
        (output, backward)
    }
}

/// A SwiGLU block with one matrix for the gate and the up projection, as Phi-3 and Granite 4.0 have it.
pub(super) struct FusedGatedMlp<B: TransformerOps> {
    pub gate_up_proj: Linear<B>,
    pub down_proj: Linear<B>,
}

impl<B: TransformerOps> FusedGatedMlp<B> {
    /// Maps `[rows, hidden_size]` to the same shape.
    pub fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, adapters: &RowAdapters<B>) -> Tensor<T, 2> {
        let gate_up = self.gate_up_proj.forward(x, adapters); // [rows, 2 * intermediate_size]
        let [gate, up] = ops::split_columns::<B, T, 2>(gate_up, [self.down_proj.module.in_features; 2]);
        self.down_proj.forward(ops::swiglu::<B, T>(gate, up), adapters)
    }
}

/// The block of GPT-2 and GPT-NeoX: `down_proj(activation(up_proj(x)))`.
pub(super) struct PlainMlp<B: TransformerOps> {
    pub up_proj: Linear<B>,
    pub activation: Activation,
    pub down_proj: Linear<B>,
}

impl<B: TransformerOps> PlainMlp<B> {
    /// Maps `[rows, hidden_size]` to the same shape.
    pub fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, adapters: &RowAdapters<B>) -> Tensor<T, 2> {
        let up = self.up_proj.forward(x, adapters); // [rows, intermediate_size]
        self.down_proj.forward(ops::activation::<B, T>(up, self.activation), adapters)
    }
}
