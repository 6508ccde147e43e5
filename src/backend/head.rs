//! Token log-probabilities, the KL divergence and the entropy from hidden states, without ever holding all the logits.

use std::ops::Range;

use burn_tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::{Kernels, Part, Rows, from_host, to_host};

/// Rows whose logits exist at one time.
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
    pub weight: Part<B, B::Weight>,
    /// A single row that is added to the logits.
    pub bias: Option<Part<B>>,
    pub temperature: f32,
    pub taken: Vec<u32>,
    /// The outcomes that each row could have taken; all of them if `None`.
    pub allowed: Option<Vec<Vec<u32>>>,
    /// When the divergence is wanted.
    pub base: Option<Base<B>>,
    pub with_entropy: bool,
}

/// The same distributions under the untouched model.
pub struct Base<B: Kernels> {
    pub hidden: Rows<B>,
    pub weight: Part<B, B::Weight>,
    pub direction: KlDirection,
}

/// What is known of one row. What was not wanted is 0.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Scores {
    pub log_prob: f32,
    /// Whether greedy decoding would have taken it.
    pub is_likeliest: bool,
    pub divergence: f32,
    pub entropy: f32,
}

/// The loss `Σ (log_probs[row] · log-probability + divergence · KL + entropy · H)`.
pub struct Loss<'a> {
    pub log_probs: &'a [f32],
    pub divergence: f32,
    pub entropy: f32,
}

/// The scores of some rows, each with its gradient by the logits.
struct Chunk<B: Kernels> {
    log_prob: [Rows<B>; 2],
    divergence: Option<[Rows<B>; 2]>,
    entropy: Option<[Rows<B>; 2]>,
}

impl<B: Kernels> Outcomes<B> {
    /// Among all outcomes, at temperature 1, and with nothing but their log-probabilities.
    pub fn new(weight: Part<B, B::Weight>, taken: Vec<u32>) -> Self {
        Self { weight, bias: None, temperature: 1.0, taken, allowed: None, base: None, with_entropy: false }
    }

    pub fn score(&self, hidden: &Rows<B>) -> Vec<Scores> {
        self.chunks().flat_map(|rows| self.chunk(hidden, &rows).scores()).collect()
    }

    /// Also the gradient of `loss` by `hidden`. Since the loss is known beforehand, no logit is computed twice.
    pub fn differentiate(&self, hidden: &Rows<B>, loss: &Loss) -> (Vec<Scores>, Rows<B>) {
        let (mut scores, mut of_hidden, device) = (Vec::new(), Vec::new(), hidden.device());
        for rows in self.chunks() {
            let chunk = self.chunk(hidden, &rows);
            scores.extend(chunk.scores());
            let Chunk { log_prob: [_, mut of_logits], divergence, entropy } = chunk;
            // Where they can, the factors multiply something narrower than the logits.
            let mut factors = from_host::<B>(loss.log_probs[rows.clone()].to_vec(), 1, &device);
            if divergence.is_some() || entropy.is_some() {
                let terms = [(divergence, loss.divergence), (entropy, loss.entropy)];
                let terms = terms.into_iter().filter_map(|(term, weight)| term.map(|[_, slope]| slope * weight));
                of_logits = terms.fold(of_logits * factors.clone(), |sum, term| sum + term);
                factors = factors.ones_like();
            }
            let factors = factors / self.temperature;
            if let Some(gradient) = &self.weight.gradient {
                let scaled = hidden.clone().slice([rows]) * factors.clone();
                gradient.add_with(|sum| B::add_outer(sum, of_logits.clone(), scaled));
            }
            if let Some(gradient) = self.bias.as_ref().and_then(|bias| bias.gradient.as_ref()) {
                gradient.add_with(|sum| B::add_outer(sum, factors.clone(), of_logits.clone()));
            }
            of_hidden.push(B::project_transposed(of_logits, &self.weight.value) * factors);
        }
        (scores, Tensor::cat(of_hidden, 0))
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let rows = self.taken.len();
        (0..rows).step_by(CHUNK).map(move |start| start..rows.min(start + CHUNK))
    }

    fn logits(&self, hidden: &Rows<B>, weight: &Part<B, B::Weight>, rows: &Range<usize>) -> Rows<B> {
        let mut logits = weight.project(hidden.clone().slice([rows.clone()]));
        if let Some(bias) = &self.bias {
            logits = B::shift(logits, bias.value.clone());
        }
        if self.temperature != 1.0 {
            logits = logits / self.temperature;
        }
        let Some(allowed) = &self.allowed else { return logits };
        let width = logits.dims()[1];
        let mut mask = vec![FORBIDDEN; rows.len() * width];
        for (mask, allowed) in mask.chunks_mut(width).zip(&allowed[rows.clone()]) {
            allowed.iter().for_each(|&outcome| mask[outcome as usize] = 0.0);
        }
        logits + from_host(mask, width, &hidden.device())
    }

    fn chunk(&self, hidden: &Rows<B>, rows: &Range<usize>) -> Chunk<B> {
        let logits = self.logits(hidden, &self.weight, rows);
        let (mut divergence, mut entropy) = (None, None);
        if self.with_entropy || self.base.is_some() {
            let policy = B::log_probs(logits.clone());
            let probs = B::exp(policy.clone());
            // `Σ p ⊙ values`, and its gradient through `p` alone.
            let mean = |values: Rows<B>| {
                let terms = probs.clone() * values;
                let mean = terms.clone().sum_dim(1);
                [mean.clone(), terms - probs.clone() * mean]
            };
            entropy = self.with_entropy.then(|| mean(policy.clone().neg()));
            divergence = self.base.as_ref().map(|Base { hidden, weight, direction }| {
                let base = B::log_probs(self.logits(hidden, weight, rows));
                match direction {
                    KlDirection::PolicyBase => mean(policy - base),
                    KlDirection::BasePolicy => {
                        let base_probs = B::exp(base.clone());
                        [(base_probs.clone() * (base - policy)).sum_dim(1), probs.clone() - base_probs]
                    }
                }
            });
        }
        Chunk { log_prob: B::log_prob_of(logits, &self.taken[rows.clone()]), divergence, entropy }
    }
}

impl<B: Kernels> Chunk<B> {
    fn scores(&self) -> Vec<Scores> {
        let [divergence, entropy] = [&self.divergence, &self.entropy]
            .map(|term| term.as_ref().map_or_else(Vec::new, |[values, _]| to_host(values.clone())));
        let picked = to_host(self.log_prob[0].clone());
        let scores = picked.chunks(2).enumerate().map(|(row, pair)| Scores {
            log_prob: pair[0],
            is_likeliest: pair[1] > 0.0,
            divergence: divergence.get(row).copied().unwrap_or(0.0),
            entropy: entropy.get(row).copied().unwrap_or(0.0),
        });
        scores.collect()
    }
}
