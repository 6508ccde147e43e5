//! The kernels that work on trained parameters, so that these never leave the device during a step.

use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;
use burn::tensor::backend::Backend;

use super::to_host;

/// The numbers that define one AdamW update of one tensor.
#[derive(Debug, Clone, Copy)]
pub struct AdamWStep {
    /// The number of the update, counted from 1.
    pub step: usize,
    pub learning_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient. This is how clipping is applied.
    pub grad_scale: f64,
}

impl AdamWStep {
    /// PyTorch's default.
    pub const EPS: f64 = 1e-8;

    pub fn bias_correction1(&self) -> f64 {
        1.0 - self.beta1.powf(self.step as f64)
    }

    pub fn bias_correction2(&self) -> f64 {
        1.0 - self.beta2.powf(self.step as f64)
    }

    /// Returns the factor by which decoupled weight decay shrinks the parameter.
    pub fn decay_factor(&self) -> f32 {
        (1.0 - self.learning_rate * self.weight_decay) as f32
    }
}

/// A parameter with its two AdamW moments, all of one shape.
pub struct AdamWTensors<T> {
    pub param: T,
    pub exp_avg: T,
    pub exp_avg_sq: T,
}

/// The kernels of the optimiser, and of SVF's mapping from logits to singular values. The default bodies are in plain
/// Burn tensor operations.
pub trait ParameterOps: Backend {
    /// Applies one AdamW update. Tensors that have no other owner are updated in place.
    fn adamw_step(
        tensors: AdamWTensors<Tensor<Self, 2>>,
        grad: Tensor<Self, 2>,
        step: &AdamWStep,
    ) -> AdamWTensors<Tensor<Self, 2>> {
        let grad = grad * step.grad_scale;
        let exp_avg = tensors.exp_avg * step.beta1 + grad.clone() * (1.0 - step.beta1);
        let exp_avg_sq = tensors.exp_avg_sq * step.beta2 + grad.clone() * grad * (1.0 - step.beta2);
        let denominator = (exp_avg_sq.clone() / step.bias_correction2()).sqrt() + AdamWStep::EPS;
        let update = exp_avg.clone() / denominator * (step.learning_rate / step.bias_correction1());
        AdamWTensors { param: tensors.param * step.decay_factor() - update, exp_avg, exp_avg_sq }
    }

    /// Returns the sum of the squares of all elements of all tensors, with a single readback.
    fn squared_norm(tensors: Vec<Tensor<Self, 2>>) -> f64 {
        if tensors.is_empty() {
            return 0.0;
        }
        let partial_sums = tensors.into_iter().map(|tensor| (tensor.clone() * tensor).sum()).collect();
        to_host(Tensor::<Self, 1>::cat(partial_sums, 0)).into_iter().map(f64::from).sum()
    }

    /// Computes SVF's `ρ - 1` for each row of `logits`, `[num_adapters, rank]`, from `singular_values`, `[1, rank]`.
    /// Here `ρ = m / m̄`, `m = sigmoid(logits)`, and `m̄` is the mean of `m` weighted by the singular values.
    fn svf_delta(logits: Tensor<Self, 2>, singular_values: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let Mask { mask, mean, .. } = Mask::new(logits, singular_values);
        (mask - mean.clone()) / mean
    }

    /// Computes the gradient of [`Self::svf_delta`] with respect to a single row of logits.
    fn svf_delta_backward(
        logits: Tensor<Self, 2>,
        singular_values: Tensor<Self, 2>,
        grad: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        let Mask { mask, mean, weights } = Mask::new(logits, singular_values);
        let rho = mask.clone() / mean;
        let through_mean = (grad.clone() * rho.clone()).sum_dim(1); // [1, 1]
        (grad - through_mean * weights) * rho * (1.0 - mask)
    }
}

/// SVF's logits are raised to this bound, so that no mask vanishes altogether, which would make `ρ` 0/0.
pub const MIN_SVF_LOGIT: f32 = -60.0;
/// Singular values are raised to this bound, so that a matrix of zeros gets equal weights. It stays zero under any `ρ`.
pub const MIN_SINGULAR_VALUE: f32 = 1e-30;

/// SVF's mask `m = sigmoid(z)`, and its mean weighted by the singular values.
struct Mask<B: Backend> {
    /// `[num_adapters, rank]`.
    mask: Tensor<B, 2>,
    /// `[num_adapters, 1]`.
    mean: Tensor<B, 2>,
    /// `[1, rank]`: the singular values divided by their sum.
    weights: Tensor<B, 2>,
}

impl<B: Backend> Mask<B> {
    fn new(logits: Tensor<B, 2>, singular_values: Tensor<B, 2>) -> Self {
        let singular_values = singular_values.clamp_min(MIN_SINGULAR_VALUE);
        let weights = singular_values.clone() / singular_values.sum_dim(1);
        let mask = sigmoid(logits.clamp_min(MIN_SVF_LOGIT));
        // Taken relative to the first element, the mean of a constant mask is that constant exactly, and ρ is then 1.
        let first = mask.clone().narrow(1, 0, 1);
        let mean = ((mask.clone() - first.clone()) * weights.clone()).sum_dim(1) + first;
        Self { mask, mean, weights }
    }
}

#[cfg(test)]
mod tests {
    use burn_flex::Flex;
    use burn_ndarray::NdArray;

    use super::*;
    use crate::backend::from_host;
    use crate::backend::tests::{assert_close, noise};

    const SINGULAR_VALUES: [f32; 4] = [5.0, 3.0, 1.5, 0.25];

    fn row<B: Backend>(values: &[f32]) -> Tensor<B, 2> {
        from_host(values.to_vec(), values.len(), &Default::default())
    }

    /// Returns `ρ - 1` followed by the gradient of the logits.
    fn svf<B: ParameterOps>(logits: &[f32], singular_values: &[f32]) -> Vec<f32> {
        let delta = B::svf_delta(row(logits), row(singular_values));
        let grad = B::svf_delta_backward(row(logits), row(singular_values), row(&noise(4, "grad")));
        [to_host(delta), to_host(grad)].concat()
    }

    #[test]
    fn svf_agrees_with_the_cpu_and_zero_logits_change_nothing() {
        let logits = [1.0, -2.0, 0.3, 4.0];
        for values in [SINGULAR_VALUES, [0.0; 4]] {
            assert_close(&svf::<NdArray>(&logits, &values), &svf::<Flex>(&logits, &values), 1e-5, "SVF");
        }
        assert_eq!(svf::<NdArray>(&[0.0; 4], &SINGULAR_VALUES)[..4], [0.0; 4]);
        assert_eq!(svf::<Flex>(&[0.0; 4], &SINGULAR_VALUES)[..4], [0.0; 4]);
    }

    #[test]
    fn extreme_logits_and_zero_matrices_stay_finite() {
        let cases = [(SINGULAR_VALUES, [-1e30; 4]), (SINGULAR_VALUES, [1e30, -1e30, 0.0, 0.0]), ([0.0; 4], [0.5; 4])];
        for (singular_values, logits) in cases {
            assert!(svf::<Flex>(&logits, &singular_values).into_iter().all(f32::is_finite));
            assert!(svf::<NdArray>(&logits, &singular_values).into_iter().all(f32::is_finite));
        }
    }
}
