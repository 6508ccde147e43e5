//! The parts of [`TransformerOps`] that have no default body.

use burn::tensor::{DType, Tensor};
use burn_ndarray::{NdArray, NdArrayDevice};

use super::attention::{AttentionPlan, LayerKvCache};
use crate::backend::{
    AttentionLayout, HeadConfig, HostMatrix, ParameterOps, Qkv, RecurrentOps, TransformerOps, WeightDtype, from_host,
    index_tensor, to_host,
};

impl ParameterOps for NdArray {}

impl RecurrentOps for NdArray {}

impl TransformerOps for NdArray {
    /// A weight is rounded to its dtype, but kept in f32.
    type Weight = Tensor<Self, 2>;
    /// The cache is `None` until its first write, which tells its width.
    type LayerKvCache = Option<LayerKvCache<Self>>;
    type AttentionPlan = AttentionPlan<Self>;

    fn bytes_per_weight(_dtype: WeightDtype) -> f64 {
        size_of::<f32>() as f64
    }

    fn pack_weight(matrix: HostMatrix, dtype: WeightDtype, device: &NdArrayDevice) -> Self::Weight {
        let rounded = matrix.cast(dtype);
        from_host(rounded.to_f32(), rounded.columns, device)
    }

    fn pack_master_weight(master: Tensor<Self, 2>, dtype: WeightDtype) -> Self::Weight {
        let [_, in_features] = master.dims();
        let device = master.device();
        Self::pack_weight(HostMatrix::from_f32(to_host(master), in_features), dtype, &device)
    }

    fn packed_embedding(weight: &Self::Weight, rows: &[u32]) -> Tensor<Self, 2> {
        weight.clone().select(0, index_tensor(rows, &weight.device()))
    }

    fn packed_linear(x: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2> {
        x.matmul(weight.clone().transpose())
    }

    fn linear_backward_input(grad_output: Tensor<Self, 2>, weight: &Self::Weight) -> Tensor<Self, 2> {
        grad_output.matmul(weight.clone())
    }

    fn svf_residual(
        x: Tensor<Self, 2>,
        coordinates: Tensor<Self, 2>,
        delta: Tensor<Self, 2>,
        basis: &Self::Weight,
    ) -> Tensor<Self, 2> {
        x + (coordinates * delta).matmul(basis.clone())
    }

    fn attention_plan(
        layout: &AttentionLayout,
        heads: HeadConfig,
        softcap: Option<f32>,
        _dtype: DType,
        device: &NdArrayDevice,
    ) -> Self::AttentionPlan {
        AttentionPlan::new(layout, heads, softcap, device)
    }

    fn paged_attention(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        kv_cache: &mut Self::LayerKvCache,
    ) -> Tensor<Self, 2> {
        plan.attention(qkv, sliding_window, kv_cache)
    }

    fn paged_attention_backward(
        qkv: Qkv<Tensor<Self, 2>>,
        plan: &Self::AttentionPlan,
        sliding_window: Option<usize>,
        grad_output: Tensor<Self, 2>,
    ) -> Qkv<Tensor<Self, 2>> {
        plan.attention_backward(qkv, sliding_window, grad_output)
    }
}
