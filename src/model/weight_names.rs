//! What the checkpoints of each family call the modules of the decoder.
//!
//! The fields are named after Llama's modules, and their values are a family's own names for them.

/// The modules that a family's decoder has, and their names in a checkpoint.
#[derive(Debug)]
pub struct WeightNames {
    /// Goes before every name but that of the LM head. A checkpoint that was saved without its head lacks it.
    pub prefix: &'static str,
    pub embed_tokens: &'static str,
    /// The table of learned position embeddings, if the family has one.
    pub embed_positions: Option<&'static str>,
    pub layers: &'static str,
    pub norms: LayerNormNames,
    pub qkv: QkvNames,
    pub o_proj: &'static str,
    pub q_norm: &'static str,
    pub k_norm: &'static str,
    pub mlp: MlpNames,
    pub final_norm: &'static str,
    pub lm_head: &'static str,
    /// Whether the norms are LayerNorm with a bias, and not RMSNorm.
    pub has_layer_norm: bool,
    /// Whether the norms multiply by `1 + weight`, as Gemma's do.
    pub has_zero_centered_norms: bool,
    /// Whether the checkpoint holds the layers' matrices as `[in, out]`, as GPT-2's `Conv1D` does.
    pub is_transposed: bool,
}

/// The norms around a layer's two blocks. One after a block acts on its output, before that joins the residual stream.
#[derive(Debug, Clone, Copy)]
pub struct LayerNormNames {
    pub before_attention: Option<&'static str>,
    pub before_mlp: Option<&'static str>,
    pub after_attention: Option<&'static str>,
    pub after_mlp: Option<&'static str>,
}

impl LayerNormNames {
    /// Names the norms of a family that has one before each block, and none after.
    pub const fn pre_norm(before_attention: &'static str, before_mlp: &'static str) -> Self {
        Self {
            before_attention: Some(before_attention),
            before_mlp: Some(before_mlp),
            after_attention: None,
            after_mlp: None,
        }
    }

    pub fn all(self) -> impl Iterator<Item = &'static str> {
        [self.before_attention, self.before_mlp, self.after_attention, self.after_mlp].into_iter().flatten()
    }
}

