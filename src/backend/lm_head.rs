//! Token log-probabilities, the KL divergence and the entropy from hidden states, without ever holding all the logits.
//!
//! The logits of a batch are `[num_tokens, vocab_size]`, which is more than all its other activations. So they are made
//! a chunk of rows at a time, reduced to a few numbers for each row, and dropped.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use serde::{Deserialize, Serialize};

use super::{MaybeAutodiff, Param, TokenLogProbs, TransformerOps, contiguous, from_host, to_host};

/// Added to a forbidden logit. It is finite so that two forbidden log-probabilities differ by 0 and not by NaN.
const FORBIDDEN: f32 = -1e30;

/// Which way the KL divergence between the tuned model (the policy) and the base model is taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KlDirection {
    /// KL(policy ‖ base), as in the Transformer² paper.
    #[default]
    PolicyBase,
    /// KL(base ‖ policy), as in that paper's code.
    BasePolicy,
}

/// The output layer, which takes final hidden states to logits.
#[derive(Clone)]
pub struct LmHead<B: TransformerOps> {
    /// `[vocab_size, hidden_size]`.
    pub weight: Param<B, B::Weight>,
    /// Gemma 2's `final_logit_softcapping`.
    pub softcap: Option<f32>,
}

impl<B: TransformerOps> LmHead<B> {
    /// Maps `[rows, hidden_size]` to `[rows, vocab_size]`.
    pub fn logits(&self, hidden: Tensor<B, 2>) -> Tensor<B, 2> {
        let logits = self.weight.linear(hidden);
        match self.softcap {
            Some(cap) => B::softcap(logits, cap),
            None => logits,
        }
    }
}

/// An output layer together with the target of each row of hidden states.
pub struct ChunkedLmHead<B: TransformerOps> {
    /// `[vocab_size, hidden_size]`.
    pub weight: Param<B, B::Weight>,
    /// `[1, vocab_size]`.
    pub bias: Option<Param<B>>,
    /// Caps the logits, as in [`LmHead`].
    pub softcap: Option<f32>,
    pub temperature: f32,
    /// For each row, the column of the logits that is scored.
    pub targets: Vec<u32>,
    /// For each row, the columns that the softmax covers. `None` allows all.
    pub allowed: Option<Vec<Arc<[u32]>>>,
    /// Set to have the KL divergence computed.
    pub reference: Option<Reference<B>>,
    pub with_entropy: bool,
    /// The rows whose logits exist at one time.
    pub chunk_rows: usize,
}

/// What gives another model's distributions for the same rows: the base model's, or a teacher's.
pub struct Reference<B: TransformerOps> {
    /// `[num_tokens, hidden_size]`.
    pub hidden: Tensor<B, 2>,
    pub lm_head: LmHead<B>,
    pub direction: KlDirection,
}

/// The score of one target on the host.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TokenScore {
    pub log_prob: f32,
    /// Whether greedy decoding would have chosen the target.
    pub is_argmax: bool,
}

/// What a model's distribution says of each target token. Every tensor is `[num_targets]`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TokenStats<B: Backend> {
    /// The natural logarithm of the target's probability.
    pub log_probs: Tensor<B, 1>,
    /// 1 where greedy decoding would have chosen the target, and 0 elsewhere. It has no gradient.
    pub is_argmax: Tensor<B, 1>,
    /// The exact KL divergence between the policy and the base model or the teacher, if it was asked for.
    pub kl: Option<Tensor<B, 1>>,
    /// The entropy of the policy, if it was asked for.
    pub entropy: Option<Tensor<B, 1>>,
}

/// An operation of Burn's graph has one output, so the statistics are the columns of one tensor.
mod column {
    pub const LOG_PROB: usize = 0;
    pub const IS_ARGMAX: usize = 1;
    pub const KL: usize = 2;
    pub const ENTROPY: usize = 3;
}

