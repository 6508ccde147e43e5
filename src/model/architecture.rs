//! Everything about a model that is not a weight.

use super::design::WeightNames;
use super::rope::Rope;
use super::sparse::MoeConfig;
use crate::adapter::{ModuleKind, ParamSpec, TargetModule};
use crate::backend::{Activation, HeadConfig};

#[derive(Debug, Clone)]
pub struct ModelConfig {
    pub model_type: String,
    pub weight_names: &'static WeightNames,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: HeadConfig,
    /// One entry for each layer: how many positions its attention sees, if not all.
    pub sliding_windows: Vec<Option<usize>>,
    pub rope: Option<Rope>,
    /// That of the MLP, unless it is gated.
    pub activation: Option<Activation>,
    /// Whether the MLP reads the block's input, and not what the attention made of it.
    pub parallel_residual: bool,
    /// The deviation of random first weights.
    pub initializer_range: f32,
    pub norm_eps: f32,
    pub biases: Biases,
    /// The widths over which queries and keys are normalised: a head's, or all heads' together.
    pub qk_norm: Option<[usize; 2]>,
    /// Queries, keys and values are kept within this distance of 0.
    pub clip_qkv: Option<f32>,
    pub mla: Option<Latent>,
    pub moe: Option<MoeConfig>,
    pub multipliers: Multipliers,
    pub tie_word_embeddings: bool,
    /// The longest sequence, in tokens.
    pub max_position_embeddings: usize,
    /// Those of the configs. Opening a model adds the tokenizer's, and the one with which its template closes a reply.
    pub eos_token_ids: Vec<u32>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// DeepSeek's attention, whose keys and values come from one narrow vector. A head is as wide as `plain` and `rotary` together.
#[derive(Debug, Clone, Copy)]
pub struct Latent {
    pub rank: usize,
    /// If the queries come from such a vector too.
    pub query_rank: Option<usize>,
    pub plain: usize,
    /// All heads share this part of their keys.
    pub rotary: usize,
    pub value: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Multipliers {
    pub embedding: f32,
    /// Beside the usual `1 / √width`.
    pub scores: f32,
    /// Of what the attention and the MLP add.
    pub residual: f32,
    pub logits: f32,
}

impl ModelConfig {
    pub fn num_layers(&self) -> usize {
        self.sliding_windows.len()
    }

    /// `None` for a layer with an ordinary MLP.
    pub fn moe_at(&self, layer: usize) -> Option<&MoeConfig> {
        self.moe.as_ref().filter(|sparse| sparse.layers.binary_search(&layer).is_ok())
    }

    /// A block's matrices, each with whether it has a bias. Those of a role follow each other, in the order of their use.
    pub(super) fn projections(&self, layer: usize) -> Vec<(TargetModule, bool)> {
        let Self { weight_names: design, hidden_size: hidden, heads, biases, .. } = *self;
        let mut all = Vec::new();
        let mut add = |role, part: &str, [outputs, inputs]: [usize; 2], bias| {
            all.push((
                TargetModule {
                    name: design.in_layer(layer, part),
                    layer,
                    kind: role,
                    out_features: outputs,
                    in_features: inputs,
                },
                bias,
            ));
        };
        self.attention_inputs()
            .into_iter()
            .for_each(|(part, shape, bias)| add(ModuleKind::Attention, part, shape, bias));
        let attended = heads.num_heads * self.mla.map_or(heads.head_dim, |latent| latent.value);
        add(ModuleKind::Attention, design.attention_output, [hidden, attended], biases.attention_output);
        let Some(MoeConfig { names, intermediate_size: width, shared_intermediate_size: shared_width, router, .. }) =
            self.moe_at(layer)
        else {
            design
                .widening
                .iter()
                .for_each(|part| add(ModuleKind::Mlp, part, [self.intermediate_size, hidden], biases.mlp));
            add(ModuleKind::Mlp, design.narrowing, [hidden, self.intermediate_size], biases.mlp);
            return all;
        };
        add(ModuleKind::Router, names.router, [router.num_experts, hidden], false);
        names.shared_gate.iter().for_each(|part| add(ModuleKind::Router, part, [1, hidden], false));
        let routed =
            (0..router.num_experts).map(|id| (ModuleKind::Expert(id), format!("{}.{id}", names.experts), *width));
        for (role, name, width) in
            routed.chain(shared_width.map(|width| (ModuleKind::SharedExpert, names.shared.into(), width)))
        {
            for (part, shape) in names.parts.iter().zip([[width, hidden], [width, hidden], [hidden, width]]) {
                add(role, &format!("{name}.{part}"), shape, false);
            }
        }
        all
    }

