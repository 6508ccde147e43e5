//! Assembles a decoder layer from its tensors.

use std::collections::HashMap;
use std::sync::Arc;

use super::attention::{Attention, QkvProjections};
use super::config::{GatedDeltaNetConfig, LayerType, MlaConfig, ModelConfig, MoeConfig};
use super::expert_parallel::LocalExperts;
use super::gated_delta_net::GatedDeltaNet;
use super::grouped_experts::stack_experts;
use super::layer::{BlockNorms, DecoderLayer, Mlp, TokenMixer};
use super::linear::Linear;
use super::loader::Loader;
use super::mla::{MLA_NORM_EPS, MlaProjections, MlaQuery};
use super::mlp::{DenseMlp, FusedGatedMlp, GatedMlp, PlainMlp};
use super::moe::SparseMoe;
use super::named_param::NamedVector;
use super::norm::Norm;
use super::short_conv::ShortConv;
use super::weight_names::{GATED_DELTA_NET, GatedMlpNames, MLA, MlpNames, QkvNames, SHORT_CONV};
use crate::adapter::{ParamSpec, TargetModule};
use crate::backend::{Activation, TransformerOps, WeightDtype};
use crate::util::error::Result;

/// Assembles one decoder layer, taking each module by its name within the layer.
pub(super) struct LayerBuilder<'a, 'w, B: TransformerOps> {
    loader: &'a mut Loader<'w, B>,
    config: &'a ModelConfig,
    index: usize,
    /// The linear layers that are yet to be taken, by their full names.
    modules: HashMap<String, TargetModule>,
}

