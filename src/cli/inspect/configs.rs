//! The description of a config, with its first examples as the model will see them.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::description::Description;
use crate::backend::SamplingParams;
use crate::cli::terminal::Terminal;
use crate::cli::text::printable;
use crate::config::{Config, TaskKind};
use crate::data::{Sample, Tokenizer};
use crate::generate::HeadInput;
use crate::pretrained::ModelFiles;
use crate::task::{Example, PromptSet, Split, SplitEvaluator, Task, targets};
use crate::train::{expert_selection, probe, train_data};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// One example, for the plain output and for `--json`.
struct ShownExample {
    text: String,
    json: Value,
}

/// Describes the config of a language model. It tokenises every split, and so fails where a run would.
pub fn describe_config(
    path: &Path,
    overrides: &[String],
    num_examples: usize,
    terminal: &Terminal,
) -> Result<Description> {
    let overrides: Vec<&str> = overrides.iter().map(String::as_str).collect();
    let config = Config::load(path, &overrides)?;
    config.emit_warnings(terminal);
    let task = Task::load(&config, terminal)?;
    let files = ModelFiles::for_config(&config, None, terminal)?;
    expert_selection::given(&config, &files.config, None, None)?;

    let mut fields = json!({
        "type": "config",
        "model": config.settings.model.source,
        "task": task.settings.kind,
        "adapter": config.settings.adapter.kind,
        "method": config.settings.method.kind,
        "metric": task.metric(),
        "rows": count_by_split(|split| task.examples(split).len()),
        "labels": task.settings.labels,
        "schema": task.prompt_format().schema.filter(|_| task.settings.kind == TaskKind::Json),
    });
    let splits: Vec<Split> = Split::ALL.into_iter().filter(|&split| !task.examples(split).is_empty()).collect();
    let preview = Preview { task: &task, files: &files, splits: &splits, num_examples };
    let shown = preview.describe(&mut fields, terminal)?;

    let texts: String = shown.iter().map(|example| example.text.as_str()).collect();
    fields["examples"] = shown.into_iter().map(|example| example.json).collect();
    let prose = format!("\nThe model writes, and is trained on, what stands between ⟦ and ⟧.\n{}", printable(&texts));
    Ok(Description::new(fields).with_prose("examples", prose))
}

/// Returns a task's first training row as the model will see it.
pub fn show_first_example(task: &Task, files: &ModelFiles) -> Result<String> {
    let preview = Preview { task, files, splits: &[Split::Train], num_examples: 1 };
    let shown = preview.describe(&mut json!({}), &())?;
    Ok(shown.into_iter().next().map(|example| example.text).unwrap_or_default())
}

/// A task whose first examples are to be shown.
struct Preview<'a> {
    task: &'a Task<'a>,
    files: &'a ModelFiles,
    /// The splits that have rows. The examples come from the first.
    splits: &'a [Split],
    num_examples: usize,
}

