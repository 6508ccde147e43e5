//! The single-column model: normalisation, relaxation, the humidity limiter and the time step around a network.
//!
//! With `x` for the state, `g` for advection and `a` for the normalised state and surface forcing, a step of `h` days
//! is
//!
//! ```text
//! x* = x + h g        f = output_scale ⊙ network(a) - (x* - mean) / τ        x' = x* + h limit(f)
//! ```
//!
//! Tensors hold states as *anomalies*, which are departures from the training mean, since f32 resolves only 3e-5 of 300
//! K.

use burn::tensor::Tensor;
use burn::tensor::activation::relu;
use burn::tensor::backend::Backend;

use super::config::{Limiter, Scheme};
use super::constants::{GRAMS_PER_KG, HEAT_CAPACITY, LATENT_HEAT};
use super::data::{Forcing, WindowStart};
use super::network::ColumnNetwork;
use super::spec::NetworkSpec;
use super::variables::Variable;
use crate::backend::{from_host, to_host};

/// The humidity that the limiter leaves, in g/kg.
const MIN_HUMIDITY: f32 = 1e-9;

/// A network with everything that turns it into a time step. It is differentiable if `B` is an autodiff backend.
pub struct ColumnModel<B: Backend> {
    pub spec: NetworkSpec,
    pub device: B::Device,
    network: Box<dyn ColumnNetwork<B>>,
    /// One over each input's scale, or 0 for a level that `model.input_levels` hides. `[1, inputs]`
    input_gain: Tensor<B, 2>,
    /// `model.output_scale` for each output. `[1, 2 * levels]`
    output_gain: Tensor<B, 2>,
    /// The anomaly of `q` at which a level is dry. `[1, levels]`
    dry_anomaly: Tensor<B, 2>,
}

/// The result of one time step.
pub struct StepOutput<B: Backend> {
    /// The new anomalies. `[columns, 2 * levels]`
    pub state: Tensor<B, 2>,
    /// The tendency of the physics, averaged over the substeps. `[columns, 2 * levels]`
    pub tendency: Tensor<B, 2>,
    /// The moistening that the limiter added in the last substep, unless it is off. `[columns, levels]`
    pub limiter_moistening: Option<Tensor<B, 2>>,
}

/// A tendency after the limiter.
pub struct LimitedTendency<B: Backend> {
    /// `[columns, 2 * levels]`
    pub tendency: Tensor<B, 2>,
    /// The moistening that the limiter added, unless it is off. `[columns, levels]`
    moistening: Option<Tensor<B, 2>>,
}

impl<B: Backend> ColumnModel<B> {
    pub fn new(spec: NetworkSpec, network: Box<dyn ColumnNetwork<B>>, device: &B::Device) -> Self {
        let num_levels = spec.num_levels();
        let mut input_gain: Vec<f32> = spec.input_scale.iter().map(|scale| scale.recip()).collect();
        if let Some(input_levels) = spec.settings.input_levels {
            for variable in Variable::ALL {
                for hidden_entry in variable.range(num_levels).skip(input_levels[variable]) {
                    input_gain[hidden_entry] = 0.0;
                }
            }
        }
        let output_gain = spec.state_row(|variable, _| spec.settings.output_scale[variable]);
        let dry_anomaly = spec.state_mean()[Variable::Q.range(num_levels)].iter().map(|mean| MIN_HUMIDITY - mean);
        Self {
            input_gain: from_host(input_gain, spec.num_inputs(), device),
            output_gain: from_host(output_gain, spec.state_size(), device),
            dry_anomaly: from_host(dry_anomaly.collect(), num_levels, device),
            spec,
            device: device.clone(),
            network,
        }
    }

    /// Returns the same time stepping with the network's output at 0 and no relaxation: the baseline of an evaluation.
    pub fn without_network(&self) -> Self {
        let mut spec = self.spec.clone();
        spec.settings.relaxation_days = None;
        let network = ZeroNetwork { num_outputs: spec.state_size() };
        Self::new(spec, Box::new(network), &self.device)
    }

    /// Uploads row-major `[columns, 2 * levels]` states as anomalies.
    pub fn to_anomalies(&self, states: Vec<f32>) -> Tensor<B, 2> {
        self.subtract_mean(states, self.spec.state_mean())
    }

    /// Uploads row-major `[columns, 3]` surface forcing as anomalies.
    pub fn to_surface_anomalies(&self, surface: Vec<f32>) -> Tensor<B, 2> {
        self.subtract_mean(surface, self.spec.surface_mean())
    }

