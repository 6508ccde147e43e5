//! The prompt, adapter, method and length of training that suit a task and the size of its data.

use super::distillation::write_teachers_prompt;
use super::options::{InitOptions, Teacher};
use super::setup::Setup;
use super::toml_writer::TomlWriter;
use crate::adapter::PromptFormat;
use crate::config::{TaskKind, TrainSettings};
use crate::train::probe::PROBE_STEP;

/// The most labels that the system turn lists.
const MAX_LISTED_LABELS: usize = 40;
/// How many rows of each label a run sees at the least, if there are so many.
const MIN_ROWS_SEEN_PER_LABEL: usize = 32;

/// With fewer rows than this, fine-tuning takes several times as long as the probe, and has gained a point at most.
const MIN_ROWS_TO_FINE_TUNE: usize = 3000;

/// The kinds of task that learn from a grader, since their targets are not replies that a model could imitate.
const REINFORCED_KINDS: [TaskKind; 5] =
    [TaskKind::Number, TaskKind::Math, TaskKind::MultipleChoice, TaskKind::Code, TaskKind::Command];

const ADVICE: &str = "a line on what the task is helps most";

pub struct DataSize {
    pub num_rows: usize,
    /// It is 0 unless the task has labels.
    pub num_labels: usize,
    /// The tokens of the longest row's own text.
    pub longest_row_tokens: usize,
    /// The model's context length, if it is known.
    pub context_length: Option<usize>,
}

/// How long a first run trains.
struct Budget {
    batch_size: usize,
    epochs: usize,
    min_steps: usize,
    max_steps: usize,
}

/// Writes the rest of `[task]`, and the sections after it.
pub fn write_recipe(toml: &mut TomlWriter, setup: &Setup, size: &DataSize, options: &InitOptions) {
    if let Some(teacher) = &options.teacher {
        write_distillation_recipe(toml, setup, size, teacher);
    } else if setup.kind.has_labels() && !options.generates_labels {
        write_head_recipe(toml, setup.kind, size);
    } else if setup.kind.has_schema() {
        write_json_recipe(toml, setup.kind, size);
    } else if setup.reward.is_none() && REINFORCED_KINDS.contains(&setup.kind) {
        write_reinforce_recipe(toml, setup, size);
    } else {
        write_plain_recipe(toml, setup, size);
    }
    if let Some(max_length) = max_length_for(setup, size) {
        toml.key_with_comment("max_length", max_length as i64, "tokens, with room for the longest row");
    }
}

/// A probe, and where there are many rows some fine-tuning after it.
fn write_head_recipe(toml: &mut TomlWriter, kind: TaskKind, size: &DataSize) {
    const BATCH_SIZE: usize = 32;
    const MAX_STEPS: usize = 3000;
    toml.key_with_comment(
        "system",
        label_instruction(kind, size.num_labels),
        "for the base model; a head reads only the text",
    );
    toml.section("adapter");
    toml.key_with_comment("head", true, "a classification head names the labels");
    toml.key_with_comment("kind", "lora", "what the steps after the first change in the model");
    toml.section("method");
    toml.key("kind", "supervised");
    toml.section("train");
    if size.num_rows < MIN_ROWS_TO_FINE_TUNE {
        toml.key_with_comment("steps", PROBE_STEP as i64, "step 1 fits the head; further steps fine-tune the model");
    } else {
        let steps = (2 * size.num_rows / BATCH_SIZE).min(MAX_STEPS);
        toml.key_with_comment("steps", steps as i64, "step 1 fits the head; the others fine-tune the model");
        toml.key("eval_every", (steps / 8) as i64);
    }
    toml.key("batch_size", BATCH_SIZE as i64);
    write_schedule(toml, 0.0005);
}

/// A LoRA that learns to write the targets.
fn write_json_recipe(toml: &mut TomlWriter, kind: TaskKind, size: &DataSize) {
    const EPOCHS: usize = 3;
    let batch_size = 8.min(size.num_rows);
    if kind == TaskKind::Json {
        toml.key_with_comment("system", "Fill in the fields from the text, as JSON.", ADVICE);
        toml.placeholder_key("schema", "schema.json", "without one, the targets imply it");
    } else {
        toml.key_with_comment("system", label_instruction(kind, size.num_labels), ADVICE);
    }
    toml.section("adapter");
    toml.key("kind", "lora");
    toml.key("rank", 16);
    toml.section("method");
    toml.key_with_comment("kind", "supervised", "learns the targets; reinforce needs only a grader");
    toml.section("train");
    let steps = (EPOCHS * size.num_rows / batch_size).clamp(100, 2000);
    toml.key_with_comment("steps", steps as i64, "raise it while validation still improves");
    toml.key("batch_size", batch_size as i64);
    toml.key("eval_every", (steps / 6) as i64);
    write_schedule(toml, 0.001);
}

fn write_schedule(toml: &mut TomlWriter, learning_rate: f64) {
    toml.key("learning_rate", learning_rate);
    toml.key("schedule", "linear");
    toml.key_with_comment("patience", 4, "stops after so many validations without a gain");
}

fn write_distillation_recipe(toml: &mut TomlWriter, setup: &Setup, size: &DataSize, teacher: &Teacher) {
    match &teacher.prompt_format {
        Some(trained) => write_teachers_prompt(toml, trained, setup),
        None => write_prompt(toml, setup.kind, size.num_labels),
    }
    write_adapter(toml, setup.kind);
    toml.section("method");
    toml.key_with_comment("kind", "distill", "learns what the teacher predicts at each token of its own replies");
    toml.key_with_comment("teacher", teacher.source.as_str(), "a model, or the folder of a run");
    write_steps(toml, setup, size);
    toml.key("schedule", "linear");
}

