//! The decoder. It is immutable: the adapter and the cache are arguments.

use std::sync::Arc;

use super::{Architecture, Batch};
use crate::adapter::{Overlay, Site};
use crate::backend::{Kernels, Matrix, Rows, Storage, Tape, from_host, indices, ops, to_host};

pub struct Decoder<B: Kernels> {
    pub architecture: Architecture,
    pub storage: Storage,
    pub device: B::Device,
    pub(super) embed_tokens: B::Weight,
    pub(super) layers: Vec<Block<B>>,
    pub(super) norm: Rows<B>,
    pub(super) lm_head: B::Weight,
}

pub(super) struct Block<B: Kernels> {
    pub input_layernorm: Rows<B>,
    /// q, k, v, o, gate, up and down.
    pub projections: [Projection<B>; 7],
    pub qk_norms: Option<[Rows<B>; 2]>,
    pub post_attention_layernorm: Rows<B>,
}

pub(super) struct Projection<B: Kernels> {
    pub site: Site,
    pub weight: B::Weight,
    pub bias: Option<Rows<B>>,
}

/// Keys and values of earlier batches, for each layer.
pub struct Cache<B: Kernels>(Vec<B::Cache>);

impl<B: Kernels> Decoder<B> {
    /// The final hidden states at `rows` of a batch that holds its whole context.
    pub fn forward<T: Tape<B>>(&self, batch: &Batch, rows: &[u32], overlay: &Overlay<B, T>) -> Rows<T> {
        self.run(batch, rows, overlay, |layer, qkv, plan| {
            ops::attend::<B, T>(qkv, plan, self.architecture.windows[layer])
        })
    }

    /// The same for a batch that continues earlier ones, whose keys and values are added to `cache`.
    pub fn forward_cached(&self, batch: &Batch, rows: &[u32], overlay: &Overlay<B>, cache: &mut Cache<B>) -> Rows<B> {
        self.run(batch, rows, overlay, |layer, qkv, plan| {
            B::attend(qkv, plan, self.architecture.windows[layer], &mut cache.0[layer])
        })
    }

    pub fn empty_cache(&self) -> Cache<B> {
        Cache(self.layers.iter().map(|_| B::Cache::default()).collect())
    }

    /// The matrix that takes hidden states to logits: to all of them, or only to those of `tokens`.
    pub fn head(&self, tokens: Option<&[u32]>) -> B::Weight {
        let Some(tokens) = tokens else { return self.lm_head.clone() };
        let rows = Matrix::from_f32(to_host(B::weight_rows(&self.lm_head, tokens)), self.architecture.hidden);
        B::weight(&rows.cast(self.storage), &self.device)
    }

    fn run<T: Tape<B>>(
        &self,
        batch: &Batch,
        rows: &[u32],
        overlay: &Overlay<B, T>,
        mut attend: impl FnMut(usize, [Rows<T>; 3], &Arc<B::Plan>) -> Rows<T>,
    ) -> Rows<T> {
        let Architecture { heads, ref rope, norm_epsilon, .. } = self.architecture;
        let plan = Arc::new(B::plan(&batch.layout, heads, &self.device));
        let angles = rope.tables(&batch.layout.positions).map(|table| from_host(table, heads.width / 2, &self.device));
        let norm = |x, gain: &Rows<B>| ops::rms_norm::<B, T>(x, gain, norm_epsilon);
        let rotate = |x| ops::rotate::<B, T>(x, &angles);

        let mut x = T::constant(B::weight_rows(&self.embed_tokens, &batch.tokens));
        let last_members: Vec<u32> = rows.iter().map(|&row| batch.members[row as usize]).collect();
        for (layer, block) in self.layers.iter().enumerate() {
            let is_last = layer + 1 == self.layers.len();
            let projections =
                |members| block.projections.each_ref().map(|projection| move |x| projection.apply(x, overlay, members));
            let [q, k, v, ..] = projections(&batch.members[..]);
            let [.., o, gate, up, down] = projections(if is_last { &last_members } else { &batch.members });

            let input = norm(x.clone(), &block.input_layernorm);
            let (mut queries, mut keys, values) = (q(input.clone()), k(input.clone()), v(input));
            if let Some([q_norm, k_norm]) = &block.qk_norms {
                (queries, keys) = (norm(queries, q_norm), norm(keys, k_norm));
            }
            let mut attended = attend(layer, [rotate(queries), rotate(keys), values], &plan);

            // After the last attention no row needs another.
            if is_last {
                let rows = indices(rows, &x.device());
                (x, attended) = (x.select(0, rows.clone()), attended.select(0, rows));
            }
            x = o(attended) + x;

            let input = norm(x.clone(), &block.post_attention_layernorm);
            x = down(ops::gated::<B, T>(gate(input.clone()), up(input))) + x;
        }
        norm(x, &self.norm)
    }
}

impl<B: Kernels> Projection<B> {
    fn apply<T: Tape<B>>(&self, x: Rows<T>, overlay: &Overlay<B, T>, members: &[u32]) -> Rows<T> {
        let y = overlay.linear(&self.site, &self.weight, x, members);
        match &self.bias {
            Some(bias) => y + T::constant(bias.clone()),
            None => y,
        }
    }
}
