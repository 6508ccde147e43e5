//! Builds a decoder from the tensors of a checkpoint.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::config::ModelConfig;
use super::decoder::Decoder;
use super::expert_parallel::ExpertParallel;
use super::layer::{DecoderLayer, Mlp};
use super::layer_builder::LayerBuilder;
use super::loader::Loader;
use crate::backend::{TransformerOps, WeightDtype};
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
        let mut loader = Loader::<B>::new(weights, &ranks, &device);

        // The embeddings are the largest tensors, so they are read one at a time.
        for param in params_in(None) {
            loader.read(&[param], param.dtype_in(weight_dtype))?;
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