/// A statistic of some rows, `[rows, 1]`, with its gradient with respect to their logits, `[rows, vocab_size]`.
struct Statistic<B: Backend> {
    value: Tensor<B, 2>,
    grad_logits: Tensor<B, 2>,
}

struct ChunkStats<B: Backend> {
    target: TokenLogProbs<B>,
    kl: Option<Statistic<B>>,
    entropy: Option<Statistic<B>>,
}

impl<B: Backend> ChunkStats<B> {
    /// Returns the values in the order of [`column`], with zeros for what was not computed.
    fn columns(&self) -> Tensor<B, 2> {
        let value_or_zeros = |statistic: &Option<Statistic<B>>| match statistic {
            Some(statistic) => statistic.value.clone(),
            None => self.target.log_prob.zeros_like(),
        };
        let TokenLogProbs { log_prob, is_argmax, .. } = &self.target;
        Tensor::cat(
            vec![log_prob.clone(), is_argmax.clone(), value_or_zeros(&self.kl), value_or_zeros(&self.entropy)],
            1,
        )
    }
}

impl<B: TransformerOps> ChunkedLmHead<B> {
    /// Scores `targets` over the whole vocabulary, at temperature 1.
    pub fn new(weight: Param<B, B::Weight>, targets: Vec<u32>, chunk_rows: usize) -> Self {
        Self {
            weight,
            bias: None,
            softcap: None,
            temperature: 1.0,
            targets,
            allowed: None,
            reference: None,
            with_entropy: false,
            chunk_rows,
        }
    }

    /// Scores the targets without gradients, and reads the scores back.
    pub fn score(&self, hidden: &Tensor<B, 2>) -> Vec<TokenScore> {
        let mut chunks = Vec::new();
        for rows in self.chunks() {
            let TokenLogProbs { log_prob, is_argmax, .. } = self.chunk_stats(hidden, &rows).target;
            chunks.push(Tensor::cat(vec![log_prob, is_argmax], 1));
        }
        let score =
            |row: &[f32]| TokenScore { log_prob: row[column::LOG_PROB], is_argmax: row[column::IS_ARGMAX] > 0.0 };
        to_host(Tensor::cat(chunks, 0)).chunks(2).map(score).collect()
    }

    /// Returns the targets' log-probabilities, `[num_targets]`, on the device and without gradients.
    pub fn log_probs(&self, hidden: &Tensor<B, 2>) -> Tensor<B, 1> {
        let chunks = self.chunks().map(|rows| self.chunk_stats(hidden, &rows).target.log_prob).collect();
        Tensor::cat(chunks, 0).reshape([self.targets.len()])
    }

    /// Returns the KL divergence from the reference for each row, without gradients. It is empty if there is no reference.
    pub fn kl_divergences(&self, hidden: &Tensor<B, 2>) -> Vec<f32> {
        let chunks = self.chunks().filter_map(|rows| self.chunk_stats(hidden, &rows).kl);
        chunks.flat_map(|kl| to_host(kl.value)).collect()
    }

    /// Computes the statistics as tensors that any loss can be built from and differentiated through.
    pub fn token_stats(self, hidden: Tensor<Autodiff<B>, 2>) -> TokenStats<Autodiff<B>> {
        let num_targets = self.targets.len();
        let with_kl = self.reference.is_some();
        let with_entropy = self.with_entropy;
        let is_trained = self.weight.grad.is_some() || self.bias.as_ref().is_some_and(|bias| bias.grad.is_some());
        let stats = if is_trained || with_kl || with_entropy {
            self.forward_recomputing_logits(hidden)
        } else {
            self.forward_saving_jacobian(hidden)
        };
        let column = |index: usize| stats.clone().narrow(1, index, 1).reshape([num_targets]);
        TokenStats {
            log_probs: column(column::LOG_PROB),
            is_argmax: column(column::IS_ARGMAX).detach(),
            kl: with_kl.then(|| column(column::KL)),
            entropy: with_entropy.then(|| column(column::ENTROPY)),
        }
    }

