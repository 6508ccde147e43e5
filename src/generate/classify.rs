//! Answers with a classification head: one forward pass over each text, and no generated token.

use std::collections::BTreeMap;
use std::fmt::Display;

use rand::RngExt;
use rayon::prelude::*;

use super::choice_trie::ChoiceTrie;
use super::decode_config::DecodeConfig;
use super::reply::Completion;
use super::score::{SCORE_BATCH_SAMPLES, SCORE_BATCH_TOKENS};
use super::token_log_probs::{ScoredToken, TokenLogProbs};
use crate::adapter::ActiveAdapters;
use crate::adapter::classification_head::{ClassificationHead, ClassificationHeadConfig, reply_with_labels};
use crate::backend::{TransformerOps, to_host};
use crate::data::Tokenizer;
use crate::linear::{LabelMode, sigmoid};
use crate::model::{Batch, Decoder, PackedBatch};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, Stage, check_stop};
use crate::util::random::SeededRng;

/// Of a long text, only this many characters for each token that the model reads are tokenised.
const MAX_CHARS_PER_TOKEN: usize = 16;

/// A text as a classification head reads it.
#[derive(Clone)]
pub struct HeadInput {
    pub text: String,
    /// The start token, and then at least one token of the text.
    pub tokens: Vec<u32>,
    /// Whether the text has more tokens than these.
    pub is_cut: bool,
}

impl HeadInput {
    pub fn new(
        text: String,
        config: &ClassificationHeadConfig,
        tokenizer: &Tokenizer,
        location: &dyn Display,
    ) -> Result<Self> {
        // After a space, the first word has the token that it has elsewhere.
        let spaced: String =
            [' '].into_iter().chain(text.chars().take(MAX_CHARS_PER_TOKEN * config.max_tokens)).collect();
        let mut tokens = vec![config.start_token_id];
        tokens.extend(tokenizer.encode_untrusted(&spaced, location)?);
        if tokens.len() == 1 {
            return Err(Error::input(location, "the text has no tokens", "give it some words"));
        }
        let is_cut = tokens.len() > config.max_tokens || spaced.len() <= text.len();
        tokens.truncate(config.max_tokens);
        Ok(Self { text, tokens, is_cut })
    }
}

/// Warns if the model reads only the start of some of the `inputs`.
pub fn warn_of_cut_inputs(num_cut: usize, config: &ClassificationHeadConfig, monitor: &dyn Monitor) {
    if num_cut > 0 {
        monitor.warning(&format!(
            "{num_cut} texts are longer than {} tokens; the model reads their start, and the n-grams cover the rest. \
             `train.max_length` sets that limit in training",
            config.max_tokens
        ));
    }
}

/// Returns the logits of each input. The data-parallel ranks divide the inputs among them.
pub fn head_logits<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    head: &ClassificationHead,
    inputs: &[&HeadInput],
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<f32>>> {
    let logits_of = |pooled: Vec<f32>, input: &HeadInput| head.logits(&pooled, &input.text);
    decoder.map_data_parallel(adapters, inputs, |shard| {
        map_pooled_states(decoder, adapters, &head.config, &head.token_weights, shard, logits_of, monitor)
    })
}

/// Returns the pooled hidden states of each input. The data-parallel ranks divide the inputs among them.
pub fn pooled_states<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    config: &ClassificationHeadConfig,
    token_weights: &[f32],
    inputs: &[&HeadInput],
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<f32>>> {
    decoder.map_data_parallel(adapters, inputs, |shard| {
        map_pooled_states(decoder, adapters, config, token_weights, shard, |pooled, _| pooled, monitor)
    })
}

