//! The forward pass behind a [`Policy`](crate::method::Policy), and the backward pass from its loss.

use std::cell::OnceCell;

use burn::backend::Autodiff;
use burn::tensor::Tensor;

use crate::adapter::ActiveAdapters;
use crate::adapter::value_heads::ValueHeadOutput;
use crate::backend::lm_head::{ChunkedLmHead, KlDirection, LmHead, Reference, TokenStats};
use crate::backend::{TransformerOps, index_tensor, to_host};
use crate::generate::{ChoiceTrie, lm_head_for_targets};
use crate::method::{KlReference, PolicyForward, Sequence, Target, TokenStatsOptions};
use crate::model::{Batch, Decoder, ModelConfig, TrainForward};
use crate::pretrained::Teacher;
use crate::util::error::{Error, Result};

/// The model and the adapter that one step trains.
pub struct TrainedModel<'a, B: TransformerOps> {
    pub decoder: &'a Decoder<B>,
    pub adapters: &'a ActiveAdapters<B>,
    /// The labels that constrained targets are scored against.
    pub labels: Option<&'a ChoiceTrie>,
    pub teacher: Option<&'a Teacher<B>>,
    pub gradient_checkpointing: bool,
}

impl<B: TransformerOps> TrainedModel<'_, B> {
    /// Refuses sequences that the model cannot read. An objective may have made them from any token ids.
    pub fn check_sequences(&self, sequences: &[Sequence]) -> Result<()> {
        let ModelConfig { vocab_size, max_position_embeddings, .. } = self.decoder.config;
        for sequence in sequences {
            let unknown_token = sequence.tokens().iter().find(|&&token| token as usize >= vocab_size);
            let problem = if let Some(token) = unknown_token {
                format!("a sequence has the token id {token}, and the model has only {vocab_size} tokens")
            } else if sequence.input_tokens().len() > max_position_embeddings {
                format!("a sequence is longer than the model's context of {max_position_embeddings} tokens")
            } else {
                continue;
            };
            return Err(Error::input("the objective's `batch`", problem, "leave that sequence out, or correct it"));
        }
        Ok(())
    }
}

/// The decoder's forward pass over one micro-batch, up to the final hidden states.
///
/// Those states are a leaf of a graph of their own, which the loss is built on. Burn cannot start a backward pass
/// within another, so `loss.backward()` stops at that leaf, and the decoder's layers then follow one at a time.
pub struct MicroBatchForward<'a, B: TransformerOps> {
    model: &'a TrainedModel<'a, B>,
    batch: Batch,
    /// The rows of `batch` whose hidden states were kept.
    output_rows: Vec<u32>,
    decoder_forward: TrainForward<'a, B>,
    /// `[output_rows, hidden_size]`.
    hidden: Tensor<Autodiff<B>, 2>,
    /// The base model's hidden states, once something has asked for them.
    reference_hidden: OnceCell<Tensor<B, 2>>,
    /// The teacher's hidden states for the same output rows, if there is a teacher.
    pub teacher_hidden: Option<Tensor<B, 2>>,
}

impl<'a, B: TransformerOps> MicroBatchForward<'a, B> {
    pub fn run(model: &'a TrainedModel<'a, B>, batch: Batch, output_rows: Vec<u32>) -> Self {
        let decoder_forward =
            model.decoder.forward_train(&batch, &output_rows, model.adapters, model.gradient_checkpointing);
        let hidden = Tensor::from_inner(decoder_forward.hidden.clone()).require_grad();
        Self {
            model,
            batch,
            output_rows,
            decoder_forward,
            hidden,
            reference_hidden: OnceCell::new(),
            teacher_hidden: None,
        }
    }

    /// Returns the logits of the labels' tokens at the first `num_rows` output rows, in row-major order on the host.
    pub fn label_logits(&self, num_rows: usize) -> Vec<f32> {
        let hidden = self.decoder_forward.hidden.clone().narrow(0, 0, num_rows);
        to_host(self.lm_head(true, self.model.adapters).logits(hidden))
    }

    /// Adds the gradient of `loss` to the adapter's accumulators. Returns the router's load-balancing loss, whose
    /// gradient is added with it.
    pub fn backward(self, loss: Tensor<Autodiff<B>, 1>) -> f64 {
        // A loss need not depend on the model, but Burn needs something to differentiate.
        let anchor = Tensor::zeros([1], &loss.device()).require_grad();
        let mut grads = (loss + anchor).backward();
        let grad_hidden =
            self.hidden.grad_remove(&mut grads).unwrap_or_else(|| self.decoder_forward.hidden.zeros_like());
        drop(grads);
        self.decoder_forward.backward(grad_hidden)
    }

