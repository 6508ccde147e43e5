//! Singular-value fine-tuning (SVF), from Transformer² (Sun, Cetin and Tang, 2025).
//!
//! For `W = U diag(s) Vᵀ`, the adapter holds one logit `z` for each singular value and multiplies that value by
//! `ρ = m / m̄`, where `m = sigmoid(z)` and `m̄` is the mean of `m` weighted by `s`. The sum of the singular values
//! is thus kept, and any constant `z` gives the base model.
//!
//! No dense weight is rebuilt. The change is a residual: `W (I + V diag(ρ - 1) Vᵀ)` for a tall matrix, and
//! `(I + U diag(ρ - 1) Uᵀ) W` for a wide one.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::ActiveAdapters;
use super::svd::Svd;
use super::svf_delta::SvfDelta;
use crate::backend::{SvfMask, TransformerOps, concat, from_host};
use crate::optim::{NamedTensors, ParameterInfo, UpdateRule};

/// SVF on some matrices. Each has one parameter, its logits, which is named like its module.
pub struct Svf<B: TransformerOps> {
    matrices: Vec<SvfMatrix<B>>,
}

struct SvfMatrix<B: TransformerOps> {
    svd: Arc<Svd<B>>,
    /// `[1, rank]`, on the device.
    singular_values: Tensor<B, 2>,
}

impl<B: TransformerOps> SvfMatrix<B> {
    fn name(&self) -> &str {
        &self.svd.module.name
    }
}

impl<B: TransformerOps> Svf<B> {
    pub fn new(svds: Vec<Arc<Svd<B>>>, device: &B::Device) -> Self {
        let upload = |svd: Arc<Svd<B>>| {
            let singular_values = from_host(svd.singular_values.clone(), svd.singular_values.len(), device);
            SvfMatrix { svd, singular_values }
        };
        Self { matrices: svds.into_iter().map(upload).collect() }
    }

    /// Returns each matrix's singular values on the host.
    pub fn singular_values(&self) -> impl Iterator<Item = &[f32]> {
        self.matrices.iter().map(|matrix| &matrix.svd.singular_values[..])
    }

    pub(super) fn parameter_infos(&self) -> Vec<ParameterInfo> {
        let info =
            |matrix: &SvfMatrix<B>| ParameterInfo::new(matrix.name(), matrix.singular_values.dims(), UpdateRule::Decay);
        self.matrices.iter().map(info).collect()
    }

    /// Installs one adapter for each set of logits.
    ///
    /// The step from logits to `ρ - 1` is taken once, outside Burn's graph. The backward passes add up the gradient of
    /// `ρ - 1`, and [`Self::gradients`] takes that sum back to the logits.
    pub(super) fn install(&self, active: &mut ActiveAdapters<B>, adapters: &[&NamedTensors<B>]) {
        for matrix in &self.matrices {
            let logits = adapters.iter().map(|logits| logits.get(matrix.name())).collect();
            let delta = B::svf_delta(concat(logits, 0), matrix.singular_values.clone()); // [num_adapters, rank]
            let delta = active.grads.param(matrix.name(), delta);
            let Svd { module, singular_vectors, .. } = &*matrix.svd;
            let long_side = module.out_features.max(module.in_features);
            let svf = SvfDelta { singular_vectors: singular_vectors.clone(), delta, long_side, merged: None };
            active.svf.insert(matrix.name().to_owned(), svf);
        }
    }

    /// Returns the gradients of the logits.
    pub(super) fn gradients(&self, logits: &NamedTensors<B>, active: &ActiveAdapters<B>) -> NamedTensors<B> {
        let mut grads = NamedTensors::default();
        for matrix in &self.matrices {
            let grad_delta = active.grads.take(matrix.name(), &matrix.singular_values.device());
            let grad = B::svf_delta_backward(logits.get(matrix.name()), matrix.singular_values.clone(), grad_delta);
            grads.insert(matrix.name(), grad);
        }
        grads
    }

    /// Returns each matrix's name with its `ρ - 1`, for the report.
    pub(super) fn deltas(&self, mut flat_logits: &[f32]) -> Vec<(String, Vec<f64>)> {
        let mut deltas = Vec::new();
        for matrix in &self.matrices {
            let singular_values = &matrix.svd.singular_values;
            let logits = flat_logits.split_off(..singular_values.len()).expect("there are logits for every matrix");
            deltas.push((matrix.name().to_owned(), SvfMask::new(singular_values, logits).delta().collect()));
        }
        deltas
    }
}
