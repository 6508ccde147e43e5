//! Scores the experts by running a model on a task's texts.

use std::collections::BTreeMap;

use rand::seq::SliceRandom;

use super::scores::ExpertScores;
use crate::backend::{ExpertChoice, TransformerOps};
use crate::generate::SCORE_BATCH_TOKENS;
use crate::model::{Batch, Decoder, PackedBatch};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, Stage, check_stop};
use crate::util::random::stream;

impl ExpertScores {
    /// Routes `texts` through the base model in a random order, until they come to at least `min_tokens`.
    pub fn measure<B: TransformerOps>(
        decoder: &Decoder<B>,
        texts: Vec<&[u32]>,
        min_tokens: usize,
        seed: u64,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let moe = decoder.config.require_moe("the model")?;
        let texts = sample_texts(texts, min_tokens, seed);
        let num_tokens: u64 = texts.iter().map(|text| text.len() as u64).sum();

        let mut choices_by_layer: BTreeMap<usize, Vec<ExpertChoice>> =
            moe.layers.iter().map(|&layer| (layer, Vec::new())).collect();
        let mut remaining = &texts[..];
        let mut num_done = 0;
        while !remaining.is_empty() {
            check_stop(monitor)?;
            monitor.progress(Stage::Route, num_done, num_tokens);
            let PackedBatch { batch, rows: rows_by_text } =
                Batch::without_sharing(decoder.config.cache_spec(), remaining.iter().copied(), SCORE_BATCH_TOKENS, 0.0);
            for (choices, routing) in choices_by_layer.values_mut().zip(decoder.router_outputs(&batch)) {
                choices.extend(routing.choices);
            }
            remaining = &remaining[rows_by_text.len()..];
            num_done += batch.len() as u64;
        }
        monitor.progress(Stage::Route, num_done, num_done);

        if !choices_by_layer.values().flatten().all(|choice| choice.weight.is_finite()) {
            let help = "check the model's weights and config";
            return Err(Error::failure("the routers", "their logits are not finite", help));
        }
        Ok(Self::from_choices(&choices_by_layer, moe.router.num_experts, moe.router.top_k))
    }
}

/// Returns random texts that are not empty, just enough to come to `min_tokens`, or else all.
fn sample_texts(mut texts: Vec<&[u32]>, min_tokens: usize, seed: u64) -> Vec<&[u32]> {
    texts.shuffle(&mut stream(seed, "scored rows", &[]));
    let mut sampled = Vec::new();
    let mut num_tokens = 0;
    for text in texts.into_iter().filter(|text| !text.is_empty()) {
        if num_tokens >= min_tokens {
            break;
        }
        num_tokens += text.len();
        sampled.push(text);
    }
    sampled
}
