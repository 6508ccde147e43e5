//! RMSNorm and LayerNorm.

use burn::tensor::{DType, Tensor};

use super::named_param::NamedVector;
use crate::adapter::ActiveAdapters;
use crate::backend::{MaybeAutodiff, TransformerOps, ops};

/// LayerNorm if it has a bias, and else RMSNorm.
///
/// An RMSNorm whose weight is narrower than its input normalises each head on its own.
pub(super) struct Norm<B: TransformerOps> {
    pub weight: NamedVector<B>,
    pub bias: Option<NamedVector<B>>,
    pub eps: f32,
    /// Whether it multiplies by `1 + weight`.
    pub is_zero_centered: bool,
}

impl<B: TransformerOps> Norm<B> {
    /// Normalises `x`, which is `[rows, features]`, and returns it in `dtype`.
    pub fn forward<T: MaybeAutodiff<B>>(
        &self,
        x: Tensor<T, 2>,
        dtype: DType,
        adapters: &ActiveAdapters<B>,
    ) -> Tensor<T, 2> {
        let mut weight = self.weight.resolve(adapters);
        if self.is_zero_centered {
            weight.value = weight.value + 1.0;
        }
        let Some(bias) = &self.bias else {
            return ops::rms_norm::<B, T>(x, &weight, self.eps, dtype);
        };
        let centred = ops::subtract_mean::<B, T>(x);
        let normed = ops::rms_norm::<B, T>(centred, &weight, self.eps, dtype);
        ops::add_bias::<B, T>(normed, &bias.resolve(adapters))
    }
}