    /// The fast path, for log-probabilities under a frozen head. It saves each row's ∂ log p / ∂ hidden, so the
    /// backward pass only scales those rows, and no logit is computed twice.
    fn forward_saving_jacobian(self, hidden: Tensor<Autodiff<B>, 2>) -> Tensor<Autodiff<B>, 2> {
        <Autodiff<B> as MaybeAutodiff<B>>::custom_op([hidden], |[hidden]| {
            let mut outputs = Vec::new();
            let mut jacobians = Vec::new();
            for rows in self.chunks() {
                let stats = self.chunk_stats(&hidden, &rows);
                outputs.push(stats.columns());
                jacobians.push(B::linear_backward_input(stats.target.grad_logits, &self.weight.value));
            }
            let jacobian = Tensor::cat(jacobians, 0); // [num_targets, hidden_size]
            let temperature = self.temperature;
            let backward = move |grad: Tensor<B, 2>| [jacobian * (grad_column(&grad, column::LOG_PROB) / temperature)];
            (Tensor::cat(outputs, 0), backward)
        })
    }

    /// The general path. The backward pass computes each chunk's logits again.
    fn forward_recomputing_logits(self, hidden: Tensor<Autodiff<B>, 2>) -> Tensor<Autodiff<B>, 2> {
        <Autodiff<B> as MaybeAutodiff<B>>::custom_op([hidden], |[hidden]| {
            let outputs = self.chunks().map(|rows| self.chunk_stats(&hidden, &rows).columns()).collect();
            let backward = move |grad: Tensor<B, 2>| {
                let grad_hidden = self.chunks().map(|rows| self.chunk_backward(&hidden, &grad, rows)).collect();
                [Tensor::cat(grad_hidden, 0)]
            };
            (Tensor::cat(outputs, 0), backward)
        })
    }