/// The projections to queries, keys and values. A model with latent attention has those of [`MLA`] instead.
#[derive(Debug, Clone, Copy)]
pub enum QkvNames {
    Separate { q_proj: &'static str, k_proj: &'static str, v_proj: &'static str },
    Fused { qkv_proj: &'static str, layout: FusedQkvLayout },
}

/// The order of the outputs of one matrix that gives queries, keys and values together.
#[derive(Debug, Clone, Copy)]
pub enum FusedQkvLayout {
    /// All queries come first, then all keys, and then all values.
    Concatenated,
    /// The query, key and value of the first head come first, then those of the second head, and so on.
    InterleavedHeads,
}

/// The projections of a dense MLP.
#[derive(Debug, Clone, Copy)]
pub enum MlpNames {
    Gated(GatedMlpNames),
    /// One matrix holds the rows of the gate, and then those of the up projection.
    FusedGated {
        gate_up_proj: &'static str,
        down_proj: &'static str,
    },
    Plain {
        up_proj: &'static str,
        down_proj: &'static str,
    },
}

/// The projections of a gated MLP, which may be a dense layer's or an expert's.
#[derive(Debug, Clone, Copy)]
pub struct GatedMlpNames {
    pub gate_proj: &'static str,
    pub up_proj: &'static str,
    pub down_proj: &'static str,
}

/// The modules of a mixture of experts.
#[derive(Debug)]
pub struct MoeNames {
    pub router: &'static str,
    /// The list of routed experts. Each is named by this, a dot and its id.
    pub experts: &'static str,
    /// The projections within each routed expert.
    pub projections: GatedMlpNames,
    pub shared_expert: &'static str,
    /// The projections within the shared expert.
    pub shared_projections: MlpNames,
    pub shared_expert_gate: Option<&'static str>,
    /// The two tensors that hold all routed experts of a layer, if the checkpoint stacks them.
    pub stacked: Option<StackedExpertNames>,
}

/// The tensors of a checkpoint that stacks a layer's experts along a first axis.
#[derive(Debug)]
pub struct StackedExpertNames {
    /// Names a tensor `[num_experts, 2 * intermediate_size, hidden_size]`.
    pub gate_up_proj: &'static str,
    /// Names a tensor `[num_experts, hidden_size, intermediate_size]`.
    pub down_proj: &'static str,
}

/// The modules of multi-head latent attention.
pub struct MlaNames {
    /// Gives the queries directly, in a model that lacks the next three modules.
    pub q_proj: &'static str,
    pub q_a_proj: &'static str,
    pub q_a_layernorm: &'static str,
    pub q_b_proj: &'static str,
    pub kv_a_proj_with_mqa: &'static str,
    pub kv_a_layernorm: &'static str,
    pub kv_b_proj: &'static str,
}

/// The modules of LFM2's convolution block.
pub struct ShortConvNames {
    pub in_proj: &'static str,
    pub conv: &'static str,
    pub out_proj: &'static str,
}

/// The modules of a gated delta net. The last two are tensors, not modules.
pub struct GatedDeltaNetNames {
    pub in_proj_qkv: &'static str,
    pub in_proj_z: &'static str,
    pub in_proj_b: &'static str,
    pub in_proj_a: &'static str,
    pub conv1d: &'static str,
    pub norm: &'static str,
    pub out_proj: &'static str,
    pub a_log: &'static str,
    pub dt_bias: &'static str,
}

pub const SHORT_CONV: ShortConvNames =
    ShortConvNames { in_proj: "conv.in_proj", conv: "conv.conv", out_proj: "conv.out_proj" };

pub const GATED_DELTA_NET: GatedDeltaNetNames = GatedDeltaNetNames {
    in_proj_qkv: "linear_attn.in_proj_qkv",
    in_proj_z: "linear_attn.in_proj_z",
    in_proj_b: "linear_attn.in_proj_b",
    in_proj_a: "linear_attn.in_proj_a",
    conv1d: "linear_attn.conv1d",
    norm: "linear_attn.norm",
    out_proj: "linear_attn.out_proj",
    a_log: "linear_attn.A_log",
    dt_bias: "linear_attn.dt_bias",
};

pub const MLA: MlaNames = MlaNames {
    q_proj: "self_attn.q_proj",
    q_a_proj: "self_attn.q_a_proj",
    q_a_layernorm: "self_attn.q_a_layernorm",
    q_b_proj: "self_attn.q_b_proj",
    kv_a_proj_with_mqa: "self_attn.kv_a_proj_with_mqa",
    kv_a_layernorm: "self_attn.kv_a_layernorm",
    kv_b_proj: "self_attn.kv_b_proj",
};

pub const LLAMA: WeightNames = WeightNames {
    prefix: "model.",
    embed_tokens: "embed_tokens",
    embed_positions: None,
    layers: "layers",
    norms: LayerNormNames::pre_norm("input_layernorm", "post_attention_layernorm"),
    qkv: QkvNames::Separate { q_proj: "self_attn.q_proj", k_proj: "self_attn.k_proj", v_proj: "self_attn.v_proj" },
    o_proj: "self_attn.o_proj",
    q_norm: "self_attn.q_norm",
    k_norm: "self_attn.k_norm",
    mlp: MlpNames::Gated(GatedMlpNames {
        gate_proj: "mlp.gate_proj",
        up_proj: "mlp.up_proj",
        down_proj: "mlp.down_proj",
    }),
    final_norm: "norm",
    lm_head: "lm_head",
    has_layer_norm: false,
    has_zero_centered_norms: false,
    is_transposed: false,
};

pub const GPT2: WeightNames = WeightNames {
    prefix: "transformer.",
    embed_tokens: "wte",
    embed_positions: Some("wpe"),
    layers: "h",
    norms: LayerNormNames::pre_norm("ln_1", "ln_2"),
    qkv: QkvNames::Fused { qkv_proj: "attn.c_attn", layout: FusedQkvLayout::Concatenated },
    o_proj: "attn.c_proj",
    mlp: MlpNames::Plain { up_proj: "mlp.c_fc", down_proj: "mlp.c_proj" },
    final_norm: "ln_f",
    has_layer_norm: true,
    is_transposed: true,
    ..LLAMA
};

pub const GPT_NEOX: WeightNames = WeightNames {
    prefix: "gpt_neox.",
    embed_tokens: "embed_in",
    qkv: QkvNames::Fused { qkv_proj: "attention.query_key_value", layout: FusedQkvLayout::InterleavedHeads },
    o_proj: "attention.dense",
    mlp: MlpNames::Plain { up_proj: "mlp.dense_h_to_4h", down_proj: "mlp.dense_4h_to_h" },
    final_norm: "final_layer_norm",
    lm_head: "embed_out",
    has_layer_norm: true,
    ..LLAMA
};

impl WeightNames {
    /// Returns the full name of a module or tensor outside the layers, such as `model.norm`.
    pub fn with_prefix(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Returns the full name of a module within a layer, such as `model.layers.3.self_attn.q_proj`.
    pub fn in_layer(&self, layer: usize, module: &str) -> String {
        format!("{}{}.{layer}.{module}", self.prefix, self.layers)
    }

    /// Returns the full name of the token embedding's tensor.
    pub fn embed_tokens_weight(&self) -> String {
        format!("{}{}.weight", self.prefix, self.embed_tokens)
    }

    /// Returns the full name of the position embedding's tensor, if the family has one.
    pub fn embed_positions_weight(&self) -> Option<String> {
        self.embed_positions.map(|module| format!("{}{module}.weight", self.prefix))
    }

    /// Returns the full name of the LM head's tensor.
    pub fn lm_head_weight(&self) -> String {
        format!("{}.weight", self.lm_head)
    }
}

impl MoeNames {
    /// Returns the name of a routed expert within its layer, such as `mlp.experts.5`.
    pub fn expert(&self, id: usize) -> String {
        format!("{}.{id}", self.experts)
    }
}
