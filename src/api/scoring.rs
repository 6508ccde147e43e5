//! The log-probabilities of the tokens of given texts.

use serde::Serialize;

use super::model::Model;
use crate::adapter::Adapter;
use crate::backend::on_thread_pool;
use crate::generate::{SCORE_BATCH_TOKENS, log_probs};
use crate::train::backends::Backend;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

const TOO_LONG_HELP: &str = "split it into shorter texts";

/// A text's tokens and how likely the model finds them.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[doc(alias = "TokenLogProbs")]
#[non_exhaustive]
pub struct Scored {
    /// The text's tokens, as the tokenizer gives them by default.
    pub token_ids: Vec<u32>,
    /// The natural logarithm of the probability of each token after the first.
    pub logprobs: Vec<f32>,
}

impl<B: Backend> Model<B> {
    /// Returns the log-probabilities of the tokens of each text, in order.
    pub fn score(&self, texts: &[&str], adapter: Option<&Adapter>, monitor: &dyn Monitor) -> Result<Vec<Scored>> {
        self.score_with_locations(texts, &|index| format!("text {}", index + 1), adapter, monitor)
    }

    /// Scores each text. `location_of` names the text at an index for error messages.
    pub(crate) fn score_with_locations(
        &self,
        texts: &[&str],
        location_of: &dyn Fn(usize) -> String,
        adapter: Option<&Adapter>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Scored>> {
        let mut sequences = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            sequences.push(self.encode_within_context(text, &location_of(index))?);
        }

        let longest = (0..sequences.len()).max_by_key(|&index| sequences[index].len());
        let batch_tokens = longest.map_or(0, |index| sequences[index].len()).max(SCORE_BATCH_TOKENS);
        let estimate = self
            .memory_for(adapter.as_slice())
            .attributed_to(longest.map(location_of).unwrap_or_default(), TOO_LONG_HELP)
            .with_scoring(batch_tokens);
        self.check_memory(estimate)?;

        let scores = on_thread_pool(|| {
            let active_adapters = self.pretrained.activate(adapter, monitor)?;
            log_probs(&self.pretrained.decoder, &active_adapters, &sequences, monitor)
        })?;
        Ok(sequences.into_iter().zip(scores).map(|(token_ids, logprobs)| Scored { token_ids, logprobs }).collect())
    }

    fn encode_within_context(&self, text: &str, location: &str) -> Result<Vec<u32>> {
        let context = self.pretrained.decoder.config.max_position_embeddings;
        let tokens = self.pretrained.tokenizer.encode(text, &location)?;
        if tokens.len() > context {
            let problem =
                format!("the text is too long: it has {} tokens, but the model's context is {context}", tokens.len());
            return Err(Error::input(location, problem, TOO_LONG_HELP));
        }
        Ok(tokens)
    }
}
