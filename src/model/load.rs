//! Builds a decoder from the tensors of a checkpoint.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::config::ModelConfig;
use super::decoder::Decoder;
use super::expert_parallel::ExpertParallel;
use super::layer::{DecoderLayer, Mlp};
use super::layer_builder::LayerBuilder;
use super::named_param::{NamedMatrix, NamedVector};
use super::norm::Norm;
use crate::adapter::ParamSpec;
use crate::backend::{Param, TransformerOps, WeightDtype, from_host};
use crate::checkpoint::{TensorDigest, Weights};
use crate::distributed::ParallelGroups;
use crate::util::error::Result;
use crate::util::monitor::{Monitor, Stage, check_stop};

impl<B: TransformerOps> Decoder<B> {
    /// Loads this rank's part of a model, from `weights` that have passed [`ModelConfig::validate_state_dict`].
    ///
    /// Also returns the digest of each tensor of the whole model, as it is before any rounding to `weight_dtype`.
    pub fn load(
        config: ModelConfig,
        weights: &Weights,
        weight_dtype: WeightDtype,
        ranks: ParallelGroups,
        device: B::Device,
        monitor: &dyn Monitor,
    ) -> Result<(Self, HashMap<String, TensorDigest>)> {
        let names = config.weight_names;
        let num_layers = config.num_layers() as u64;
        monitor.progress(Stage::Load, 0, num_layers);

        let local_params = config.local_params(config.param_specs(), &ranks);
        let params_in = |layer: Option<usize>| local_params.iter().filter(move |param| param.layer == layer);
        let mut loader =
            Loader::<B> { weights, ranks: &ranks, device: &device, loaded: HashMap::new(), digests: HashMap::new() };

        // The embeddings are the largest tensors, so they are read one at a time.
        for param in params_in(None) {
            loader.read(&[param], weight_dtype)?;
        }
        let embed_tokens = loader.take_matrix(names.embed_tokens_weight());
        let embed_positions = names.embed_positions_weight().map(|name| loader.take_matrix(name));
        let norm = loader.take_norm(&names.with_prefix(names.final_norm), &config);
        let lm_head =
            if config.tie_word_embeddings { embed_tokens.clone() } else { loader.take_matrix(names.lm_head_weight()) };

        let mut layers = Vec::new();
        for index in ranks.pipeline.shard_range(config.num_layers()) {
            check_stop(monitor)?;
            layers.push(LayerBuilder::read(&mut loader, &config, index, params_in(Some(index)), weight_dtype)?.build());
            monitor.progress(Stage::Load, index as u64 + 1, num_layers);
        }
        monitor.progress(Stage::Load, num_layers, num_layers);

        let digests = loader.all_gather_digests();
        let expert_parallel = expert_parallel(&config, &layers, &ranks, &device).map(Arc::new);
        let decoder = Self {
            config,
            weight_dtype,
            device,
            ranks,
            limits: Default::default(),
            embed_tokens,
            embed_positions,
            layers,
            norm,
            lm_head,
            expert_parallel,
        };
        Ok((decoder, digests))
    }
}

/// Returns `None` for a dense model, or if this rank holds all experts.
fn expert_parallel<B: TransformerOps>(
    config: &ModelConfig,
    layers: &[DecoderLayer<B>],
    ranks: &ParallelGroups,
    device: &B::Device,
) -> Option<ExpertParallel<B>> {
    let moe = config.moe.as_ref()?;
    if ranks.experts.size == 1 {
        return None;
    }
    let mut local_experts = BTreeMap::new();
    for layer in layers {
        if let Mlp::Sparse(sparse) = &layer.mlp {
            local_experts.insert(layer.index, Arc::clone(&sparse.experts));
        }
    }
    Some(ExpertParallel {
        group: ranks.experts.clone(),
        local_experts,
        num_experts: moe.router.num_experts,
        hidden_size: config.hidden_size,
        device: device.clone(),
        adapters: Default::default(),
    })
}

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

impl<B: TransformerOps> Loader<'_, B> {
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
    fn all_gather_digests(self) -> HashMap<String, TensorDigest> {
        let local = self.digests.into_iter().map(|(name, TensorDigest(hash))| (name, *hash.as_bytes())).collect();
        let all = self.ranks.experts.all_gather_objects(self.ranks.pipeline.all_gather_objects(local));
        all.into_iter().map(|(name, bytes)| (name, TensorDigest(bytes.into()))).collect()
    }
}
