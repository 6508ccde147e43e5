//! A user's [`LinearAdapter`], with its type erased.

use std::collections::HashSet;
use std::sync::Arc;

use burn::tensor::Tensor;

use super::active::CustomLayer;
use super::{ActiveAdapters, AdapterDefinition, AdapterParameter, Init, LinearAdapter, TargetModule};
use crate::backend::{GenericLinearFn, LinearFn, TransformerOps, from_host, to_host};
use crate::optim::{NamedTensors, ParameterInfo};
use crate::util::error::{Error, Result};

#[derive(Clone)]
pub struct CustomAdapter<B: TransformerOps> {
    pub definition: Arc<dyn AdapterDefinition>,
    forward: Arc<dyn GenericLinearFn<B>>,
}

impl<B: TransformerOps> CustomAdapter<B> {
    pub fn new(adapter: impl LinearAdapter) -> Self {
        let adapter = Arc::new(adapter);
        Self { definition: adapter.clone(), forward: adapter }
    }

    pub fn name(&self) -> String {
        self.definition.adapter_name()
    }

    pub(super) fn install(&self, active: &mut ActiveAdapters<B>, modules: &[TargetModule], values: &NamedTensors<B>) {
        for module in modules {
            let mut parameters = Vec::new();
            for AdapterParameter { name, .. } in self.definition.declared_parameters(module) {
                let full_name = format!("{}.{name}", module.name);
                parameters.push((name, active.grads.param(&full_name, values.get(&full_name))));
            }
            active.custom.insert(module.name.clone(), CustomLayer { forward: self.forward.clone(), parameters });
        }
    }

    /// Refuses an adapter whose declarations are unusable, or that does not start as the base model. Each kind of
    /// layer, such as `q_proj`, is run once.
    pub fn check(&self, modules: &[TargetModule], seed: u64, device: &B::Device) -> Result<()> {
        let mut kinds_run = HashSet::new();
        for module in modules {
            self.check_declarations(module)?;
            if kinds_run.insert(module.short_name()) {
                self.check_starts_as_base(module, seed, device)?;
            }
        }
        Ok(())
    }

    fn error(&self, module: &TargetModule, problem: impl std::fmt::Display, help: &str) -> Error {
        Error::input(format!("adapter `{}`, on {}", self.name(), module.name), problem, help)
    }

    fn check_declarations(&self, module: &TargetModule) -> Result<()> {
        let mut names = HashSet::new();
        for AdapterParameter { name, shape, init } in self.definition.declared_parameters(module) {
            let is_valid_init = match init {
                Init::Constant(value) | Init::Normal { std: value } => value.is_finite(),
                Init::Uniform { bound } => bound > 0.0 && (2.0 * bound).is_finite(),
            };
            let problem = if shape.contains(&0) {
                "is empty"
            } else if !is_valid_init {
                "has an `Init` that is not finite, or a bound that is not above 0"
            } else if !names.insert(name.clone()) {
                "is declared twice"
            } else {
                continue;
            };
            return Err(self.error(module, format!("its parameter `{name}` {problem}"), "correct its `parameters`"));
        }
        Ok(())
    }

    fn check_starts_as_base(&self, module: &TargetModule, seed: u64, device: &B::Device) -> Result<()> {
        const NUM_TOKENS: usize = 3;
        let modules = std::slice::from_ref(module);
        let infos = self.definition.parameter_infos(modules);
        let initial = self.definition.initial_values(modules, seed);
        let values = NamedTensors::<B>::from_flat(infos.iter().map(ParameterInfo::name_and_shape), &initial, device);
        let names = self.definition.declared_parameters(module).into_iter().map(|parameter| parameter.name);
        let parameters = names.zip(values.iter().map(|(_, tensor)| tensor.clone())).collect();

        // Any linear map of the right shape can stand in for the frozen layer.
        let waves = |rows: usize, columns: usize| -> Tensor<B, 2> {
            from_host((1..=rows * columns).map(|index| (index as f32).sin()).collect(), columns, device)
        };
        let base = |x: Tensor<B, 2>| (x * waves(1, module.in_features)).sum_dim(1) * waves(1, module.out_features);
        let x = waves(NUM_TOKENS, module.in_features);
        let expected = base(x.clone());
        let found = LinearFn::<B>::call(&*self.forward, x, parameters, &base);

        if found.dims() != expected.dims() {
            let problem = format!("its output has the shape {:?}, and not {:?}", found.dims(), expected.dims());
            return Err(self.error(module, problem, "return `[num_tokens, out_features]` from its `forward`"));
        }
        let expected = to_host(expected);
        let tolerance = 1e-5 * expected.iter().map(|value| value.abs()).fold(0.0, f32::max);
        if !to_host(found).iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= tolerance) {
            let help = "initialise it so that `forward` returns `base(x)`, as LoRA does with a factor of zeros";
            return Err(self.error(module, "it changes the layer's output before any training", help));
        }
        Ok(())
    }
}
