//! Reads and replaces the parameters of a Burn module by their paths, as `state_dict` and `load_state_dict` do.
//!
//! Burn's own key, `ParamId`, is random and differs in each process, so it could not name a parameter in a checkpoint.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::definition::ParameterSpec;
use crate::optim::NamedTensors;

/// The float parameters of a module, in the order of its fields.
#[derive(Default)]
pub struct ModuleParameters {
    pub specs: Vec<ParameterSpec>,
    /// The values of all parameters, one after the other.
    pub values: Vec<f32>,
}

/// Copies the parameters of `module` to the host. This also draws those that Burn initialises lazily.
pub fn collect_parameters<B: Backend>(module: &impl Module<B>) -> ModuleParameters {
    let mut collector = Collector { path: Vec::new(), parameters: ModuleParameters::default() };
    module.visit(&mut collector);
    collector.parameters
}

/// Returns `module` with each float parameter replaced by the tensor that has its path for a name.
pub fn replace_parameters<B: Backend, M: Module<B>>(module: M, parameters: &NamedTensors<B>) -> M {
    module.map(&mut Replacer { path: Vec::new(), parameters })
}

struct Collector {
    path: Vec<String>,
    parameters: ModuleParameters,
}

impl<B: Backend> ModuleVisitor<B> for Collector {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        let tensor = param.val();
        self.parameters.specs.push(ParameterSpec {
            name: self.path.join("."),
            shape: tensor.dims().to_vec(),
            requires_grad: tensor.is_require_grad(),
        });
        self.parameters.values.extend(tensor.into_data().iter::<f32>());
    }
}

struct Replacer<'a, B: Backend> {
    path: Vec<String>,
    parameters: &'a NamedTensors<B>,
}

impl<B: Backend> ModuleMapper<B> for Replacer<'_, B> {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        param.map(|old| self.parameters.get(&self.path.join(".")).reshape(old.dims()))
    }
}
