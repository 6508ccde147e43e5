//! The decoder. It is immutable: the adapter and the cache are arguments.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use burn::tensor::backend::Backend;
use serde::Serialize;
use serde::de::DeserializeOwned;

use burn::tensor::Tensor;

use super::block::{Block, Named, NamedMatrix, Norm};
use super::exchange::Exchange;
use super::rope::Rope;
use super::sparse::RouterOutput;
use super::{Batch, ModelConfig};
use crate::adapter::{ActiveAdapters, RowAdapterIds};
use crate::backend::{
    HeadConfig, HostMatrix, MaybeAutodiff, Param, Qkv, TransformerOps, WeightDtype, all_gather_columns, from_host, ops,
    to_host,
};
use crate::distributed::ParallelGroups;
use crate::util::error::Result;

pub struct Decoder<B: TransformerOps> {
    pub config: ModelConfig,
    pub weight_dtype: WeightDtype,
    pub device: B::Device,
    pub ranks: ParallelGroups,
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
pub struct KvCache<B: TransformerOps>(Vec<B::LayerKvCache>);

/// What all layers share in a pass over one batch.
pub(super) struct Pass<'a, B: TransformerOps> {
    pub decoder: &'a Decoder<B>,
    pub overlay: &'a ActiveAdapters<B>,
    tokens: Vec<u32>,
    positions: Vec<u32>,
    plan: Arc<B::AttentionPlan>,
    pub angles: Option<[Tensor<B, 2>; 2]>,
    /// The rows whose final states are wanted.
    pub wanted: Vec<u32>,
    /// Of all rows, and of the wanted ones.
    pub callers: [RowAdapterIds; 2],
    pub balance: Option<Arc<Balance>>,
    /// Takes the routes of each sparse layer in turn, if they are wanted.
    pub routes: Option<Sender<RouterOutput>>,
}

/// The balance loss of a pass.
pub(super) struct Balance {
    pub sequences: Vec<Range<usize>>,
    /// Of each sequence's loss in each layer.
    pub factor: f32,
    /// What the backward pass has found so far.
    pub sum: Mutex<f64>,
}

impl<B: TransformerOps> Decoder<B> {
    /// The final hidden states at `rows` of a batch that holds its whole context.
    pub fn forward(&self, batch: &Batch, rows: &[u32], overlay: &ActiveAdapters<B>) -> Tensor<B, 2> {
        let pass = Pass::new(self, batch, rows, overlay);
        pass.finish(pass.through(|layer, x| pass.block_cached(layer, x, &mut B::LayerKvCache::default())))
    }

    /// The same for a batch that continues earlier ones, whose keys and values are added to `cache`.
    pub fn forward_cached(
        &self,
        batch: &Batch,
        rows: &[u32],
        overlay: &ActiveAdapters<B>,
        cache: &mut KvCache<B>,
    ) -> Tensor<B, 2> {
        let pass = Pass::new(self, batch, rows, overlay);
        pass.finish(pass.through(|layer, x| pass.block_cached(layer, x, &mut cache.0[layer])))
    }

    /// Does `work`, all of whose passes are under `overlay` or of the untouched model. All ranks must call it together.
    pub fn with_expert_parallel<T>(&self, overlay: &ActiveAdapters<B>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.exchange {
            Some(exchange) => exchange.serving(overlay, work),
            None => work(),
        }
    }

    /// The same for `work` on this rank's stretch of `all`. Returns the results of all ranks in order.
    pub fn map_data_parallel<I, T: Serialize + DeserializeOwned>(
        &self,
        overlay: &ActiveAdapters<B>,
        all: &[I],
        work: impl FnOnce(&[I]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        self.ranks.data.map_sharded(all, |own| self.with_expert_parallel(overlay, || work(own)))
    }

    /// For each sparse layer of the untouched model, where it sends all rows of the batch. Every rank is given the same one.
    pub fn router_outputs(&self, batch: &Batch) -> Vec<RouterOutput> {
        let (rows, overlay, (sender, routes)) =
            (Vec::from_iter(0..batch.len() as u32), ActiveAdapters::default(), channel());
        let pass = Pass { routes: Some(sender), ..Pass::new(self, batch, &rows, &overlay) };
        pass.through(|layer, x| pass.block::<B>(layer, x));
        routes.try_iter().collect()
    }

    /// If the ranks divide the attention: this one's first key head, and the shape of its share.
    fn own_heads(&self) -> Option<(usize, HeadConfig)> {
        let (heads, ranks) = (self.config.heads, &self.ranks.tensor);
        let own = (2..=heads.num_kv_heads).contains(&ranks.size).then(|| ranks.shard_range(heads.num_kv_heads))?;
        Some((own.start, HeadConfig { num_heads: own.len() * heads.num_kv_groups(), num_kv_heads: own.len(), ..heads }))
    }

    pub fn new_kv_cache(&self) -> KvCache<B> {
        KvCache((0..self.config.num_layers()).map(|_| B::LayerKvCache::default()).collect())
    }

    /// The matrix that takes hidden states to logits: to all of them, or only to those of `tokens`.
    pub fn lm_head_weight(&self, tokens: Option<&[u32]>, overlay: &ActiveAdapters<B>) -> Param<B, B::Weight> {
        let whole = overlay.matrix(&self.lm_head.0, &self.lm_head.1);
        let Some(tokens) = tokens else { return whole.clone() };
        let rows = HostMatrix::from_f32(to_host(whole.select_rows(tokens)), self.config.hidden_size);
        Param::new(
            B::pack_weight(rows, self.weight_dtype, &self.device),
            whole.grad.as_ref().map(|gradient| gradient.for_rows(tokens)),
        )
    }
}

impl<'a, B: TransformerOps> Pass<'a, B> {
    pub fn new(decoder: &'a Decoder<B>, batch: &Batch, rows: &[u32], overlay: &'a ActiveAdapters<B>) -> Self {
        let (ModelConfig { heads, rope, .. }, device) = (&decoder.config, &decoder.device);
        let positions = &batch.layout.positions;
        let angles = |rope: &Rope| rope.tables(positions).map(|table| from_host(table, rope.pairs(), device));
        Self {
            decoder,
            overlay,
            tokens: batch.tokens.clone(),
            plan: Arc::new(B::attention_plan(
                &batch.layout,
                decoder.own_heads().map_or(*heads, |(_, own)| own),
                device,
            )),
            positions: positions.iter().map(|&position| position as u32).collect(),
            angles: rope.as_ref().map(angles),
            wanted: rows.to_vec(),
            callers: [batch.callers(0..batch.len()), batch.callers(rows.iter().map(|&row| row as usize))],
            balance: (batch.balance > 0.0).then(|| {
                let sequences = batch.layout.segments.iter().map(|run| run.rows.clone()).collect();
                Arc::new(Balance { sequences, factor: batch.balance, sum: Mutex::default() })
            }),
            routes: None,
        }
    }

