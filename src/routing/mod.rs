//! How much a task uses each expert of a sparse model, and the experts that it uses most.

mod logs;
mod map;

use std::collections::BTreeMap;
use std::path::Path;

use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use crate::adapter::esft::{self, ExpertSelection};
use crate::backend::TransformerOps;
use crate::config::ExpertScore;
use crate::generate::SCORE_BATCH_TOKENS;
use crate::model::{Batch, Decoder};
use crate::util::error::{Error, Result};
use crate::util::files::{check_version, read_json, write_atomically, write_json};
use crate::util::monitor::{Monitor, Stage, check_stop};
use crate::util::random::stream;

const VERSION: u64 = 1;
pub const SCORES_FILE: &str = "expert_scores.json";
pub const HEAT_MAP_FILE: &str = "experts.svg";

/// By layer, and then by expert.
type Table = BTreeMap<usize, BTreeMap<usize, f64>>;

/// In the layout of ESFT's `summary.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ExpertScores {
    /// ESFT's own files have none.
    format_version: Option<u64>,
    pub tokens: Option<usize>,
    /// An expert's share of all choices, which add up to 1.
    token_scores: Table,
    /// The mean weight of its output. These add up to whatever a token's weights do.
    gate_scores: Table,
}

impl ExpertScores {
    /// From `texts` in a random order, until they come to at least `budget` tokens.
    pub fn measure<B: TransformerOps>(
        decoder: &Decoder<B>,
        mut texts: Vec<&[u32]>,
        budget: usize,
        seed: u64,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let sparse = decoder.config.require_moe("the model")?;
        texts.shuffle(&mut stream(seed, "scored rows", &[]));
        let mut total = 0;
        texts.retain(|text| {
            let is_taken = total < budget && !text.is_empty();
            total += if is_taken { text.len() } else { 0 };
            is_taken
        });
        let (mut rest, mut done, mut choices) = (&texts[..], 0, vec![Vec::new(); sparse.layers.len()]);
        while !rest.is_empty() {
            check_stop(monitor)?;
            monitor.progress(Stage::Route, done, total as u64);
            let (batch, rows) = Batch::without_sharing(rest.iter().copied(), SCORE_BATCH_TOKENS, 0.0);
            choices.iter_mut().zip(decoder.router_outputs(&batch)).for_each(|(all, routes)| all.extend(routes.choices));
            (rest, done) = (&rest[rows.len()..], done + batch.len() as u64);
        }
        monitor.progress(Stage::Route, done, done);
        if !choices.iter().flatten().all(|(_, weight)| weight.is_finite()) {
            return Err(Error::failure(
                "the routers",
                "their logits are not finite",
                "check the model's weights and config",
            ));
        }
        Ok(Self::of_choices(sparse.layers.iter().copied().zip(choices), sparse.router.num_experts, sparse.router.top_k))
    }

    /// Each layer comes with `chosen` experts for each token, with their weights.
    fn of_choices(layers: impl Iterator<Item = (usize, Vec<(u32, f32)>)>, experts: usize, chosen: usize) -> Self {
        let mut scores = Self { format_version: Some(VERSION), ..Self::default() };
        for (layer, choices) in layers {
            let (tokens, mut counts, mut weights) = (choices.len() / chosen, vec![0.0; experts], vec![0.0; experts]);
            for &(expert, weight) in &choices {
                counts[expert as usize] += 1.0;
                weights[expert as usize] += f64::from(weight);
            }
            let means =
                |sums: Vec<f64>, count: usize| sums.into_iter().map(|sum| sum / count as f64).enumerate().collect();
            scores.token_scores.insert(layer, means(counts, choices.len()));
            scores.gate_scores.insert(layer, means(weights, tokens));
            scores.tokens = Some(tokens);
        }
        scores
    }

    /// A file of scores, or the folder that holds it.
    pub fn read(path: &Path) -> Result<Self> {
        const REMEDY: &str = "give what `temper routing score` wrote, or ESFT's summary.json";
        let path = [SCORES_FILE, "summary.json"]
            .map(|name| path.join(name))
            .into_iter()
            .find(|path| path.exists())
            .unwrap_or(path.to_owned());
        let scores: Self = read_json(&path, REMEDY)?;
        check_version(&path, scores.format_version.or(Some(VERSION)), VERSION)?;
        let tables = [&scores.token_scores, &scores.gate_scores];
        let is_sound = |row: &BTreeMap<usize, f64>| {
            row.keys().copied().eq(0..row.len().max(1)) && row.values().all(|&score| score >= 0.0)
        };
        match tables.iter().flat_map(|table| table.iter()).find(|(_, row)| !is_sound(row)) {
            Some((layer, _)) => Err(Error::input(
                path.display(),
                format!("layer {layer} lacks an expert, or has a score below 0"),
                REMEDY,
            )),
            None if tables.iter().any(|table| table.is_empty()) => {
                Err(Error::input(path.display(), "it has no layers", REMEDY))
            }
            None => Ok(scores),
        }
    }

    fn table(&self, by: ExpertScore) -> &Table {
        match by {
            ExpertScore::Token => &self.token_scores,
            ExpertScore::Gate => &self.gate_scores,
        }
    }

    /// In each layer, the fewest of the best experts whose scores add up to `threshold`, or else all. As in ESFT, the scores
    /// are first rounded to four decimals, and ties go to the lower id.
    pub fn select(&self, by: ExpertScore, threshold: f64) -> ExpertSelection {
        let best = |row: &BTreeMap<usize, f64>| {
            let mut ranked = Vec::from_iter(row.iter().map(|(&id, score)| (id, (score * 1e4).round())));
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            let mut sum = 0.0;
            let is_needed = |&(_, score): &(usize, f64)| {
                sum += score;
                sum - score < threshold * 1e4 - 1e-6
            };
            ranked.into_iter().take_while(is_needed).map(|(id, _)| id).collect()
        };
        let experts = self.table(by).iter().map(|(&layer, row)| (layer, best(row))).collect();
        ExpertSelection { experts, shared_experts: false, non_expert_modules: false }
    }

    /// Writes the scores, the selection that was made `by` them, and their heat map.
    pub fn save(&self, folder: &Path, by: ExpertScore, selection: &ExpertSelection) -> Result<()> {
        write_json(&folder.join(SCORES_FILE), self)?;
        write_json(&folder.join(esft::CONFIG_FILE), selection)?;
        write_atomically(&folder.join(HEAT_MAP_FILE), map::draw(self.table(by), by, selection).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_are_shares_of_the_choices_and_mean_weights() {
        let choices = vec![(2, 0.3), (0, 0.1), (2, 0.2), (1, 0.15), (2, 0.4), (0, 0.05), (1, 0.25), (2, 0.1)];
        let scores = ExpertScores::of_choices([(7, choices)].into_iter(), 4, 2);
        assert_eq!(Vec::from_iter(scores.token_scores[&7].values().copied()), [0.25, 0.25, 0.5, 0.0]);
        assert!(
            scores.gate_scores[&7]
                .values()
                .zip([0.0375, 0.1, 0.25, 0.0])
                .all(|(found, wanted)| (found - wanted).abs() < 1e-7)
        );
        let selected = |by, threshold| scores.select(by, threshold).experts[&7].clone();
        assert_eq!(
            [0.5, 0.5001, 1.0].map(|share| selected(ExpertScore::Token, share)),
            [&[2][..], &[2, 0], &[2, 0, 1]]
        );
        assert_eq!([0.35, 0.5].map(|share| selected(ExpertScore::Gate, share)), [&[2, 1][..], &[2, 1, 0, 3]]);
    }
}
