//! The linear response function: the Jacobian `M = ∂f/∂x` of the tendencies with respect to the state.

use burn::tensor::Tensor;
use burn::tensor::backend::AutodiffBackend;
use faer::Mat;

use crate::backend::to_host;
use crate::physics::column::ColumnModel;
use crate::physics::constants::GAS_CONSTANT;
use crate::physics::data::geopotential_in_kelvin;
use crate::physics::statistics::to_f64;
use crate::physics::variables::{Flux, PerVariable, Variable};

/// A Jacobian, and the column about which it was taken, lowest level first.
#[derive(Debug, Clone)]
pub struct LinearResponse {
    /// `[2 * levels, 2 * levels]`, per day, in K and g/kg. A row is a tendency, and a column an entry of the state.
    pub jacobian: Mat<f64>,
    /// The height of each level, in m.
    pub height: Vec<f64>,
    /// The density of each level, in kg/m³.
    pub density: Vec<f64>,
    /// The state about which the Jacobian was taken.
    pub base_state: Vec<f64>,
}

impl LinearResponse {
    /// Linearises a model about the training mean, without the limiter.
    pub fn at_training_mean<B: AutodiffBackend>(model: &ColumnModel<B>) -> Self {
        let spec = &model.spec;
        let base_state: Vec<f64> = to_f64(spec.state_mean()).collect();
        let levels = spec.grid.hydrostatic_levels(|level, height| base_state[level] - geopotential_in_kelvin(height));
        let density =
            levels.iter().zip(&spec.grid.pressure).map(|(level, pressure)| pressure / GAS_CONSTANT / level.temperature);
        Self {
            jacobian: jacobian_at_training_mean(model),
            height: levels.iter().map(|level| level.height).collect(),
            density: density.collect(),
            base_state,
        }
    }

    pub fn num_levels(&self) -> usize {
        self.height.len()
    }

    /// Returns the response of the tendency of `output` on one level to `input` on another.
    pub fn entry(&self, output: Variable, output_level: usize, input: Variable, input_level: usize) -> f64 {
        let index = |variable: Variable, level: usize| variable.range(self.num_levels()).start + level;
        self.jacobian[(index(output, output_level), index(input, input_level))]
    }

    /// Zeroes the response to all but this many of the lowest levels of each variable.
    pub fn keep_lowest_inputs(&mut self, input_levels: PerVariable<usize>) {
        for variable in Variable::ALL {
            for column in variable.range(self.num_levels()).skip(input_levels[variable]) {
                self.jacobian.col_mut(column).fill(0.0);
            }
        }
    }
}

/// Takes all rows of the Jacobian in one backward pass: the batch has a copy of the mean state for each output, and
/// copy `i` contributes only output `i` to the sum that is differentiated.
fn jacobian_at_training_mean<B: AutodiffBackend>(model: &ColumnModel<B>) -> Mat<f64> {
    let size = model.spec.state_size();
    let device = &model.device;
    let states = Tensor::<B, 2>::zeros([size, size], device).require_grad();
    let tendencies = model.tendency(states.clone(), Tensor::zeros([size, Flux::COUNT], device));
    let grads = (tendencies * Tensor::eye(size, device)).sum().backward();
    let Some(grad_states) = states.grad(&grads) else {
        // A custom network may ignore its inputs.
        return Mat::zeros(size, size);
    };
    let values = to_host(grad_states);
    Mat::from_fn(size, size, |row, column| values[row * size + column].into())
}
