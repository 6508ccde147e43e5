//! The linear layer. Every product within a decoder layer goes through it, so this is where adapters apply.

use burn::tensor::Tensor;

use super::named_param::{NamedMatrix, NamedVector};
use crate::adapter::{ActiveAdapters, RowAdapterIds, TargetModule, WithBackward};
use crate::backend::{MaybeAutodiff, TransformerOps, ops};

/// The active adapters, and which of them serves each row of an input.
pub(super) struct RowAdapters<'a, B: TransformerOps> {
    pub active: &'a ActiveAdapters<B>,
    pub ids: RowAdapterIds,
}

impl<B: TransformerOps> RowAdapters<'_, B> {
    /// Returns the adapters for an input that is made of these `rows`.
    pub fn select(&self, rows: &[u32]) -> Self {
        Self { active: self.active, ids: self.ids.select(rows) }
    }
}

/// `x Wᵀ + b`, where each row of `x` sees `W` as its own adapter changes it.
pub(super) struct Linear<B: TransformerOps> {
    pub module: TargetModule,
    pub weight: NamedMatrix<B>,
    pub bias: Option<NamedVector<B>>,
}

impl<B: TransformerOps> Linear<B> {
    /// Maps `[rows, in_features]` to `[rows, out_features]`.
    pub fn forward<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>, adapters: &RowAdapters<B>) -> Tensor<T, 2> {
        // A custom adapter wraps the whole layer. The built-in adapters apply within the product.
        adapters.active.custom_linear(&self.module, x, |x| {
            let product = T::custom_op([x], |[x]| self.product_with_backward(x, adapters));
            match &self.bias {
                Some(bias) => ops::add_bias::<B, T>(product, &bias.resolve(adapters.active)),
                None => product,
            }
        })
    }

    /// Returns the adapted `x Wᵀ`, without the bias, and the function that takes its gradient back to `x`.
    ///
    /// [`Self::forward`] hands that function to Burn's autodiff. Expert parallelism, which works outside any graph,
    /// calls it by hand, and so cannot serve a custom adapter.
    pub fn product_with_backward(&self, x: Tensor<B, 2>, adapters: &RowAdapters<B>) -> WithBackward<B> {
        let weight = self.weight.resolve(adapters.active);
        adapters.active.linear_with_backward(&self.module, weight, x, &adapters.ids)
    }
}
