//! Builds a decoder from the tensors of a checkpoint.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::attention::{Attention, QkvProjections};
use super::config::{MlaConfig, ModelConfig, MoeConfig};
use super::decoder::Decoder;
use super::expert_parallel::{ExpertParallel, LocalExperts};
use super::grouped_experts::stack_experts;
use super::layer::{DecoderLayer, Mlp};
use super::linear::Linear;
use super::mla::{MLA_NORM_EPS, MlaProjections, MlaQuery};
use super::mlp::{GatedMlp, PlainMlp};
use super::moe::SparseMoe;
use super::named_param::{NamedMatrix, NamedVector};
use super::norm::Norm;
use super::weight_names::{GatedMlpNames, K_NORM, MLA, MlpNames, Q_NORM, QkvNames};
use crate::adapter::{ModuleKind, ParamSpec, TargetModule};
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
        let norm = loader.take_norm(&names.with_prefix(names.final_norm), config.norm_eps);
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
struct Loader<'a, B: TransformerOps> {
    weights: &'a Weights,
    ranks: &'a ParallelGroups,
    device: &'a B::Device,
    loaded: HashMap<String, LoadedTensor<B>>,
    digests: HashMap<String, TensorDigest>,
}

enum LoadedTensor<B: TransformerOps> {
    Matrix(Param<B, B::Weight>),
    Vector(Tensor<B, 2>),
}

