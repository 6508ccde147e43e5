//! The dtype in which a model of some precision holds each of its matrices, and the memory that they take.

use std::collections::{HashMap, HashSet};

use super::config::ModelConfig;
use super::param_specs::num_elements;
use crate::adapter::{ModuleKind, ParamSpec};
use crate::backend::WeightDtype;
use crate::distributed::ParallelGroups;

impl ModelConfig {
    /// Returns the names of the routers' weights in a layer. Those stay in f32 whatever the precision: they are small,
    /// and the least rounding of their logits can send a token elsewhere.
    pub(super) fn router_weights(&self, layer: usize) -> Vec<String> {
        let modules = self.linear_specs(layer).into_iter().map(|linear| linear.module);
        modules.filter(|module| module.kind == ModuleKind::Router).map(|module| module.weight_name()).collect()
    }

    /// Returns the dtype of each matrix but the routers in a model of `model_dtype`, by the matrix's name.
    pub fn matrix_dtypes(&self, model_dtype: WeightDtype) -> HashMap<String, WeightDtype> {
        let routers: HashSet<String> = (0..self.num_layers()).flat_map(|layer| self.router_weights(layer)).collect();
        let mut dtypes = HashMap::new();
        for param in self.param_specs() {
            if param.is_matrix() && !routers.contains(&param.name) {
                dtypes.insert(param.name.clone(), param.dtype_in(model_dtype));
            }
        }
        dtypes
    }

    /// Returns about how many of the model's parameters this rank holds.
    pub fn local_parameter_counts(&self, ranks: &ParallelGroups) -> ParameterCounts {
        let params = self.local_params(self.param_specs(), ranks);
        let local_count = |param: &ParamSpec| num_elements(param) / param.process_group(ranks).size as f64;
        ParameterCounts {
            in_layers: params.iter().filter(|param| param.layer.is_some()).map(local_count).sum(),
            outside_layers: params.iter().filter(|param| param.layer.is_none()).map(local_count).sum(),
        }
    }
}

/// Numbers of parameters, apart by where they are, since the embeddings and the LM head are never in int4.
#[derive(Debug, Clone, Copy, Default)]
pub struct ParameterCounts {
    pub in_layers: f64,
    pub outside_layers: f64,
}

impl ParameterCounts {
    /// Returns the bytes that they take in a model of `model_dtype`, given a backend's `bytes_per_weight`.
    pub fn bytes(self, model_dtype: WeightDtype, bytes_per_weight: fn(WeightDtype) -> f64) -> f64 {
        self.in_layers * bytes_per_weight(model_dtype)
            + self.outside_layers * bytes_per_weight(model_dtype.at_least_8_bits())
    }
}
