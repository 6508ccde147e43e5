//! The probability of each label under a model that generates its labels.

use super::choice_trie::ChoiceTrie;
use super::score::teacher_forced;
use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::data::Sample;
use crate::model::Decoder;
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, Stage, StopOnlyMonitor};

/// The most tokens of prompts with their labels that are held at one time.
const MAX_HELD_TOKENS: usize = 1 << 20;

/// What a model makes of the labels after one prompt.
pub struct LabelScores {
    /// The log-probability of each label, in the order in which the labels were listed.
    pub log_probs: Vec<f32>,
    /// The label that greedy decoding gives. If labels begin with the same token, it need not be the likeliest.
    pub greedy: usize,
}

/// Scores every label after each of `prompts`. A prompt is computed once for all its labels.
pub fn score_labels<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    prompts: &[Vec<u32>],
    choices: &ChoiceTrie,
    monitor: &dyn Monitor,
) -> Result<Vec<LabelScores>> {
    let replies = choices.replies_by_label();
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0) + choices.max_reply_len();
    let mut all_scores = Vec::with_capacity(prompts.len());
    for chunk in prompts.chunks((MAX_HELD_TOKENS / (longest * replies.len())).clamp(1, 256)) {
        monitor.progress(Stage::Score, all_scores.len() as u64, prompts.len() as u64);
        let mut samples = Vec::new();
        for prompt in chunk {
            samples.extend(replies.iter().map(|reply| Sample::from_prompt_and_reply(prompt, reply)));
        }
        let samples: Vec<&Sample> = samples.iter().collect();
        let token_scores = teacher_forced(decoder, adapters, &samples, Some(choices), &StopOnlyMonitor(monitor))?;
        for by_label in token_scores.chunks(replies.len()) {
            let log_probs: Vec<f32> =
                by_label.iter().map(|tokens| tokens.iter().map(|token| token.log_prob).sum()).collect();
            // Of labels that tie, decoding takes the one with the lowest tokens.
            let is_greedy = |label: &usize| by_label[*label].iter().all(|token| token.is_argmax);
            let greedy = (0..replies.len()).filter(is_greedy).min_by_key(|&label| &replies[label]);
            let Some(greedy) = greedy.filter(|_| log_probs.iter().all(|log_prob| log_prob.is_finite())) else {
                let location = format!("prompt {}", all_scores.len() + 1);
                return Err(Error::diverged(
                    location,
                    "the model's logits are not finite",
                    "check the model's weights",
                ));
            };
            all_scores.push(LabelScores { log_probs, greedy });
        }
    }
    monitor.progress(Stage::Score, prompts.len() as u64, prompts.len() as u64);
    Ok(all_scores)
}
