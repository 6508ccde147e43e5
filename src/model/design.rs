//! The designs of decoder: which parts a block has, and what a checkpoint calls them.

#[derive(Debug)]
pub struct WeightNames {
    /// Goes before every name but the head's. A checkpoint that was saved without its head lacks it.
    pub trunk: &'static str,
    pub embedding: &'static str,
    /// A learned row for each position.
    pub positions: Option<&'static str>,
    pub layers: &'static str,
    /// Before the attention, and before the MLP.
    pub norms: [&'static str; 2],
    /// Three matrices, or one that holds them all.
    pub qkv: &'static [&'static str],
    pub attention_output: &'static str,
    /// A gate and its values, or one matrix.
    pub widening: &'static [&'static str],
    pub narrowing: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
    /// LayerNorm with a bias, and not RMSNorm.
    pub has_layer_norm: bool,
    /// Whether a single matrix gives q, k and v head by head, and not all of q first.
    pub interleaves_heads: bool,
    /// Whether the checkpoint holds the blocks' matrices as `[in, out]`.
    pub is_transposed: bool,
}

pub const LLAMA: WeightNames = WeightNames {
    trunk: "model.",
    embedding: "embed_tokens",
    positions: None,
    layers: "layers",
    norms: ["input_layernorm", "post_attention_layernorm"],
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_output: "self_attn.o_proj",
    widening: &["mlp.gate_proj", "mlp.up_proj"],
    narrowing: "mlp.down_proj",
    final_norm: "norm",
    head: "lm_head",
    has_layer_norm: false,
    interleaves_heads: false,
    is_transposed: false,
};

pub const GPT2: WeightNames = WeightNames {
    trunk: "transformer.",
    embedding: "wte",
    positions: Some("wpe"),
    layers: "h",
    norms: ["ln_1", "ln_2"],
    qkv: &["attn.c_attn"],
    attention_output: "attn.c_proj",
    widening: &["mlp.c_fc"],
    narrowing: "mlp.c_proj",
    final_norm: "ln_f",
    has_layer_norm: true,
    is_transposed: true,
    ..LLAMA
};

pub const NEOX: WeightNames = WeightNames {
    trunk: "gpt_neox.",
    embedding: "embed_in",
    qkv: &["attention.query_key_value"],
    attention_output: "attention.dense",
    widening: &["mlp.dense_h_to_4h"],
    narrowing: "mlp.dense_4h_to_h",
    final_norm: "final_layer_norm",
    head: "embed_out",
    has_layer_norm: true,
    interleaves_heads: true,
    ..LLAMA
};

impl WeightNames {
    /// The name of a part outside the blocks.
    pub fn outside(&self, part: &str) -> String {
        format!("{}{part}", self.trunk)
    }

    pub fn in_layer(&self, layer: usize, part: &str) -> String {
        format!("{}{}.{layer}.{part}", self.trunk, self.layers)
    }

    /// The tensors of the embedding and of the head.
    pub fn tables(&self) -> [String; 2] {
        [&self.outside(self.embedding), self.head].map(|part| format!("{part}.weight"))
    }
}