impl Preview<'_> {
    fn examples(&self) -> impl Iterator<Item = &Example> {
        self.task.examples(self.splits[0]).iter().take(self.num_examples)
    }

    fn describe(&self, fields: &mut Value, monitor: &dyn Monitor) -> Result<Vec<ShownExample>> {
        if self.task.uses_head() {
            self.describe_head_inputs(fields, monitor)
        } else if self.task.trains_on_given_replies() {
            self.describe_samples(fields, monitor)
        } else {
            self.describe_prompts(fields)
        }
    }

    /// Shows the examples as a classification head reads them, each with its target.
    fn describe_head_inputs(&self, fields: &mut Value, monitor: &dyn Monitor) -> Result<Vec<ShownExample>> {
        let Self { task, files, splits, .. } = *self;
        for &split in splits.iter().filter(|&&split| split != Split::Train) {
            SplitEvaluator::new(task, split, files, monitor)?;
        }
        let head = probe::head_config(task, files)?;
        fields["head"] = json!({ "layers": head.layers, "max_tokens": head.max_tokens });
        let format = task.prompt_format();
        let mut shown = Vec::new();
        for Example { input, target, row, .. } in self.examples() {
            let input = HeadInput::new(format.user_message(input), &head, &files.tokenizer, &row.location)?;
            let text = format!("{}⟦{target}⟧", files.tokenizer.decode_from_start(&input.tokens));
            let json = json!({ "text": text, "token_ids": input.tokens, "target": target });
            shown.push(ShownExample { text: format!("\n--- {}\n{text}\n", row.location), json });
        }
        Ok(shown)
    }

    /// Shows the examples of a task that trains on given replies, and adds what it learns of all rows to `fields`.
    fn describe_samples(&self, fields: &mut Value, monitor: &dyn Monitor) -> Result<Vec<ShownExample>> {
        let Self { task, files, splits, .. } = *self;
        let has_training_rows = splits[0] == Split::Train;
        let samples_by_example = if has_training_rows {
            targets::training_samples(task, files, monitor)?
        } else {
            targets::evaluation_samples(task, splits[0], files, monitor)?
        };
        // The other splits are tokenised only for their errors and warnings.
        for &split in &splits[1..] {
            SplitEvaluator::new(task, split, files, monitor)?;
        }

        let mut shown = Vec::new();
        for (example, samples) in self.examples().zip(&samples_by_example) {
            for (index, sample) in samples.iter().enumerate() {
                let side = task.has_pairs().then(|| ["chosen", "rejected"][index]);
                shown.push(show_sample(example, sample, side, &files.tokenizer));
            }
        }
        fields["longest_sample"] = json!(samples_by_example.iter().flatten().map(Sample::len).max());
        if task.is_ilql() {
            let ratings = task.rating_stats();
            fields["ratings"] = json!({ "mean": ratings.mean, "deviation": ratings.std });
        } else if has_training_rows {
            let packs = train_data::pack(task, files, samples_by_example, monitor)?;
            fields["learns_from"] = train_data::describe_packs(&packs).into();
        }
        Ok(shown)
    }

    /// Shows the examples of a task whose replies the model writes itself, and adds the longest prompt to `fields`.
    fn describe_prompts(&self, fields: &mut Value) -> Result<Vec<ShownExample>> {
        let mut prompt_sets = Vec::new();
        for &split in self.splits {
            prompt_sets.push(PromptSet::new(self.task, split, self.files, SamplingParams::default())?);
        }
        fields["longest_prompt"] = json!(prompt_sets.iter().flat_map(|set| &set.prompts).map(Vec::len).max());
        let first_set = &prompt_sets[0];
        let pairs = self.examples().zip(&first_set.prompts);
        Ok(pairs.map(|(example, prompt)| show_prompt(example, prompt, first_set, &self.files.tokenizer)).collect())
    }
}

/// Shows a prompt, and after it the example's label or what the model's reply is graded against.
fn show_prompt(example: &Example, prompt: &[u32], prompt_set: &PromptSet, tokenizer: &Tokenizer) -> ShownExample {
    let prompt_text = tokenizer.decode_from_start(prompt);
    let label_tokens = prompt_set.decode_config.choices.as_ref().and_then(|choices| choices.reply(&example.target));
    let trained_text = match label_tokens {
        _ if prompt_set.task.is_distillation() => "its own reply, compared with the teacher's predictions".to_owned(),
        Some(tokens) => tokenizer.decode_from_start(tokens),
        None => format!("its own reply, graded against: {}", example.target),
    };
    ShownExample {
        text: format!("\n--- {}\n{prompt_text}⟦{trained_text}⟧\n", example.row.location),
        json: json!({ "prompt": prompt_text, "prompt_ids": prompt, "target": example.target, "trained_ids": label_tokens }),
    }
}

/// Shows a sample with the tokens that count in the loss marked. A sample of a pair has the name of its `side`.
fn show_sample(example: &Example, sample: &Sample, side: Option<&str>, tokenizer: &Tokenizer) -> ShownExample {
    let marked = mark_trained_spans(sample, tokenizer);
    let mut json = json!({ "text": marked, "token_ids": sample.tokens, "trained": sample.loss_mask });
    let mut heading = example.row.location.to_string();
    if let Some(rating) = example.rating {
        json["rating"] = rating.into();
        heading += &format!(", rated {rating}");
    }
    if let Some(side) = side {
        json["side"] = side.into();
        heading += &format!(", {side}");
    }
    ShownExample { text: format!("\n--- {heading}\n{marked}\n"), json }
}

fn mark_trained_spans(sample: &Sample, tokenizer: &Tokenizer) -> String {
    let mut marked = String::new();
    let mut num_tokens = 0;
    let mut num_chars = 0;
    for span in sample.loss_mask.chunk_by(|a, b| a == b) {
        // A tokenizer may drop the space before the first token that it decodes, so a span is not decoded by itself.
        // Its text is what it adds to the text before it.
        num_tokens += span.len();
        let text_so_far = tokenizer.decode_from_start(&sample.tokens[..num_tokens]);
        let span_text: String = text_so_far.chars().skip(num_chars).collect();
        num_chars = text_so_far.chars().count();
        let is_trained = span[0];
        marked += &if is_trained { format!("⟦{span_text}⟧") } else { span_text };
    }
    marked
}

pub fn count_by_split(count: impl Fn(Split) -> usize) -> Map<String, Value> {
    Split::ALL.into_iter().map(|split| (split.to_string(), count(split).into())).collect()
}