    /// The matrices that lead to queries, keys and values: each one's name, its shape and whether it has a bias.
    fn attention_inputs(&self) -> Vec<(&'static str, [usize; 2], bool)> {
        let (hidden, count, bias) = (self.hidden_size, self.heads.num_heads, self.biases.qkv);
        let (queries, keys) = (count * self.heads.head_dim, self.heads.num_kv_heads * self.heads.head_dim);
        let Some(Latent { rank, query_rank, plain, rotary, value }) = self.mla else {
            let outputs =
                if self.weight_names.qkv.len() == 1 { vec![queries + 2 * keys] } else { vec![queries, keys, keys] };
            return self
                .weight_names
                .qkv
                .iter()
                .zip(outputs)
                .map(|(&part, outputs)| (part, [outputs, hidden], bias))
                .collect();
        };
        let mut all = vec![
            ("self_attn.kv_a_proj_with_mqa", [rank + rotary, hidden], bias),
            ("self_attn.kv_b_proj", [count * (plain + value), rank], false),
        ];
        all.extend(match query_rank {
            Some(rank) => {
                vec![("self_attn.q_a_proj", [rank, hidden], bias), ("self_attn.q_b_proj", [queries, rank], false)]
            }
            None => vec![("self_attn.q_proj", [queries, hidden], false)],
        });
        all
    }

    /// The norms within the attention, with their widths.
    pub(super) fn attention_norms(&self) -> Vec<(&'static str, usize)> {
        let named = match self.mla {
            Some(latent) => {
                [("self_attn.kv_a_layernorm", Some(latent.rank)), ("self_attn.q_a_layernorm", latent.query_rank)]
            }
            None => [("self_attn.q_norm", 0), ("self_attn.k_norm", 1)]
                .map(|(part, at)| (part, self.qk_norm.map(|widths| widths[at]))),
        };
        named.into_iter().filter_map(|(part, width)| Some((part, width?))).collect()
    }

    /// Every matrix that can be adapted, layer by layer. A router is none.
    pub fn target_modules(&self) -> impl Iterator<Item = TargetModule> {
        let all = (0..self.num_layers()).flat_map(|layer| self.projections(layer));
        all.map(|(site, _)| site).filter(|site| site.kind != ModuleKind::Router)
    }

    /// The most values that a token has between the matrices of a layer's MLPs, for one matrix of each.
    pub fn active_intermediate_size(&self) -> usize {
        let of_layer = |layer| match self.moe_at(layer) {
            Some(sparse) => {
                sparse.router.top_k * (sparse.intermediate_size + self.hidden_size / 2)
                    + sparse.shared_intermediate_size.unwrap_or(0)
            }
            None => self.intermediate_size,
        };
        (0..self.num_layers()).map(of_layer).max().unwrap_or(0)
    }

    /// Every tensor, with matrices as `[out, in]`.
    pub fn param_specs(&self) -> Vec<ParamSpec> {
        let (design, [embedding, head]) = (self.weight_names, self.weight_names.tables());
        let mut tensors = vec![(embedding, vec![self.vocab_size, self.hidden_size])];
        let positions = design.positions.map(|part| design.outside(part) + ".weight");
        tensors.extend(positions.map(|name| (name, vec![self.max_position_embeddings, self.hidden_size])));
        tensors.extend(self.norm_tensors(design.outside(design.final_norm), self.hidden_size));
        tensors.extend((!self.tie_word_embeddings).then(|| (head, vec![self.vocab_size, self.hidden_size])));
        let outside = tensors.into_iter().map(|(name, shape)| ParamSpec { name, layer: None, shape });
        outside.chain((0..self.num_layers()).flat_map(|layer| self.block_tensors(layer))).collect()
    }

    pub(super) fn block_tensors(&self, layer: usize) -> Vec<ParamSpec> {
        let norms =
            self.weight_names.norms.map(|part| (part, self.hidden_size)).into_iter().chain(self.attention_norms());
        let mut tensors = Vec::from_iter(
            norms.flat_map(|(part, width)| self.norm_tensors(self.weight_names.in_layer(layer, part), width)),
        );
        for (site, has_bias) in self.projections(layer) {
            tensors.push((site.weight_name(), vec![site.out_features, site.in_features]));
            tensors.extend(has_bias.then(|| (format!("{}.bias", site.name), vec![site.out_features])));
        }
        tensors.into_iter().map(|(name, shape)| ParamSpec { name, layer: Some(layer), shape }).collect()
    }

    fn norm_tensors(&self, name: String, width: usize) -> impl Iterator<Item = (String, Vec<usize>)> {
        let kinds = ["weight", "bias"].into_iter().take(1 + usize::from(self.weight_names.has_layer_norm));
        kinds.map(move |kind| (format!("{name}.{kind}"), vec![width]))
    }

    pub fn num_parameters(&self) -> f64 {
        self.param_specs().iter().map(|slot| slot.shape.iter().map(|&size| size as f64).product::<f64>()).sum()
    }

    /// Bytes of cached keys and values for one token.
    pub fn kv_cache_bytes_per_token(&self) -> f64 {
        (2 * self.num_layers() * size_of::<f32>()) as f64 * (self.heads.num_kv_heads * self.heads.head_dim) as f64
    }
}