impl<'a, 'w, B: TransformerOps> LayerBuilder<'a, 'w, B> {
    /// Reads `params`, which are this rank's parameters of the layer.
    pub fn read<'p>(
        loader: &'a mut Loader<'w, B>,
        config: &'a ModelConfig,
        index: usize,
        params: impl Iterator<Item = &'p ParamSpec>,
        dtype: WeightDtype,
    ) -> Result<Self> {
        let modules: HashMap<String, TargetModule> =
            config.linear_specs(index).into_iter().map(|linear| (linear.module.name.clone(), linear.module)).collect();

        let router_weights = config.router_weights(index);
        let (routers, others): (Vec<_>, Vec<_>) = params.partition(|param| router_weights.contains(&param.name));
        loader.read(&routers, WeightDtype::F32)?;
        loader.read(&others, dtype)?;
        Ok(Self { loader, config, index, modules })
    }

    pub fn build(mut self) -> DecoderLayer<B> {
        let norms = self.config.weight_names.norms;
        DecoderLayer {
            index: self.index,
            mixer: self.token_mixer(),
            mixer_norms: self.block_norms(norms.before_attention, norms.after_attention),
            mlp: match self.config.moe_at(self.index) {
                Some(moe) => Mlp::Sparse(self.sparse_moe(moe)),
                None => Mlp::Dense(self.dense_mlp("", self.config.weight_names.mlp)),
            },
            mlp_norms: self.block_norms(norms.before_mlp, norms.after_mlp),
        }
    }

    fn token_mixer(&mut self) -> TokenMixer<B> {
        match self.config.layer_types[self.index] {
            LayerType::Attention { sliding_window, has_rope } => TokenMixer::Attention(Attention {
                qkv: self.qkv_projections(),
                o_proj: self.linear(self.config.weight_names.o_proj),
                sliding_window,
                has_rope,
            }),
            LayerType::ShortConv { has_bias, .. } => TokenMixer::ShortConv(ShortConv {
                in_proj: self.linear(SHORT_CONV.in_proj),
                conv_weight: self.vector(&format!("{}.weight", SHORT_CONV.conv)),
                conv_bias: has_bias.then(|| self.vector(&format!("{}.bias", SHORT_CONV.conv))),
                out_proj: self.linear(SHORT_CONV.out_proj),
            }),
            LayerType::GatedDeltaNet(config) => TokenMixer::GatedDeltaNet(self.gated_delta_net(config)),
        }
    }

    fn gated_delta_net(&mut self, config: GatedDeltaNetConfig) -> GatedDeltaNet<B> {
        let names = GATED_DELTA_NET;
        GatedDeltaNet {
            config,
            in_proj_qkv: self.linear(names.in_proj_qkv),
            in_proj_z: self.linear(names.in_proj_z),
            in_proj_b: self.linear(names.in_proj_b),
            in_proj_a: self.linear(names.in_proj_a),
            dt_bias: self.vector(names.dt_bias),
            a_log: self.vector(names.a_log),
            conv_weight: self.vector(&format!("{}.weight", names.conv1d)),
            norm: Norm { is_zero_centered: false, ..self.norm(names.norm) },
            out_proj: self.linear(names.out_proj),
        }
    }

    fn vector(&mut self, name: &str) -> NamedVector<B> {
        let name = self.config.weight_names.in_layer(self.index, name);
        self.loader.take_vector(name).expect("`param_specs` lists every vector")
    }

    fn block_norms(&mut self, before: Option<&str>, after: Option<&str>) -> BlockNorms<B> {
        BlockNorms { before: before.map(|name| self.norm(name)), after: after.map(|name| self.norm(name)) }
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

    fn norm(&mut self, name: &str) -> Norm<B> {
        self.loader.take_norm(&self.config.weight_names.in_layer(self.index, name), self.config)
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
                q_norm: config.qk_norm.map(|_| self.norm(config.weight_names.q_norm)),
                k_norm: config.qk_norm.map(|_| self.norm(config.weight_names.k_norm)),
            },
            QkvNames::Fused { qkv_proj, layout } => QkvProjections::Fused { qkv_proj: self.linear(qkv_proj), layout },
        }
    }

    fn mla_projections(&mut self, config: MlaConfig) -> MlaProjections<B> {
        let query = match config.q_lora_rank {
            Some(_) => MlaQuery::LowRank {
                q_a_proj: self.linear(MLA.q_a_proj),
                q_a_layernorm: Norm { eps: MLA_NORM_EPS, ..self.norm(MLA.q_a_layernorm) },
                q_b_proj: self.linear(MLA.q_b_proj),
            },
            None => MlaQuery::Direct { q_proj: self.linear(MLA.q_proj) },
        };
        MlaProjections {
            config,
            query,
            kv_a_proj_with_mqa: self.linear(MLA.kv_a_proj_with_mqa),
            kv_a_layernorm: Norm { eps: MLA_NORM_EPS, ..self.norm(MLA.kv_a_layernorm) },
            kv_b_proj: self.linear(MLA.kv_b_proj),
        }
    }

    /// Takes the MLP whose projections are called `prefix` and then one of `names`.
    fn dense_mlp(&mut self, prefix: &str, names: MlpNames) -> DenseMlp<B> {
        let activation = self.config.activation;
        let mut linear = |name| self.linear(&format!("{prefix}{name}"));
        match names {
            MlpNames::Gated(names) => DenseMlp::Gated(GatedMlp { activation, ..self.swiglu(prefix, names) }),
            MlpNames::FusedGated { gate_up_proj, down_proj } => {
                DenseMlp::FusedGated(FusedGatedMlp { gate_up_proj: linear(gate_up_proj), down_proj: linear(down_proj) })
            }
            MlpNames::Plain { up_proj, down_proj } => {
                DenseMlp::Plain(PlainMlp { up_proj: linear(up_proj), activation, down_proj: linear(down_proj) })
            }
        }
    }

    fn swiglu(&mut self, prefix: &str, names: GatedMlpNames) -> GatedMlp<B> {
        GatedMlp {
            activation: Activation::Silu,
            gate_proj: self.linear(&format!("{prefix}{}", names.gate_proj)),
            up_proj: self.linear(&format!("{prefix}{}", names.up_proj)),
            down_proj: self.linear(&format!("{prefix}{}", names.down_proj)),
        }
    }

    fn sparse_moe(&mut self, moe: &MoeConfig) -> SparseMoe<B> {
        let names = moe.names;
        let mut experts = LocalExperts::new();
        for id in self.loader.ranks.experts.shard_range(moe.router.num_experts) {
            experts.insert(id, self.swiglu(&format!("{}.", names.expert(id)), names.projections));
        }
        stack_experts(&mut experts, self.loader.device);
        let shared_prefix = format!("{}.", names.shared_expert);
        SparseMoe {
            layer: self.index,
            router: moe.router,
            gate: self.linear(names.router),
            experts: Arc::new(experts),
            shared_expert: moe
                .shared_intermediate_size
                .map(|_| self.dense_mlp(&shared_prefix, names.shared_projections)),
            shared_expert_gate: names.shared_expert_gate.map(|name| self.linear(name)),
        }
    }
}
