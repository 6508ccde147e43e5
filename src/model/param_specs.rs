//! The names and shapes of the parameters that a config describes.
//!
//! The order of these lists is the order of the trained parameters in adapters and checkpoints, so it must not change.

use super::config::{GatedDeltaNetConfig, LayerType, MlaConfig, ModelConfig, MoeConfig, QkNorm};
use super::weight_names::{GATED_DELTA_NET, MLA, MlpNames, QkvNames, SHORT_CONV};
use crate::adapter::{ModuleKind, ParamSpec, TargetModule};

/// A linear layer as the config describes it.
pub(super) struct LinearSpec {
    pub module: TargetModule,
    has_bias: bool,
}

impl LinearSpec {
    fn with_bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }
}

impl ModelConfig {
    /// Returns every parameter of the model, with matrices as `[out_features, in_features]`.
    pub fn param_specs(&self) -> Vec<ParamSpec> {
        let names = self.weight_names;
        let table = |name, rows| ParamSpec { name, layer: None, shape: vec![rows, self.hidden_size] };

        let mut params = vec![table(names.embed_tokens_weight(), self.vocab_size)];
        if let Some(name) = names.embed_positions_weight() {
            params.push(table(name, self.max_position_embeddings));
        }
        params.extend(self.norm_params(&names.with_prefix(names.final_norm), None, self.hidden_size));
        if !self.tie_word_embeddings {
            params.push(table(names.lm_head_weight(), self.vocab_size));
        }
        for index in 0..self.num_layers() {
            params.extend(LayerSpec { config: self, index }.params());
        }
        params
    }

    pub fn num_parameters(&self) -> f64 {
        self.param_specs().iter().map(num_elements).sum()
    }

    /// Returns every linear layer that an adapter can target, layer by layer. Routers are not among them.
    pub fn target_modules(&self) -> impl Iterator<Item = TargetModule> {
        (0..self.num_layers())
            .flat_map(|layer| self.linear_specs(layer))
            .map(|linear| linear.module)
            .filter(|module| module.kind != ModuleKind::Router)
    }

    /// Returns the linear layers of one decoder layer: first those of its attention, and then those of its MLP.
    pub(super) fn linear_specs(&self, layer: usize) -> Vec<LinearSpec> {
        LayerSpec { config: self, index: layer }.linears()
    }

    /// Returns the weight of the norm with this full name, and its bias if it is a LayerNorm.
    fn norm_params(&self, name: &str, layer: Option<usize>, size: usize) -> Vec<ParamSpec> {
        let mut params = vec![ParamSpec { name: format!("{name}.weight"), layer, shape: vec![size] }];
        if self.weight_names.has_layer_norm {
            params.push(ParamSpec { name: format!("{name}.bias"), layer, shape: vec![size] });
        }
        params
    }
}

/// Counts a parameter's elements in floating point, since the sizes of a config that is not yet checked against its
/// weights may be huge.
pub(super) fn num_elements(param: &ParamSpec) -> f64 {
    param.shape.iter().map(|&size| size as f64).product()
}

/// Lists the modules of one decoder layer.
struct LayerSpec<'a> {
    config: &'a ModelConfig,
    index: usize,
}

