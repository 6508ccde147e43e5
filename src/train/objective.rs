//! Replies as decisions: their likelihood, and the policy-gradient loss with its gradient.

use crate::adapter::{Overlay, Space};
use crate::backend::head::{self, Outcomes};
use crate::backend::{Kernels, Recorded, Rows, from_host, to_host};
use crate::config::MethodSettings;
use crate::error::Result;
use crate::generate::Choices;
use crate::model::{Batch, Decoder};
use crate::monitor::{Monitor, check_stop};

/// A prompt and its reply, as the tokens to read and the decisions that were taken on the way.
pub struct Episode {
    /// Up to the last decision.
    tokens: Vec<u32>,
    decisions: Vec<Decision>,
}

struct Decision {
    /// The position whose hidden state decides.
    position: usize,
    taken: u32,
    allowed: Vec<u32>,
    advantage: f64,
}

impl Episode {
    pub fn new(prompt: &[u32], reply: &[u32], advantage: f64, choices: Option<&Choices>) -> Self {
        let decisions = reply.iter().enumerate().filter_map(|(index, &token)| {
            let (taken, allowed) = match choices {
                None => (token, Vec::new()),
                Some(choices) => {
                    (choices.column(token), Some(choices.branches(&reply[..index])).filter(|all| !all.is_empty())?)
                }
            };
            Some(Decision { position: prompt.len() + index - 1, taken, allowed, advantage })
        });
        let decisions: Vec<Decision> = decisions.collect();
        let read = decisions.last().map_or(0, |last| last.position + 1);
        Self { tokens: prompt.iter().chain(reply).take(read).copied().collect(), decisions }
    }
}

/// The rows at which `episodes` decide, given the row of each of their tokens.
fn deciding_rows<'a>(episodes: impl Iterator<Item = &'a Episode>, rows: &[Vec<u32>]) -> Vec<u32> {
    episodes
        .zip(rows)
        .flat_map(|(episode, rows)| episode.decisions.iter().map(|decision| rows[decision.position]))
        .collect()
}

/// What was decided, to be scored at temperature 1 and with nothing else.
fn outcomes<'a, B: Kernels>(
    weight: B::Weight,
    episodes: impl Iterator<Item = &'a Episode>,
    is_choice: bool,
) -> Outcomes<B> {
    let decisions = episodes.flat_map(|episode| &episode.decisions);
    let (taken, allowed) = decisions.map(|decision| (decision.taken, decision.allowed.clone())).unzip();
    Outcomes { weight, taken, allowed: is_choice.then_some(allowed), temperature: 1.0, base: None, with_entropy: false }
}

/// The log-probability of each episode's reply under its member of the overlay, in passes of about `budget` tokens.
pub fn likelihoods<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    episodes: &[(u32, &Episode)],
    choices: Option<&Choices>,
    budget: usize,
    monitor: &dyn Monitor,
) -> Result<Vec<f64>> {
    let (head, mut sums) = (decoder.head(choices.map(Choices::tokens)), Vec::new());
    while sums.len() < episodes.len() {
        check_stop(monitor)?;
        let rest = &episodes[sums.len()..];
        let (batch, rows) = Batch::forests(rest.iter().map(|(member, episode)| (*member, &episode.tokens[..])), budget);
        let taken = rest[..rows.len()].iter().map(|(_, episode)| *episode);
        let hidden = decoder.forward(&batch, &deciding_rows(taken.clone(), &rows), overlay);
        let scores = to_host(head::score::<B, B>(hidden, outcomes(head.clone(), taken.clone(), choices.is_some())));
        let mut log_probs = scores.into_iter().step_by(head::SCORES).map(f64::from);
        sums.extend(taken.map(|episode| log_probs.by_ref().take(episode.decisions.len()).sum::<f64>()));
    }
    Ok(sums)
}