/// A few steps of REINFORCE at the default learning rate can leave a model with one answer for every question. These
/// are the settings under which docs/results.md shows a gain on the tasks of the Transformer² paper.
fn write_reinforce_recipe(toml: &mut TomlWriter, setup: &Setup, size: &DataSize) {
    write_prompt(toml, setup.kind, size.num_labels);
    write_adapter(toml, setup.kind);
    toml.section("method");
    let comment = "strengthens what the model sometimes gets right, so a larger one may be needed";
    toml.key_with_comment("kind", "reinforce", comment);
    if setup.kind == TaskKind::MultipleChoice {
        toml.key_with_comment("samples", 32, "replies of one token share their forward pass");
        toml.key_with_comment("kl", 0.1, "keeps the model from settling on one letter");
        toml.key("kl_direction", "base_policy");
    }
    write_steps(toml, setup, size);
    toml.key("learning_rate", 0.004);
    toml.key("warmup_steps", 10);
    toml.key("schedule", "linear");
}

/// Training on the replies or texts that the rows give, with the method's defaults.
fn write_plain_recipe(toml: &mut TomlWriter, setup: &Setup, size: &DataSize) {
    write_prompt(toml, setup.kind, size.num_labels);
    write_adapter(toml, setup.kind);
    toml.section("method");
    if setup.reward.is_some() {
        toml.key_with_comment("kind", "ilql", "learns which outputs are rated well, and steers towards them");
    } else if setup.kind == TaskKind::Preference {
        toml.key_with_comment("kind", "dpo", "makes the chosen replies likelier than the rejected ones");
    } else if setup.kind.has_inputs() {
        toml.key_with_comment("kind", "supervised", "learns the targets; reinforce needs only a grader");
    } else {
        toml.key("kind", "supervised");
    }
    write_steps(toml, setup, size);
}

fn write_adapter(toml: &mut TomlWriter, kind: TaskKind) {
    toml.section("adapter");
    let comment = "svf is the smallest, lora learns more, and full changes everything";
    toml.key_with_comment("kind", if kind.has_inputs() { "svf" } else { "lora" }, comment);
}

/// Opens `[train]` with the length of the run.
fn write_steps(toml: &mut TomlWriter, setup: &Setup, size: &DataSize) {
    let budget = budget_for(setup, size);
    let batch_size = budget.batch_size.min(size.num_rows);
    let steps = (size.num_rows * budget.epochs / batch_size).clamp(budget.min_steps, budget.max_steps) as i64;
    toml.section("train");
    toml.key_with_comment("steps", steps, "raise it while validation still improves");
    toml.key("batch_size", batch_size as i64);
    toml.key("eval_every", steps / 4);
}

/// Returns the system message of a task with labels. It lists them unless they are many.
fn label_instruction(kind: TaskKind, num_labels: usize) -> String {
    let request =
        if kind == TaskKind::MultiLabel { "List the labels of the text as JSON" } else { "Name the label of the text" };
    if num_labels > MAX_LISTED_LABELS {
        return format!("{request}.");
    }
    format!("{request}: {}.", PromptFormat::LABELS_PLACEHOLDER)
}

fn budget_for(setup: &Setup, size: &DataSize) -> Budget {
    match setup.kind {
        _ if setup.reward.is_some() => Budget { batch_size: 16, epochs: 3, min_steps: 20, max_steps: 120 },
        TaskKind::Chat | TaskKind::Text | TaskKind::Preference => {
            Budget { batch_size: 8, epochs: 2, min_steps: 20, max_steps: 300 }
        }
        TaskKind::Choice | TaskKind::Exact => {
            // More rows are worth more steps, up to a few hundred, and more labels need them.
            let batch_size = 16;
            let for_rows = (size.num_rows / batch_size).clamp(120, 400);
            let for_labels = size.num_labels * MIN_ROWS_SEEN_PER_LABEL / batch_size;
            Budget { batch_size, epochs: 3, min_steps: 40, max_steps: for_rows.max(for_labels) }
        }
        _ => Budget { batch_size: 16, epochs: 3, min_steps: 40, max_steps: 120 },
    }
}

/// Returns a `train.max_length` for a task that would refuse its longest row under the default.
fn max_length_for(setup: &Setup, size: &DataSize) -> Option<usize> {
    const STEP: usize = 256;
    // The row with the most bytes need not have the most tokens, and the template and the system turn add some.
    let needed = (size.longest_row_tokens * 5 / 4 + STEP).next_multiple_of(STEP);
    let length = needed.min(size.context_length.unwrap_or(usize::MAX));
    let refuses_long_rows = setup.kind.has_inputs() || setup.reward.is_some();
    (refuses_long_rows && length > TrainSettings::default().max_length).then_some(length)
}

fn write_prompt(toml: &mut TomlWriter, kind: TaskKind, num_labels: usize) {
    match kind {
        TaskKind::Choice => toml.key_with_comment("system", label_instruction(kind, num_labels), ADVICE),
        TaskKind::Exact => toml.key_with_comment("system", "Reply with the answer alone.", ADVICE),
        TaskKind::Number => toml.key("system", "Work through the problem, and end with the number that answers it."),
        TaskKind::Math => toml.key("system", "Work through the problem, and put the answer in \\boxed{}."),
        TaskKind::MultipleChoice => {
            toml.key_with_comment("prefill", "The answer is (", "asks for the letter at once");
            toml.key("max_new_tokens", 1);
        }
        TaskKind::MultiLabel
        | TaskKind::Json
        | TaskKind::Code
        | TaskKind::Command
        | TaskKind::Chat
        | TaskKind::Text
        | TaskKind::Preference => {}
    }
}
