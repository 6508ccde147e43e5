//! The decoder: embeddings, layers, a final norm and the LM head.

use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{DType, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batch::Batch;
use super::config::ModelConfig;
use super::context::ForwardContext;
use super::expert_parallel::ExpertParallel;
use super::kv_cache::KvCache;
use super::layer::DecoderLayer;
use super::linear::RowAdapters;
use super::memory_limits::MemoryLimits;
use super::named_param::NamedMatrix;
use super::norm::Norm;
use super::recurrent_states::StateAllocator;
use super::rope::Rope;
use super::router::RouterOutput;
use super::sharding::HeadShard;
use crate::adapter::ActiveAdapters;
use crate::backend::lm_head::LmHead;
use crate::backend::{
    AttentionLayout, DeviceMemory, DeviceProfile, HostMatrix, MaybeAutodiff, Param, TransformerOps, WeightDtype,
    from_host, ops, to_host,
};
use crate::distributed::ParallelGroups;
use crate::util::error::Result;

/// A decoder-only transformer with frozen weights. It is immutable: the adapters and the KV cache are arguments.
pub struct Decoder<B: TransformerOps> {
    pub config: ModelConfig,
    pub weight_dtype: WeightDtype,
    pub device: B::Device,
    pub ranks: ParallelGroups,
    pub limits: MemoryLimits,
    /// `[vocab_size, hidden_size]`.
    pub(super) embed_tokens: NamedMatrix<B>,
    /// `[max_position_embeddings, hidden_size]`, in a model with learned positions.
    pub(super) embed_positions: Option<NamedMatrix<B>>,
    /// The layers that this rank holds, in order. Without pipeline parallelism it holds all.
    pub(super) layers: Vec<DecoderLayer<B>>,
    pub(super) norm: Norm<B>,
    /// `[vocab_size, hidden_size]`. With tied embeddings it shares its name and its values with `embed_tokens`.
    pub(super) lm_head: NamedMatrix<B>,
    /// The way to the experts, if they are spread over several ranks.
    pub(super) expert_parallel: Option<Arc<ExpertParallel<B>>>,
}

impl<B: TransformerOps> Decoder<B> {
    /// Returns the final hidden states, `[output_rows, hidden_size]`, of a batch that holds its whole context.
    ///
    /// [`Self::lm_head`] takes them to the logits. For training, see [`Self::forward_train`].
    pub fn forward(&self, batch: &Batch, output_rows: &[u32], adapters: &ActiveAdapters<B>) -> Tensor<B, 2> {
        let ctx = self.forward_context(batch, output_rows, adapters);
        // Each layer's keys and values are dropped as soon as the layer is done.
        let hidden = self.run_layers(self.embed(&ctx), |layer, hidden| layer.forward_cached(hidden, &ctx, None));
        self.final_norm(hidden, &ctx)
    }

    /// Returns the final hidden states, `[output_rows, hidden_size]`, of a batch that continues those in `kv_cache`.
    /// The batch is added to the cache. Sliding windows and recurrent layers keep only what [`Batch::keep`] has named.
    pub fn forward_cached(
        &self,
        batch: &Batch,
        output_rows: &[u32],
        adapters: &ActiveAdapters<B>,
        kv_cache: &mut KvCache<B>,
    ) -> Tensor<B, 2> {
        let mut ctx = self.context_with_states(batch, output_rows, adapters, &mut kv_cache.states);
        if let Some(window) = self.config.sliding_window() {
            let layout = kv_cache.window_pages.plan(&batch.layout, window, &batch.kept.window_pages);
            ctx.sliding_attention_plan = Some(self.attention_plan(&layout));
        }
        let hidden = self.run_layers(self.embed(&ctx), |layer, hidden| {
            layer.forward_cached(hidden, &ctx, Some(&mut kv_cache.layers[layer.index]))
        });
        self.final_norm(hidden, &ctx)
    }

    /// Returns the hidden states of every row after so many layers, side by side: `[rows, depths * hidden_size]`.
    ///
    /// These are entries of `output_hidden_states` in `transformers`. The `depths` ascend and leave out the last layer,
    /// and no layer beyond them is run. This rank must hold all layers.
    pub fn hidden_states(&self, batch: &Batch, depths: &[usize], adapters: &ActiveAdapters<B>) -> Tensor<B, 2> {
        let ctx = self.forward_context(batch, &[0], adapters);
        let mut hidden = self.embed(&ctx);
        let mut states = Vec::new();
        let mut num_layers_run = 0;
        for &depth in depths {
            for layer in &self.layers[num_layers_run..depth] {
                hidden = layer.forward_cached(hidden, &ctx, None);
            }
            num_layers_run = depth;
            states.push(hidden.clone());
        }
        Tensor::cat(states, 1)
    }

    /// Returns the dtype of the KV cache, and of the activations within a block.
    pub fn activation_dtype(&self) -> DType {
        B::activation_dtype(self.weight_dtype)
    }

    /// Returns what the device can hold now. The ranks that share one model must build the same batches, whatever each
    /// of them has free, so they are not told that.
    pub fn device_profile(&self) -> DeviceProfile {
        let profile = B::profile(&self.device);
        let is_shared = self.ranks.tensor.size > 1 || self.ranks.pipeline.size > 1;
        if is_shared { DeviceProfile { memory: DeviceMemory::Unknown, ..profile } } else { profile }
    }

    /// Returns the tokens whose logits a loss or a score should hold at one time.
    pub fn loss_chunk_tokens(&self) -> usize {
        self.limits.loss_chunk_tokens.unwrap_or_else(|| self.config.loss_chunk_tokens_on(self.device_profile()))
    }

    pub fn new_kv_cache(&self) -> KvCache<B> {
        KvCache::new(self.config.num_layers())
    }

    /// Returns the layer that takes final hidden states to logits. If `tokens` are given, it has only their rows.
    pub fn lm_head(&self, tokens: Option<&[u32]>, adapters: &ActiveAdapters<B>) -> LmHead<B> {
        let mut weight = self.lm_head.resolve(adapters).clone();
        if let Some(tokens) = tokens {
            let rows = HostMatrix::from_f32(to_host(weight.select_rows(tokens)), self.config.hidden_size);
            let grad = weight.grad.as_ref().map(|grad| grad.for_rows(tokens));
            weight = Param::new(B::pack_weight(rows, self.weight_dtype.at_least_8_bits(), &self.device), grad);
        }
        LmHead { weight, softcap: self.config.final_logit_softcapping }
    }

    /// Returns where each sparse layer of the base model routes the rows of a batch. Every rank must pass the same
    /// batch.
    pub fn router_outputs(&self, batch: &Batch) -> Vec<RouterOutput> {
        let all_rows: Vec<u32> = (0..batch.len() as u32).collect();
        let no_adapters = ActiveAdapters::default();
        let mut ctx = self.forward_context(batch, &all_rows, &no_adapters);
        ctx.router_outputs = Some(Mutex::default());
        self.run_layers(self.embed(&ctx), |layer, hidden| layer.forward::<B>(hidden, &ctx));
        ctx.router_outputs.unwrap_or_default().into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does `work` while this rank's experts serve the tokens of other ranks. All ranks must call it together.
    ///
    /// Every pass within `work` must run under `adapters` or under none. Without expert parallelism, this only calls
    /// `work`.
    pub fn with_expert_parallel<T>(&self, adapters: &ActiveAdapters<B>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.expert_parallel {
            Some(expert_parallel) => expert_parallel.serve_during(adapters, work),
            None => work(),
        }
    }

    /// Does `work` on this rank's shard of `items`, within [`Self::with_expert_parallel`]. Returns the results of all
    /// data-parallel ranks in order.
    pub fn map_data_parallel<I, T: Serialize + DeserializeOwned>(
        &self,
        adapters: &ActiveAdapters<B>,
        items: &[I],
        work: impl FnOnce(&[I]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        self.ranks.data.map_sharded(items, |shard| self.with_expert_parallel(adapters, || work(shard)))
    }

    /// Returns the context of a batch that continues no other.
    pub(super) fn forward_context<'a>(
        &'a self,
        batch: &Batch,
        output_rows: &[u32],
        adapters: &'a ActiveAdapters<B>,
    ) -> ForwardContext<'a, B> {
        self.context_with_states(batch, output_rows, adapters, &mut StateAllocator::default())
    }

    fn context_with_states<'a>(
        &'a self,
        batch: &Batch,
        output_rows: &[u32],
        adapters: &'a ActiveAdapters<B>,
        states: &mut StateAllocator,
    ) -> ForwardContext<'a, B> {
        let positions = &batch.layout.positions;
        let cos_sin = |rope: &Rope| rope.cos_sin(positions, &batch.keys, &self.device);
        let plan_states = |kernel_size| states.plan(&batch.layout, &batch.kept.state_slots, kernel_size);
        let row_adapters = RowAdapters { active: adapters, ids: batch.row_adapter_ids() };
        ForwardContext {
            config: &self.config,
            activation_dtype: self.activation_dtype(),
            input_ids: batch.tokens.clone(),
            position_ids: positions.iter().map(|&position| position as u32).collect(),
            attention_plan: self.attention_plan(&batch.layout),
            sliding_attention_plan: None,
            cos_sin: self.config.rope.as_ref().map(cos_sin),
            sliding_cos_sin: self.config.sliding_rope.as_ref().map(cos_sin),
            recurrent_plan: self.config.conv_kernel_size().map(plan_states),
            output_rows: output_rows.to_vec(),
            output_adapters: row_adapters.select(output_rows),
            adapters: row_adapters,
            tensor_parallel: &self.ranks.tensor,
            expert_parallel: self.expert_parallel.as_ref(),
            aux_loss: batch.aux_loss().map(Arc::new),
            router_outputs: None,
        }
    }

    fn attention_plan(&self, layout: &AttentionLayout) -> Arc<B::AttentionPlan> {
        let local_heads = match HeadShard::new(self.config.heads, &self.ranks.tensor) {
            Some(shard) => shard.heads,
            None => self.config.heads,
        };
        let softcap = self.config.attn_logit_softcapping;
        Arc::new(B::attention_plan(layout, local_heads, softcap, self.activation_dtype(), &self.device))
    }

    /// Returns the input of the first layer, `[rows, hidden_size]`.
    pub(super) fn embed(&self, ctx: &ForwardContext<B>) -> Tensor<B, 2> {
        let adapters = ctx.adapters.active;
        let mut hidden = self.embed_tokens.resolve(adapters).select_rows(&ctx.input_ids);
        if let Some(embed_positions) = &self.embed_positions {
            hidden = hidden + embed_positions.resolve(adapters).select_rows(&ctx.position_ids);
        }
        ops::scale::<B, B>(hidden, self.config.multipliers.embedding)
    }

    /// Accumulates the gradients of the embeddings that are trained, given that of the output of [`Self::embed`].
    pub(super) fn embed_backward(&self, grad_hidden: Tensor<B, 2>, ctx: &ForwardContext<B>) {
        let adapters = ctx.adapters.active;
        let grad = ops::scale::<B, B>(grad_hidden, self.config.multipliers.embedding);
        if let Some(accumulator) = &self.embed_tokens.resolve(adapters).grad {
            accumulator.for_rows(&ctx.input_ids).add(grad.clone());
        }
        if let Some(embed_positions) = &self.embed_positions
            && let Some(accumulator) = &embed_positions.resolve(adapters).grad
        {
            accumulator.for_rows(&ctx.position_ids).add(grad);
        }
    }

    /// Runs all layers in turn. Under pipeline parallelism, each rank runs its own and broadcasts their output.
    fn run_layers(
        &self,
        mut hidden: Tensor<B, 2>,
        mut run_layer: impl FnMut(&DecoderLayer<B>, Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        let mut run_local_layers = |mut hidden| {
            for layer in &self.layers {
                hidden = run_layer(layer, hidden);
            }
            hidden
        };
        let pipeline = &self.ranks.pipeline;
        if pipeline.size == 1 {
            return run_local_layers(hidden);
        }
        for stage in 0..pipeline.size {
            let output = if stage == pipeline.rank { to_host(run_local_layers(hidden)) } else { Vec::new() };
            hidden = from_host(pipeline.broadcast(stage, output), self.config.hidden_size, &self.device);
        }
        hidden
    }

    /// Applies the final norm. The multiplier of the logits is applied here too, since the LM head is linear.
    pub(super) fn final_norm<T: MaybeAutodiff<B>>(
        &self,
        hidden: Tensor<T, 2>,
        ctx: &ForwardContext<B>,
    ) -> Tensor<T, 2> {
        let normed = self.norm.forward(hidden, DType::F32, ctx.adapters.active);
        ops::scale::<B, T>(normed, self.config.multipliers.logits)
    }
}
