//! The decoder. It is immutable: the adapter and the cache are arguments.

use std::sync::Arc;

use super::{Architecture, Batch};
use crate::adapter::{Callers, Overlay, Site};
use crate::backend::{Kernels, Matrix, Part, Rows, Storage, Tape, from_host, indices, ops, to_host};

pub struct Decoder<B: Kernels> {
    pub architecture: Architecture,
    pub storage: Storage,
    pub device: B::Device,
    pub(super) embed_tokens: Named<B::Weight>,
    pub(super) layers: Vec<Block<B>>,
    pub(super) norm: Named<Rows<B>>,
    pub(super) lm_head: Named<B::Weight>,
}

/// A tensor, with the name by which an overlay can replace it.
pub(super) struct Named<V>(pub String, pub V);

pub(super) struct Block<B: Kernels> {
    pub input_layernorm: Named<Rows<B>>,
    /// q, k, v, o, gate, up and down.
    pub projections: [Projection<B>; 7],
    pub qk_norms: Option<[Named<Rows<B>>; 2]>,
    pub post_attention_layernorm: Named<Rows<B>>,
}

pub(super) struct Projection<B: Kernels> {
    pub site: Site,
    pub weight: Named<B::Weight>,
    pub bias: Option<Named<Rows<B>>>,
}

/// Keys and values of earlier batches, for each layer.
pub struct Cache<B: Kernels>(Vec<B::Cache>);

/// What all layers share in a pass over one batch.
pub(super) struct Pass<'a, B: Kernels> {
    decoder: &'a Decoder<B>,
    overlay: &'a Overlay<B>,
    tokens: Vec<u32>,
    plan: Arc<B::Plan>,
    angles: [Rows<B>; 2],
    /// The rows whose final states are wanted.
    wanted: Vec<u32>,
    /// Of all rows, and of the wanted ones.
    callers: [Callers; 2],
}

impl<B: Kernels> Decoder<B> {
    /// The final hidden states at `rows` of a batch that holds its whole context.
    pub fn forward(&self, batch: &Batch, rows: &[u32], overlay: &Overlay<B>) -> Rows<B> {
        let pass = Pass::new(self, batch, rows, overlay);
        pass.finish((0..self.layers.len()).fold(pass.embed(), |x, layer| pass.block::<B>(layer, x)))
    }

    /// The same for a batch that continues earlier ones, whose keys and values are added to `cache`.
    pub fn forward_cached(&self, batch: &Batch, rows: &[u32], overlay: &Overlay<B>, cache: &mut Cache<B>) -> Rows<B> {
        let pass = Pass::new(self, batch, rows, overlay);
        pass.finish(cache.0.iter_mut().enumerate().fold(pass.embed(), |x, (layer, cache)| {
            pass.block_with::<B>(layer, x, |qkv| B::attend(qkv, &pass.plan, self.architecture.windows[layer], cache))
        }))
    }

    pub fn empty_cache(&self) -> Cache<B> {
        Cache(self.layers.iter().map(|_| B::Cache::default()).collect())
    }

    /// The matrix that takes hidden states to logits: to all of them, or only to those of `tokens`.
    pub fn head(&self, tokens: Option<&[u32]>, overlay: &Overlay<B>) -> Part<B, B::Weight> {
        let whole = overlay.matrix(&self.lm_head.0, &self.lm_head.1);
        let Some(tokens) = tokens else { return whole };
        let rows = Matrix::from_f32(to_host(B::weight_rows(&whole.value, tokens)), self.architecture.hidden);
        Part {
            value: B::weight(rows, self.storage, &self.device),
            gradient: whole.gradient.map(|gradient| gradient.of_rows(tokens)),
        }
    }
}

impl<'a, B: Kernels> Pass<'a, B> {
    pub fn new(decoder: &'a Decoder<B>, batch: &Batch, rows: &[u32], overlay: &'a Overlay<B>) -> Self {
        let (Architecture { heads, rope, .. }, device) = (&decoder.architecture, &decoder.device);
        Self {
            decoder,
            overlay,
            tokens: batch.tokens.clone(),
            plan: Arc::new(B::plan(&batch.layout, *heads, device)),
            angles: rope.tables(&batch.layout.positions).map(|table| from_host(table, heads.width / 2, device)),
            wanted: rows.to_vec(),
            callers: [batch.callers(0..batch.len()), batch.callers(rows.iter().map(|&row| row as usize))],
        }
    }

    pub fn embed(&self) -> Rows<B> {
        B::weight_rows(&self.table().value, &self.tokens)
    }

    pub fn embed_backward(&self, grad: Rows<B>) {
        if let Some(gradient) = self.table().gradient {
            gradient.of_rows(&self.tokens).add(grad);
        }
    }

    fn table(&self) -> Part<B, B::Weight> {
        self.overlay.matrix(&self.decoder.embed_tokens.0, &self.decoder.embed_tokens.1)
    }

    /// One layer, with no cache.
    pub fn block<T: Tape<B>>(&self, layer: usize, x: Rows<T>) -> Rows<T> {
        self.block_with(layer, x, |qkv| ops::attend::<B, T>(qkv, &self.plan, self.decoder.architecture.windows[layer]))
    }

    pub fn finish<T: Tape<B>>(&self, x: Rows<T>) -> Rows<T> {
        self.norm(x, &self.decoder.norm)
    }

    fn block_with<T: Tape<B>>(
        &self,
        layer: usize,
        mut x: Rows<T>,
        attend: impl FnOnce([Rows<T>; 3]) -> Rows<T>,
    ) -> Rows<T> {
        let (block, is_last) = (&self.decoder.layers[layer], layer + 1 == self.decoder.layers.len());
        let projections =
            |callers| block.projections.each_ref().map(|matrix| move |x| self.project(x, matrix, callers));
        let [q, k, v, ..] = projections(&self.callers[0]);
        let [.., o, gate, up, down] = projections(&self.callers[usize::from(is_last)]);
        let rotate = |x| ops::rotate::<B, T>(x, &self.angles);

        let input = self.norm(x.clone(), &block.input_layernorm);
        let (mut queries, mut keys, values) = (q(input.clone()), k(input.clone()), v(input));
        if let Some([q_norm, k_norm]) = &block.qk_norms {
            (queries, keys) = (self.norm(queries, q_norm), self.norm(keys, k_norm));
        }
        let mut attended = attend([rotate(queries), rotate(keys), values]);

        // After the last attention no row needs another.
        if is_last {
            let rows = indices(&self.wanted, &x.device());
            (x, attended) = (x.select(0, rows.clone()), attended.select(0, rows));
        }
        x = o(attended) + x;

        let input = self.norm(x.clone(), &block.post_attention_layernorm);
        down(ops::gated::<B, T>(gate(input.clone()), up(input))) + x
    }

    fn norm<T: Tape<B>>(&self, x: Rows<T>, Named(name, gain): &Named<Rows<B>>) -> Rows<T> {
        ops::rms_norm::<B, T>(x, &self.overlay.vector(name, gain), self.decoder.architecture.norm_epsilon)
    }

    fn project<T: Tape<B>>(&self, x: Rows<T>, projection: &Projection<B>, callers: &Callers) -> Rows<T> {
        let Projection { site, weight: Named(name, weight), bias } = projection;
        let y = self.overlay.linear(site, &self.overlay.matrix(name, weight), x, callers);
        bias.iter().fold(y, |y, Named(name, bias)| ops::shift::<B, T>(y, &self.overlay.vector(name, bias)))
    }
}
