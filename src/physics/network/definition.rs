//! The traits that hide a network's type, so that training and evaluation are compiled once for each backend.

use burn::backend::Autodiff;
use burn::tensor::backend::Backend;
use serde::{Deserialize, Serialize};

use super::interface::{ColumnNetwork, NetworkConfig};
use crate::optim::NamedTensors;
use crate::util::error::Result;

/// A kind of network, before its sizes are known.
pub trait NetworkDefinition<B: Backend>: Send + Sync {
    /// Returns the name that is stored with a custom network, or `None` for the built-in one.
    fn custom_name(&self) -> Option<&str>;

    /// Gives the network its sizes, and draws its initial parameters from `seed`.
    fn init(&self, config: &NetworkConfig, seed: u64, device: &B::Device) -> Result<InitializedNetwork<B>>;
}

pub struct InitializedNetwork<B: Backend> {
    pub architecture: Box<dyn Architecture<B>>,
    pub parameter_specs: Vec<ParameterSpec>,
    /// The initial parameters, flat in the order of `parameter_specs`.
    pub initial_parameters: Vec<f32>,
}

/// A network without its parameters, which belong to the optimiser. It plays the part of PyTorch's `functional_call`.
pub trait Architecture<B: Backend>: Send + Sync {
    /// Returns the network with these parameters, for inference.
    fn build(&self, parameters: &NamedTensors<B>) -> Box<dyn ColumnNetwork<B>>;

    /// Returns the network with these parameters, for one backward pass. Gradients reach those that require one.
    fn build_autodiff(&self, parameters: &NamedTensors<Autodiff<B>>) -> Box<dyn ColumnNetwork<Autodiff<B>>>;
}

/// One parameter tensor of a network.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParameterSpec {
    /// The path within the network, such as `layers.0.weight`.
    pub name: String,
    pub shape: Vec<usize>,
    pub requires_grad: bool,
}

impl ParameterSpec {
    pub fn num_elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// Returns the shape in which the optimiser holds the tensor: the last dimension, and all others flattened into
    /// rows.
    pub fn matrix_shape(&self) -> [usize; 2] {
        let num_columns = self.shape.last().copied().unwrap_or(1);
        [self.num_elements() / num_columns.max(1), num_columns]
    }

    /// Returns whether `train.l2` applies, which it does not to biases.
    pub fn is_l2_penalized(&self) -> bool {
        self.requires_grad && self.name.ends_with("weight")
    }
}
