//! The prompt, adapter, method and length of training that suit a task and the size of its data.

use super::setup::Setup;
use super::toml_writer::TomlWriter;
use crate::adapter::PromptFormat;
use crate::config::{TaskKind, TrainSettings};

/// The most labels that the system turn lists.
const MAX_LISTED_LABELS: usize = 40;
/// How many rows of each label a run sees at the least, if there are so many.
const MIN_ROWS_SEEN_PER_LABEL: usize = 32;

pub struct DataSize {
    pub num_rows: usize,
    /// It is 0 unless the task is a choice.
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
pub fn write_recipe(toml: &mut TomlWriter, setup: &Setup, size: &DataSize) {
    write_prompt(toml, setup.kind, size.num_labels);

    toml.section("adapter");
    let comment = "svf is the smallest, lora learns more, and full changes everything";
    toml.key_with_comment("kind", if setup.kind.has_inputs() { "svf" } else { "lora" }, comment);

    toml.section("method");
    write_method(toml, setup);

    let budget = budget_for(setup, size);
    let batch_size = budget.batch_size.min(size.num_rows);
    let steps = (size.num_rows * budget.epochs / batch_size).clamp(budget.min_steps, budget.max_steps) as i64;
    toml.section("train");
    toml.key_with_comment("steps", steps, "raise it while validation still improves");
    toml.key("batch_size", batch_size as i64);
    toml.key("eval_every", steps / 4);
    if let Some(max_length) = max_length_for(setup, size) {
        toml.key_with_comment("max_length", max_length as i64, "tokens, with room for the longest row");
    }
}

fn budget_for(setup: &Setup, size: &DataSize) -> Budget {
    match setup.kind {
        _ if setup.reward.is_some() => Budget { batch_size: 16, epochs: 3, min_steps: 20, max_steps: 120 },
        TaskKind::Chat | TaskKind::Text => Budget { batch_size: 8, epochs: 2, min_steps: 20, max_steps: 300 },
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
    const ADVICE: &str = "a line on what the task is helps most";
    const LABELS: &str = PromptFormat::LABELS_PLACEHOLDER;
    match kind {
        TaskKind::Choice if num_labels <= MAX_LISTED_LABELS => {
            let comment = format!("{ADVICE}; {LABELS} lists those of the training rows");
            toml.key_with_comment("system", format!("Name the label of the text: {LABELS}."), &comment);
        }
        TaskKind::Choice => toml.key_with_comment("system", "Name the label of the text.", ADVICE),
        TaskKind::Exact => toml.key_with_comment("system", "Reply with the answer alone.", ADVICE),
        TaskKind::Number => toml.key("system", "Work through the problem, and end with the number that answers it."),
        TaskKind::Math => toml.key("system", "Work through the problem, and put the answer in \\boxed{}."),
        TaskKind::MultipleChoice => {
            toml.key_with_comment("prefill", "The answer is (", "asks for the letter at once");
            toml.key("max_new_tokens", 1);
        }
        TaskKind::Code | TaskKind::Command | TaskKind::Chat | TaskKind::Text => {}
    }
}

fn write_method(toml: &mut TomlWriter, setup: &Setup) {
    match setup.kind {
        _ if setup.reward.is_some() => {
            toml.key_with_comment("kind", "ilql", "learns which outputs are rated well, and steers towards them");
        }
        TaskKind::Choice | TaskKind::Exact => {
            toml.key_with_comment("kind", "supervised", "learns the targets; reinforce needs only a grader");
        }
        TaskKind::Chat | TaskKind::Text => toml.key("kind", "supervised"),
        TaskKind::Number | TaskKind::Math | TaskKind::MultipleChoice | TaskKind::Code | TaskKind::Command => {
            let comment = "strengthens what the model sometimes gets right, so a larger one may be needed";
            toml.key_with_comment("kind", "reinforce", comment);
        }
    }
}
