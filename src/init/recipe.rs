//! The prompt, adapter, method and length of training that suit each kind of task.

use super::guess::GuessedTask;
use super::toml_writer::TomlWriter;
use crate::adapter::PromptFormat;

/// The most labels that the system turn lists.
const MAX_LISTED_LABELS: usize = 40;

/// Writes the rest of `[task]`, and the sections after it.
pub fn write_recipe(toml: &mut TomlWriter, task: GuessedTask, num_rows: usize) {
    write_prompt(toml, task);

    let uses_lora = matches!(task, GuessedTask::Chat | GuessedTask::Text | GuessedTask::Rated);
    toml.section("adapter");
    let comment = "svf is the smallest, lora learns more, and full changes everything";
    toml.key_with_comment("kind", if uses_lora { "lora" } else { "svf" }, comment);

    toml.section("method");
    write_method(toml, task);

    let budget = match task {
        GuessedTask::Chat | GuessedTask::Text => Budget { batch_size: 8, epochs: 2, min_steps: 20, max_steps: 300 },
        GuessedTask::Rated => Budget { batch_size: 16, epochs: 3, min_steps: 20, max_steps: 120 },
        _ => Budget { batch_size: 16, epochs: 3, min_steps: 40, max_steps: 120 },
    };
    let steps = (num_rows * budget.epochs / budget.batch_size).clamp(budget.min_steps, budget.max_steps) as i64;
    toml.section("train");
    toml.key_with_comment("steps", steps, "raise it while validation still improves");
    toml.key("batch_size", budget.batch_size as i64);
    toml.key("eval_every", steps / 4);
}

/// How long a first run trains.
struct Budget {
    batch_size: usize,
    epochs: usize,
    min_steps: usize,
    max_steps: usize,
}

fn write_prompt(toml: &mut TomlWriter, task: GuessedTask) {
    const ADVICE: &str = "a line on what the task is helps most";
    const LABELS: &str = PromptFormat::LABELS_PLACEHOLDER;
    match task {
        GuessedTask::Choice { num_labels } if num_labels <= MAX_LISTED_LABELS => {
            let comment = format!("{ADVICE}; {LABELS} lists those of the training rows");
            toml.key_with_comment("system", format!("Name the label of the text: {LABELS}."), &comment);
        }
        GuessedTask::Choice { .. } => toml.key_with_comment("system", "Name the label of the text.", ADVICE),
        GuessedTask::Exact => toml.key_with_comment("system", "Reply with the answer alone.", ADVICE),
        GuessedTask::Number => toml.key("system", "Work through the problem, and end with the number that answers it."),
        GuessedTask::Math => toml.key("system", "Work through the problem, and put the answer in \\boxed{}."),
        GuessedTask::MultipleChoice => {
            toml.key_with_comment("prefill", "The answer is (", "asks for the letter at once");
            toml.key("max_new_tokens", 1);
        }
        GuessedTask::Code | GuessedTask::Chat | GuessedTask::Text | GuessedTask::Rated => {}
    }
}

fn write_method(toml: &mut TomlWriter, task: GuessedTask) {
    match task {
        GuessedTask::Choice { .. } | GuessedTask::Exact => {
            toml.key_with_comment("kind", "supervised", "learns the targets; reinforce needs only a grader");
        }
        GuessedTask::Chat | GuessedTask::Text => toml.key("kind", "supervised"),
        GuessedTask::Rated => {
            toml.key_with_comment("kind", "ilql", "learns which outputs are rated well, and steers towards them");
        }
        GuessedTask::Number | GuessedTask::Math | GuessedTask::MultipleChoice | GuessedTask::Code => {
            let comment = "strengthens what the model sometimes gets right, so a larger one may be needed";
            toml.key_with_comment("kind", "reinforce", comment);
        }
    }
}
