//! Everything about a model that is not a weight.

use super::design::{Design, QK_NORMS};
use super::rope::Rope;
use crate::adapter::{Site, Slot};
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
    pub qk_norm: bool,
    pub tied_head: bool,
    /// The longest sequence, in tokens.
    pub context: usize,
    pub end_tokens: Vec<u32>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

impl Architecture {
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// A block's matrices, each with whether it has a bias: those into and out of the attention, and then the MLP's.
    pub(super) fn projections(&self, layer: usize) -> [Vec<(Site, bool)>; 4] {
        let Self { design, hidden, intermediate, heads, biases, .. } = *self;
        let (queries, keys) = (heads.queries * heads.width, heads.keys * heads.width);
        let qkv = if design.qkv.len() == 1 { vec![queries + 2 * keys] } else { vec![queries, keys, keys] };
        [
            (design.qkv, qkv, hidden, biases.qkv),
            (&[design.attention_output], vec![hidden], queries, biases.attention_output),
            (design.widening, vec![intermediate; 2], hidden, biases.mlp),
            (&[design.narrowing], vec![hidden], intermediate, biases.mlp),
        ]
        .map(|(parts, outputs, inputs, bias)| {
            let site = |(part, outputs): (&&str, usize)| Site {
                name: design.in_layer(layer, part),
                layer,
                in_mlp: part.starts_with("mlp"),
                outputs,
                inputs,
            };
            parts.iter().zip(outputs).map(|part| (site(part), bias)).collect()
        })
    }

    /// Every matrix that can be adapted, layer by layer.
    pub fn sites(&self) -> impl Iterator<Item = Site> {
        (0..self.layers()).flat_map(|layer| self.projections(layer)).flatten().map(|(site, _)| site)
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
        let qk_norms = QK_NORMS.into_iter().filter(|_| self.qk_norm).map(|part| (part, self.heads.width));
        let norms = self.design.norms.map(|part| (part, self.hidden)).into_iter().chain(qk_norms);
        let mut tensors =
            Vec::from_iter(norms.flat_map(|(part, width)| self.norm_tensors(self.design.in_layer(layer, part), width)));
        for (site, has_bias) in self.projections(layer).into_iter().flatten() {
            tensors.push((site.weight_name(), vec![site.outputs, site.inputs]));
            tensors.extend(has_bias.then(|| (format!("{}.bias", site.name), vec![site.outputs])));
        }
        tensors.into_iter().map(|(name, shape)| Slot { name, layer: Some(layer), shape }).collect()
    }

    fn norm_tensors(&self, name: String, width: usize) -> impl Iterator<Item = (String, Vec<usize>)> {
        let kinds = ["weight", "bias"].into_iter().take(1 + usize::from(self.design.has_layer_norm));
        kinds.map(move |kind| (format!("{name}.{kind}"), vec![width]))
    }

    /// Whether the checkpoint holds this tensor as `[in, out]`.
    pub fn is_transposed(&self, slot: &Slot) -> bool {
        self.design.is_transposed && slot.layer.is_some() && slot.shape.len() == 2
    }

    pub fn parameters(&self) -> f64 {
        self.tensors().iter().map(|slot| slot.shape.iter().map(|&size| size as f64).product::<f64>()).sum()
    }

    /// Bytes of cached keys and values for one token.
    pub fn cache_bytes_per_token(&self) -> f64 {
        (2 * self.layers() * size_of::<f32>()) as f64 * (self.heads.keys * self.heads.width) as f64
    }
}
