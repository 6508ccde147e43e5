//! Everything about a model that is not a weight.

use super::design::Design;
use super::rope::Rope;
use super::sparse::Sparse;
use crate::adapter::{Role, Site, Slot};
use crate::backend::{Activation, Heads};

#[derive(Debug, Clone)]
pub struct Architecture {
    pub family: String,
    pub design: &'static Design,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: Heads,
    /// One entry for each layer: how many positions its attention sees, if not all.
    pub windows: Vec<Option<usize>>,
    pub rope: Option<Rope>,
    /// That of the MLP, unless it is gated.
    pub activation: Option<Activation>,
    /// Whether the MLP reads the block's input, and not what the attention made of it.
    pub parallel_residual: bool,
    /// The deviation of random first weights.
    pub initial_deviation: f32,
    pub norm_epsilon: f32,
    pub biases: Biases,
    /// The widths over which queries and keys are normalised: a head's, or all heads' together.
    pub qk_norm: Option<[usize; 2]>,
    /// Queries, keys and values are kept within this distance of 0.
    pub clip: Option<f32>,
    pub latent: Option<Latent>,
    pub sparse: Option<Sparse>,
    pub multipliers: Multipliers,
    pub tied_head: bool,
    /// The longest sequence, in tokens.
    pub context: usize,
    /// Those of the configs. Opening a model adds the tokenizer's, and the one with which its template closes a reply.
    pub end_tokens: Vec<u32>,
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

impl Architecture {
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// `None` for a layer with an ordinary MLP.
    pub fn sparse_at(&self, layer: usize) -> Option<&Sparse> {
        self.sparse.as_ref().filter(|sparse| sparse.layers.binary_search(&layer).is_ok())
    }

    /// A block's matrices, each with whether it has a bias. Those of a role follow each other, in the order of their use.
    pub(super) fn projections(&self, layer: usize) -> Vec<(Site, bool)> {
        let Self { design, hidden, heads, biases, .. } = *self;
        let mut all = Vec::new();
        let mut add = |role, part: &str, [outputs, inputs]: [usize; 2], bias| {
            all.push((Site { name: design.in_layer(layer, part), layer, role, outputs, inputs }, bias));
        };
        self.attention_inputs().into_iter().for_each(|(part, shape, bias)| add(Role::Attention, part, shape, bias));
        let attended = heads.queries * self.latent.map_or(heads.width, |latent| latent.value);
        add(Role::Attention, design.attention_output, [hidden, attended], biases.attention_output);
        let Some(Sparse { names, width, shared_width, router, .. }) = self.sparse_at(layer) else {
            design.widening.iter().for_each(|part| add(Role::Mlp, part, [self.intermediate, hidden], biases.mlp));
            add(Role::Mlp, design.narrowing, [hidden, self.intermediate], biases.mlp);
            return all;
        };
        add(Role::Router, names.router, [router.experts, hidden], false);
        names.shared_gate.iter().for_each(|part| add(Role::Router, part, [1, hidden], false));
        let routed = (0..router.experts).map(|id| (Role::Expert(id), format!("{}.{id}", names.experts), *width));
        for (role, name, width) in
            routed.chain(shared_width.map(|width| (Role::SharedExpert, names.shared.into(), width)))
        {
            for (part, shape) in names.parts.iter().zip([[width, hidden], [width, hidden], [hidden, width]]) {
                add(role, &format!("{name}.{part}"), shape, false);
            }
        }
        all
    }

    /// The matrices that lead to queries, keys and values: each one's name, its shape and whether it has a bias.
    fn attention_inputs(&self) -> Vec<(&'static str, [usize; 2], bool)> {
        let (hidden, count, bias) = (self.hidden, self.heads.queries, self.biases.qkv);
        let (queries, keys) = (count * self.heads.width, self.heads.keys * self.heads.width);
        let Some(Latent { rank, query_rank, plain, rotary, value }) = self.latent else {
            let outputs = if self.design.qkv.len() == 1 { vec![queries + 2 * keys] } else { vec![queries, keys, keys] };
            return self
                .design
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
        let named = match self.latent {
            Some(latent) => {
                [("self_attn.kv_a_layernorm", Some(latent.rank)), ("self_attn.q_a_layernorm", latent.query_rank)]
            }
            None => [("self_attn.q_norm", 0), ("self_attn.k_norm", 1)]
                .map(|(part, at)| (part, self.qk_norm.map(|widths| widths[at]))),
        };
        named.into_iter().filter_map(|(part, width)| Some((part, width?))).collect()
    }

    /// Every matrix that can be adapted, layer by layer. A router is none.
    pub fn sites(&self) -> impl Iterator<Item = Site> {
        let all = (0..self.layers()).flat_map(|layer| self.projections(layer));
        all.map(|(site, _)| site).filter(|site| site.role != Role::Router)
    }

    /// The most values that a token has between the matrices of a layer's MLPs, for one matrix of each.
    pub fn active_width(&self) -> usize {
        let of_layer = |layer| match self.sparse_at(layer) {
            Some(sparse) => sparse.router.chosen * (sparse.width + self.hidden / 2) + sparse.shared_width.unwrap_or(0),
            None => self.intermediate,
        };
        (0..self.layers()).map(of_layer).max().unwrap_or(0)
    }

    /// Every tensor, with matrices as `[out, in]`.
    pub fn tensors(&self) -> Vec<Slot> {
        let (design, [embedding, head]) = (self.design, self.design.tables());
        let mut tensors = vec![(embedding, vec![self.vocabulary, self.hidden])];
        let positions = design.positions.map(|part| design.outside(part) + ".weight");
        tensors.extend(positions.map(|name| (name, vec![self.context, self.hidden])));
        tensors.extend(self.norm_tensors(design.outside(design.final_norm), self.hidden));
        tensors.extend((!self.tied_head).then(|| (head, vec![self.vocabulary, self.hidden])));
        let outside = tensors.into_iter().map(|(name, shape)| Slot { name, layer: None, shape });
        outside.chain((0..self.layers()).flat_map(|layer| self.block_tensors(layer))).collect()
    }

    pub(super) fn block_tensors(&self, layer: usize) -> Vec<Slot> {
        let norms = self.design.norms.map(|part| (part, self.hidden)).into_iter().chain(self.attention_norms());
        let mut tensors =
            Vec::from_iter(norms.flat_map(|(part, width)| self.norm_tensors(self.design.in_layer(layer, part), width)));
        for (site, has_bias) in self.projections(layer) {
            tensors.push((site.weight_name(), vec![site.outputs, site.inputs]));
            tensors.extend(has_bias.then(|| (format!("{}.bias", site.name), vec![site.outputs])));
        }
        tensors.into_iter().map(|(name, shape)| Slot { name, layer: Some(layer), shape }).collect()
    }

    fn norm_tensors(&self, name: String, width: usize) -> impl Iterator<Item = (String, Vec<usize>)> {
        let kinds = ["weight", "bias"].into_iter().take(1 + usize::from(self.design.has_layer_norm));
        kinds.map(move |kind| (format!("{name}.{kind}"), vec![width]))
    }

    pub fn parameters(&self) -> f64 {
        self.tensors().iter().map(|slot| slot.shape.iter().map(|&size| size as f64).product::<f64>()).sum()
    }

    /// Bytes of cached keys and values for one token.
    pub fn cache_bytes_per_token(&self) -> f64 {
        (2 * self.layers() * size_of::<f32>()) as f64 * (self.heads.keys * self.heads.width) as f64
    }
}
