//! Ridge regression of single time steps.

use faer::linalg::matmul::matmul;
use faer::linalg::solvers::Solve;
use faer::{Accum, Mat, Par};

use crate::backend::TransformerOps;
use crate::physics::column::ColumnModel;
use crate::physics::config::Scheme;
use crate::physics::data::{Forcing, Record, WindowStart};
use crate::physics::factory::ModelFactory;
use crate::physics::network::mlp::{self, MlpDefinition};
use crate::physics::spec::NetworkSpec;
use crate::physics::variables::Variable;

/// Beyond this many, the time steps of a record are thinned out evenly.
const MAX_STEPS: usize = 8192;

/// How a regression is regularised.
#[derive(Debug, Clone, Copy)]
pub struct Prior {
    /// The weight of the penalty, as a number of time steps.
    pub ridge: f64,
    /// The time scale of the relaxation that the penalty draws towards. `None` draws towards no tendency at all.
    pub relaxation_days: Option<f64>,
}

/// A linear map from the inputs of a network to its outputs.
#[derive(Debug, Clone)]
pub struct LinearFit {
    /// Row-major `[outputs, inputs]`
    pub weight: Vec<f32>,
    /// `[outputs]`
    pub bias: Vec<f32>,
}

impl LinearFit {
    /// Returns the column model of `spec` with this map in the place of its network.
    pub fn model<B: TransformerOps>(&self, spec: &NetworkSpec, device: &B::Device) -> ColumnModel<B> {
        // It is the built-in network with a hidden layer that adds 0, so a network that starts from it gives its bits.
        let mut spec = spec.clone();
        spec.settings.hidden = 1;
        spec.settings.skip = true;
        let (factory, mut parameters) = ModelFactory::<B>::init(spec, &MlpDefinition, 0, device.clone())
            .expect("the built-in network can have any size");
        mlp::set_linear_part(&mut parameters, &factory.spec.network_config(), &self.weight, &self.bias);
        factory.model(&factory.upload(&parameters))
    }

    /// Returns how the tendency of that model changes with the state, per day. `[2 * levels, 2 * levels]`
    pub(super) fn jacobian(&self, spec: &NetworkSpec) -> Mat<f64> {
        let gain = spec.input_gain();
        let relaxation_rate = spec.settings.relaxation_days.map_or(0.0, f64::recip);
        Mat::from_fn(spec.state_size(), spec.state_size(), |output, input| {
            let output_scale = spec.settings.output_scale[Variable::at(output, spec.num_levels())];
            let response = output_scale * f64::from(self.weight[output * spec.num_inputs() + input] * gain[input]);
            if output == input { response - relaxation_rate } else { response }
        })
    }
}

/// The sums that a regression needs. With `A` for the inputs and a last column of ones, and `Y` for the tendencies that
/// would give the next states, they are `AᵀA` and `AᵀY`.
#[derive(Clone)]
pub struct NormalEquations {
    /// `[inputs + 1, inputs + 1]`
    gram: Mat<f64>,
    /// `[inputs + 1, outputs]`
    cross: Mat<f64>,
}

impl NormalEquations {
    pub fn zeros(spec: &NetworkSpec) -> Self {
        let size = spec.num_inputs() + 1;
        Self { gram: Mat::zeros(size, size), cross: Mat::zeros(size, spec.state_size()) }
    }

    pub fn new(spec: &NetworkSpec, record: &Record) -> Self {
        let stride = record.num_steps().div_ceil(MAX_STEPS).max(1);
        let steps: Vec<WindowStart> = record.step_starts().step_by(stride).collect();
        let state_size = spec.state_size();
        let gain = spec.input_gain();
        let dt_days = spec.dt_days();
        let mut inputs = Mat::<f64>::ones(steps.len(), spec.num_inputs() + 1);
        let mut targets = Mat::<f64>::zeros(steps.len(), state_size);
        for (row, &step) in steps.iter().enumerate() {
            let Forcing { advection, surface } = Forcing::gather([step], spec.settings.scheme);
            let anomaly = |state: &[f32], entry: usize| f64::from(state[entry]) - f64::from(spec.state_mean()[entry]);
            for entry in 0..state_size {
                let before = anomaly(step.state(), entry);
                let advected = before + dt_days * f64::from(advection[entry]);
                let seen = if spec.settings.scheme == Scheme::Split { advected } else { before };
                let source = (anomaly(step.after(1).state(), entry) - advected) / dt_days;
                let own_relaxation = spec.settings.relaxation_days.map_or(0.0, |days| -seen / days);
                inputs[(row, entry)] = seen * f64::from(gain[entry]);
                targets[(row, entry)] = source - own_relaxation;
            }
            for (entry, (flux, mean)) in (state_size..).zip(surface.iter().zip(spec.surface_mean())) {
                inputs[(row, entry)] = f64::from((flux - mean) * gain[entry]);
            }
        }
        let mut equations = Self::zeros(spec);
        matmul(&mut equations.gram, Accum::Replace, inputs.transpose(), &inputs, 1.0, Par::Seq);
        matmul(&mut equations.cross, Accum::Replace, inputs.transpose(), &targets, 1.0, Par::Seq);
        equations
    }

