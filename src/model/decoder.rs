//! The decoder. It is immutable: the adapter and the cache are arguments.

use std::ops::Range;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use burn_tensor::backend::Backend;

use super::block::{Block, Named, Norm};
use super::rope::Rope;
use super::sparse::Routes;
use super::{Architecture, Batch};
use crate::adapter::{Callers, Overlay};
use crate::backend::{Kernels, Matrix, Part, Rows, Storage, Tape, from_host, ops, to_host};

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

/// Keys and values of earlier batches, for each layer.
pub struct Cache<B: Kernels>(Vec<B::Cache>);

/// What all layers share in a pass over one batch.
pub(super) struct Pass<'a, B: Kernels> {
    pub decoder: &'a Decoder<B>,
    pub overlay: &'a Overlay<B>,
    tokens: Vec<u32>,
    positions: Vec<u32>,
    plan: Arc<B::Plan>,
    pub angles: Option<[Rows<B>; 2]>,
    /// The rows whose final states are wanted.
    pub wanted: Vec<u32>,
    /// Of all rows, and of the wanted ones.
    pub callers: [Callers; 2],
    pub balance: Option<Arc<Balance>>,
    /// Takes the routes of each sparse layer in turn, if they are wanted.
    pub routes: Option<Sender<Routes>>,
}

/// The balance loss of a pass.
pub(super) struct Balance {
    pub sequences: Vec<Range<usize>>,
    /// Of each sequence's loss in each layer.
    pub factor: f32,
    /// What the backward pass has found so far.
    pub sum: Mutex<f64>,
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

    /// For each sparse layer of the untouched model, where it sends all rows of the batch.
    pub fn routes(&self, batch: &Batch) -> Vec<Routes> {
        let (rows, overlay, (sender, routes)) = (Vec::from_iter(0..batch.len() as u32), Overlay::default(), channel());
        let pass = Pass { routes: Some(sender), ..Pass::new(self, batch, &rows, &overlay) };
        (0..self.layers.len()).fold(pass.embed(), |x, layer| pass.block::<B>(layer, x));
        routes.try_iter().collect()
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
            balance: (batch.balance > 0.0).then(|| {
                let sequences = batch.layout.runs.iter().map(|run| run.rows.clone()).collect();
                Arc::new(Balance { sequences, factor: batch.balance, sum: Mutex::default() })
            }),
            routes: None,
        }
    }

    pub fn embed(&self) -> Rows<B> {
        let rows = self.tables().map(|(table, rows)| B::weight_rows(&table.value, rows));
        let sum = rows.reduce(|tokens, positions| tokens + positions).expect("every model embeds its tokens");
        scaled(sum, self.decoder.architecture.multipliers.embedding)
    }

    pub fn embed_backward(&self, grad: Rows<B>) {
        let grad = scaled(grad, self.decoder.architecture.multipliers.embedding);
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
        scaled(self.norm(x, &self.decoder.norm), self.decoder.architecture.multipliers.logits)
    }
}

pub(super) fn scaled<T: Backend>(x: Rows<T>, factor: f32) -> Rows<T> {
    if factor == 1.0 { x } else { x * factor }
}
