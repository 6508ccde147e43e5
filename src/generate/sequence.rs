//! One reply in the making: its tokens, and the choice of the next.

use std::borrow::Cow;

use super::{Completion, DecodeConfig, FinishReason, Request, SchedulerConfig};
use crate::model::{Batch, BlockTable, PageAllocator};
use crate::util::error::{Error, Result};
use crate::util::random::SeededRng;

/// What a request's owner attaches to it, and gets back with the reply.
pub trait RequestHandle: Send {
    /// Whose a cached prefix is.
    type Owner;

    /// How many finished sequences stay in the prefix cache, as far as there is room.
    const CACHED_SEQUENCES: usize;

    /// The owner of this request's tokens, while it runs or once it has ended with a `reply`.
    fn owner(&self, reply: Option<&Completion>) -> Self::Owner;

    /// The most tokens that this request may reuse of a prefix of `owner`.
    fn max_reusable_tokens(&self, owner: &Self::Owner) -> usize;

    fn decode_config(&self) -> &DecodeConfig;

    /// Whether a reply has just reached a stop string.
    fn should_stop(&self, reply: &[u32]) -> bool;

    /// For messages.
    fn location(&self) -> String;
}

pub struct Sequence<T> {
    pub ticket: T,
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    prompt_len: usize,
    pub longest: usize,
    stream: SeededRng,
    pub context: BlockTable,
    /// The row of the current batch whose logits give the next token.
    pub row: Option<u32>,
    /// Of the reply so far, if the rules ask for it.
    pub log_prob: f64,
}

impl<T: RequestHandle> Sequence<T> {
    pub fn new(request: Request, ticket: T) -> Self {
        let Request { prompt, max_new_tokens, rng: stream, adapter_id: member } = request;
        let mut tokens = prompt.to_vec();
        tokens.extend(ticket.decode_config().choices.iter().flat_map(|choices| choices.forced_tokens(&[])));
        let (prompt_len, longest) = (prompt.len(), prompt.len() + max_new_tokens);
        Self {
            ticket,
            tokens,
            prompt_len,
            longest,
            stream,
            context: BlockTable::for_adapter(member),
            row: None,
            log_prob: 0.0,
        }
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Puts into the batch as many of the tokens that are not yet computed as it has room for.
    pub fn feed(&mut self, batch: &mut Batch, pages: &mut PageAllocator, limits: SchedulerConfig) {
        let pending = &self.tokens[self.context.len()..];
        batch.push(pages, &mut self.context, &pending[..pending.len().min(limits.max_batch_tokens - batch.len())]);
        self.row = batch.row_of(&self.context, self.tokens.len() - 1);
    }

    /// Chooses the next token, and says whether the reply is then complete. A choice is given only the logits of its own tokens.
    pub fn advance(&mut self, logits: &[f32], end_tokens: &[u32]) -> Result<Option<FinishReason>> {
        let rules = self.ticket.decode_config();
        let not_finite = || {
            let remedy = "check the model's weights and config; while training, lower `train.learning_rate`";
            Error::diverged(self.ticket.location(), "the model's logits are not finite", remedy)
        };
        let reply = &self.tokens[self.prompt_len..];
        if let Some(choices) = &rules.choices {
            let drawn = choices.sample(reply, logits, rules.sampling, &mut self.stream).ok_or_else(not_finite)?;
            if rules.with_log_probs {
                let branches = choices.allowed_columns(reply).into_iter().map(|column| logits[column as usize]);
                self.log_prob += log_prob(logits[choices.column(drawn[0]) as usize], branches);
            }
            self.tokens.extend(drawn);
            return Ok(choices.allowed_columns(self.reply()).is_empty().then_some(FinishReason::Stop));
        }

        let mut logits = Cow::from(logits);
        let allowed = self.tokens.last().and_then(|last| rules.transitions.get(last));
        if let Some(allowed) = allowed {
            let mut kept = vec![f32::NEG_INFINITY; logits.len()];
            allowed.iter().for_each(|&token| kept[token as usize] = logits[token as usize]);
            logits = kept.into();
        }
        let is_end = |token: &u32| end_tokens.contains(token) || rules.stop_token_ids.contains(token);
        let can_go_on = allowed.is_none_or(|allowed| !allowed.iter().all(is_end));
        if reply.len() < rules.min_new_tokens && can_go_on {
            for &token in end_tokens.iter().chain(&rules.stop_token_ids) {
                if let Some(logit) = logits.to_mut().get_mut(token as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        let token = rules.sampling.sample(&logits, &mut self.stream).ok_or_else(not_finite)? as u32;
        if rules.with_log_probs {
            self.log_prob += log_prob(logits[token as usize], logits.iter().copied());
        }
        self.tokens.push(token);
        Ok(if is_end(&token) || self.ticket.should_stop(self.reply()) {
            Some(FinishReason::Stop)
        } else {
            (self.tokens.len() >= self.longest).then_some(FinishReason::Length)
        })
    }
}

/// Of the outcome with logit `taken`, at temperature 1.
fn log_prob(taken: f32, logits: impl Iterator<Item = f32>) -> f64 {
    -logits.map(|logit| f64::from((logit - taken).exp())).sum::<f64>().ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    impl RequestHandle for DecodeConfig {
        type Owner = ();

        const CACHED_SEQUENCES: usize = 1;

        fn owner(&self, _: Option<&Completion>) {}

        fn max_reusable_tokens(&self, (): &()) -> usize {
            0
        }

        fn decode_config(&self) -> &DecodeConfig {
            self
        }

        fn should_stop(&self, _: &[u32]) -> bool {
            false
        }

        fn location(&self) -> String {
            "a prompt".to_owned()
        }
    }

    #[test]
    fn a_stop_token_ends_a_reply_once_it_is_long_enough() {
        let rules = DecodeConfig { stop_token_ids: vec![2, 99], min_new_tokens: 1, ..DecodeConfig::default() };
        let stream = crate::util::random::stream(0, "test", &[]);
        let mut sequence =
            Sequence::new(Request { prompt: &[0], max_new_tokens: 9, rng: stream, adapter_id: 0 }, rules);
        let logits = [0.0, 1.0, 2.0];
        assert_eq!(sequence.advance(&logits, &[0]).unwrap(), None);
        assert_eq!(sequence.advance(&logits, &[0]).unwrap(), Some(FinishReason::Stop));
        assert_eq!(sequence.reply(), [1, 2]);
    }
}