impl<B: TransformerOps> Loader<'_, B> {
    /// Reads `params` in parallel. Matrices are rounded to `dtype`, and vectors stay in f32.
    fn read(&mut self, params: &[&ParamSpec], dtype: WeightDtype) -> Result<()> {
        let Self { weights, ranks, device, .. } = *self;
        let read_one = |param: &&ParamSpec| -> Result<_> {
            let matrix = weights.read(&param.name, &param.shape)?;
            let digest = TensorDigest::from_matrix(&matrix);
            let tensor = match param.shape[..] {
                [len] => LoadedTensor::Vector(from_host(matrix.to_f32(), len, device)),
                _ => LoadedTensor::Matrix(Param::sharded(matrix, dtype, param.process_group(ranks), device)),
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

    fn take_matrix(&mut self, name: String) -> NamedMatrix<B> {
        match self.loaded.remove(&name) {
            Some(LoadedTensor::Matrix(base)) => NamedMatrix { name, base },
            _ => unreachable!("`{name}` was read as a matrix"),
        }
    }

    /// Returns `None` if the model has no tensor of this name.
    fn take_vector(&mut self, name: String) -> Option<NamedVector<B>> {
        match self.loaded.remove(&name)? {
            LoadedTensor::Vector(base) => Some(NamedVector { name, base }),
            LoadedTensor::Matrix(_) => unreachable!("`{name}` was read as a vector"),
        }
    }

    fn take_norm(&mut self, name: &str, eps: f32) -> Norm<B> {
        let weight = self.take_vector(format!("{name}.weight")).expect("the weight of every norm was read");
        Norm { weight, bias: self.take_vector(format!("{name}.bias")), eps }
    }

    /// Returns the digests of the tensors that this rank has read, and of those that other ranks have.
    fn all_gather_digests(self) -> HashMap<String, TensorDigest> {
        let local = self.digests.into_iter().map(|(name, TensorDigest(hash))| (name, *hash.as_bytes())).collect();
        let all = self.ranks.experts.all_gather_objects(self.ranks.pipeline.all_gather_objects(local));
        all.into_iter().map(|(name, bytes)| (name, TensorDigest(bytes.into()))).collect()
    }
}

/// Assembles one decoder layer, taking each module by its name within the layer.
struct LayerBuilder<'a, 'w, B: TransformerOps> {
    loader: &'a mut Loader<'w, B>,
    config: &'a ModelConfig,
    index: usize,
    /// The linear layers that are yet to be taken, by their full names.
    modules: HashMap<String, TargetModule>,
}

impl<'a, 'w, B: TransformerOps> LayerBuilder<'a, 'w, B> {
    /// Reads `params`, which are this rank's parameters of the layer.
    fn read<'p>(
        loader: &'a mut Loader<'w, B>,
        config: &'a ModelConfig,
        index: usize,
        params: impl Iterator<Item = &'p ParamSpec>,
        dtype: WeightDtype,
    ) -> Result<Self> {
        let modules: HashMap<String, TargetModule> =
            config.linear_specs(index).into_iter().map(|linear| (linear.module.name.clone(), linear.module)).collect();

        // Routers stay in f32. They are small, and the least rounding of their logits can send a token elsewhere.
        let routers = modules.values().filter(|module| module.kind == ModuleKind::Router);
        let router_weights: Vec<String> = routers.map(TargetModule::weight_name).collect();
        let (routers, others): (Vec<_>, Vec<_>) = params.partition(|param| router_weights.contains(&param.name));
        loader.read(&routers, WeightDtype::F32)?;
        loader.read(&others, dtype)?;
        Ok(Self { loader, config, index, modules })
    }

    fn build(mut self) -> DecoderLayer<B> {
        let config = self.config;
        let names = config.weight_names;
        DecoderLayer {
            index: self.index,
            input_layernorm: self.norm(names.input_layernorm, config.norm_eps),
            self_attn: Attention {
                qkv: self.qkv_projections(),
                o_proj: self.linear(names.o_proj),
                sliding_window: config.sliding_windows[self.index],
            },
            post_attention_layernorm: self.norm(names.post_attention_layernorm, config.norm_eps),
            mlp: self.mlp(),
        }
    }

    fn linear(&mut self, name: &str) -> Linear<B> {
        let name = self.config.weight_names.in_layer(self.index, name);
        let module = self.modules.remove(&name).expect("`linear_specs` lists every linear layer");
        Linear {
            weight: self.loader.take_matrix(module.weight_name()),
            bias: self.loader.take_vector(format!("{name}.bias")),
            module,
        }
    }

    fn norm(&mut self, name: &str, eps: f32) -> Norm<B> {
        self.loader.take_norm(&self.config.weight_names.in_layer(self.index, name), eps)
    }

    fn qkv_projections(&mut self) -> QkvProjections<B> {
        let config = self.config;
        if let Some(mla) = config.mla {
            return QkvProjections::Latent(self.mla_projections(mla));
        }
        match config.weight_names.qkv {
            QkvNames::Separate { q_proj, k_proj, v_proj } => QkvProjections::Separate {
                q_proj: self.linear(q_proj),
                k_proj: self.linear(k_proj),
                v_proj: self.linear(v_proj),
                q_norm: config.qk_norm.map(|_| self.norm(Q_NORM, config.norm_eps)),
                k_norm: config.qk_norm.map(|_| self.norm(K_NORM, config.norm_eps)),
            },
            QkvNames::Fused { qkv_proj, layout } => QkvProjections::Fused { qkv_proj: self.linear(qkv_proj), layout },
        }
    }

    fn mla_projections(&mut self, config: MlaConfig) -> MlaProjections<B> {
        let query = match config.q_lora_rank {
            Some(_) => MlaQuery::LowRank {
                q_a_proj: self.linear(MLA.q_a_proj),
                q_a_layernorm: self.norm(MLA.q_a_layernorm, MLA_NORM_EPS),
                q_b_proj: self.linear(MLA.q_b_proj),
            },
            None => MlaQuery::Direct { q_proj: self.linear(MLA.q_proj) },
        };
        MlaProjections {
            config,
            query,
            kv_a_proj_with_mqa: self.linear(MLA.kv_a_proj_with_mqa),
            kv_a_layernorm: self.norm(MLA.kv_a_layernorm, MLA_NORM_EPS),
            kv_b_proj: self.linear(MLA.kv_b_proj),
        }
    }

    fn mlp(&mut self) -> Mlp<B> {
        let config = self.config;
        if let Some(moe) = config.moe_at(self.index) {
            return Mlp::Sparse(self.sparse_moe(moe));
        }
        match config.weight_names.mlp {
            MlpNames::Gated(names) => Mlp::Gated(self.gated_mlp("", names)),
            MlpNames::Plain { up_proj, down_proj } => Mlp::Plain(PlainMlp {
                up_proj: self.linear(up_proj),
                activation: config.activation.expect("a family with plain MLPs has an activation"),
                down_proj: self.linear(down_proj),
            }),
        }
    }

    /// Takes the gated MLP whose projections are called `prefix` and then one of `names`.
    fn gated_mlp(&mut self, prefix: &str, names: GatedMlpNames) -> GatedMlp<B> {
        GatedMlp {
            gate_proj: self.linear(&format!("{prefix}{}", names.gate_proj)),
            up_proj: self.linear(&format!("{prefix}{}", names.up_proj)),
            down_proj: self.linear(&format!("{prefix}{}", names.down_proj)),
        }
    }

    fn sparse_moe(&mut self, moe: &MoeConfig) -> SparseMoe<B> {
        let names = moe.names;
        let mut experts = LocalExperts::new();
        for id in self.loader.ranks.experts.shard_range(moe.router.num_experts) {
            experts.insert(id, self.gated_mlp(&format!("{}.", names.expert(id)), names.projections));
        }
        stack_experts(&mut experts, self.loader.device);
        let shared_prefix = format!("{}.", names.shared_expert);
        SparseMoe {
            layer: self.index,
            router: moe.router,
            gate: self.linear(names.router),
            experts: Arc::new(experts),
            shared_expert: moe.shared_intermediate_size.map(|_| self.gated_mlp(&shared_prefix, names.projections)),
            shared_expert_gate: names.shared_expert_gate.map(|name| self.linear(name)),
        }
    }
}
