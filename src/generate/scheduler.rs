//! Continuous batching: sequences join as room comes free, prompts are read in chunks beside those that are already
//! decoding, and a prefix that another sequence has computed is borrowed.

use std::borrow::Cow;

use rayon::prelude::*;

use super::{FinishReason, Rules};
use crate::adapter::Overlay;
use crate::backend::{Kernels, PAGE, indices, to_host};
use crate::error::{Error, Result};
use crate::model::{Architecture, Batch, Context, Decoder, Pages, common_prefix};
use crate::monitor::{Monitor, Stage, check_stop};
use crate::random::Stream;

#[derive(Clone)]
pub struct Request<'a> {
    /// Not empty.
    pub prompt: &'a [u32],
    /// At least 1. A choice is always completed.
    pub max_new_tokens: usize,
    pub stream: Stream,
    /// The member of the overlay that answers. Requests of one member share the most when they follow each other.
    pub member: u32,
}

/// How much is in flight at once. These change speed and memory, but never a result.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Rows of one forward pass.
    pub rows: usize,
    pub sequences: usize,
    /// Slots that the sequences in flight may come to need, unless one alone needs more.
    pub slots: usize,
}

impl Limits {
    pub fn for_model(architecture: &Architecture) -> Self {
        const CACHE_BYTES: f64 = 1.5e9;
        Self { rows: 1024, sequences: 256, slots: (CACHE_BYTES / architecture.cache_bytes_per_token()) as usize }
    }

    /// The slots that a sequence of `tokens` may need. Its first and last pages can be part empty.
    pub fn slots_for(tokens: usize) -> usize {
        tokens.saturating_add(2 * PAGE)
    }
}

struct Sequence {
    request: usize,
    /// The prompt, then the reply so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    longest: usize,
    stream: Stream,
    context: Context,
    /// The row of the current batch whose logits give the next token.
    row: Option<u32>,
    /// Of the reply so far, if the rules ask for it.
    log_prob: f64,
}

/// The sequences in flight and their pages.
#[derive(Default)]
struct Flight {
    sequences: Vec<Sequence>,
    pages: Pages,
    /// The sequence that ended last. It is kept so that a common prefix outlives the batch that computed it.
    retired: Option<Sequence>,
}

/// A reply's tokens, why they end, and their log-probability if the rules ask for it.
pub type Completion = (Vec<u32>, FinishReason, f64);

/// `stops` says whether a reply has just reached a stop string.
pub fn complete<B: Kernels>(
    decoder: &Decoder<B>,
    overlay: &Overlay<B>,
    rules: &Rules,
    stops: &(dyn Fn(&[u32]) -> bool + Sync),
    limits: Limits,
    requests: Vec<Request>,
    monitor: &dyn Monitor,
) -> Result<Vec<Completion>> {
    let head = decoder.head(rules.choices.as_ref().map(|choices| choices.tokens()), overlay);
    let end_tokens = &decoder.architecture.end_tokens;
    let (mut flight, mut cache) = (Flight::default(), decoder.empty_cache());
    let (total, mut done) = (requests.len(), 0);
    let mut completions = vec![(Vec::new(), FinishReason::Length, 0.0); total];
    let mut waiting =
        requests.into_iter().enumerate().map(|(index, request)| Sequence::new(index, request, rules)).peekable();

    monitor.progress(Stage::Generate, 0, total as u64);
    while done < total {
        check_stop(monitor)?;
        let mut batch = Batch::default();
        flight.sequences.iter_mut().for_each(|sequence| sequence.feed(&mut batch, &mut flight.pages, limits));
        while let Some(sequence) =
            waiting.next_if(|next| batch.len() < limits.rows && flight.has_room_for(next, limits))
        {
            flight.admit(sequence, &mut batch, limits);
        }

        // Samples of one prompt ask for the same row.
        let mut rows: Vec<u32> = flight.sequences.iter().filter_map(|sequence| sequence.row).collect();
        rows.sort_unstable();
        rows.dedup();
        if rows.is_empty() {
            // Only the middle of a long prompt is in the batch, but a tensor cannot be empty.
            rows.push(0);
        }
        let hidden = decoder.forward_cached(&batch, &rows, overlay, &mut cache);
        let mut logits = head.project(hidden.clone());
        if let Some(critic) = overlay.critic.as_ref().filter(|_| rules.beta != 0.0) {
            // ILQL adds `beta (Q - V)` to the log-probabilities. What is the same for all tokens of a row changes no draw.
            let columns = rules.choices.iter().map(|choices| indices(choices.tokens(), &decoder.device));
            logits =
                logits + columns.fold(critic.of_all(&hidden), |values, columns| values.select(1, columns)) * rules.beta;
        }
        let logits = to_host(logits);
        let width = logits.len() / rows.len();

        let outcomes = flight.sequences.par_iter_mut().map(|sequence| match sequence.row {
            None => Ok(None),
            Some(row) => {
                let logits = &logits[rows.partition_point(|&other| other < row) * width..][..width];
                sequence.advance(logits, rules, end_tokens, stops)
            }
        });
        let outcomes: Vec<Option<FinishReason>> = outcomes.collect::<Result<_>>()?;
        for (sequence, outcome) in std::mem::take(&mut flight.sequences).into_iter().zip(outcomes) {
            let Some(reason) = outcome else {
                flight.sequences.push(sequence);
                continue;
            };
            completions[sequence.request] = (sequence.reply().to_vec(), reason, sequence.log_prob);
            done += 1;
            if let Some(previous) = flight.retired.replace(sequence) {
                flight.pages.release(previous.context);
            }
        }
        monitor.progress(Stage::Generate, done as u64, total as u64);
    }
    Ok(completions)
}