pub struct Objective<'a, B: Kernels> {
    pub decoder: &'a Decoder<B>,
    pub space: &'a Space<B>,
    pub parameters: &'a [f32],
    pub method: &'a MethodSettings,
    /// The N of the loss: all replies of the step, however they are divided into passes.
    pub replies: usize,
    pub choices: Option<&'a Choices>,
}

pub struct Totals {
    pub loss: f64,
    pub divergence: f64,
    pub entropy: f64,
    pub gradient: Vec<f32>,
}

/// A recorded forward pass, with one row for each decision.
pub struct Pass<B: Kernels> {
    overlay: Overlay<B, Recorded<B>>,
    hidden: Rows<Recorded<B>>,
    /// The base model's rows, when the divergence is wanted.
    base: Option<Rows<B>>,
    head: B::Weight,
}

impl<B: Kernels> Pass<B> {
    /// Row after row.
    pub fn logits(&self) -> Vec<f32> {
        to_host(B::project(self.hidden.clone().inner(), &self.head))
    }
}

impl<B: Kernels> Objective<'_, B> {
    /// The loss and its gradient, in passes of about `budget` tokens.
    pub fn differentiate(&self, mut episodes: &[Episode], budget: usize, monitor: &dyn Monitor) -> Result<Totals> {
        let mut totals =
            Totals { loss: 0.0, divergence: 0.0, entropy: 0.0, gradient: vec![0.0; self.parameters.len()] };
        while !episodes.is_empty() {
            check_stop(monitor)?;
            let (batch, rows) = Batch::forest(episodes.iter().map(|episode| &episode.tokens[..]), budget);
            let taken;
            (taken, episodes) = episodes.split_at(rows.len());
            let part = self.backward(self.forward(&batch, &deciding_rows(taken.iter(), &rows)), taken);
            totals.loss += part.loss;
            totals.divergence += part.divergence;
            totals.entropy += part.entropy;
            totals.gradient.iter_mut().zip(part.gradient).for_each(|(total, part)| *total += part);
        }
        Ok(totals)
    }

    pub fn forward(&self, batch: &Batch, rows: &[u32]) -> Pass<B> {
        let base = (self.method.kl > 0.0).then(|| self.decoder.forward::<B>(batch, rows, &Overlay::default()));
        let overlay = self.space.trainable(self.parameters);
        let hidden = self.decoder.forward(batch, rows, &overlay);
        Pass { overlay, hidden, base, head: self.decoder.head(self.choices.map(Choices::tokens)) }
    }

    /// The share of `episodes`, whose decisions are the rows of `pass`.
    pub fn backward(&self, pass: Pass<B>, episodes: &[Episode]) -> Totals {
        let (method, entropy_weight) = (self.method, self.method.entropy.unwrap_or(0.0));
        let outcomes = Outcomes {
            with_entropy: entropy_weight > 0.0,
            temperature: if method.temperature() == 0.0 { 1.0 } else { method.temperature() as f32 },
            base: pass.base.map(|base| (base, method.kl_direction)),
            ..outcomes(pass.head, episodes.iter(), self.choices.is_some())
        };
        let scores = head::score::<B, Recorded<B>>(pass.hidden, outcomes);
        let decisions = episodes.iter().flat_map(|episode| &episode.decisions);
        let factors = decisions.flat_map(|decision| [-decision.advantage, method.kl, -entropy_weight]);
        let factors = factors.map(|factor| (factor / self.replies as f64) as f32).collect();
        let loss = (scores.clone() * from_host(factors, head::SCORES, &self.decoder.device)).sum();

        let gradient = self.space.gradient(self.parameters, &pass.overlay, &loss.backward());
        let scores = to_host(scores.inner());
        let sum = |column| scores.iter().skip(column).step_by(head::SCORES).map(|&score| f64::from(score)).sum();
        Totals { loss: to_host(loss.inner().unsqueeze())[0].into(), divergence: sum(1), entropy: sum(2), gradient }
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
        let decisions = episode.decisions.iter().map(|decision| (decision.position, decision.taken));
        assert_eq!(Vec::from_iter(decisions), [(2, 20), (3, 21), (4, END)]);
    }
}
