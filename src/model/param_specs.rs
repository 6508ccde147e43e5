//! The names and shapes of the parameters that a config describes.
//!
//! The order of these lists is the order of the trained parameters in adapters and checkpoints, so it must not change.

use super::config::{MlaConfig, ModelConfig, MoeConfig, QkNorm};
use super::weight_names::{K_NORM, MLA, MlpNames, Q_NORM, QkvNames};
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

        add_norm(names.input_layernorm, hidden_size);
        add_norm(names.post_attention_layernorm, hidden_size);
        if let Some(mla) = mla {
            add_norm(MLA.kv_a_layernorm, mla.kv_lora_rank);
            if let Some(q_lora_rank) = mla.q_lora_rank {
                add_norm(MLA.q_a_layernorm, q_lora_rank);
            }
        }
        match qk_norm {
            Some(QkNorm::PerHead) => {
                add_norm(Q_NORM, heads.head_dim);
                add_norm(K_NORM, heads.head_dim);
            }
            Some(QkNorm::AcrossHeads) => {
                add_norm(Q_NORM, heads.num_heads * heads.head_dim);
                add_norm(K_NORM, heads.num_kv_heads * heads.head_dim);
            }
            None => {}
        }
        params
    }

    fn linears(&self) -> Vec<LinearSpec> {
        let mut linears = match self.config.mla {
            Some(mla) => self.mla_projections(mla),
            None => self.qkv_projections(),
        };
        linears.push(self.o_proj());
        linears.extend(match self.config.moe_at(self.index) {
            Some(moe) => self.moe_projections(moe),
            None => self.mlp_projections(),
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

    fn qkv_projections(&self) -> Vec<LinearSpec> {
        let ModelConfig { weight_names: names, hidden_size, heads, biases, .. } = *self.config;
        let q_size = heads.num_heads * heads.head_dim;
        let kv_size = heads.num_kv_heads * heads.head_dim;
        let linear = |module, size| self.linear(ModuleKind::Attention, module, hidden_size, size).with_bias(biases.qkv);
        match names.qkv {
            QkvNames::Separate { q_proj, k_proj, v_proj } => {
                vec![linear(q_proj, q_size), linear(k_proj, kv_size), linear(v_proj, kv_size)]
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

    fn mlp_projections(&self) -> Vec<LinearSpec> {
        let ModelConfig { weight_names: names, hidden_size, intermediate_size, biases, .. } = *self.config;
        let up = |module| self.linear(ModuleKind::Mlp, module, hidden_size, intermediate_size).with_bias(biases.mlp);
        let down = |module| self.linear(ModuleKind::Mlp, module, intermediate_size, hidden_size).with_bias(biases.mlp);
        match names.mlp {
            MlpNames::Gated(mlp) => vec![up(mlp.gate_proj), up(mlp.up_proj), down(mlp.down_proj)],
            MlpNames::Plain { up_proj, down_proj } => vec![up(up_proj), down(down_proj)],
        }
    }

    fn moe_projections(&self, moe: &MoeConfig) -> Vec<LinearSpec> {
        let hidden_size = self.config.hidden_size;
        let names = moe.names;
        let expert = |kind, expert: &str, intermediate_size| {
            let name = |projection| format!("{expert}.{projection}");
            [
                self.linear(kind, &name(names.projections.gate_proj), hidden_size, intermediate_size),
                self.linear(kind, &name(names.projections.up_proj), hidden_size, intermediate_size),
                self.linear(kind, &name(names.projections.down_proj), intermediate_size, hidden_size),
            ]
        };

        let mut linears = vec![self.linear(ModuleKind::Router, names.router, hidden_size, moe.router.num_experts)];
        if let Some(shared_expert_gate) = names.shared_expert_gate {
            linears.push(self.linear(ModuleKind::Router, shared_expert_gate, hidden_size, 1));
        }
        for id in 0..moe.router.num_experts {
            linears.extend(expert(ModuleKind::Expert(id), &names.expert(id), moe.intermediate_size));
        }
        if let Some(intermediate_size) = moe.shared_intermediate_size {
            linears.extend(expert(ModuleKind::SharedExpert, names.shared_expert, intermediate_size));
        }
        linears
    }
}