    pub fn add(&mut self, other: &Self) {
        self.gram += &other.gram;
        self.cross += &other.cross;
    }

    /// Minimises `|A W - Y|² + ridge |W - W₀|²`, where `W₀` is the prior's relaxation. The bias has no penalty.
    pub fn solve(&self, spec: &NetworkSpec, prior: Prior) -> LinearFit {
        let Self { mut gram, mut cross } = self.clone();
        let num_inputs = spec.num_inputs();
        for input in 0..num_inputs {
            gram[(input, input)] += prior.ridge;
        }
        if let Some(days) = prior.relaxation_days {
            // At this rate, one step of forward Euler decays as much as the exponential does.
            let rate = (1.0 - (-spec.dt_days() / days).exp()) / spec.dt_days();
            for (entry, &gain) in spec.input_gain()[..spec.state_size()].iter().enumerate() {
                if gain > 0.0 {
                    cross[(entry, entry)] -= prior.ridge * rate / f64::from(gain);
                }
            }
        }
        let solution = gram.partial_piv_lu().solve(&cross); // [inputs + 1, outputs]

        let mut fit = LinearFit { weight: Vec::new(), bias: Vec::new() };
        for output in 0..spec.state_size() {
            let output_scale = spec.settings.output_scale[Variable::at(output, spec.num_levels())];
            let coefficient = |input: usize| (solution[(input, output)] / output_scale) as f32;
            fit.weight.extend((0..num_inputs).map(coefficient));
            fit.bias.push(coefficient(num_inputs));
        }
        fit
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::physics::config::ModelSettings;
    use crate::physics::data::{Grid, Rows, Series};
    use crate::physics::variables::PerVariable;
    use crate::util::random::stream;

    /// Returns a column under random advection whose physics takes back half of each anomaly in a step of a day.
    fn halving_record() -> Record {
        const REST: [f32; 4] = [300.0, 320.0, 10.0, 5.0];
        let mut rng = stream(0, "advection", &[]);
        let advection: Vec<f32> = (0..4 * 200).map(|_| rng.random_range(-1.0..1.0)).collect();
        let mut states = REST.to_vec();
        for (index, change) in advection.iter().enumerate() {
            states.push(REST[index % 4].midpoint(states[index] + change));
        }
        let surface = Rows::new(vec![0.0; 3 * 200], 3);
        let series = Series::new(Rows::new(states, 4), Rows::new(advection, 4), surface, None);
        Record::new(Grid::from_pressure(vec![8e4, 4e4], None), 86_400.0, vec![series])
    }

    #[test]
    fn a_weak_prior_gives_the_physics_of_the_data_and_a_strong_one_its_own() {
        let record = halving_record();
        let settings = ModelSettings { output_scale: PerVariable { s: 2.0, q: 2.0 }, ..ModelSettings::default() };
        let spec = NetworkSpec::new(&settings, &record);
        for (ridge, expected_rate) in [(1e-6, 0.5), (1e9, 1.0 - (-0.25_f64).exp())] {
            let fit = NormalEquations::new(&spec, &record).solve(&spec, Prior { ridge, relaxation_days: Some(4.0) });
            let error = fit.jacobian(&spec) + Mat::<f64>::identity(4, 4) * expected_rate;
            assert!(error.norm_max() < 1e-3, "{ridge}: {error:?}");
        }
    }
}
