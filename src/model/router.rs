//! Top-k routing: how a router's logits choose experts, its backward pass, and the load-balancing loss.
//!
//! All of it runs on the host, on row-major slices. No tensor is touched here.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use crate::backend::ExpertChoice;

/// How a sparse layer chooses experts and weights them.
#[derive(Debug, Clone, Copy)]
pub struct RouterConfig {
    pub num_experts: usize,
    /// The number of experts that each token goes to.
    pub top_k: usize,
    /// Whether the chosen experts' probabilities are scaled to a sum of 1.
    pub norm_topk_prob: bool,
    /// Multiplies the weights of the chosen experts.
    pub routed_scaling_factor: f32,
    /// The experts form this many equal groups.
    pub n_group: usize,
    /// A token may go only to experts of this many groups: those with the largest logits.
    pub topk_group: usize,
}

/// Where a router sends the rows of a batch.
#[derive(Clone)]
pub struct RouterOutput {
    config: RouterConfig,
    /// The softmax of the logits, `[rows, num_experts]`.
    probs: Vec<f32>,
    /// The experts of each row, best first: `[rows, top_k]`.
    pub choices: Vec<ExpertChoice>,
}

impl RouterConfig {
    /// Routes the rows whose logits are `[rows, num_experts]`.
    pub fn route(self, mut logits: Vec<f32>) -> RouterOutput {
        let mut choices = Vec::new();
        for row in logits.chunks_mut(self.num_experts) {
            let experts = self.choose_experts(row);
            softmax_in_place(row);
            let denominator = if self.norm_topk_prob { experts.iter().map(|&expert| row[expert]).sum() } else { 1.0 };
            for expert in experts {
                let weight = self.routed_scaling_factor * row[expert] / denominator;
                choices.push(ExpertChoice { expert: expert as u32, weight });
            }
        }
        RouterOutput { config: self, probs: logits, choices }
    }

    /// Returns the experts for one token with these `logits`, best first.
    fn choose_experts(&self, logits: &[f32]) -> Vec<usize> {
        let group_size = self.num_experts / self.n_group;
        let group_scores: Vec<f32> = logits.chunks(group_size).map(max).collect();
        let groups = top_k(0..self.n_group, &group_scores, self.topk_group);
        let candidates = groups.into_iter().flat_map(|group| group * group_size..(group + 1) * group_size);
        top_k(candidates, logits, self.top_k)
    }
}

/// Returns the `k` of `candidates` that have the largest `scores`, best first. Ties go to the lower index.
fn top_k(candidates: impl Iterator<Item = usize>, scores: &[f32], k: usize) -> Vec<usize> {
    let mut ranked: Vec<usize> = candidates.collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
    ranked.truncate(k);
    ranked
}

