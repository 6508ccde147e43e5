//! The decoder. It is immutable: the adapter and the cache are arguments.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use burn_tensor::backend::Backend;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::block::{Block, Named, NamedMatrix, Norm};
use super::exchange::Exchange;
use super::rope::Rope;
use super::sparse::Routes;
use super::{Architecture, Batch};
use crate::adapter::{Callers, Overlay};
use crate::backend::{Heads, Kernels, Matrix, Part, Rows, Storage, Tape, from_host, joined, ops, to_host};
use crate::distributed::Ranks;
use crate::error::Result;

pub struct Decoder<B: Kernels> {
    pub architecture: Architecture,
    pub storage: Storage,
    pub device: B::Device,
    pub ranks: Ranks,
    pub(super) embed_tokens: NamedMatrix<B>,
    pub(super) embed_positions: Option<NamedMatrix<B>>,
    /// Those that this rank holds.
    pub(super) layers: BTreeMap<usize, Block<B>>,
    pub(super) norm: Norm<B>,
    pub(super) lm_head: NamedMatrix<B>,
    /// If the experts are spread over several ranks.
    pub(super) exchange: Option<Arc<Exchange<B>>>,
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
        pass.finish(pass.through(|layer, x| pass.block_cached(layer, x, &mut B::Cache::default())))
    }

    /// The same for a batch that continues earlier ones, whose keys and values are added to `cache`.
    pub fn forward_cached(&self, batch: &Batch, rows: &[u32], overlay: &Overlay<B>, cache: &mut Cache<B>) -> Rows<B> {
        let pass = Pass::new(self, batch, rows, overlay);
        pass.finish(pass.through(|layer, x| pass.block_cached(layer, x, &mut cache.0[layer])))
    }

    /// Does `work`, all of whose passes are under `overlay` or of the untouched model. All ranks must call it together.
    pub fn serving<T>(&self, overlay: &Overlay<B>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.exchange {
            Some(exchange) => exchange.serving(overlay, work),
            None => work(),
        }
    }

    /// The same for `work` on this rank's stretch of `all`. Returns the results of all ranks in order.
    pub fn share<I, T: Serialize + DeserializeOwned>(
        &self,
        overlay: &Overlay<B>,
        all: &[I],
        work: impl FnOnce(&[I]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        self.ranks.data.share(all, |own| self.serving(overlay, || work(own)))
    }

    /// For each sparse layer of the untouched model, where it sends all rows of the batch. Every rank is given the same one.
    pub fn routes(&self, batch: &Batch) -> Vec<Routes> {
        let (rows, overlay, (sender, routes)) = (Vec::from_iter(0..batch.len() as u32), Overlay::default(), channel());
        let pass = Pass { routes: Some(sender), ..Pass::new(self, batch, &rows, &overlay) };
        pass.through(|layer, x| pass.block::<B>(layer, x));
        routes.try_iter().collect()
    }

    /// If the ranks divide the attention: this one's first key head, and the shape of its share.
    fn own_heads(&self) -> Option<(usize, Heads)> {
        let (heads, ranks) = (self.architecture.heads, &self.ranks.tensor);
        let own = (2..=heads.keys).contains(&ranks.size).then(|| ranks.part(heads.keys))?;
        Some((own.start, Heads { queries: own.len() * heads.group(), keys: own.len(), ..heads }))
    }

    pub fn empty_cache(&self) -> Cache<B> {
        Cache((0..self.architecture.layers()).map(|_| B::Cache::default()).collect())
    }

    /// The matrix that takes hidden states to logits: to all of them, or only to those of `tokens`.
    pub fn head(&self, tokens: Option<&[u32]>, overlay: &Overlay<B>) -> Part<B, B::Weight> {
        let whole = overlay.matrix(&self.lm_head.0, &self.lm_head.1);
        let Some(tokens) = tokens else { return whole.clone() };
        let rows = Matrix::from_f32(to_host(whole.rows(tokens)), self.architecture.hidden);
        Part::new(
            B::weight(rows, self.storage, &self.device),
            whole.gradient.as_ref().map(|gradient| gradient.of_rows(tokens)),
        )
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
            plan: Arc::new(B::plan(&batch.layout, decoder.own_heads().map_or(*heads, |(_, own)| own), device)),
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
        let rows = self.tables().map(|(table, rows)| table.rows(rows));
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
    fn tables(&self) -> impl Iterator<Item = (&Part<B, B::Weight>, &[u32])> {
        let of_positions = self.decoder.embed_positions.iter().map(|table| (table, &self.positions[..]));
        let tables = [(&self.decoder.embed_tokens, &self.tokens[..])].into_iter().chain(of_positions);
        tables.map(|(Named(name, own), rows)| (self.overlay.matrix(name, own), rows))
    }

    /// All layers, each on the rank that holds it. That rank hands its result to all others of its pipeline.
    fn through(&self, mut block: impl FnMut(usize, Rows<B>) -> Rows<B>) -> Rows<B> {
        let Decoder { architecture, ranks: Ranks { pipeline, .. }, device, .. } = self.decoder;
        (0..pipeline.size).fold(self.embed(), |x, stage| {
            let layers = pipeline.part_of(stage, architecture.layers());
            let own = (stage == pipeline.rank).then(|| layers.fold(x, |x, layer| block(layer, x)));
            match own {
                Some(x) if pipeline.size == 1 => x,
                own => from_host(
                    pipeline.broadcast(stage, own.map(to_host).unwrap_or_default()),
                    architecture.hidden,
                    device,
                ),
            }
        })
    }

    /// One layer, in which each rank attends with its own heads and caches only those.
    fn block_cached(&self, layer: usize, x: Rows<B>, cache: &mut B::Cache) -> Rows<B> {
        let mut attend = |qkv| B::attend(qkv, &self.plan, self.decoder.architecture.windows[layer], cache);
        self.block_with::<B>(layer, x, |[q, k, v]| {
            let Some((first, own)) = self.decoder.own_heads() else { return attend([q, k, v]) };
            let qkv = [(q, own.group()), (k, 1), (v, 1)];
            let qkv = qkv.map(|(x, group)| x.narrow(1, first * group * own.width, own.keys * group * own.width));
            joined(attend(qkv), &self.decoder.ranks.tensor)
        })
    }

    /// One layer of a model whose layers are whole, with no cache.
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
