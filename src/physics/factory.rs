//! Builds column models from parameter values, whichever network they belong to.

use std::path::Path;

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::column::ColumnModel;
use super::network::{Architecture, InitializedNetwork, NetworkDefinition};
use super::spec::{CustomNetworkSpec, NetworkSpec, StoredNetwork, model_file};
use crate::optim::NamedTensors;
use crate::util::error::Result;

/// A network's spec and architecture on a device: everything but the values of its parameters.
pub struct ModelFactory<B: Backend> {
    pub spec: NetworkSpec,
    pub device: B::Device,
    architecture: Box<dyn Architecture<B>>,
}

impl<B: Backend> ModelFactory<B> {
    /// Sizes a network for `spec`, in which it is then recorded. Returns the factory and the flat initial parameters.
    pub fn init(
        mut spec: NetworkSpec,
        definition: &dyn NetworkDefinition<B>,
        seed: u64,
        device: B::Device,
    ) -> Result<(Self, Vec<f32>)> {
        let InitializedNetwork { architecture, parameter_specs, initial_parameters } =
            definition.init(&spec.network_config(), seed, &device)?;
        spec.custom_network = definition
            .custom_name()
            .map(|name| CustomNetworkSpec { name: name.to_owned(), parameters: parameter_specs });
        Ok((Self { spec, device, architecture }, initial_parameters))
    }

    /// Reads a model file that must hold the network of `definition`. Returns the factory and the trained parameters.
    pub fn load(
        path: &Path,
        definition: &dyn NetworkDefinition<B>,
        device: B::Device,
    ) -> Result<(Self, NamedTensors<B>)> {
        let path = model_file(path);
        let StoredNetwork { spec: stored, parameters: trained } = NetworkSpec::load(&path)?;
        stored.check_network_name(definition.custom_name(), &path)?;
        // The initial parameters are not used, so any seed will do.
        let (factory, _) = Self::init(stored.clone(), definition, 0, device)?;
        stored.check_same_network(&factory.spec, &path)?;
        let parameters = factory.upload(&trained);
        Ok((factory, parameters))
    }

    /// Copies flat parameters to the device.
    pub fn upload(&self, flat: &[f32]) -> NamedTensors<B> {
        let specs = self.spec.parameter_specs();
        NamedTensors::from_flat(specs.iter().map(|spec| (spec.name.as_str(), spec.matrix_shape())), flat, &self.device)
    }

    /// Returns the column model with these parameters, for inference.
    pub fn model(&self, parameters: &NamedTensors<B>) -> ColumnModel<B> {
        ColumnModel::new(self.spec.clone(), self.architecture.build(parameters), &self.device)
    }

    /// Returns the column model with these parameters, for one backward pass.
    pub fn autodiff_model(&self, parameters: &NamedTensors<Autodiff<B>>) -> ColumnModel<Autodiff<B>> {
        ColumnModel::new(self.spec.clone(), self.architecture.build_autodiff(parameters), &self.device)
    }

    /// Returns a column model that can be differentiated with respect to its state, but not to its parameters.
    pub fn frozen_autodiff_model(&self, parameters: &NamedTensors<B>) -> ColumnModel<Autodiff<B>> {
        let mut constants = NamedTensors::default();
        for (name, tensor) in parameters.iter() {
            constants.insert(name, Tensor::from_inner(tensor.clone()));
        }
        self.autodiff_model(&constants)
    }
}