    pub fn embed(&self) -> Tensor<B, 2> {
        let rows = self.tables().map(|(table, rows)| table.select_rows(rows));
        let sum = rows.reduce(|tokens, positions| tokens + positions).expect("every model embeds its tokens");
        scaled(sum, self.decoder.config.multipliers.embedding)
    }

    pub fn embed_backward(&self, grad: Tensor<B, 2>) {
        let grad = scaled(grad, self.decoder.config.multipliers.embedding);
        for (table, rows) in self.tables() {
            table.grad.iter().for_each(|gradient| gradient.for_rows(rows).add(grad.clone()));
        }
    }

    /// Each embedding, with the rows that the batch takes from it.
    fn tables(&self) -> impl Iterator<Item = (&Param<B, B::Weight>, &[u32])> {
        let of_positions = self.decoder.embed_positions.iter().map(|table| (table, &self.positions[..]));
        let tables = [(&self.decoder.embed_tokens, &self.tokens[..])].into_iter().chain(of_positions);
        tables.map(|(Named(name, own), rows)| (self.overlay.matrix(name, own), rows))
    }

    /// All layers, each on the rank that holds it. That rank hands its result to all others of its pipeline.
    fn through(&self, mut block: impl FnMut(usize, Tensor<B, 2>) -> Tensor<B, 2>) -> Tensor<B, 2> {
        let Decoder { config: architecture, ranks: ParallelGroups { pipeline, .. }, device, .. } = self.decoder;
        (0..pipeline.size).fold(self.embed(), |x, stage| {
            let layers = pipeline.shard_range_of(stage, architecture.num_layers());
            let own = (stage == pipeline.rank).then(|| layers.fold(x, |x, layer| block(layer, x)));
            match own {
                Some(x) if pipeline.size == 1 => x,
                own => from_host(
                    pipeline.broadcast(stage, own.map(to_host).unwrap_or_default()),
                    architecture.hidden_size,
                    device,
                ),
            }
        })
    }

    /// One layer, in which each rank attends with its own heads and caches only those.
    fn block_cached(&self, layer: usize, x: Tensor<B, 2>, cache: &mut B::LayerKvCache) -> Tensor<B, 2> {
        let mut attend = |[q, k, v]: [_; 3]| {
            B::paged_attention(Qkv { q, k, v }, &self.plan, self.decoder.config.sliding_windows[layer], cache)
        };
        self.block_with::<B>(layer, x, |[q, k, v]| {
            let Some((first, own)) = self.decoder.own_heads() else { return attend([q, k, v]) };
            let qkv = [(q, own.num_kv_groups()), (k, 1), (v, 1)];
            let qkv = qkv
                .map(|(x, group)| x.narrow(1, first * group * own.head_dim, own.num_kv_heads * group * own.head_dim));
            all_gather_columns(attend(qkv), &self.decoder.ranks.tensor)
        })
    }

    /// One layer of a model whose layers are whole, with no cache.
    pub fn block<T: MaybeAutodiff<B>>(&self, layer: usize, x: Tensor<T, 2>) -> Tensor<T, 2> {
        self.block_with(layer, x, |[q, k, v]| {
            ops::attention::<B, T>(Qkv { q, k, v }, &self.plan, self.decoder.config.sliding_windows[layer])
        })
    }

    pub fn finish<T: MaybeAutodiff<B>>(&self, x: Tensor<T, 2>) -> Tensor<T, 2> {
        scaled(self.norm(x, &self.decoder.norm), self.decoder.config.multipliers.logits)
    }
}

pub(super) fn scaled<T: Backend>(x: Tensor<T, 2>, factor: f32) -> Tensor<T, 2> {
    if factor == 1.0 { x } else { x * factor }
}
