//! What a network must do, and what it is told when it is built.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// A network that maps the normalised inputs of atmospheric columns to their tendencies.
///
/// Implement it for a Burn module that is generic over the backend, and wrap that in a
/// [`CustomNetwork`](crate::physics::CustomNetwork). Temper supplies all that surrounds the network: normalisation,
/// relaxation, the humidity limiter, the time step, the loss and the evaluation.
pub trait ColumnNetwork<B: Backend>: Send + Sync {
    /// Maps `[columns, 2 * levels + 3]` inputs to `[columns, 2 * levels]` tendencies.
    ///
    /// The inputs are `s` on each level, lowest first, `q` on each level, and then the sensible heat flux, the latent
    /// heat flux and the insolation. Each has its training mean subtracted and is divided by its scale. The outputs are
    /// the tendencies of `s` and then of `q`, in units of `model.output_scale`, which by default are K/day and
    /// g/kg/day.
    ///
    /// A row of the output must depend only on the parameters and on the same row of the input, so there may be no
    /// dropout and no batch normalisation.
    fn forward(&self, inputs: Tensor<B, 2>) -> Tensor<B, 2>;
}

/// The sizes that a network is built with. They come from the data and from the `[model]` section of the config, and
/// are stored with the trained network.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct NetworkConfig {
    /// The number of levels in a column.
    pub num_levels: usize,
    /// The width of the input, `2 * num_levels + 3`.
    pub num_inputs: usize,
    /// The width of the output, `2 * num_levels`.
    pub num_outputs: usize,
    /// The value of `model.hidden`. Temper's memory estimate assumes one hidden layer of this width.
    pub hidden_size: usize,
    /// The value of `model.skip`, which asks for a linear connection from the inputs to the outputs.
    pub skip: bool,
}
