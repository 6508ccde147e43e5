//! Estimates how long a run takes on this machine, without the model's weights.
//!
//! The run's multiply-adds are counted from a sample of its rows, and divided by the rate of one timed product.

use std::time::{Duration, Instant};

use crate::adapter::AdapterKind;
use crate::backend::{
    DefaultBackend, HostMatrix, SamplingParams, TransformerOps, WeightDtype, from_host, on_thread_pool, open_device,
    to_host,
};
use crate::config::{Settings, TaskKind};
use crate::data::Sample;
use crate::model::ModelConfig;
use crate::pretrained::ModelFiles;
use crate::task::{PromptSet, Split, Task, targets};
use crate::train::DEFAULT_GENERATE_ROWS;
use crate::util::error::Result;

const SAMPLE_ROWS: usize = 64;
/// How long the product is timed for.
const TIMING: Duration = Duration::from_millis(200);
/// The share of a run's time that goes to its products. The rest is attention, norms and waiting.
const SHARE_OF_PRODUCTS: f64 = 0.6;
/// How much slower a token is when it is decoded, in a small batch.
const DECODING_FACTOR: f64 = 2.0;

/// Returns a task with some of the training rows, spread evenly from the first on.
pub fn sample_of<'a>(task: &'a Task) -> Result<Task<'a>> {
    let num_rows = task.require_examples(Split::Train)?.len();
    let rows: Vec<usize> = (0..num_rows).step_by(num_rows.div_ceil(SAMPLE_ROWS)).collect();
    task.subset_with_prompt_format(Split::Train, &rows, &task.prompt_format())
}

/// The mean numbers of tokens in a row.
struct RowTokens {
    /// Those of the prompt, without the start that all prompts share, which is computed once.
    prompt: f64,
    /// Those of the reference answer, or of a reply that the model writes in training.
    trained: f64,
    /// Those of a reply that it writes in evaluation.
    generated: f64,
}

impl RowTokens {
    fn measure(sample: &Task, files: &ModelFiles) -> Result<Self> {
        let max_new_tokens = sample.settings.max_new_tokens.unwrap_or(0) as f64;
        let is_teacher_forced = sample.trains_on_given_replies();
        let samples: Vec<Sample> = if is_teacher_forced {
            targets::training_samples(sample, files, &())?.into_iter().flatten().collect()
        } else {
            let prompts = PromptSet::new(sample, Split::Train, files, SamplingParams::default())?.prompts;
            prompts.into_iter().map(|prompt| Sample::trained_from(prompt.len(), prompt)).collect()
        };
        let mean =
            |count: &dyn Fn(&Sample) -> usize| samples.iter().map(count).sum::<usize>() as f64 / samples.len() as f64;
        let shared_with_first =
            |other: &Sample| other.tokens.iter().zip(&samples[0].tokens).take_while(|(a, b)| a == b).count();
        let num_shared = samples.iter().skip(1).map(shared_with_first).min().unwrap_or(0);
        let num_targets = mean(&|sample| sample.target_positions().count());
        let prompt = (mean(&Sample::len) - num_targets - num_shared as f64).max(1.0);
        // A model that has not learned the task's length often goes on to the limit.
        let is_constrained = sample.settings.kind == TaskKind::Choice || sample.settings.kind.has_schema();
        let generated = if is_constrained && num_targets > 0.0 { num_targets } else { 0.6 * max_new_tokens };
        Ok(Self { prompt, trained: if is_teacher_forced { num_targets } else { generated }, generated })
    }
}

/// Returns the multiply-adds of one token in all layers. Attention's four matrices come to about three square ones.
fn multiply_adds_in_layers(model: &ModelConfig) -> f64 {
    (model.num_layers() * 3 * model.hidden_size * (model.active_intermediate_size() + model.hidden_size)) as f64
}

