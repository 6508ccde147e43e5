//! The model that a run distils from.

use burn::tensor::Tensor;

use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::backend::lm_head::{ChunkedLmHead, KlDirection, LmHead, Reference};
use crate::data::Sample;
use crate::generate::SCORE_BATCH_TOKENS;
use crate::model::{Batch, Decoder, PackedBatch};
use crate::util::error::Result;
use crate::util::monitor::{Monitor, check_stop};

/// A frozen model, with any adapter of its own, that reads the same tokens as the student.
pub struct Teacher<B: TransformerOps> {
    pub decoder: Decoder<B>,
    pub adapters: ActiveAdapters<B>,
    /// A hash of its weights and of its adapter.
    pub digest: String,
}

/// The place of one token among several sequences.
#[derive(Debug, Clone, Copy)]
pub struct TokenPlace {
    pub sequence: usize,
    pub position: usize,
}

impl<B: TransformerOps> Teacher<B> {
    /// Returns its LM head. If `tokens` are given, that has only their rows.
    pub fn lm_head(&self, tokens: Option<&[u32]>) -> LmHead<B> {
        self.decoder.lm_head(tokens, &self.adapters)
    }

    /// Returns the final hidden states that predict the `targets` among the tokens of `inputs`, `[targets, hidden_size]`.
    pub fn hidden_states(&self, inputs: &[&[u32]], targets: &[TokenPlace]) -> Tensor<B, 2> {
        hidden_states(&self.decoder, &self.adapters, inputs, targets)
    }

    /// Returns for each sample the mean over its trained tokens of the KL divergence between the student and the teacher.
    /// Each sample must have such a token. The data-parallel ranks divide the samples among them.
    pub fn mean_kl_divergences(
        &self,
        student: &Decoder<B>,
        adapters: &ActiveAdapters<B>,
        samples: &[Sample],
        direction: KlDirection,
        monitor: &dyn Monitor,
    ) -> Result<Vec<f64>> {
        student.map_data_parallel(adapters, samples, |shard| {
            let longest = shard.iter().map(Sample::len).max().unwrap_or(1);
            let mut means = Vec::with_capacity(shard.len());
            for batch in shard.chunks((SCORE_BATCH_TOKENS / longest).max(1)) {
                check_stop(monitor)?;
                let inputs: Vec<&[u32]> = batch.iter().map(Sample::input_tokens).collect();
                let mut targets = Vec::new();
                for (sequence, sample) in batch.iter().enumerate() {
                    targets.extend(sample.target_positions().map(|position| TokenPlace { sequence, position }));
                }
                let tokens = targets.iter().map(|target| batch[target.sequence].tokens[target.position]).collect();
                let hidden = self.hidden_states(&inputs, &targets);
                let LmHead { weight, softcap } = student.lm_head(None, adapters);
                let lm_head = ChunkedLmHead {
                    softcap,
                    reference: Some(Reference { hidden, lm_head: self.lm_head(None), direction }),
                    ..ChunkedLmHead::new(weight, tokens, student.loss_chunk_tokens())
                };
                let mut divergences =
                    lm_head.kl_divergences(&hidden_states(student, adapters, &inputs, &targets)).into_iter();
                for sample in batch {
                    let num_targets = sample.target_positions().count();
                    means.push(divergences.by_ref().take(num_targets).map(f64::from).sum::<f64>() / num_targets as f64);
                }
            }
            Ok(means)
        })
    }
}

/// Runs `decoder` over all `inputs` in one pass. The batch is its own, since models differ in how they share prefixes.
fn hidden_states<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    inputs: &[&[u32]],
    targets: &[TokenPlace],
) -> Tensor<B, 2> {
    let PackedBatch { batch, rows } =
        Batch::with_shared_prefixes(decoder.config.cache_spec(), inputs.iter().copied(), usize::MAX);
    let output_rows: Vec<u32> = targets.iter().map(|target| rows[target.sequence][target.position - 1]).collect();
    decoder.forward(&batch, &output_rows, adapters)
}