/// Runs the model over `inputs` on this rank, and returns what `finish` makes of each one's pooled states.
fn map_pooled_states<B: TransformerOps>(
    decoder: &Decoder<B>,
    adapters: &ActiveAdapters<B>,
    config: &ClassificationHeadConfig,
    token_weights: &[f32],
    inputs: &[&HeadInput],
    finish: impl Fn(Vec<f32>, &HeadInput) -> Vec<f32> + Sync,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<f32>>> {
    // In this order, texts that begin alike share a batch, and their common words are computed once.
    let mut order: Vec<usize> = (0..inputs.len()).collect();
    order.sort_by_key(|&index| &inputs[index].tokens);

    let mut results = vec![Vec::new(); inputs.len()];
    let mut num_done = 0;
    while num_done < inputs.len() {
        check_stop(monitor)?;
        monitor.progress(Stage::Classify, num_done as u64, inputs.len() as u64);
        let waiting = &order[num_done..];
        let sequences = waiting.iter().take(SCORE_BATCH_SAMPLES).map(|&index| &inputs[index].tokens[..]);
        let PackedBatch { batch, rows } =
            Batch::with_shared_prefixes(decoder.config.cache_spec(), sequences, SCORE_BATCH_TOKENS);
        let mut hidden = to_host(decoder.hidden_states(&batch, &config.layers, adapters));
        hidden.par_chunks_mut(config.num_mean_features()).for_each(|states| config.normalize_states(states));

        let finish_one = |(rows, &index): (&Vec<u32>, &usize)| {
            let input = inputs[index];
            let weights: Vec<f32> = input.tokens[1..].iter().map(|&token| token_weights[token as usize]).collect();
            finish(config.pool(&hidden, &rows[1..], &weights), input)
        };
        let finished: Vec<Vec<f32>> = rows.par_iter().zip(waiting).map(finish_one).collect();
        num_done += finished.len();
        for (&index, values) in waiting.iter().zip(finished) {
            if !values.iter().all(|value| value.is_finite()) {
                let help = "check the model's weights and config; while training, lower `train.learning_rate`";
                return Err(Error::diverged(format!("text {}", index + 1), "the hidden states are not finite", help));
            }
            results[index] = values;
        }
    }
    monitor.progress(Stage::Classify, num_done as u64, inputs.len() as u64);
    Ok(results)
}

/// Returns the reply that a head's `logits` stand for, as if it had been generated under `decode_config`. Above a
/// temperature of 0, the labels are sampled.
pub fn head_completion(
    config: &ClassificationHeadConfig,
    logits: &[f32],
    decode_config: &DecodeConfig,
    tokenizer: &Tokenizer,
    rng: &mut SeededRng,
) -> Result<Completion> {
    let sampling = decode_config.sampling;
    let chosen: Vec<usize> = match config.problem_type {
        mode if sampling.temperature == 0.0 => mode.decide(logits),
        LabelMode::Single => vec![sampling.sample(logits, sampling.draw(rng)).unwrap_or(0)],
        LabelMode::Multi => {
            let is_drawn = |label: &usize| rng.random_bool(sigmoid((logits[*label] / sampling.temperature).into()));
            (0..logits.len()).filter(is_drawn).collect()
        }
    };
    let text = reply_with_labels(&config.labels, &chosen, config.problem_type);
    let token_ids = match &decode_config.choices {
        Some(choices) => choices.reply(&text).map(<[u32]>::to_vec).ok_or_else(|| {
            let problem = format!("the adapter's classification head answers {text:?}, which is not among them");
            Error::input("the labels", problem, "leave the labels as they were trained, or turn off as-trained")
        })?,
        None => tokenizer.encode_reply("\n", &text, &"the labels")?,
    };
    let mut completion = Completion::stopped(token_ids);
    if let Some(num_top) = decode_config.top_log_probs
        && let Some(choices) = &decode_config.choices
    {
        completion.token_log_probs =
            label_token_log_probs(&completion.token_ids, &config.labels, logits, choices, num_top);
    }
    Ok(completion)
}

/// Returns the log-probabilities with which a model would write `reply` if it gave `labels` these `logits`. They add up
/// to the log-probability of the reply's label.
fn label_token_log_probs(
    reply: &[u32],
    labels: &[String],
    logits: &[f32],
    choices: &ChoiceTrie,
    num_top: usize,
) -> Vec<TokenLogProbs> {
    let mut log_probs = Vec::new();
    for (position, &token) in reply.iter().enumerate() {
        // A token's logit is the log-sum-exp of the logits of all labels that go on with it.
        let mut token_logits = BTreeMap::<u32, f32>::new();
        for (label, &logit) in labels.iter().zip(logits) {
            if let Some(rest) = choices.reply(label).and_then(|tokens| tokens.strip_prefix(&reply[..position])) {
                let log_add = |sum: &mut f32| *sum = sum.max(logit) + (-(*sum - logit).abs()).exp().ln_1p();
                token_logits.entry(rest[0]).and_modify(log_add).or_insert(logit);
            }
        }
        let token_logits = token_logits.into_iter().map(|(token, score)| ScoredToken { token, score });
        log_probs.push(TokenLogProbs::from_logits(token, token_logits.collect(), num_top));
    }
    log_probs
}
