//! Reads the tensors of a checkpoint onto the device.

use std::collections::HashMap;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::config::ModelConfig;
use super::named_param::{NamedMatrix, NamedVector};
use super::norm::Norm;
use crate::adapter::ParamSpec;
use crate::backend::{Param, TransformerOps, WeightDtype, from_host};
use crate::checkpoint::{TensorDigest, Weights};
use crate::distributed::ParallelGroups;
use crate::util::error::Result;

/// Reads tensors onto the device, and keeps them by name until a module takes them.
pub(super) struct Loader<'a, B: TransformerOps> {
    weights: &'a Weights,
    pub ranks: &'a ParallelGroups,
    pub device: &'a B::Device,
    loaded: HashMap<String, LoadedTensor<B>>,
    digests: HashMap<String, TensorDigest>,
}

enum LoadedTensor<B: TransformerOps> {
    Matrix(Param<B, B::Weight>),
    Vector(Tensor<B, 2>),
}

impl<'a, B: TransformerOps> Loader<'a, B> {
    pub fn new(weights: &'a Weights, ranks: &'a ParallelGroups, device: &'a B::Device) -> Self {
        Self { weights, ranks, device, loaded: HashMap::new(), digests: HashMap::new() }
    }

    /// Reads `params` in parallel. Matrices are rounded to `dtype`, and vectors stay in f32.
    pub fn read(&mut self, params: &[&ParamSpec], dtype: WeightDtype) -> Result<()> {
        let Self { weights, ranks, device, .. } = *self;
        let read_one = |param: &&ParamSpec| -> Result<_> {
            let matrix = weights.read(&param.name, &param.shape)?;
            let digest = TensorDigest::from_matrix(&matrix);
            let tensor = match param.shape[..] {
                [_, _] => LoadedTensor::Matrix(Param::sharded(matrix, dtype, param.process_group(ranks), device)),
                _ => LoadedTensor::Vector(from_host(matrix.to_f32(), param.num_elements(), device)),
            };
            Ok((tensor, digest))
        };
        // All results are collected first, so that the error which is reported does not depend on the threads.
        let results: Vec<_> = params.par_iter().map(read_one).collect();
        for (param, result) in params.iter().zip(results) {
            let (tensor, digest) = result?;
            self.digests.insert(param.name.clone(), digest);
            self.loaded.insert(param.name.clone(), tensor);
        }
        Ok(())
    }

    pub fn take_matrix(&mut self, name: String) -> NamedMatrix<B> {
        match self.loaded.remove(&name) {
            Some(LoadedTensor::Matrix(base)) => NamedMatrix { name, base },
            _ => unreachable!("`{name}` was read as a matrix"),
        }
    }

    /// Returns `None` if the model has no tensor of this name.
    pub fn take_vector(&mut self, name: String) -> Option<NamedVector<B>> {
        match self.loaded.remove(&name)? {
            LoadedTensor::Vector(base) => Some(NamedVector { name, base }),
            LoadedTensor::Matrix(_) => unreachable!("`{name}` was read as a vector"),
        }
    }

    pub fn take_norm(&mut self, name: &str, config: &ModelConfig) -> Norm<B> {
        let weight = self.take_vector(format!("{name}.weight")).expect("the weight of every norm was read");
        Norm {
            weight,
            bias: self.take_vector(format!("{name}.bias")),
            eps: config.norm_eps,
            is_zero_centered: config.weight_names.has_zero_centered_norms,
        }
    }

    /// Returns the digests of the tensors that this rank has read, and of those that other ranks have.
    pub fn all_gather_digests(self) -> HashMap<String, TensorDigest> {
        let local = self.digests.into_iter().map(|(name, TensorDigest(hash))| (name, *hash.as_bytes())).collect();
        let all = self.ranks.experts.all_gather_objects(self.ranks.pipeline.all_gather_objects(local));
        all.into_iter().map(|(name, bytes)| (name, TensorDigest(bytes.into()))).collect()
    }
}
