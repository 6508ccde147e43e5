//! Measures how a model ranks the two replies of each preference pair.

use std::sync::OnceLock;

use super::results::{CHOSEN_LIKELIER, EvalResults, REWARD_MARGIN};
use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::backend::lm_head::TokenScore;
use crate::config::Metric;
use crate::data::Sample;
use crate::generate::teacher_forced;
use crate::model::Decoder;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Compares models with their base model on the pairs of one split.
pub struct PairRanker {
    beta: f64,
    /// The base model's [`log_odds`], once an evaluation has needed them.
    base_log_odds: OnceLock<Vec<f64>>,
}

impl PairRanker {
    pub fn new(beta: f64) -> Self {
        Self { beta, base_log_odds: OnceLock::new() }
    }

    /// Records how each pair is ranked by the implicit reward, and by the model's own probabilities.
    ///
    /// `pairs` has the chosen and the rejected side of each row, or neither. `scores` has the scores of all those sides
    /// under `adapters`.
    pub fn add_preferences<B: TransformerOps>(
        &self,
        results: &mut EvalResults,
        decoder: &Decoder<B>,
        adapters: &ActiveAdapters<B>,
        pairs: &[Vec<Sample>],
        scores: &[Vec<TokenScore>],
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let base_log_odds = match self.base_log_odds.get() {
            Some(base_log_odds) => base_log_odds,
            None if adapters.is_base => self.base_log_odds.get_or_init(|| log_odds(scores)),
            None => {
                let sides: Vec<&Sample> = pairs.iter().flatten().collect();
                let base_scores = teacher_forced(decoder, &ActiveAdapters::default(), &sides, None, monitor)?;
                self.base_log_odds.get_or_init(|| log_odds(&base_scores))
            }
        };
        let rows = (0..pairs.len()).filter(|&row| !pairs[row].is_empty());
        for (pair, (row, log_odds)) in rows.zip(log_odds(scores)).enumerate() {
            let reward_margin = self.beta * (log_odds - base_log_odds[pair]);
            // The loss of a pair is that of its chosen side.
            results.add_token_scores(row, &scores[2 * pair]);
            results.add_number(row, Metric::PreferenceAccuracy.name(), credit(reward_margin));
            results.add_number(row, REWARD_MARGIN, reward_margin);
            results.add_number(row, CHOSEN_LIKELIER, credit(log_odds));
        }
        Ok(())
    }
}

/// Returns for each pair the log-probability of the chosen reply less that of the rejected one.
fn log_odds(scores: &[Vec<TokenScore>]) -> Vec<f64> {
    let log_prob = |side: &[TokenScore]| side.iter().map(|score| f64::from(score.log_prob)).sum::<f64>();
    scores.chunks(2).map(|pair| log_prob(&pair[0]) - log_prob(&pair[1])).collect()
}

/// Returns 1 if the chosen reply is ahead by `margin`, and 0 if it is behind. A tie counts as half right, so the base
/// model has a preference accuracy of one half.
fn credit(margin: f64) -> f64 {
    if margin == 0.0 { 0.5 } else { f64::from(margin > 0.0) }
}