    fn lm_head(&self, is_constrained: bool, adapters: &ActiveAdapters<B>) -> LmHead<B> {
        self.model.decoder.lm_head(self.lm_head_tokens(is_constrained), adapters)
    }

    /// Returns the tokens that an LM head needs rows for, or `None` if it needs all.
    fn lm_head_tokens(&self, is_constrained: bool) -> Option<&[u32]> {
        self.model.labels.map(ChoiceTrie::tokens).filter(|_| is_constrained)
    }

    /// Returns what gives the distributions of another model at `targets`, or `None` if the run has no such model.
    fn reference(&self, targets: &[Target], model: KlReference, direction: KlDirection) -> Option<Reference<B>> {
        let is_constrained = targets[0].is_constrained();
        Some(match model {
            KlReference::BaseModel => Reference {
                hidden: self.reference_hidden(targets),
                lm_head: self.lm_head(is_constrained, &ActiveAdapters::default()),
                direction,
            },
            KlReference::Teacher => Reference {
                hidden: rows_of(self.teacher_hidden.clone()?, targets),
                lm_head: self.model.teacher?.lm_head(self.lm_head_tokens(is_constrained)),
                direction,
            },
        })
    }

    fn chunked_lm_head(&self, targets: &[Target], adapters: &ActiveAdapters<B>) -> ChunkedLmHead<B> {
        let is_constrained = targets[0].is_constrained();
        let lm_head = self.lm_head(is_constrained, adapters);
        let chunk_rows = self.model.decoder.loss_chunk_tokens();
        lm_head_for_targets(lm_head, targets.iter().map(|target| target.scored_as), is_constrained, chunk_rows)
    }

    fn reference_hidden(&self, targets: &[Target]) -> Tensor<B, 2> {
        let forward = || self.model.decoder.forward(&self.batch, &self.output_rows, &ActiveAdapters::default());
        rows_of(self.reference_hidden.get_or_init(forward).clone(), targets)
    }
}

/// Returns the row of `hidden` that predicts each target.
fn rows_of<B: burn::tensor::backend::Backend>(hidden: Tensor<B, 2>, targets: &[Target]) -> Tensor<B, 2> {
    let [num_rows, _] = hidden.dims();
    let rows: Vec<u32> = targets.iter().map(|target| target.row).collect();
    if rows.iter().copied().eq(0..num_rows as u32) {
        return hidden;
    }
    let indices = index_tensor(&rows, &hidden.device());
    hidden.select(0, indices)
}

impl<B: TransformerOps> PolicyForward<Autodiff<B>> for MicroBatchForward<'_, B> {
    fn device(&self) -> B::Device {
        self.model.decoder.device.clone()
    }

    fn hidden_states(&self, targets: &[Target]) -> Tensor<Autodiff<B>, 2> {
        rows_of(self.hidden.clone(), targets)
    }

    fn token_stats(&self, targets: &[Target], options: TokenStatsOptions) -> TokenStats<Autodiff<B>> {
        let mut lm_head = self.chunked_lm_head(targets, self.model.adapters);
        lm_head.temperature = options.temperature;
        lm_head.with_entropy = options.entropy;
        lm_head.reference = options.kl.and_then(|direction| self.reference(targets, options.kl_reference, direction));
        lm_head.token_stats(self.hidden_states(targets))
    }

    fn reference_log_probs(&self, targets: &[Target]) -> Tensor<Autodiff<B>, 1> {
        let lm_head = self.chunked_lm_head(targets, &ActiveAdapters::default());
        Tensor::from_inner(lm_head.log_probs(&self.reference_hidden(targets)))
    }

    fn classification_logits(&self, targets: &[Target], texts: &[&[u32]]) -> Tensor<Autodiff<B>, 2> {
        let head = self.model.adapters.trained_head.as_ref().expect("only a run with a head has this objective");
        head.forward(self.hidden_states(targets), texts)
    }

    fn value_heads(&self, targets: &[Target]) -> Option<ValueHeadOutput<Autodiff<B>>> {
        let heads = self.model.adapters.value_heads.as_ref()?;
        let actions: Vec<u32> = targets.iter().map(|target| target.token).collect();
        Some(heads.forward(self.hidden_states(targets), &actions, self.model.decoder.loss_chunk_tokens()))
    }
}
