//! The relevance scores of experts, and the selection of the best.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::adapter::esft::ExpertSelection;
use crate::backend::ExpertChoice;
use crate::config::ExpertScore;

pub(super) const FORMAT_VERSION: u64 = 1;

/// The score of each expert of one layer, by its id.
pub(super) type LayerScores = BTreeMap<usize, f64>;
/// The scores of each sparse layer, by its index.
pub(super) type ScoreTable = BTreeMap<usize, LayerScores>;

/// ESFT's two measures of how much each expert is used, in the layout of its `summary.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ExpertScores {
    /// ESFT's own files have no version.
    pub(super) format_version: Option<u64>,
    /// The number of tokens that were routed, if the file says.
    pub tokens: Option<usize>,
    /// Each expert's share of its layer's routing choices. A layer's shares add up to 1.
    pub(super) token_scores: ScoreTable,
    /// The mean weight of each expert's output. A layer's means add up to whatever a token's weights do.
    pub(super) gate_scores: ScoreTable,
}

impl ExpertScores {
    /// Scores the experts from each layer's routing choices, of which there are `top_k` for each token.
    pub(super) fn from_choices(
        choices_by_layer: &BTreeMap<usize, Vec<ExpertChoice>>,
        num_experts: usize,
        top_k: usize,
    ) -> Self {
        let means = |sums: Vec<f64>, count: usize| sums.into_iter().map(|sum| sum / count as f64).enumerate().collect();
        let mut scores = Self { format_version: Some(FORMAT_VERSION), ..Self::default() };
        for (&layer, choices) in choices_by_layer {
            let mut counts = vec![0.0; num_experts];
            let mut weights = vec![0.0; num_experts];
            for choice in choices {
                counts[choice.expert as usize] += 1.0;
                weights[choice.expert as usize] += f64::from(choice.weight);
            }
            let num_tokens = choices.len() / top_k;
            scores.token_scores.insert(layer, means(counts, choices.len()));
            scores.gate_scores.insert(layer, means(weights, num_tokens));
            scores.tokens = Some(num_tokens);
        }
        scores
    }

    /// Returns the scores of this `kind`, by layer and then by expert.
    pub fn table(&self, kind: ExpertScore) -> &ScoreTable {
        match kind {
            ExpertScore::Token => &self.token_scores,
            ExpertScore::Gate => &self.gate_scores,
        }
    }

    /// Selects in each layer the fewest of the best experts whose scores add up to `threshold`, or else all.
    pub fn select(&self, kind: ExpertScore, threshold: f64) -> ExpertSelection {
        let experts = self.table(kind).iter().map(|(&layer, scores)| (layer, top_experts(scores, threshold))).collect();
        ExpertSelection { experts, shared_experts: false, non_expert_modules: false }
    }
}

/// As in ESFT, the scores are first rounded to four decimals, and ties go to the lower id.
fn top_experts(scores: &LayerScores, threshold: f64) -> Vec<usize> {
    // In these units the rounded scores are whole numbers, so their sums are exact.
    const UNITS: f64 = 1e4;
    let rounded = |id: &usize| (scores[id] * UNITS).round();
    let mut ranked: Vec<usize> = scores.keys().copied().collect();
    ranked.sort_by(|a, b| rounded(b).total_cmp(&rounded(a)));

    let mut selected = Vec::new();
    let mut sum = 0.0;
    for id in ranked {
        if sum >= threshold * UNITS - 1e-6 {
            break;
        }
        sum += rounded(&id);
        selected.push(id);
    }
    selected
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYER: usize = 7;

    /// Four tokens, each of which goes to two of four experts.
    fn scores() -> ExpertScores {
        let choices = [(2, 0.3), (0, 0.1), (2, 0.2), (1, 0.15), (2, 0.4), (0, 0.05), (1, 0.25), (2, 0.1)];
        let choices = choices.map(|(expert, weight)| ExpertChoice { expert, weight });
        ExpertScores::from_choices(&BTreeMap::from([(LAYER, choices.to_vec())]), 4, 2)
    }

    #[test]
    fn scores_are_shares_of_the_choices_and_mean_weights() {
        let scores = scores();
        let token_scores: Vec<f64> = scores.token_scores[&LAYER].values().copied().collect();
        assert_eq!(token_scores, [0.25, 0.25, 0.5, 0.0]);
        for (expert, expected) in [0.0375, 0.1, 0.25, 0.0].into_iter().enumerate() {
            assert!((scores.gate_scores[&LAYER][&expert] - expected).abs() < 1e-7, "expert {expert}");
        }
    }

    #[test]
    fn the_fewest_experts_that_reach_the_threshold_are_selected() {
        let selected = |kind, threshold| scores().select(kind, threshold).experts[&LAYER].clone();
        assert_eq!(selected(ExpertScore::Token, 0.5), [2]);
        assert_eq!(selected(ExpertScore::Token, 0.5001), [2, 0]);
        assert_eq!(selected(ExpertScore::Token, 1.0), [2, 0, 1]);
        assert_eq!(selected(ExpertScore::Gate, 0.35), [2, 1]);
        assert_eq!(selected(ExpertScore::Gate, 0.5), [2, 1, 0, 3]);
    }
}
