//! AdamW as PyTorch has it, on the device, after an all-reduce and clipping of the global gradient norm.

use std::borrow::Cow;

use burn::tensor::Tensor;

use super::{LrScheduler, NamedTensors, OptimizerState, StateVector};
use crate::backend::{AdamWStep, AdamWTensors, ParameterOps, squared_norm_on_host};
use crate::distributed::{ParamPartition, world};
use crate::util::error::{Error, Result};

/// A parameter's name and shape, and how the optimiser treats it.
#[derive(Debug, Clone)]
pub struct ParameterInfo {
    pub name: String,
    pub shape: [usize; 2],
    pub update: UpdateRule,
}

/// The parameter group, as PyTorch would call it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum UpdateRule {
    /// AdamW with weight decay.
    Decay,
    /// AdamW without weight decay, as for biases and norms.
    NoDecay,
    /// AdamW without weight decay, at this peak learning rate. The schedule still applies.
    LearningRate(f64),
    /// The parameter has no gradient and no moments, but is checkpointed with the others.
    Frozen,
}

impl ParameterInfo {
    pub fn new(name: impl Into<String>, shape: [usize; 2], update: UpdateRule) -> Self {
        Self { name: name.into(), shape, update }
    }

    pub fn num_elements(&self) -> usize {
        self.shape[0].saturating_mul(self.shape[1])
    }

    pub fn name_and_shape(&self) -> (&str, [usize; 2]) {
        (&self.name, self.shape)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct AdamWConfig {
    /// The peak learning rate.
    pub learning_rate: f64,
    pub scheduler: LrScheduler,
    pub beta1: f64,
    pub beta2: f64,
    pub weight_decay: f64,
    /// The limit on the norm of all gradients together. With 0, nothing is clipped.
    pub max_grad_norm: f64,
}

/// Where an update stands in its run. Both numbers count from 1.
#[derive(Debug, Clone, Copy)]
pub struct UpdateCount {
    /// Decides the learning rate.
    pub step: usize,
    /// Counts through all steps, and decides the correction of the moments' bias.
    pub update: usize,
}

/// What an update reports for the metrics.
#[derive(Debug, Clone, Copy)]
pub struct UpdateStats {
    pub learning_rate: f64,
    /// The norm before clipping.
    pub grad_norm: f64,
}

/// The optimiser, which owns the parameters. Its state is keyed by their names.
pub struct AdamW<B: ParameterOps> {
    config: AdamWConfig,
    infos: Vec<ParameterInfo>,
    pub parameters: NamedTensors<B>,
    exp_avg: NamedTensors<B>,
    exp_avg_sq: NamedTensors<B>,
}

impl<B: ParameterOps> AdamW<B> {
    /// Copies the `initial` parameters, flat in the order of `infos`, to the device.
    pub fn new(config: AdamWConfig, infos: Vec<ParameterInfo>, initial: &[f32], device: &B::Device) -> Self {
        let parameters = NamedTensors::from_flat(infos.iter().map(ParameterInfo::name_and_shape), initial, device);
        let mut exp_avg = NamedTensors::default();
        let mut exp_avg_sq = NamedTensors::default();
        for info in infos.iter().filter(|info| info.update != UpdateRule::Frozen) {
            exp_avg.insert(&info.name, Tensor::zeros(info.shape, device));
            exp_avg_sq.insert(&info.name, Tensor::zeros(info.shape, device));
        }
        Self { config, infos, parameters, exp_avg, exp_avg_sq }
    }

    /// Takes one update. `grads` holds this rank's share of the gradient of every parameter that is not frozen, in the
    /// parameters' order. If the gradient is not finite, nothing is changed.
    pub fn step(
        &mut self,
        count: UpdateCount,
        mut grads: NamedTensors<B>,
        partition: &ParamPartition,
    ) -> Result<UpdateStats> {
        let UpdateCount { step, update } = count;
        let grad_norm = all_reduce_gradients(&mut grads, partition);
        if !(grad_norm as f32).powi(2).is_finite() {
            let help = "start a new run with a lower `train.learning_rate`; the best result so far is kept";
            return Err(Error::diverged(format!("step {step}"), "the gradient is not finite", help));
        }
        let AdamWConfig { learning_rate, scheduler, beta1, beta2, weight_decay, max_grad_norm } = self.config;
        let lr_factor = scheduler.lr_factor(step);
        let grad_scale = clip_coefficient(grad_norm, max_grad_norm);
        let without_decay = AdamWStep {
            step: update,
            learning_rate: lr_factor * learning_rate,
            beta1,
            beta2,
            weight_decay: 0.0,
            grad_scale,
        };

        // The tensors are moved out and back, so that the kernel can update them in place.
        let mut parameters = std::mem::take(&mut self.parameters);
        let mut exp_avg = std::mem::take(&mut self.exp_avg);
        let mut exp_avg_sq = std::mem::take(&mut self.exp_avg_sq);
        for ParameterInfo { name, update, .. } in &self.infos {
            let param = parameters.take(name);
            let update = match *update {
                UpdateRule::Decay => AdamWStep { weight_decay, ..without_decay },
                UpdateRule::NoDecay => without_decay,
                UpdateRule::LearningRate(peak) => AdamWStep { learning_rate: lr_factor * peak, ..without_decay },
                UpdateRule::Frozen => {
                    self.parameters.insert(name, param);
                    continue;
                }
            };
            let tensors = AdamWTensors { param, exp_avg: exp_avg.take(name), exp_avg_sq: exp_avg_sq.take(name) };
            let updated = B::adamw_step(tensors, grads.take(name), &update);
            self.parameters.insert(name, updated.param);
            self.exp_avg.insert(name, updated.exp_avg);
            self.exp_avg_sq.insert(name, updated.exp_avg_sq);
        }
        Ok(UpdateStats { learning_rate: without_decay.learning_rate, grad_norm })
    }

    fn tensors(&self, vector: StateVector) -> &NamedTensors<B> {
        match vector {
            StateVector::Parameters => &self.parameters,
            StateVector::FirstMoment => &self.exp_avg,
            StateVector::SecondMoment => &self.exp_avg_sq,
        }
    }
}

impl<B: ParameterOps> OptimizerState for AdamW<B> {
    fn vector_len(&self, vector: StateVector) -> usize {
        self.tensors(vector).num_elements()
    }

    fn vector(&self, vector: StateVector) -> Cow<'_, [f32]> {
        Cow::Owned(self.tensors(vector).to_flat())
    }

    fn restore(&mut self, vector: StateVector, values: Vec<f32>) {
        match vector {
            StateVector::Parameters => self.parameters.load_flat(&values),
            StateVector::FirstMoment => self.exp_avg.load_flat(&values),
            StateVector::SecondMoment => self.exp_avg_sq.load_flat(&values),
        }
    }
}

/// Sums the gradients over the ranks, and returns the norm of the sum. With one rank they stay on the device, and the
/// norm is the only value that is read back. With several they go through the host, where MPI can reach them.
fn all_reduce_gradients<B: ParameterOps>(grads: &mut NamedTensors<B>, partition: &ParamPartition) -> f64 {
    if world().size == 1 {
        return B::squared_norm(grads.iter().map(|(_, grad)| grad.clone()).collect()).sqrt();
    }
    let mut flat = grads.to_flat();
    let norm = partition.all_reduce_gradient(&mut flat, |values| squared_norm_on_host(values).sqrt());
    grads.load_flat(&flat);
    norm
}

/// Returns the factor by which PyTorch's `clip_grad_norm_` scales a gradient of this norm.
fn clip_coefficient(grad_norm: f64, max_grad_norm: f64) -> f64 {
    if max_grad_norm > 0.0 { (max_grad_norm / (grad_norm + 1e-6)).min(1.0) } else { 1.0 }
}

#[cfg(test)]
mod tests {
    use burn_flex::Flex;
    use burn_ndarray::NdArray;

