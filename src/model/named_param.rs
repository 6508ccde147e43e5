//! The frozen parameters of the base model, each with the name under which an adapter can replace it.
//!
//! Full fine-tuning and ESFT never change the base model. They supply trained copies of its parameters instead.

use burn::tensor::Tensor;

use crate::adapter::ActiveAdapters;
use crate::backend::{Param, TransformerOps};

/// A matrix `[out_features, in_features]`, packed for the backend.
#[derive(Clone)]
pub(super) struct NamedMatrix<B: TransformerOps> {
    pub name: String,
    pub base: Param<B, B::Weight>,
}

impl<B: TransformerOps> NamedMatrix<B> {
    /// Returns the adapter's replacement for this matrix if it has one, and else the base model's matrix.
    pub fn resolve<'a>(&'a self, adapters: &'a ActiveAdapters<B>) -> &'a Param<B, B::Weight> {
        adapters.matrix(&self.name, &self.base)
    }
}

/// A bias or the weight of a norm, as `[1, features]`.
pub(super) struct NamedVector<B: TransformerOps> {
    pub name: String,
    pub base: Tensor<B, 2>,
}

impl<B: TransformerOps> NamedVector<B> {
    /// Returns the adapter's replacement for this vector if it has one, and else the base model's vector.
    pub fn resolve(&self, adapters: &ActiveAdapters<B>) -> Param<B> {
        adapters.vector(&self.name, &self.base)
    }
}
