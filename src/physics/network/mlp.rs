//! The built-in network, that of Brenowitz and Bretherton (2018): `W₂ relu(W₁ a + b₁) + b₂ + S a`.
//!
//! It runs on Temper's own kernels, whose results depend neither on the number of threads nor on the other columns.

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use rand::RngExt;

use super::definition::{Architecture, InitializedNetwork, NetworkDefinition, ParameterSpec};
use super::interface::{ColumnNetwork, NetworkConfig};
use crate::backend::{Activation, MaybeAutodiff, TransformerOps, WeightDtype, ops};
use crate::optim::NamedTensors;
use crate::util::error::Result;
use crate::util::random::stream;

/// Returns the parameters in the order of stored files. A weight is `[outputs, inputs]`, as in PyTorch.
pub fn parameter_specs(config: &NetworkConfig) -> Vec<ParameterSpec> {
    let &NetworkConfig { num_inputs, num_outputs, hidden_size, skip, .. } = config;
    let spec = |name: &str, shape| ParameterSpec { name: name.to_owned(), shape, requires_grad: true };
    let mut specs = vec![
        spec("hidden.weight", vec![hidden_size, num_inputs]),
        spec("hidden.bias", vec![hidden_size]),
        spec("output.weight", vec![num_outputs, hidden_size]),
        spec("output.bias", vec![num_outputs]),
    ];
    if skip {
        specs.push(spec("skip.weight", vec![num_outputs, num_inputs]));
    }
    specs
}

/// Draws the hidden layer as PyTorch does. The rest is 0, so the first rollouts are advection alone.
fn initial_parameters(config: &NetworkConfig, seed: u64) -> Vec<f32> {
    let mut rng = stream(seed, "physics", &[]);
    let bound = (config.num_inputs as f32).sqrt().recip();
    let mut values = Vec::new();
    for spec in parameter_specs(config) {
        if spec.name.starts_with("hidden.") {
            values.extend((0..spec.num_elements()).map(|_| rng.random_range(-bound..bound)));
        } else {
            values.resize(values.len() + spec.num_elements(), 0.0);
        }
    }
    values
}

/// Sets the skip connection and the output's bias within the flat `parameters` of a network that has both.
pub fn set_linear_part(mut parameters: &mut [f32], config: &NetworkConfig, weight: &[f32], bias: &[f32]) {
    for spec in parameter_specs(config) {
        let values = parameters.split_off_mut(..spec.num_elements()).expect("the parameters cover every tensor");
        match spec.name.as_str() {
            "skip.weight" => values.copy_from_slice(weight),
            "output.bias" => values.copy_from_slice(bias),
            _ => {}
        }
    }
}

pub struct MlpDefinition;

impl<B: TransformerOps> NetworkDefinition<B> for MlpDefinition {
    fn custom_name(&self) -> Option<&str> {
        None
    }

    fn init(&self, config: &NetworkConfig, seed: u64, _device: &B::Device) -> Result<InitializedNetwork<B>> {
        Ok(InitializedNetwork {
            architecture: Box::new(MlpArchitecture { has_skip: config.skip }),
            parameter_specs: parameter_specs(config),
            initial_parameters: initial_parameters(config, seed),
        })
    }
}

struct MlpArchitecture {
    has_skip: bool,
}

impl MlpArchitecture {
    /// Builds the network on `T`, which is `B` with or without autodiff. `to_inner` takes a tensor from `T` to `B`.
    fn build_on<B: TransformerOps, T: Backend>(
        &self,
        parameters: &NamedTensors<T>,
        to_inner: fn(Tensor<T, 2>) -> Tensor<B, 2>,
    ) -> Mlp<B, T> {
        let linear = |weight_name: &str, bias_name: Option<&str>| {
            let weight = parameters.get(weight_name);
            let packed_weight = B::pack_master_weight(to_inner(weight.clone()), WeightDtype::F32);
            Linear { weight, packed_weight, bias: bias_name.map(|name| parameters.get(name)) }
        };
        Mlp {
            hidden: linear("hidden.weight", Some("hidden.bias")),
            output: linear("output.weight", Some("output.bias")),
            skip: if self.has_skip { Some(linear("skip.weight", None)) } else { None },
        }
    }
}

impl<B: TransformerOps> Architecture<B> for MlpArchitecture {
    fn build(&self, parameters: &NamedTensors<B>) -> Box<dyn ColumnNetwork<B>> {
        Box::new(self.build_on::<B, B>(parameters, std::convert::identity))
    }

    fn build_autodiff(&self, parameters: &NamedTensors<Autodiff<B>>) -> Box<dyn ColumnNetwork<Autodiff<B>>> {
        Box::new(self.build_on::<B, Autodiff<B>>(parameters, Tensor::inner))
    }
}

struct Mlp<B: TransformerOps, T: Backend> {
    hidden: Linear<B, T>,
    output: Linear<B, T>,
    skip: Option<Linear<B, T>>,
}

impl<B: TransformerOps, T: MaybeAutodiff<B>> ColumnNetwork<T> for Mlp<B, T> {
    fn forward(&self, inputs: Tensor<T, 2>) -> Tensor<T, 2> {
        let hidden = ops::activation::<B, T>(self.hidden.forward(inputs.clone()), Activation::Relu); // [columns, hidden]
        let output = self.output.forward(hidden); // [columns, 2 * levels]
        match &self.skip {
            Some(skip) => output + skip.forward(inputs),
            None => output,
        }
    }
}

/// A linear layer whose products run on the packed form of its weight.
struct Linear<B: TransformerOps, T: Backend> {
    /// The tensor that receives the gradient. `[outputs, inputs]`
    weight: Tensor<T, 2>,
    packed_weight: B::Weight,
    /// `[1, outputs]`
    bias: Option<Tensor<T, 2>>,
}

impl<B: TransformerOps, T: MaybeAutodiff<B>> Linear<B, T> {
    /// Computes `x Wᵀ + b`.
    fn forward(&self, x: Tensor<T, 2>) -> Tensor<T, 2> {
        let packed_weight = self.packed_weight.clone();
        let product = T::custom_op([x, self.weight.clone()], |[x, _weight]| {
            let output = B::packed_linear(x.clone(), &packed_weight);
            let backward = move |grad: Tensor<B, 2>| {
                let grad_weight = B::addmm_transposed(None, grad.clone(), x);
                let grad_x = B::linear_backward_input(grad, &packed_weight);
                [grad_x, grad_weight]
            };
            (output, backward)
        });
        let Some(bias) = &self.bias else { return product };
        T::custom_op([product, bias.clone()], |[product, bias]| {
            let backward = |grad: Tensor<B, 2>| {
                let grad_bias = grad.clone().sum_dim(0);
                [grad, grad_bias]
            };
            (B::add_bias(product, bias), backward)
        })
    }
}
