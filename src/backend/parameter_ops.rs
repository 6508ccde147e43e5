//! The kernels that work on trained parameters, so that these never leave the device during a step.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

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

/// The kernels of the optimiser, and of SVF's mapping from logits to singular values.
pub trait ParameterOps: Backend {
    /// Applies one AdamW update. Tensors that have no other owner are updated in place.
    fn adamw_step(
        tensors: AdamWTensors<Tensor<Self, 2>>,
        grad: Tensor<Self, 2>,
        step: &AdamWStep,
    ) -> AdamWTensors<Tensor<Self, 2>>;

    /// Returns the sum of the squares of all elements of all tensors, with a single readback.
    fn squared_norm(tensors: Vec<Tensor<Self, 2>>) -> f64;

    /// Computes SVF's `ρ - 1` for each row of `logits`, `[num_adapters, rank]`, from `singular_values`, `[1, rank]`.
    /// Here `ρ = m / m̄`, `m = sigmoid(logits)`, and `m̄` is the mean of `m` weighted by the singular values.
    fn svf_delta(logits: Tensor<Self, 2>, singular_values: Tensor<Self, 2>) -> Tensor<Self, 2>;

    /// Computes the gradient of [`Self::svf_delta`] with respect to a single row of logits.
    fn svf_delta_backward(
        logits: Tensor<Self, 2>,
        singular_values: Tensor<Self, 2>,
        grad: Tensor<Self, 2>,
    ) -> Tensor<Self, 2>;
}

/// SVF's logits are raised to this bound, so that no mask vanishes altogether, which would make `ρ` 0/0.
pub const MIN_SVF_LOGIT: f32 = -60.0;
