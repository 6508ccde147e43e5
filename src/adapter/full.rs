//! Full fine-tuning and ESFT: f32 master copies of whole tensors, which a forward pass sees in the model's precision.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::{ActiveAdapters, AdapterKind, ParamSpec};
use crate::backend::{HostMatrix, Param, TransformerOps, WeightDtype, from_host};
use crate::distributed::ParallelGroups;
use crate::optim::{NamedTensors, ParameterInfo, UpdateRule};

/// Replacements for some of a model's tensors. Each is a parameter under its name in the checkpoint.
pub struct Full {
    /// [`AdapterKind::Full`] or [`AdapterKind::Experts`].
    pub kind: AdapterKind,
    pub specs: Vec<ParamSpec>,
    pub dtype: WeightDtype,
}

impl Full {
    pub(super) fn parameter_infos(&self) -> Vec<ParameterInfo> {
        let info = |spec: &ParamSpec| {
            let update = if spec.is_matrix() { UpdateRule::Decay } else { UpdateRule::NoDecay };
            ParameterInfo::new(&spec.name, spec.shape_2d(), update)
        };
        self.specs.iter().map(info).collect()
    }

    /// Installs master copies that are on the device.
    pub(super) fn install<B: TransformerOps>(&self, active: &mut ActiveAdapters<B>, masters: &NamedTensors<B>) {
        let (matrices, vectors): (Vec<&ParamSpec>, Vec<&ParamSpec>) =
            self.specs.iter().partition(|spec| spec.is_matrix());
        let weights: Vec<B::Weight> = matrices
            .par_iter()
            .map(|spec| B::pack_master_weight(masters.get(&spec.name), spec.dtype_in(self.dtype)))
            .collect();
        for (spec, weight) in matrices.into_iter().zip(weights) {
            let grad = active.grads.register(&spec.name, spec.shape_2d());
            active.matrices.insert(spec.name.clone(), Param::new(weight, grad));
        }
        for spec in vectors {
            let vector = active.grads.param(&spec.name, masters.get(&spec.name));
            active.vectors.insert(spec.name.clone(), vector);
        }
    }

    /// Activates stored tensors for inference. No master copy goes to the device, and each rank packs only its shard.
    pub fn activate_stored<B: TransformerOps>(
        &self,
        tensors: &BTreeMap<String, Vec<f32>>,
        groups: &ParallelGroups,
        device: &B::Device,
    ) -> ActiveAdapters<B> {
        let (matrices, vectors): (Vec<&ParamSpec>, Vec<&ParamSpec>) =
            self.specs.iter().partition(|spec| spec.is_matrix());
        let pack = |spec: &ParamSpec| {
            let [_, in_features] = spec.shape_2d();
            let matrix = HostMatrix::from_f32(tensors[&spec.name].clone(), in_features);
            (
                spec.name.clone(),
                Param::<B, _>::sharded(matrix, spec.dtype_in(self.dtype), spec.process_group(groups), device),
            )
        };
        let mut active = ActiveAdapters::empty();
        active.matrices = matrices.into_par_iter().map(pack).collect();
        for spec in vectors {
            let vector = from_host(tensors[&spec.name].clone(), spec.num_elements(), device);
            active.vectors.insert(spec.name.clone(), Param::frozen(vector));
        }
        active
    }
}
