//! What SVF does to one matrix in a forward pass, and the merged weight that can stand in for that.

use std::sync::{Arc, OnceLock};

use burn::tensor::Tensor;

use super::TargetModule;
use crate::backend::{DeviceProfile, Param, TransformerOps, WeightDtype, contiguous, ops};

/// On a GPU, a pass over fewer tokens than this is bound by launches and by reading the weights, and takes no less time.
const MIN_TOKENS_PER_PASS: usize = 256;

#[derive(Clone)]
pub(super) struct SvfDelta<B: TransformerOps> {
    /// `[rank, rank]`: the singular vectors on the matrix's short side, as rows.
    pub singular_vectors: B::Weight,
    /// `[num_adapters, rank]`: each adapter's `ρ - 1`.
    pub delta: Param<B>,
    /// The length of the matrix's long side.
    pub long_side: usize,
    /// Set if the adapted matrix is to be formed once, in place of applying the residual to every token.
    pub merged: Option<Arc<MergedWeight<B>>>,
}

pub(super) struct MergedWeight<B: TransformerOps> {
    dtype: WeightDtype,
    weight: OnceLock<Param<B, B::Weight>>,
}

/// An upper bound on the work of one call that generates or scores.
#[derive(Debug, Clone, Copy)]
pub struct InferenceWork {
    pub num_tokens: usize,
    /// The forward passes that must follow each other, such as the steps of decoding.
    pub num_passes: usize,
}

/// Returns the most bytes that merged weights may take. The KV cache may take another half of what is free.
pub(super) fn max_merged_bytes(profile: DeviceProfile) -> f64 {
    profile.usable_bytes().map_or(0.5e9, |usable_bytes| 0.25 * usable_bytes)
}

impl<B: TransformerOps> SvfDelta<B> {
    fn num_weights(&self) -> f64 {
        let [_, rank] = self.delta.value.dims();
        (self.long_side * rank) as f64
    }

    pub fn merged_bytes(&self, dtype: WeightDtype) -> f64 {
        self.num_weights() * B::bytes_per_weight(dtype)
    }

    /// Merging applies the residual to each vector along the long side, and converts the matrix twice. That is counted
    /// as twice as many tokens. A quantized weight is never merged, since it would be rounded a second time.
    pub fn is_worth_merging(&self, work: InferenceWork, dtype: WeightDtype, profile: DeviceProfile) -> bool {
        let Some(gpu) = profile.gpu else { return false };
        let [num_adapters, _] = self.delta.value.dims();
        let fits_in_f32 = self.merged_bytes(WeightDtype::F32) <= gpu.large_tensor_bytes();
        let tokens = work.num_tokens.max(work.num_passes.saturating_mul(MIN_TOKENS_PER_PASS));
        num_adapters == 1 && !dtype.is_quantized() && fits_in_f32 && tokens >= 2 * self.long_side
    }

    pub fn merge_when_used(&mut self, dtype: WeightDtype) {
        self.merged = Some(Arc::new(MergedWeight { dtype, weight: OnceLock::new() }));
    }

    /// Returns the adapted weight, if it is to be merged. A rank's shard of a matrix is not.
    pub fn merged_weight(&self, module: &TargetModule, base: &Param<B, B::Weight>) -> Option<&Param<B, B::Weight>> {
        let merged = self.merged.as_ref().filter(|_| base.shard.is_none())?;
        let merge = || Param::frozen(B::pack_master_weight(self.adapted_matrix(module, &base.value), merged.dtype));
        Some(merged.weight.get_or_init(merge))
    }

    /// Returns `W (I + V diag(δ) Vᵀ)` for a tall matrix and `(I + U diag(δ) Uᵀ) W` for a wide one, in f32.
    fn adapted_matrix(&self, module: &TargetModule, base: &B::Weight) -> Tensor<B, 2> {
        let all_rows: Vec<u32> = (0..module.out_features as u32).collect();
        let weight = B::packed_embedding(base, &all_rows); // [out_features, in_features]
        let apply_to_rows = |rows| {
            let (adapted, _backward) = ops::svf_with_backward(rows, &self.singular_vectors, self.delta.clone());
            adapted
        };
        if module.is_tall() { apply_to_rows(weight) } else { contiguous(apply_to_rows(weight.transpose()).transpose()) }
    }
}