impl Flight {
    fn has_room_for(&self, new: &Sequence, limits: Limits) -> bool {
        let slots = self.sequences.iter().chain([new]).map(|sequence| Limits::slots_for(sequence.longest));
        self.sequences.is_empty() || (self.sequences.len() < limits.sequences && slots.sum::<usize>() <= limits.slots)
    }

    fn admit(&mut self, mut new: Sequence, batch: &mut Batch, limits: Limits) {
        let donors =
            self.retired.iter().chain(&self.sequences).filter(|donor| donor.context.member() == new.context.member());
        let donors =
            donors.map(|donor| (common_prefix(&new.tokens, &donor.tokens[..donor.context.len()]), &donor.context));
        if let Some((mut shared, donor)) = donors.max_by_key(|(shared, _)| *shared) {
            // The cache holds keys and not logits, so the last token is computed again unless this batch has it.
            if shared == new.tokens.len() && batch.row(donor, shared - 1).is_none() {
                shared -= 1;
            }
            new.context = self.pages.share(donor, shared);
        }
        new.feed(batch, &mut self.pages, limits);
        self.sequences.push(new);
    }
}

impl Sequence {
    fn new(index: usize, request: Request, rules: &Rules) -> Self {
        let Request { prompt, max_new_tokens, stream, member } = request;
        let mut tokens = prompt.to_vec();
        tokens.extend(rules.choices.iter().flat_map(|choices| choices.certain(&[])));
        let (prompt_len, longest) = (prompt.len(), prompt.len() + max_new_tokens);
        Self {
            request: index,
            tokens,
            prompt_len,
            longest,
            stream,
            context: Context::of(member),
            row: None,
            log_prob: 0.0,
        }
    }

    fn reply(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Puts into the batch as many of the tokens that are not yet computed as it has room for.
    fn feed(&mut self, batch: &mut Batch, pages: &mut Pages, limits: Limits) {
        let pending = &self.tokens[self.context.len()..];
        batch.push(pages, &mut self.context, &pending[..pending.len().min(limits.rows - batch.len())]);
        self.row = batch.row(&self.context, self.tokens.len() - 1);
    }

    /// Chooses the next token, and says whether the reply is then complete.
    fn advance(
        &mut self,
        logits: &[f32],
        rules: &Rules,
        end_tokens: &[u32],
        stops: &dyn Fn(&[u32]) -> bool,
    ) -> Result<Option<FinishReason>> {
        let not_finite = || {
            let remedy = "check the model's weights and config; while training, lower `train.learning_rate`";
            Error::failure(format!("prompt {}", self.request + 1), "the model's logits are not finite", remedy)
        };
        let reply = &self.tokens[self.prompt_len..];
        if let Some(choices) = &rules.choices {
            let drawn = choices.draw(reply, logits, rules.sampling, &mut self.stream).ok_or_else(not_finite)?;
            if rules.with_log_probs {
                let branches = choices.branches(reply).into_iter().map(|column| logits[column as usize]);
                self.log_prob += log_prob(logits[choices.column(drawn[0]) as usize], branches);
            }
            self.tokens.extend(drawn);
            return Ok(choices.branches(self.reply()).is_empty().then_some(FinishReason::Stop));
        }

        let mut logits = Cow::from(logits);
        let allowed = self.tokens.last().and_then(|last| rules.transitions.get(last));
        if let Some(allowed) = allowed {
            let mut kept = vec![f32::NEG_INFINITY; logits.len()];
            allowed.iter().for_each(|&token| kept[token as usize] = logits[token as usize]);
            logits = kept.into();
        }
        let can_go_on = allowed.is_none_or(|allowed| allowed.iter().any(|token| !end_tokens.contains(token)));
        if reply.len() < rules.min_new_tokens && can_go_on {
            end_tokens.iter().for_each(|&token| logits.to_mut()[token as usize] = f32::NEG_INFINITY);
        }
        let token = rules.sampling.pick(&logits, &mut self.stream).ok_or_else(not_finite)? as u32;
        if rules.with_log_probs {
            self.log_prob += log_prob(logits[token as usize], logits.iter().copied());
        }
        self.tokens.push(token);
        Ok(if end_tokens.contains(&token) || stops(self.reply()) {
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