    fn subtract_mean(&self, mut values: Vec<f32>, mean: &[f32]) -> Tensor<B, 2> {
        for row in values.chunks_mut(mean.len()) {
            for (value, mean) in row.iter_mut().zip(mean) {
                *value -= mean;
            }
        }
        from_host(values, mean.len(), &self.device)
    }

    /// Downloads anomalies as row-major `[columns, 2 * levels]` states.
    pub fn to_full_states(&self, anomalies: Tensor<B, 2>) -> Vec<f32> {
        let mut states = to_host(anomalies);
        for (value, mean) in states.iter_mut().zip(self.spec.state_mean().iter().cycle()) {
            *value += mean;
        }
        states
    }

    /// Returns the forcing of step `step` of each window, counted from 0, in the form that this model's scheme takes.
    pub fn forcing(&self, starts: &[WindowStart], step: usize) -> Forcing {
        Forcing::gather(starts.iter().map(|start| start.after(step)), self.spec.settings.scheme)
    }

    /// Returns `f` in K/day and g/kg/day, before the limiter, from the anomalies of the state and of the surface
    /// forcing.
    pub fn tendency(&self, state: Tensor<B, 2>, surface: Tensor<B, 2>) -> Tensor<B, 2> {
        let inputs = Tensor::cat(vec![state.clone(), surface], 1) * self.input_gain.clone(); // [columns, inputs]
        let tendency = self.network.forward(inputs) * self.output_gain.clone(); // [columns, 2 * levels]
        match self.spec.settings.relaxation_days {
            Some(days) => tendency - state / days,
            None => tendency,
        }
    }

    /// Raises the humidity tendency wherever it would dry `state` out within `dt_days`.
    pub fn limit(&self, tendency: Tensor<B, 2>, state: Tensor<B, 2>, dt_days: f64) -> LimitedTendency<B> {
        let heating_per_moistening = match self.spec.settings.limiter {
            Limiter::Off => return LimitedTendency { tendency, moistening: None },
            Limiter::Floor => 0.0,
            Limiter::Conserving => -LATENT_HEAT / HEAT_CAPACITY / GRAMS_PER_KG,
        };
        let num_levels = self.spec.num_levels();
        let next_q = (state + tendency.clone() * dt_days).narrow(1, num_levels, num_levels); // [columns, levels]
        let moistening = relu(self.dry_anomaly.clone() - next_q) / dt_days;
        let correction = Tensor::cat(vec![moistening.clone() * heating_per_moistening, moistening.clone()], 1);
        LimitedTendency { tendency: tendency + correction, moistening: Some(moistening) }
    }

    /// Advances the anomalies `state`, `[columns, 2 * levels]`, by one time step of the data.
    pub fn step(&self, state: Tensor<B, 2>, forcing: Forcing) -> StepOutput<B> {
        let Forcing { mut advection, surface } = forcing;
        let dt_days = self.spec.substep_days() as f32;
        for value in &mut advection {
            *value *= dt_days;
        }
        let advective_change = from_host::<B>(advection, self.spec.state_size(), &self.device);
        let surface = self.to_surface_anomalies(surface);

        let num_substeps = self.spec.settings.substeps;
        let mut output = self.substep(state, &advective_change, &surface);
        for _ in 1..num_substeps {
            let next = self.substep(output.state, &advective_change, &surface);
            output = StepOutput { tendency: output.tendency + next.tendency, ..next };
        }
        if num_substeps > 1 {
            output.tendency = output.tendency / num_substeps as f64;
        }
        output
    }

    fn substep(&self, state: Tensor<B, 2>, advective_change: &Tensor<B, 2>, surface: &Tensor<B, 2>) -> StepOutput<B> {
        let dt_days = self.spec.substep_days();
        let advected = state.clone() + advective_change.clone();
        let network_state = match self.spec.settings.scheme {
            Scheme::Split => advected.clone(),
            Scheme::Euler => state,
        };
        let tendency = self.tendency(network_state, surface.clone());
        let LimitedTendency { tendency, moistening } = self.limit(tendency, advected.clone(), dt_days);
        StepOutput { state: advected + tendency.clone() * dt_days, tendency, limiter_moistening: moistening }
    }
}

/// The network that is switched off.
struct ZeroNetwork {
    num_outputs: usize,
}

impl<B: Backend> ColumnNetwork<B> for ZeroNetwork {
    fn forward(&self, inputs: Tensor<B, 2>) -> Tensor<B, 2> {
        let [num_columns, _] = inputs.dims();
        Tensor::zeros([num_columns, self.num_outputs], &inputs.device())
    }
}
