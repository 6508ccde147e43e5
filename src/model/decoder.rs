//! The decoder. It is immutable: the adapter and the cache are arguments.

use std::sync::Arc;

use super::rope::Rope;
use super::{Architecture, Batch};
use crate::adapter::{Callers, Overlay, Site};
use crate::backend::{Kernels, Matrix, Part, Rows, Storage, Tape, from_host, indices, ops, to_host};

pub struct Decoder<B: Kernels> {
    pub architecture: Architecture,
    pub storage: Storage,
    pub device: B::Device,
    pub(super) embed_tokens: Named<B::Weight>,
    pub(super) embed_positions: Option<Named<B::Weight>>,
    pub(super) layers: Vec<Block<B>>,
    pub(super) norm: Norm<B>,
    pub(super) lm_head: Named<B::Weight>,
}

/// A tensor, with the name by which an overlay can replace it.
pub(super) struct Named<V>(pub String, pub V);

/// [`Design`](super::design::Design) describes the parts.
pub(super) struct Block<B: Kernels> {
    pub norms: [Norm<B>; 2],
    pub qkv: Vec<Projection<B>>,
    pub qk_norms: Option<[Norm<B>; 2]>,
    pub attention_output: Projection<B>,
    pub widening: Vec<Projection<B>>,
    pub narrowing: Projection<B>,
}

/// LayerNorm if it has a bias, and else RMSNorm.
pub(super) struct Norm<B: Kernels> {
    pub gain: Named<Rows<B>>,
    pub bias: Option<Named<Rows<B>>>,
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
    positions: Vec<u32>,
    plan: Arc<B::Plan>,
    angles: Option<[Rows<B>; 2]>,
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
        let positions = &batch.layout.positions;
        let angles = |rope: &Rope| rope.tables(positions).map(|table| from_host(table, rope.pairs(), device));
        Self {
            decoder,
            overlay,
            tokens: batch.tokens.clone(),
            plan: Arc::new(B::plan(&batch.layout, *heads, device)),
            positions: positions.iter().map(|&position| position as u32).collect(),
            angles: rope.as_ref().map(angles),
            wanted: rows.to_vec(),
            callers: [batch.callers(0..batch.len()), batch.callers(rows.iter().map(|&row| row as usize))],
        }
    }

    pub fn embed(&self) -> Rows<B> {
        let rows = self.tables().map(|(table, rows)| B::weight_rows(&table.value, rows));
        rows.reduce(|tokens, positions| tokens + positions).expect("every model embeds its tokens")
    }

    pub fn embed_backward(&self, grad: Rows<B>) {
        for (table, rows) in self.tables() {
            table.gradient.iter().for_each(|gradient| gradient.of_rows(rows).add(grad.clone()));
        }
    }

    /// Each embedding, with the rows that the batch takes from it.
    fn tables(&self) -> impl Iterator<Item = (Part<B, B::Weight>, &[u32])> {
        let of_positions = self.decoder.embed_positions.iter().map(|table| (table, &self.positions[..]));
        let tables = [(&self.decoder.embed_tokens, &self.tokens[..])].into_iter().chain(of_positions);
        tables.map(|(Named(name, own), rows)| (self.overlay.matrix(name, own), rows))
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
        let (architecture, block) = (&self.decoder.architecture, &self.decoder.layers[layer]);
        let mut attended = attend(self.queries_keys_values(block, x.clone()));
        // After the last attention no row needs another.
        let is_last = layer + 1 == self.decoder.layers.len();
        if is_last {
            let rows = indices(&self.wanted, &x.device());
            (x, attended) = (x.select(0, rows.clone()), attended.select(0, rows));
        }
        let project = |x, matrix| self.project(x, matrix, &self.callers[usize::from(is_last)]);
        let sum = project(attended, &block.attention_output) + x.clone();
        let input = self.norm(if architecture.parallel_residual { x } else { sum.clone() }, &block.norms[1]);
        let widened = |index: usize| project(input.clone(), &block.widening[index]);
        let inner = match architecture.activation {
            Some(activation) => ops::activate::<B, T>(widened(0), activation),
            None => ops::gated::<B, T>(widened(0), widened(1)),
        };
        project(inner, &block.narrowing) + sum
    }

    fn queries_keys_values<T: Tape<B>>(&self, block: &Block<B>, x: Rows<T>) -> [Rows<T>; 3] {
        let (Architecture { design, heads, .. }, input) = (&self.decoder.architecture, self.norm(x, &block.norms[0]));
        let project = |matrix| self.project(input.clone(), matrix, &self.callers[0]);
        let [mut queries, mut keys, values] = match &block.qkv[..] {
            [fused] => {
                let (rows, groups) = (self.tokens.len(), if design.interleaves_heads { heads.queries } else { 1 });
                let width = heads.queries * heads.width;
                let all = project(fused).reshape([rows * groups, 3 * width / groups]);
                [0, 1, 2]
                    .map(|part| all.clone().narrow(1, part * width / groups, width / groups).reshape([rows, width]))
            }
            apart => [0, 1, 2].map(|part| project(&apart[part])),
        };
        if let Some([q_norm, k_norm]) = &block.qk_norms {
            (queries, keys) = (self.norm(queries, q_norm), self.norm(keys, k_norm));
        }
        let rotate = |x| self.angles.iter().fold(x, |x, angles| ops::rotate::<B, T>(x, heads.width, angles));
        [rotate(queries), rotate(keys), values]
    }

    fn norm<T: Tape<B>>(&self, x: Rows<T>, Norm { gain: Named(name, gain), bias }: &Norm<B>) -> Rows<T> {
        let x = if bias.is_some() { ops::centre::<B, T>(x) } else { x };
        let y = ops::rms_norm::<B, T>(x, &self.overlay.vector(name, gain), self.decoder.architecture.norm_epsilon);
        self.shift(y, bias)
    }

    fn shift<T: Tape<B>>(&self, x: Rows<T>, bias: &Option<Named<Rows<B>>>) -> Rows<T> {
        bias.iter().fold(x, |x, Named(name, bias)| ops::shift::<B, T>(x, &self.overlay.vector(name, bias)))
    }

    fn project<T: Tape<B>>(&self, x: Rows<T>, projection: &Projection<B>, callers: &Callers) -> Rows<T> {
        let Projection { site, weight: Named(name, weight), bias } = projection;
        self.shift(self.overlay.linear(site, &self.overlay.matrix(name, weight), x, callers), bias)
    }
}