impl LayerSpec<'_> {
    fn params(&self) -> Vec<ParamSpec> {
        let layer = Some(self.index);
        let mut params = self.norms();
        params.extend(self.recurrent_params());
        for LinearSpec { module, has_bias } in self.linears() {
            let shape = vec![module.out_features, module.in_features];
            params.push(ParamSpec { name: module.weight_name(), layer, shape });
            if has_bias {
                params.push(ParamSpec {
                    name: format!("{}.bias", module.name),
                    layer,
                    shape: vec![module.out_features],
                });
            }
        }
        params
    }

    fn norms(&self) -> Vec<ParamSpec> {
        let ModelConfig { weight_names: names, hidden_size, heads, mla, qk_norm, .. } = *self.config;
        let mut params = Vec::new();
        let mut add_norm = |module: &str, size: usize| {
            params.extend(self.config.norm_params(&names.in_layer(self.index, module), Some(self.index), size));
        };

        for name in names.norms.all() {
            add_norm(name, hidden_size);
        }
        if !self.config.layer_types[self.index].is_attention() {
            return params;
        }
        if let Some(mla) = mla {
            add_norm(MLA.kv_a_layernorm, mla.kv_lora_rank);
            if let Some(q_lora_rank) = mla.q_lora_rank {
                add_norm(MLA.q_a_layernorm, q_lora_rank);
            }
        }
        match qk_norm {
            Some(QkNorm::PerHead) => {
                add_norm(names.q_norm, heads.head_dim);
                add_norm(names.k_norm, heads.head_dim);
            }
            Some(QkNorm::AcrossHeads) => {
                add_norm(names.q_norm, heads.num_heads * heads.head_dim);
                add_norm(names.k_norm, heads.num_kv_heads * heads.head_dim);
            }
            None => {}
        }
        params
    }

    /// Returns the parameters of a recurrent block that belong to no linear layer.
    fn recurrent_params(&self) -> Vec<ParamSpec> {
        let param = |name: &str, shape: &[usize]| ParamSpec {
            name: self.config.weight_names.in_layer(self.index, name),
            layer: Some(self.index),
            shape: shape.to_vec(),
        };
        match self.config.layer_types[self.index] {
            LayerType::Attention { .. } => Vec::new(),
            LayerType::ShortConv { kernel_size, has_bias } => {
                let channels = self.config.hidden_size;
                let mut params = vec![param(&format!("{}.weight", SHORT_CONV.conv), &[channels, 1, kernel_size])];
                if has_bias {
                    params.push(param(&format!("{}.bias", SHORT_CONV.conv), &[channels]));
                }
                params
            }
            LayerType::GatedDeltaNet(net) => vec![
                param(&format!("{}.weight", GATED_DELTA_NET.conv1d), &[net.conv_size(), 1, net.kernel_size]),
                param(&format!("{}.weight", GATED_DELTA_NET.norm), &[net.heads.value_dim]),
                param(GATED_DELTA_NET.a_log, &[net.heads.num_heads]),
                param(GATED_DELTA_NET.dt_bias, &[net.heads.num_heads]),
            ],
        }
    }

    fn linears(&self) -> Vec<LinearSpec> {
        let mut linears = match self.config.layer_types[self.index] {
            LayerType::Attention { .. } => self.attention_projections(),
            LayerType::ShortConv { has_bias, .. } => self.short_conv_projections(has_bias),
            LayerType::GatedDeltaNet(net) => self.delta_net_projections(net),
        };
        linears.extend(match self.config.moe_at(self.index) {
            Some(moe) => self.moe_projections(moe),
            None => {
                self.mlp_projections(ModuleKind::Mlp, "", self.config.weight_names.mlp, self.config.intermediate_size)
            }
        });
        linears
    }

    /// Describes a linear layer without a bias. The sizes are in the order of `torch.nn.Linear`.
    fn linear(&self, kind: ModuleKind, module: &str, in_features: usize, out_features: usize) -> LinearSpec {
        let name = self.config.weight_names.in_layer(self.index, module);
        LinearSpec {
            module: TargetModule { name, layer: self.index, kind, out_features, in_features },
            has_bias: false,
        }
    }

    fn attention_projections(&self) -> Vec<LinearSpec> {
        let mut linears = match self.config.mla {
            Some(mla) => self.mla_projections(mla),
            None => self.qkv_projections(),
        };
        linears.push(self.o_proj());
        linears
    }

    fn short_conv_projections(&self, has_bias: bool) -> Vec<LinearSpec> {
        let hidden_size = self.config.hidden_size;
        let linear = |module, size| self.linear(ModuleKind::Attention, module, hidden_size, size).with_bias(has_bias);
        vec![linear(SHORT_CONV.in_proj, 3 * hidden_size), linear(SHORT_CONV.out_proj, hidden_size)]
    }

    fn delta_net_projections(&self, net: GatedDeltaNetConfig) -> Vec<LinearSpec> {
        let hidden_size = self.config.hidden_size;
        let in_proj = |module, size| self.linear(ModuleKind::Attention, module, hidden_size, size);
        vec![
            in_proj(GATED_DELTA_NET.in_proj_qkv, net.conv_size()),
            in_proj(GATED_DELTA_NET.in_proj_z, net.value_size()),
            in_proj(GATED_DELTA_NET.in_proj_b, net.heads.num_heads),
            in_proj(GATED_DELTA_NET.in_proj_a, net.heads.num_heads),
            self.linear(ModuleKind::Attention, GATED_DELTA_NET.out_proj, net.value_size(), hidden_size),
        ]
    }

    fn qkv_projections(&self) -> Vec<LinearSpec> {
        let ModelConfig { weight_names: names, hidden_size, heads, biases, .. } = *self.config;
        let q_size = heads.num_heads * heads.head_dim;
        let kv_size = heads.num_kv_heads * heads.head_dim;
        let linear = |module, size| self.linear(ModuleKind::Attention, module, hidden_size, size).with_bias(biases.qkv);
        match names.qkv {
            QkvNames::Separate { q_proj, k_proj, v_proj } => {
                let q_and_gate_size = if self.config.attn_output_gate { 2 * q_size } else { q_size };
                vec![linear(q_proj, q_and_gate_size), linear(k_proj, kv_size), linear(v_proj, kv_size)]
            }
            QkvNames::Fused { qkv_proj, .. } => vec![linear(qkv_proj, q_size + 2 * kv_size)],
        }
    }

    fn mla_projections(&self, mla: MlaConfig) -> Vec<LinearSpec> {
        let ModelConfig { hidden_size, heads, biases, .. } = *self.config;
        let q_size = heads.num_heads * heads.head_dim;
        let linear =
            |module, in_features, out_features| self.linear(ModuleKind::Attention, module, in_features, out_features);

        let mut linears = vec![
            linear(MLA.kv_a_proj_with_mqa, hidden_size, mla.kv_lora_rank + mla.qk_rope_head_dim).with_bias(biases.qkv),
            linear(MLA.kv_b_proj, mla.kv_lora_rank, heads.num_heads * (mla.qk_nope_head_dim + mla.v_head_dim)),
        ];
        match mla.q_lora_rank {
            Some(q_lora_rank) => {
                linears.push(linear(MLA.q_a_proj, hidden_size, q_lora_rank).with_bias(biases.qkv));
                linears.push(linear(MLA.q_b_proj, q_lora_rank, q_size));
            }
            None => linears.push(linear(MLA.q_proj, hidden_size, q_size)),
        }
        linears
    }

    fn o_proj(&self) -> LinearSpec {
        let ModelConfig { weight_names: names, hidden_size, heads, mla, biases, .. } = *self.config;
        let v_head_dim = mla.map_or(heads.head_dim, |mla| mla.v_head_dim);
        self.linear(ModuleKind::Attention, names.o_proj, heads.num_heads * v_head_dim, hidden_size)
            .with_bias(biases.o_proj)
    }

    /// Lists the projections of an MLP or an expert of this `intermediate_size`, whose `names` follow `prefix`.
    fn mlp_projections(
        &self,
        kind: ModuleKind,
        prefix: &str,
        names: MlpNames,
        intermediate_size: usize,
    ) -> Vec<LinearSpec> {
        let ModelConfig { hidden_size, biases, .. } = *self.config;
        let linear = |name, in_features, out_features| {
            self.linear(kind, &format!("{prefix}{name}"), in_features, out_features).with_bias(biases.mlp)
        };
        let up = |name| linear(name, hidden_size, intermediate_size);
        let down = |name| linear(name, intermediate_size, hidden_size);
        match names {
            MlpNames::Gated(mlp) => vec![up(mlp.gate_proj), up(mlp.up_proj), down(mlp.down_proj)],
            MlpNames::FusedGated { gate_up_proj, down_proj } => {
                vec![linear(gate_up_proj, hidden_size, 2 * intermediate_size), down(down_proj)]
            }
            MlpNames::Plain { up_proj, down_proj } => vec![up(up_proj), down(down_proj)],
        }
    }

    fn moe_projections(&self, moe: &MoeConfig) -> Vec<LinearSpec> {
        let hidden_size = self.config.hidden_size;
        let names = moe.names;
        let mut linears = vec![self.linear(ModuleKind::Router, names.router, hidden_size, moe.router.num_experts)];
        if let Some(shared_expert_gate) = names.shared_expert_gate {
            linears.push(self.linear(ModuleKind::Router, shared_expert_gate, hidden_size, 1));
        }
        for id in 0..moe.router.num_experts {
            let prefix = format!("{}.", names.expert(id));
            let projections = MlpNames::Gated(names.projections);
            linears.extend(self.mlp_projections(ModuleKind::Expert(id), &prefix, projections, moe.intermediate_size));
        }
        if let Some(intermediate_size) = moe.shared_intermediate_size {
            let prefix = format!("{}.", names.shared_expert);
            linears.extend(self.mlp_projections(
                ModuleKind::SharedExpert,
                &prefix,
                names.shared_projections,
                intermediate_size,
            ));
        }
        linears
    }
}
