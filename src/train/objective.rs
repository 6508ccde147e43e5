//! The weighted log-likelihood loss that REINFORCE and supervised tuning both follow.

use burn_tensor::Tensor;

use crate::adapter::Overlay;
use crate::backend::head::{Base, Loss, Outcomes};
use crate::backend::{Kernels, Part, Rows, to_host};
use crate::config::MethodSettings;
use crate::data::Sample;
use crate::distributed::Group;
use crate::error::Result;
use crate::generate::{Choices, Decision, decisions, outcomes};
use crate::model::{Batch, Decoder, Trace};
use crate::monitor::{Monitor, check_stop};

/// A prompt and its reply, as the tokens to read and the decisions that were taken on the way.
#[derive(Default)]
pub struct Episode {
    /// Up to the last decision or format target.
    tokens: Vec<u32>,
    decisions: Vec<Decision>,
    advantage: f64,
    /// The tokens that the [format loss](super::format_loss) covers, and its weight on each.
    format_targets: Vec<Decision>,
    format_weight: f64,
}

impl Episode {
    pub fn new(prompt: &[u32], reply: &[u32], advantage: f64, choices: Option<&Choices>) -> Self {
        Self::of_sample(&Sample::of_reply(prompt, reply), advantage, choices)
    }

    pub fn of_sample(sample: &Sample, advantage: f64, choices: Option<&Choices>) -> Self {
        let decisions = decisions(sample, choices);
        let tokens = sample.tokens[..decisions.last().map_or(0, |last| last.at)].to_vec();
        Self { tokens, decisions, advantage, ..Self::default() }
    }

    /// With the format loss on every trained token of `sample`, which is the episode's own if it has decisions.
    pub fn with_format_loss(self, sample: &Sample, weight: f64) -> Self {
        Self { tokens: sample.read().to_vec(), format_targets: decisions(sample, None), format_weight: weight, ..self }
    }

    pub fn decisions(&self) -> usize {
        self.decisions.len()
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

/// The rows at which `episodes` decide, given the row of each of their tokens.
fn deciding_rows(episodes: &[Episode], token_rows: &[Vec<u32>]) -> Vec<u32> {
    let mut rows = Vec::new();
    for (episode, token_rows) in episodes.iter().zip(token_rows) {
        rows.extend(episode.decisions.iter().map(|decision| token_rows[decision.at - 1]));
    }
    rows
}

/// The same for the rows that predict their format targets.
pub fn format_rows(episodes: &[Episode], token_rows: &[Vec<u32>]) -> Vec<u32> {
    let mut rows = Vec::new();
    for (episode, token_rows) in episodes.iter().zip(token_rows) {
        rows.extend(episode.format_targets.iter().map(|target| token_rows[target.at - 1]));
    }
    rows
}

/// `(1/count) Σ (-advantage · log-probability + kl · KL - entropy · H)` over all decisions, and the weighted format loss
/// over the same count. Its gradient is left in the overlay.
pub struct Objective<'a, B: Kernels> {
    pub decoder: &'a Decoder<B>,
    pub overlay: &'a Overlay<B>,
    pub method: &'a MethodSettings,
    /// All replies or trained tokens of the step, however they are divided into passes.
    pub count: usize,
    pub choices: Option<&'a Choices>,
    pub recompute: bool,
}

/// The loss, and sums over the decisions.
#[derive(Default)]
pub struct Totals {
    pub loss: f64,
    pub divergence: f64,
    pub entropy: f64,
    pub likeliest: usize,
    /// The term that keeps the experts evenly used. It is in the gradient, and not in `loss`.
    pub balance: f64,
    /// The sum of the format loss, without its weight. It too is in the gradient, and not in `loss`.
    pub format: f64,
}

impl Totals {
    pub fn of_all(self, ranks: &Group) -> Self {
        let [loss, divergence, entropy, likeliest, balance, format] =
            ranks.total([self.loss, self.divergence, self.entropy, self.likeliest as f64, self.balance, self.format]);
        Self { loss, divergence, entropy, likeliest: likeliest as usize, balance, format }
    }
}

/// A traced forward pass, with one row for each decision and then one for each format target.
pub struct Pass<'a, B: Kernels> {
    trace: Trace<'a, B>,
    /// The base model's rows, when the divergence is wanted.
    base: Option<Rows<B>>,
    head: Part<B, B::Weight>,
}

impl<B: Kernels> Pass<'_, B> {
    /// Row after row.
    pub fn logits(&self) -> Vec<f32> {
        to_host(self.head.project(self.trace.hidden.clone()))
    }
}

impl<'a, B: Kernels> Objective<'a, B> {
    /// In passes of about `budget` tokens. The ranks share out the episodes, and the totals are those of all.
    pub fn differentiate(&self, episodes: &[Episode], budget: usize, monitor: &dyn Monitor) -> Result<Totals> {
        let (ranks, balance) = (&self.decoder.ranks.data, (self.method.balance / episodes.len() as f64) as f32);
        let own =
            self.decoder.serving(self.overlay, || self.in_passes(ranks.own(episodes), balance, budget, monitor))?;
        Ok(own.of_all(ranks))
    }

