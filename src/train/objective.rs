//! The weighted log-likelihood loss that REINFORCE and supervised tuning both follow.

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
pub struct Episode {
    /// Up to the last decision.
    tokens: Vec<u32>,
    decisions: Vec<Decision>,
    advantage: f64,
}

impl Episode {
    pub fn new(prompt: &[u32], reply: &[u32], advantage: f64, choices: Option<&Choices>) -> Self {
        Self::of_sample(&Sample::of_reply(prompt, reply), advantage, choices)
    }

    pub fn of_sample(sample: &Sample, advantage: f64, choices: Option<&Choices>) -> Self {
        let decisions = decisions(sample, choices);
        Self { tokens: sample.tokens[..decisions.last().map_or(0, |last| last.at)].to_vec(), decisions, advantage }
    }

    pub fn decisions(&self) -> usize {
        self.decisions.len()
    }
}

/// The rows at which `episodes` decide, given the row of each of their tokens.
fn deciding_rows<'a>(episodes: impl Iterator<Item = &'a Episode>, rows: &[Vec<u32>]) -> Vec<u32> {
    episodes
        .zip(rows)
        .flat_map(|(episode, rows)| episode.decisions.iter().map(|decision| rows[decision.at - 1]))
        .collect()
}

/// `(1/count) Σ (-advantage · log-probability + kl · KL - entropy · H)` over all decisions. Its gradient is left in
/// the overlay.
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
}

impl Totals {
    pub fn of_all(self, ranks: &Group) -> Self {
        let [loss, divergence, entropy, likeliest, balance] =
            ranks.total([self.loss, self.divergence, self.entropy, self.likeliest as f64, self.balance]);
        Self { loss, divergence, entropy, likeliest: likeliest as usize, balance }
    }
}

/// A traced forward pass, with one row for each decision.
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
            totals = self.backward(self.forward(&batch, &deciding_rows(taken.iter(), &rows)), taken, totals);
        }
        Ok(totals)
    }

    pub fn forward(&self, batch: &Batch, rows: &[u32]) -> Pass<'a, B> {
        let base = (self.method.kl > 0.0).then(|| self.decoder.forward(batch, rows, &Overlay::default()));
        let trace = self.decoder.trace(batch, rows, self.overlay, self.recompute);
        Pass { trace, base, head: self.decoder.head(self.choices.map(Choices::tokens), self.overlay) }
    }

    /// Adds the share of `episodes`, whose decisions are the rows of `pass`.
    pub fn backward(&self, pass: Pass<B>, episodes: &[Episode], mut totals: Totals) -> Totals {
        let (method, entropy_weight) = (self.method, self.method.entropy.unwrap_or(0.0));
        let base_head = || self.decoder.head(self.choices.map(Choices::tokens), &Overlay::default());
        let outcomes = Outcomes {
            with_entropy: entropy_weight > 0.0,
            temperature: if method.temperature() == 0.0 { 1.0 } else { method.temperature() as f32 },
            base: pass.base.map(|hidden| Base { hidden, weight: base_head(), direction: method.kl_direction }),
            ..outcomes(pass.head, episodes.iter().flat_map(|episode| &episode.decisions), self.choices.is_some())
        };
        let share = |factor: f64| (factor / self.count as f64) as f32;
        let advantages =
            episodes.iter().flat_map(|episode| std::iter::repeat_n(episode.advantage, episode.decisions()));
        let log_probs = Vec::from_iter(advantages.clone().map(|advantage| share(-advantage)));
        let loss = Loss { log_probs: &log_probs, divergence: share(method.kl), entropy: share(-entropy_weight) };
        let (scores, of_hidden) = outcomes.differentiate(&pass.trace.hidden, &loss);
        totals.balance += pass.trace.backward(of_hidden);

        for (scores, advantage) in scores.iter().zip(advantages) {
            let [log_prob, divergence, entropy] = [scores.log_prob, scores.divergence, scores.entropy].map(f64::from);
            totals.loss +=
                (method.kl * divergence - advantage * log_prob - entropy_weight * entropy) / self.count as f64;
            totals.divergence += divergence;
            totals.entropy += entropy;
            totals.likeliest += usize::from(scores.is_likeliest);
        }
        totals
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
