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
    /// What normalises each input. `[1, inputs]`
    input_gain: Tensor<B, 2>,
    /// `model.output_scale` for each output, unless it is 1. `[1, 2 * levels]`
    output_gain: Option<Tensor<B, 2>>,
    /// The anomaly of `q` at which a level is dry. `[1, levels]`
    dry_anomaly: Tensor<B, 2>,
}

/// The result of one time step.
pub struct StepOutput<B: Backend> {
    /// The new anomalies. `[columns, 2 * levels]`
    pub state: Tensor<B, 2>,
    last_substep: Physics<B>,
    /// The sum of the tendencies in the substeps before the last, if there are any.
    earlier_tendencies: Option<Tensor<B, 2>>,
    num_substeps: usize,
}

/// What the physics does in one substep.
pub struct Physics<B: Backend> {
    /// The tendency before the limiter. `[columns, 2 * levels]`
    unlimited: Tensor<B, 2>,
    /// What the limiter adds to the state, unless it is off. `[columns, 2 * levels]`
    correction: Option<Tensor<B, 2>>,
    dt_days: f64,
}

impl<B: Backend> Physics<B> {
    /// Returns the tendency after the limiter. `[columns, 2 * levels]`
    pub fn tendency(&self) -> Tensor<B, 2> {
        match &self.correction {
            Some(correction) => self.unlimited.clone() + correction.clone() / self.dt_days,
            None => self.unlimited.clone(),
        }
    }
}

impl<B: Backend> StepOutput<B> {
    /// Returns the tendency of the physics, averaged over the substeps. `[columns, 2 * levels]`
    pub fn tendency(&self) -> Tensor<B, 2> {
        self.tendency_sum() / self.num_substeps as f64
    }

    fn tendency_sum(&self) -> Tensor<B, 2> {
        match &self.earlier_tendencies {
            Some(earlier) => earlier.clone() + self.last_substep.tendency(),
            None => self.last_substep.tendency(),
        }
    }

    /// Returns the number of levels, over all columns, to which the limiter added water in the last substep.
    pub fn num_limited(&self) -> usize {
        let Some(correction) = self.last_substep.correction.clone() else { return 0 };
        // The limiter never adds heat.
        to_host(correction).into_iter().filter(|&added| added > 0.0).count()
    }
}

impl<B: Backend> ColumnModel<B> {
    pub fn new(spec: NetworkSpec, network: Box<dyn ColumnNetwork<B>>, device: &B::Device) -> Self {
        let num_levels = spec.num_levels();
        let output_gain = spec.state_row(|variable, _| spec.settings.output_scale[variable]);
        let scales_output = output_gain.iter().any(|&gain| gain != 1.0);
        let dry_anomaly = spec.state_mean()[Variable::Q.range(num_levels)].iter().map(|mean| MIN_HUMIDITY - mean);
        Self {
            input_gain: from_host(spec.input_gain(), spec.num_inputs(), device),
            output_gain: scales_output.then(|| from_host(output_gain, spec.state_size(), device)),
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
        let mut tendency = self.network.forward(inputs); // [columns, 2 * levels]
        if let Some(gain) = &self.output_gain {
            tendency = tendency * gain.clone();
        }
        match self.spec.settings.relaxation_days {
            Some(days) => tendency - state / days,
            None => tendency,
        }
    }

    /// Adds `dt_days` of `tendency` to the anomalies `state`, and then the water that keeps each level from drying out.
    /// Returns the new anomalies with what was done to them.
    pub fn apply(&self, tendency: Tensor<B, 2>, state: Tensor<B, 2>, dt_days: f64) -> (Tensor<B, 2>, Physics<B>) {
        let next = state + tendency.clone() * dt_days;
        let mut physics = Physics { unlimited: tendency, correction: None, dt_days };
        let heat_per_water = match self.spec.settings.limiter {
            Limiter::Off => return (next, physics),
            Limiter::Floor => 0.0,
            Limiter::Conserving => -LATENT_HEAT / HEAT_CAPACITY / GRAMS_PER_KG,
        };
        let num_levels = self.spec.num_levels();
        let next_q = next.clone().narrow(1, num_levels, num_levels); // [columns, levels]
        let water = relu(self.dry_anomaly.clone() - next_q);
        let correction = Tensor::cat(vec![water.clone() * heat_per_water, water], 1);
        physics.correction = Some(correction.clone());
        (next + correction, physics)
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

        let mut output = self.substep(state, &advective_change, &surface);
        for num_substeps in 2..=self.spec.settings.substeps {
            let earlier_tendencies = Some(output.tendency_sum());
            let next = self.substep(output.state, &advective_change, &surface);
            output = StepOutput { earlier_tendencies, num_substeps, ..next };
        }
        output
    }

    fn substep(&self, state: Tensor<B, 2>, advective_change: &Tensor<B, 2>, surface: &Tensor<B, 2>) -> StepOutput<B> {
        let advected = state.clone() + advective_change.clone();
        let network_state = match self.spec.settings.scheme {
            Scheme::Split => advected.clone(),
            Scheme::Euler => state,
        };
        let tendency = self.tendency(network_state, surface.clone());
        let (state, last_substep) = self.apply(tendency, advected, self.spec.substep_days());
        StepOutput { state, last_substep, earlier_tendencies: None, num_substeps: 1 }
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