    use super::*;
    use crate::backend::tests::assert_close;
    use crate::optim::Schedule;

    /// Takes a step for each gradient from `[0.1, 0.2, 0.3]`, which is held as two tensors.
    fn optimize<B: ParameterOps>(first: UpdateRule, second: UpdateRule, grads: &[[f32; 3]]) -> Result<Vec<f32>> {
        let scheduler = LrScheduler { schedule: Schedule::Constant, warmup_steps: 0, total_steps: grads.len() };
        let config = AdamWConfig {
            learning_rate: 0.1,
            scheduler,
            beta1: 0.9,
            beta2: 0.999,
            weight_decay: 0.5,
            max_grad_norm: 1.0,
        };
        let infos = vec![ParameterInfo::new("a", [1, 2], first), ParameterInfo::new("b", [1, 1], second)];
        let device = Default::default();
        let mut optimizer = AdamW::<B>::new(config, infos.clone(), &[0.1, 0.2, 0.3], &device);
        for (step, grad) in (1..).zip(grads) {
            let grads = NamedTensors::from_flat(infos.iter().map(ParameterInfo::name_and_shape), grad, &device);
            optimizer.step(UpdateCount { step, update: step }, grads, &ParamPartition::default())?;
        }
        Ok(optimizer.parameters.to_flat())
    }

    fn check_updates<B: ParameterOps>() {
        // From `torch.optim.Adam` after `clip_grad_norm_`. Only the first and the last step are clipped.
        let grads = [[3.0, -4.0, 0.0], [0.1, 0.2, -0.3], [-1.0, 0.5, 2.0]];
        let found = optimize::<B>(UpdateRule::NoDecay, UpdateRule::NoDecay, &grads).unwrap();
        assert_close(&found, &[-0.090_249, 0.365_67, 0.332_686], 2e-6, "clipped updates");

        // The first update moves a parameter by its learning rate, after any decay.
        let found = optimize::<B>(UpdateRule::Decay, UpdateRule::LearningRate(0.01), &[[0.5, 0.0, 0.5]]).unwrap();
        assert_close(&found, &[0.095 - 0.1, 0.19, 0.29], 1e-6, "parameter groups");

        let error = optimize::<B>(UpdateRule::Decay, UpdateRule::Decay, &[[0.0, f32::NAN, 0.0]]).unwrap_err();
        assert!(error.to_string().contains("the gradient is not finite"));
    }

    #[test]
    fn updates_match_pytorch_on_the_cpu_and_in_generic_tensors() {
        check_updates::<Flex>();
        check_updates::<NdArray>();
    }
}