/// Returns the seconds that `temper train` would take for a config that `init` wrote. `sample` is from [`sample_of`].
pub fn estimate_seconds(task: &Task, sample: &Task, files: &ModelFiles, teacher: Option<&ModelConfig>) -> Result<f64> {
    let Settings { adapter, method, train, .. } = &task.config.settings;
    let model = &files.config;
    let tokens = RowTokens::measure(sample, files)?;

    // The multiply-adds of one token.
    let adapter_factor = if adapter.kind == AdapterKind::Svf { 1.5 } else { 1.1 };
    let body = adapter_factor * multiply_adds_in_layers(model);
    let head = (model.hidden_size * model.vocab_size) as f64 * if task.is_ilql() { 7.0 } else { 1.0 };
    let forward = |reply_tokens: f64| tokens.prompt * body + reply_tokens * (body + head);
    let generation = |reply_tokens: f64| tokens.prompt * body + DECODING_FACTOR * reply_tokens * (body + head);

    // With frozen weights, the backward pass costs what the forward pass does.
    let is_teacher_forced = task.trains_on_given_replies();
    let num_samples = method.samples as f64;
    let mut training_row = match is_teacher_forced {
        // A pair has two replies, and the base model reads them too.
        true if task.has_pairs() => 3.0 * forward(2.0 * tokens.trained),
        true => 2.0 * forward(tokens.trained),
        false => generation(num_samples * tokens.trained) + 2.0 * forward(num_samples * tokens.trained),
    };
    if let Some(teacher) = teacher {
        let teacher_head = (teacher.hidden_size * teacher.vocab_size) as f64;
        training_row += (tokens.prompt + tokens.trained) * multiply_adds_in_layers(teacher);
        training_row += tokens.trained * teacher_head;
    } else if method.kl > 0.0 {
        training_row += forward(num_samples * tokens.trained);
    }
    let evaluation = |num_rows: usize, max_generated: usize| {
        let num_forced = if is_teacher_forced { num_rows } else { 0 };
        let num_generated = if task.can_grade_replies() { num_rows.min(max_generated) } else { 0 };
        num_forced as f64 * forward(tokens.trained) + num_generated as f64 * generation(tokens.generated)
    };
    let generated_in_validation = if task.metric().is_teacher_forced() { DEFAULT_GENERATE_ROWS } else { usize::MAX };
    let num_validations = 1 + train.steps.div_ceil(train.eval_every.max(1));
    let mut multiply_adds = (train.steps * train.batch_size) as f64 * training_row
        + num_validations as f64 * evaluation(task.examples(task.selection_split()).len(), generated_in_validation)
        + 2.0 * evaluation(task.examples(task.final_split()).len(), usize::MAX);
    if task.uses_head() {
        // A head reads four fifths of the layers, and none of the template's tokens. Only the base model generates.
        const TEMPLATE_TOKENS: f64 = 6.0;
        let pass = 0.8 * (tokens.prompt - TEMPLATE_TOKENS).max(1.0) * body;
        let [num_train, num_validation, num_final] =
            [Split::Train, task.selection_split(), task.final_split()].map(|split| task.examples(split).len());
        let is_fitted_twice = task.has_held_out_validation() && task.final_split() == Split::Test;
        let num_passes = num_train * (1 + usize::from(is_fitted_twice))
            + 2 * train.steps.saturating_sub(1) * train.batch_size
            + num_validations * num_validation
            + num_final;
        multiply_adds = num_passes as f64 * pass + (num_validation + num_final) as f64 * generation(tokens.generated);
    }
    let rate = on_thread_pool(|| multiply_adds_per_second::<DefaultBackend>(model))?;
    Ok(multiply_adds / (SHARE_OF_PRODUCTS * rate))
}

/// Times the product of some hundred tokens with a matrix like those of the model's MLP.
fn multiply_adds_per_second<B: TransformerOps>(model: &ModelConfig) -> Result<f64> {
    const NUM_TOKENS: usize = 256;
    const MAX_FEATURES: usize = 2048;
    const PRODUCTS_PER_READ_BACK: usize = 8;
    let device = open_device::<B>()?;
    let in_features = model.hidden_size.min(MAX_FEATURES);
    let out_features = model.active_intermediate_size().min(MAX_FEATURES);
    let matrix = HostMatrix::from_f32(vec![0.5; out_features * in_features], in_features);
    let weight = B::pack_weight(matrix, WeightDtype::Bf16, &device);
    let x = from_host::<B>(vec![0.5; NUM_TOKENS * in_features], in_features, &device); // [NUM_TOKENS, in_features]
    let time_round = || {
        let started = Instant::now();
        let products = (0..PRODUCTS_PER_READ_BACK).map(|_| B::packed_linear(x.clone(), &weight));
        if let Some(last) = products.reduce(|_, latest| latest) {
            to_host(last.narrow(0, 0, 1));
        }
        started.elapsed()
    };
    // The first round may compile a kernel.
    time_round();
    let started = Instant::now();
    let mut rounds = vec![time_round()];
    while started.elapsed() < TIMING {
        rounds.push(time_round());
    }
    rounds.sort();
    let multiply_adds = PRODUCTS_PER_READ_BACK * NUM_TOKENS * in_features * out_features;
    Ok(multiply_adds as f64 / rounds[rounds.len() / 2].as_secs_f64())
}
