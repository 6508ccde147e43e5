//! The public trait for an adapter of linear layers.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use rand::RngExt;
use rand_distr::StandardNormal;

use super::TargetModule;
use crate::backend::LinearFn;
use crate::optim::{ParameterInfo, UpdateRule};
use crate::util::random::stream;

/// An adapter of linear layers, written in ordinary Burn tensor operations.
///
/// Give it to [`Trainer::with_adapter`](crate::Trainer::with_adapter), with `adapter.kind = "custom"` in the config.
/// The keys `adapter.targets` and `adapter.layers` choose the layers. Temper then owns the parameters: it initialises,
/// differentiates, updates, checkpoints and saves them. To use the saved adapter, give the same type to
/// [`Model::with_adapter_type`](crate::Model::with_adapter_type).
///
/// ```
/// use temper::burn::tensor::{Tensor, backend::Backend};
/// use temper::{AdapterParameter, AdapterWeights, Init, LinearAdapter, TargetModule};
///
/// /// Adds a trained bias to each layer.
/// struct Bias;
///
/// impl LinearAdapter for Bias {
///     fn name(&self) -> String {
///         "bias".into()
///     }
///
///     fn parameters(&self, module: &TargetModule) -> Vec<AdapterParameter> {
///         vec![AdapterParameter::new("bias", [1, module.out_features], Init::Constant(0.0))]
///     }
///
///     fn forward<B: Backend>(
///         &self,
///         x: Tensor<B, 2>,
///         weights: &AdapterWeights<B>,
///         base: impl Fn(Tensor<B, 2>) -> Tensor<B, 2>,
///     ) -> Tensor<B, 2> {
///         base(x) + weights.get("bias")
///     }
/// }
/// ```
pub trait LinearAdapter: Send + Sync + 'static {
    /// Returns the name that is saved with the adapter. A run is resumed, and an adapter loaded, only under the same
    /// name, so include any setting that changes what [`Self::forward`] computes.
    fn name(&self) -> String;

    /// Declares the parameters for one layer. An empty list leaves that layer alone.
    ///
    /// With their initial values, [`Self::forward`] must return `base(x)`: a run starts at the base model, and is
    /// judged against it. This is checked before training.
    fn parameters(&self, module: &TargetModule) -> Vec<AdapterParameter>;

    /// Computes the adapted layer. `x` is `[num_tokens, in_features]`, `base` is the frozen layer with its bias, and
    /// the result is `[num_tokens, out_features]`. The rows come from many sequences, so treat each on its own.
    fn forward<B: Backend>(
        &self,
        x: Tensor<B, 2>,
        weights: &AdapterWeights<B>,
        base: impl Fn(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2>;
}

/// One parameter that a [`LinearAdapter`] has for a layer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AdapterParameter {
    /// Its name within the layer. It is saved as `{layer's name}.{name}`.
    pub name: String,
    /// Its shape. A vector is a matrix of one row, which broadcasts over the tokens.
    pub shape: [usize; 2],
    /// Its initial values.
    pub init: Init,
}

impl AdapterParameter {
    /// Declares a parameter. `train.weight_decay` pulls it towards 0.
    pub fn new(name: impl Into<String>, shape: [usize; 2], init: Init) -> Self {
        Self { name: name.into(), shape, init }
    }
}

/// The initial values of a parameter. Random ones depend only on the run's seed and the layer's name.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f32),
    /// Uniform between `-bound` and `bound`.
    Uniform {
        /// The largest size of an element. It must be above 0.
        bound: f32,
    },
    /// Normal around 0.
    Normal {
        /// The standard deviation.
        std: f32,
    },
}

/// The current values of one layer's parameters.
#[derive(Debug)]
pub struct AdapterWeights<B: Backend> {
    tensors: Vec<(String, Tensor<B, 2>)>,
}

impl<B: Backend> AdapterWeights<B> {
    /// Returns the parameter of this name.
    ///
    /// # Panics
    ///
    /// Panics if [`LinearAdapter::parameters`] did not declare the name.
    pub fn get(&self, name: &str) -> Tensor<B, 2> {
        match self.tensors.iter().find(|(declared, _)| declared == name) {
            Some((_, tensor)) => tensor.clone(),
            None => panic!("the adapter declared no parameter `{name}`"),
        }
    }
}

impl<B: Backend, A: LinearAdapter> LinearFn<B> for A {
    fn call(
        &self,
        x: Tensor<B, 2>,
        parameters: Vec<(String, Tensor<B, 2>)>,
        base: &dyn Fn(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        self.forward(x, &AdapterWeights { tensors: parameters }, base)
    }
}

/// The part of a [`LinearAdapter`] that needs no backend, as a trait object.
pub trait AdapterDefinition: Send + Sync {
    fn adapter_name(&self) -> String;

    fn declared_parameters(&self, module: &TargetModule) -> Vec<AdapterParameter>;

    /// Lists the parameters of all `modules` under their full names, in the order of the flat vector.
    fn parameter_infos(&self, modules: &[TargetModule]) -> Vec<ParameterInfo> {
        let mut infos = Vec::new();
        for module in modules {
            for AdapterParameter { name, shape, .. } in self.declared_parameters(module) {
                infos.push(ParameterInfo::new(format!("{}.{name}", module.name), shape, UpdateRule::Decay));
            }
        }
        infos
    }

    fn num_parameters(&self, module: &TargetModule) -> usize {
        let infos = self.parameter_infos(std::slice::from_ref(module));
        infos.iter().map(ParameterInfo::num_elements).fold(0, usize::saturating_add)
    }

    /// Returns the initial values of all parameters, as a flat vector.
    fn initial_values(&self, modules: &[TargetModule], seed: u64) -> Vec<f32> {
        let mut values = Vec::new();
        for module in modules {
            let mut rng = stream(seed, &module.name, &[]);
            for AdapterParameter { shape: [rows, columns], init, .. } in self.declared_parameters(module) {
                values.extend((0..rows * columns).map(|_| match init {
                    Init::Constant(value) => value,
                    Init::Uniform { bound } => rng.random_range(-bound..bound),
                    Init::Normal { std } => std * rng.sample::<f32, _>(StandardNormal),
                }));
            }
        }
        values
    }
}

impl<A: LinearAdapter> AdapterDefinition for A {
    fn adapter_name(&self) -> String {
        self.name()
    }

    fn declared_parameters(&self, module: &TargetModule) -> Vec<AdapterParameter> {
        self.parameters(module)
    }
}
