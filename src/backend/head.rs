//! Token log-probabilities, the KL divergence and the entropy from hidden states, without ever holding all the logits.

use std::ops::Range;

use burn_tensor::{IndexingUpdateOp, Tensor};
use serde::{Deserialize, Serialize};

use super::{Kernels, Rows, Tape, from_host, indices};

/// Rows whose logits exist at one time. The backward pass computes them again.
pub const CHUNK: usize = 96;

/// Added to a forbidden logit. It is finite so that two forbidden log-probabilities differ by 0 and not by NaN.
const FORBIDDEN: f32 = -1e30;

/// Which way the divergence between the tuned and the base model is taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KlDirection {
    /// KL(policy ‖ base), as in the Transformer² paper.
    #[default]
    PolicyBase,
    /// KL(base ‖ policy), as in that paper's code.
    BasePolicy,
}

/// For each row of hidden states, a distribution over the rows of `weight` and the outcome that was taken.
pub struct Outcomes<B: Kernels> {
    pub weight: B::Weight,
    pub temperature: f32,
    pub taken: Vec<u32>,
    /// The outcomes that each row could have taken; all of them if `None`.
    pub allowed: Option<Vec<Vec<u32>>>,
    /// The base model's hidden states, when the divergence is wanted.
    pub base: Option<(Rows<B>, KlDirection)>,
    pub with_entropy: bool,
}

/// The width of what [`score`] returns.
pub const SCORES: usize = 3;

/// For each row: the log-probability of its outcome, its divergence and its entropy. What is not wanted is 0.
pub fn score<B: Kernels, T: Tape<B>>(hidden: Rows<T>, outcomes: Outcomes<B>) -> Rows<T> {
    T::record([hidden], |[hidden]| {
        let scores = outcomes.by_chunks(|rows| outcomes.forward(&hidden, rows));
        (scores, move |grad| [outcomes.by_chunks(|rows| outcomes.backward(&hidden, &grad, rows))])
    })
}

impl<B: Kernels> Outcomes<B> {
    fn by_chunks(&self, compute: impl Fn(Range<usize>) -> Rows<B>) -> Rows<B> {
        let rows = self.taken.len();
        Tensor::cat((0..rows).step_by(CHUNK).map(|start| compute(start..rows.min(start + CHUNK))).collect(), 0)
    }

    fn log_probs(&self, hidden: &Rows<B>, rows: &Range<usize>) -> Rows<B> {
        let mut logits = B::project(hidden.clone().slice([rows.clone()]), &self.weight);
        if self.temperature != 1.0 {
            logits = logits / self.temperature;
        }
        if let Some(allowed) = &self.allowed {
            let width = logits.dims()[1];
            let mut mask = vec![FORBIDDEN; rows.len() * width];
            for (mask, allowed) in mask.chunks_mut(width).zip(&allowed[rows.clone()]) {
                allowed.iter().for_each(|&outcome| mask[outcome as usize] = 0.0);
            }
            logits = logits + from_host(mask, width, &hidden.device());
        }
        B::log_probs(logits)
    }

    fn forward(&self, hidden: &Rows<B>, rows: Range<usize>) -> Rows<B> {
        let policy = self.log_probs(hidden, &rows);
        let taken = indices(&self.taken[rows.clone()], &hidden.device()).unsqueeze_dim(1);
        let log_prob = policy.clone().gather(1, taken);
        let entropy = if self.with_entropy {
            (B::exp(policy.clone()) * policy.clone()).sum_dim(1).neg()
        } else {
            log_prob.zeros_like()
        };
        let divergence = match &self.base {
            None => log_prob.zeros_like(),
            Some((base, direction)) => {
                let base = self.log_probs(base, &rows);
                let (p, q) = match direction {
                    KlDirection::PolicyBase => (policy, base),
                    KlDirection::BasePolicy => (base, policy),
                };
                (B::exp(p.clone()) * (p - q)).sum_dim(1)
            }
        };
        Tensor::cat(vec![log_prob, divergence, entropy], 1)
    }

    fn backward(&self, hidden: &Rows<B>, grad: &Rows<B>, rows: Range<usize>) -> Rows<B> {
        let [of_log_prob, of_divergence, of_entropy] =
            [0..1, 1..2, 2..3].map(|column| grad.clone().slice([rows.clone(), column]));
        let policy = self.log_probs(hidden, &rows);
        let probs = B::exp(policy.clone());
        let taken = indices(&self.taken[rows.clone()], &hidden.device()).unsqueeze_dim(1);
        let mut of_logits =
            (probs.clone() * of_log_prob.clone().neg()).scatter(1, taken, of_log_prob, IndexingUpdateOp::Add);
        // The gradient of `Σ p ⊙ values` through `p` alone.
        let slope_of_mean = |values: Rows<B>| {
            let terms = probs.clone() * values;
            terms.clone() - probs.clone() * terms.sum_dim(1)
        };
        if self.with_entropy {
            of_logits = of_logits - slope_of_mean(policy.clone()) * of_entropy;
        }
        if let Some((base, direction)) = &self.base {
            let base = self.log_probs(base, &rows);
            let slope = match direction {
                KlDirection::PolicyBase => slope_of_mean(policy - base),
                KlDirection::BasePolicy => probs - B::exp(base),
            };
            of_logits = of_logits + slope * of_divergence;
        }
        B::project_transposed(of_logits, &self.weight) / self.temperature
    }
}