fn max(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn softmax_in_place(values: &mut [f32]) {
    let max = max(values);
    for value in values.iter_mut() {
        *value = (*value - max).exp();
    }
    let sum: f32 = values.iter().sum();
    for value in values {
        *value /= sum;
    }
}

impl RouterOutput {
    /// Takes the gradient of the experts' weights, `[rows, top_k]`, to that of the logits, `[rows, num_experts]`.
    pub fn backward(&self, grad_weights: &[f32]) -> Vec<f32> {
        let RouterConfig { num_experts, top_k, norm_topk_prob, routed_scaling_factor, .. } = self.config;
        let mut grad_logits = vec![0.0; self.probs.len()];
        for (row, grad_logits) in grad_logits.chunks_mut(num_experts).enumerate() {
            let probs = &self.probs[row * num_experts..][..num_experts];
            let choices = &self.choices[row * top_k..][..top_k];
            let grad_weights = &grad_weights[row * top_k..][..top_k];
            let dot: f32 = choices.iter().zip(grad_weights).map(|(choice, grad)| choice.weight * grad).sum();

            if norm_topk_prob {
                // The weights are a softmax over the chosen experts alone, so the others get no gradient.
                for (choice, grad) in choices.iter().zip(grad_weights) {
                    grad_logits[choice.expert as usize] += choice.weight * (grad - dot / routed_scaling_factor);
                }
            } else {
                for (grad_logit, prob) in grad_logits.iter_mut().zip(probs) {
                    *grad_logit = -prob * dot;
                }
                for (choice, grad) in choices.iter().zip(grad_weights) {
                    grad_logits[choice.expert as usize] += choice.weight * grad;
                }
            }
        }
        grad_logits
    }

    /// Returns `coef` times DeepSeek's load-balancing loss of the sequence in `rows`, and adds its gradient to
    /// `grad_logits`, which is `[all rows, num_experts]`.
    ///
    /// The loss is `Σ load · mean probability` over the experts. It is 1 when all share the tokens evenly.
    fn load_balancing_loss(&self, rows: Range<usize>, coef: f32, grad_logits: &mut [f32]) -> f64 {
        let RouterConfig { num_experts, top_k, .. } = self.config;
        let num_tokens = rows.len() as f32;
        // Each load carries `coef`, and the `1 / num_tokens` of the mean probability.
        let mut loads = vec![0.0; num_experts];
        for choice in &self.choices[rows.start * top_k..rows.end * top_k] {
            loads[choice.expert as usize] += coef * num_experts as f32 / (top_k as f32 * num_tokens * num_tokens);
        }

        let mut loss = 0.0;
        for row in rows {
            let probs = &self.probs[row * num_experts..][..num_experts];
            let grad_logits = &mut grad_logits[row * num_experts..][..num_experts];
            let row_loss: f32 = probs.iter().zip(&loads).map(|(prob, load)| prob * load).sum();
            for expert in 0..num_experts {
                grad_logits[expert] += probs[expert] * (loads[expert] - row_loss);
            }
            loss += f64::from(row_loss);
        }
        loss
    }
}

/// The auxiliary load-balancing loss of one batch, which the backward pass sums over sequences and sparse layers.
pub(super) struct AuxLoss {
    /// The rows of each sequence.
    sequences: Vec<Range<usize>>,
    /// Multiplies the loss of each sequence in each layer.
    coef: f32,
    total: Mutex<f64>,
}

impl AuxLoss {
    pub fn new(sequences: Vec<Range<usize>>, coef: f32) -> Self {
        Self { sequences, coef, total: Mutex::default() }
    }

    /// Adds the loss of one layer to the total, and its gradient to `grad_logits`.
    pub fn accumulate(&self, routing: &RouterOutput, grad_logits: &mut [f32]) {
        let mut layer_loss = 0.0;
        for rows in &self.sequences {
            layer_loss += routing.load_balancing_loss(rows.clone(), self.coef, grad_logits);
        }
        *self.total.lock().unwrap_or_else(PoisonError::into_inner) += layer_loss;
    }

    /// Returns the loss of the layers that the backward pass has reached so far.
    pub fn total(&self) -> f64 {
        *self.total.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::tests::{assert_close, noise};

    const NUM_ROWS: usize = 4;
    const NUM_EXPERTS: usize = 6;
    const NUM_LOGITS: usize = NUM_ROWS * NUM_EXPERTS;
    const ROUTER: RouterConfig = RouterConfig {
        num_experts: NUM_EXPERTS,
        top_k: 2,
        norm_topk_prob: false,
        routed_scaling_factor: 1.5,
        n_group: 1,
        topk_group: 1,
    };

    fn chosen_experts(router: RouterConfig) -> Vec<u32> {
        let routing = router.route(vec![0.0, 2.0, 3.0, 1.0, 2.0, 2.0]);
        routing.choices.iter().map(|choice| choice.expert).collect()
    }

    /// Returns twice the loss of a sequence of all rows but the first, and its gradient.
    fn loss_and_grad(logits: Vec<f32>) -> (f32, Vec<f32>) {
        let mut grad_logits = vec![0.0; NUM_LOGITS];
        let loss = ROUTER.route(logits).load_balancing_loss(1..NUM_ROWS, 2.0, &mut grad_logits);
        (loss as f32, grad_logits)
    }

    #[test]
    fn ties_go_to_the_lower_id() {
        assert_eq!(chosen_experts(ROUTER), [2, 1]);
    }

    #[test]
    fn only_experts_of_the_best_groups_are_chosen() {
        assert_eq!(chosen_experts(RouterConfig { n_group: 3, topk_group: 1, ..ROUTER }), [2, 3]);
    }

    #[test]
    fn the_load_balancing_loss_is_one_for_an_even_load() {
        // The rows prefer the three pairs of experts in turn.
        let is_preferred = |index: usize| index % NUM_EXPERTS / 2 == index / NUM_EXPERTS % 3;
        let (loss, _) = loss_and_grad((0..NUM_LOGITS).map(|index| f32::from(is_preferred(index))).collect());
        assert_close(&[loss], &[2.0], 1e-6, "an even load");
    }

    #[test]
    fn the_gradient_of_the_load_balancing_loss_matches_finite_differences() {
        let logits: Vec<f32> = noise(NUM_LOGITS, "logits").iter().map(|value| 3.0 * value).collect();
        let (_, grad) = loss_and_grad(logits.clone());
        let perturbed_loss = |index: usize, step: f32| {
            let mut logits = logits.clone();
            logits[index] += step;
            let (loss, _) = loss_and_grad(logits);
            loss
        };
        let numeric: Vec<f32> =
            (0..NUM_LOGITS).map(|index| (perturbed_loss(index, 5e-3) - perturbed_loss(index, -5e-3)) / 1e-2).collect();

        assert_eq!(grad[..NUM_EXPERTS], [0.0; NUM_EXPERTS], "the first row is not in the sequence");
        assert!(grad.iter().any(|grad| grad.abs() > 0.05));
        assert_close(&grad, &numeric, 2e-4, "the gradient of the logits");
    }
}