    /// Adds to the gradients of the weight and the bias, and returns the gradient of these rows of `hidden`.
    fn chunk_backward(&self, hidden: &Tensor<B, 2>, grad: &Tensor<B, 2>, rows: Range<usize>) -> Tensor<B, 2> {
        let ChunkStats { target, kl, entropy } = self.chunk_stats(hidden, &rows);
        let grad = grad.clone().slice([rows.clone()]);

        // The gradient of the logits is `grad_logits ⊙ row_scale`. The scale is kept apart where it can be, since it is
        // cheaper to apply to something narrower than the logits.
        let mut grad_logits = target.grad_logits;
        let mut row_scale = grad_column(&grad, column::LOG_PROB);
        if kl.is_some() || entropy.is_some() {
            grad_logits = grad_logits * row_scale.clone();
            row_scale = row_scale.ones_like();
        }
        if let Some(kl) = kl {
            grad_logits = grad_logits + kl.grad_logits * grad_column(&grad, column::KL);
        }
        if let Some(entropy) = entropy {
            grad_logits = grad_logits + entropy.grad_logits * grad_column(&grad, column::ENTROPY);
        }
        let row_scale = row_scale / self.temperature;

        if let Some(accumulator) = &self.weight.grad {
            let scaled_hidden = hidden.clone().slice([rows]) * row_scale.clone();
            accumulator.add_with(|sum| B::addmm_transposed(sum, grad_logits.clone(), scaled_hidden));
        }
        if let Some(accumulator) = self.bias.as_ref().and_then(|bias| bias.grad.as_ref()) {
            accumulator.add_with(|sum| B::addmm_transposed(sum, row_scale.clone(), grad_logits.clone()));
        }
        B::linear_backward_input(grad_logits, &self.weight.value) * row_scale
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<B> {
        let num_rows = self.targets.len();
        let chunk_rows = self.chunk_rows;
        (0..num_rows).step_by(chunk_rows).map(move |start| start..num_rows.min(start + chunk_rows))
    }

    /// Returns the logits of some rows, `[rows, vocab_size]`, before the temperature and the mask.
    fn logits(&self, hidden: &Tensor<B, 2>, rows: &Range<usize>) -> Tensor<B, 2> {
        let mut logits = self.weight.linear(hidden.clone().slice([rows.clone()]));
        if let Some(bias) = &self.bias {
            logits = B::add_bias(logits, bias.value.clone());
        }
        if let Some(cap) = self.softcap {
            logits = B::softcap(logits, cap);
        }
        logits
    }

    fn apply_temperature_and_mask(&self, mut logits: Tensor<B, 2>, rows: &Range<usize>) -> Tensor<B, 2> {
        if self.temperature != 1.0 {
            logits = logits / self.temperature;
        }
        let Some(allowed) = &self.allowed else { return logits };
        let [_, vocab_size] = logits.dims();
        let mut mask = vec![FORBIDDEN; rows.len() * vocab_size];
        for (mask_row, allowed_columns) in mask.chunks_mut(vocab_size).zip(&allowed[rows.clone()]) {
            for &column in allowed_columns.iter() {
                mask_row[column as usize] = 0.0;
            }
        }
        let mask = from_host(mask, vocab_size, &logits.device());
        logits + mask
    }

    fn chunk_stats(&self, hidden: &Tensor<B, 2>, rows: &Range<usize>) -> ChunkStats<B> {
        let logits = self.logits(hidden, rows);
        let softcap_slope = self.softcap.map(|cap| (logits.clone() / cap).square().neg() + 1.0);
        let logits = self.apply_temperature_and_mask(logits, rows);
        let mut kl = None;
        let mut entropy = None;
        if self.with_entropy || self.reference.is_some() {
            let log_probs = B::log_softmax_rows(logits.clone());
            let probs = B::exp(log_probs.clone());
            if self.with_entropy {
                entropy = Some(expectation(&probs, log_probs.clone().neg()));
            }
            if let Some(reference) = &self.reference {
                let reference_logits = reference.lm_head.logits(reference.hidden.clone().slice([rows.clone()]));
                let reference_log_probs = B::log_softmax_rows(self.apply_temperature_and_mask(reference_logits, rows));
                kl = Some(match reference.direction {
                    KlDirection::PolicyBase => expectation(&probs, log_probs - reference_log_probs),
                    KlDirection::BasePolicy => {
                        let reference_probs = B::exp(reference_log_probs.clone());
                        let value = (reference_probs.clone() * (reference_log_probs - log_probs)).sum_dim(1);
                        Statistic { value, grad_logits: probs - reference_probs }
                    }
                });
            }
        }
        let mut target = B::token_log_probs(logits, &self.targets[rows.clone()]);
        if let Some(slope) = softcap_slope {
            target.grad_logits = target.grad_logits * slope.clone();
            for statistic in kl.iter_mut().chain(&mut entropy) {
                statistic.grad_logits = statistic.grad_logits.clone() * slope.clone();
            }
        }
        ChunkStats { target, kl, entropy }
    }
}

/// Computes `Σ probs ⊙ values` for each row, with its gradient through `probs` alone. For the entropy and the KL
/// divergence that is the whole gradient, since the part through `values` sums to zero.
fn expectation<B: Backend>(probs: &Tensor<B, 2>, values: Tensor<B, 2>) -> Statistic<B> {
    let terms = probs.clone() * values;
    let mean = terms.clone().sum_dim(1);
    Statistic { value: mean.clone(), grad_logits: terms - probs.clone() * mean }
}

/// Returns one [`column`] of the statistics' gradient, as `[rows, 1]`.
fn grad_column<B: Backend>(grad: &Tensor<B, 2>, index: usize) -> Tensor<B, 2> {
    contiguous(grad.clone().narrow(1, index, 1))
}