    fn in_passes(
        &self,
        mut episodes: &[Episode],
        balance: f32,
        budget: usize,
        monitor: &dyn Monitor,
    ) -> Result<Totals> {
        let mut totals = Totals::default();
        while !episodes.is_empty() {
            check_stop(monitor)?;
            let sequences = episodes.iter().map(|episode| &episode.tokens[..]);
            let (batch, rows) =
                if balance > 0.0 { Batch::apart(sequences, budget, balance) } else { Batch::forest(sequences, budget) };
            let taken;
            (taken, episodes) = episodes.split_at(rows.len());
            let output_rows = [deciding_rows(taken, &rows), format_rows(taken, &rows)].concat();
            totals = self.backward(self.forward(&batch, &output_rows), &Vec::from_iter(taken), totals);
        }
        Ok(totals)
    }

    pub fn forward(&self, batch: &Batch, rows: &[u32]) -> Pass<'a, B> {
        let base = (self.method.kl > 0.0).then(|| self.decoder.forward(batch, rows, &Overlay::default()));
        let trace = self.decoder.trace(batch, rows, self.overlay, self.recompute);
        Pass { trace, base, head: self.decoder.head(self.choices.map(Choices::tokens), self.overlay) }
    }

    /// Adds the share of `episodes`, whose decisions and format targets are the rows of `pass`.
    pub fn backward(&self, pass: Pass<B>, episodes: &[&Episode], mut totals: Totals) -> Totals {
        let num_decisions: usize = episodes.iter().map(|episode| episode.decisions()).sum();
        let mut grad_hidden = Vec::new();
        if num_decisions > 0 {
            grad_hidden.push(self.policy_gradient(&pass, num_decisions, episodes, &mut totals));
        }
        if pass.trace.hidden.dims()[0] > num_decisions {
            grad_hidden.push(self.format_gradient(&pass, num_decisions, episodes, &mut totals));
        }
        totals.balance += pass.trace.backward(Tensor::cat(grad_hidden, 0));
        totals
    }

    /// The gradient by the first `num_decisions` rows of `pass`. Their part of the loss is added to `totals`.
    fn policy_gradient(
        &self,
        pass: &Pass<B>,
        num_decisions: usize,
        episodes: &[&Episode],
        totals: &mut Totals,
    ) -> Rows<B> {
        let (method, entropy_weight) = (self.method, self.method.entropy.unwrap_or(0.0));
        let deciding = |hidden: &Rows<B>| hidden.clone().narrow(0, 0, num_decisions);
        let base = pass.base.as_ref().map(|hidden| Base {
            hidden: deciding(hidden),
            weight: self.decoder.head(self.choices.map(Choices::tokens), &Overlay::default()),
            direction: method.kl_direction,
        });
        let decisions = episodes.iter().flat_map(|episode| &episode.decisions);
        let outcomes = Outcomes {
            with_entropy: entropy_weight > 0.0,
            temperature: if method.temperature() == 0.0 { 1.0 } else { method.temperature() as f32 },
            base,
            ..outcomes(pass.head.clone(), decisions, self.choices.is_some())
        };
        let share = |factor: f64| (factor / self.count as f64) as f32;
        let advantages =
            episodes.iter().flat_map(|episode| std::iter::repeat_n(episode.advantage, episode.decisions()));
        let log_probs = Vec::from_iter(advantages.clone().map(|advantage| share(-advantage)));
        let loss = Loss { log_probs: &log_probs, divergence: share(method.kl), entropy: share(-entropy_weight) };
        let (scores, grad_hidden) = outcomes.differentiate(&deciding(&pass.trace.hidden), &loss);

        for (scores, advantage) in scores.iter().zip(advantages) {
            let [log_prob, divergence, entropy] = [scores.log_prob, scores.divergence, scores.entropy].map(f64::from);
            totals.loss +=
                (method.kl * divergence - advantage * log_prob - entropy_weight * entropy) / self.count as f64;
            totals.divergence += divergence;
            totals.entropy += entropy;
            totals.likeliest += usize::from(scores.is_likeliest);
        }
        grad_hidden
    }

    /// The same for the rows after those, which predict the format targets.
    fn format_gradient(
        &self,
        pass: &Pass<B>,
        num_decisions: usize,
        episodes: &[&Episode],
        totals: &mut Totals,
    ) -> Rows<B> {
        let (mut targets, mut weights) = (Vec::new(), Vec::new());
        for episode in episodes {
            targets.extend(episode.format_targets.iter().map(|target| target.taken));
            weights.resize(targets.len(), (-episode.format_weight / self.count as f64) as f32);
        }
        let hidden = pass.trace.hidden.clone().narrow(0, num_decisions, targets.len()); // [targets, hidden_size]
        let loss = Loss { log_probs: &weights, divergence: 0.0, entropy: 0.0 };
        let vocabulary = Outcomes::new(self.decoder.head(None, self.overlay), targets);
        let (scores, grad_hidden) = vocabulary.differentiate(&hidden, &loss);
        totals.format -= scores.iter().map(|score| f64::from(score.log_prob)).sum::<f64>();
        grad_hidden
    }
}

#[cfg(test)]
mod tests {
    use super::Episode;

    #[test]
    fn every_generated_id_is_trained_and_the_end_token_too() {
        const END: u32 = 4;
        let episode = Episode::new(&[0, 11, 12], &[20, 21, END], 1.0, None);
        assert_eq!(episode.tokens, [0, 11, 12, 20, 21]);
        let decisions = episode.decisions.iter().map(|decision| (decision.at - 1, decision.taken));
        assert_eq!(Vec::from_iter(decisions), [(2, 20), (3, 21), (4, END)]);
    }
}
