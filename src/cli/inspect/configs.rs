//! A config, with its first examples as the model will see them.

use super::{Description, Inspect};
use crate::cli::terminal::Terminal;
use crate::cli::text::printable;
use crate::config::Config;
use crate::data::{Sample, Tokenizer};
use crate::generate::SamplingParams;
use crate::physics::data::Splits;
use crate::pretrained::ModelFiles;
use crate::task::{Example, PromptSet, Split, SplitEvaluator, Task, targets};
use crate::train::{expert_selection, train_data};
use crate::util::error::Result;
use serde_json::{Map, Value, json};

pub fn config(arguments: &Inspect, terminal: &Terminal) -> Result<Description> {
    let config = Config::load(&arguments.path, &Vec::from_iter(arguments.set.iter().map(String::as_str)))?;
    config.emit_warnings(terminal);
    let task = Task::load(&config, terminal)?;
    let files = ModelFiles::for_config(&config, None, terminal)?;
    expert_selection::given(&config, &files.config, None, None)?;
    let present = Vec::from_iter(Split::ALL.into_iter().filter(|&split| !task.examples(split).is_empty()));
    let mut facts = json!({
        "type": "config",
        "model": config.settings.model.source,
        "task": task.settings.kind,
        "adapter": config.settings.adapter.kind,
        "method": config.settings.method.kind,
        "metric": task.metric(),
        "rows": Map::from_iter(Split::ALL.map(|split| (split.to_string(), task.examples(split).len().into()))),
        "labels": task.settings.labels,
    });
    let examples = task.examples(present[0]).iter().take(arguments.examples);
    let shown: Vec<(String, Value)> = if task.is_supervised() || task.is_ilql() {
        let is_trained = present[0] == Split::Train;
        let samples = match is_trained {
            true => targets::training_samples(&task, &files, terminal)?,
            false => targets::evaluation_samples(&task, present[0], &files, terminal)?,
        };
        present[1..].iter().try_for_each(|&split| SplitEvaluator::new(&task, split, &files, terminal).map(drop))?;
        let shown =
            examples.zip(&samples).flat_map(|(example, samples)| samples.iter().map(move |sample| (example, sample)));
        let shown = shown.map(|(example, sample)| marked(example, sample, &files.tokenizer)).collect();
        facts["longest_sample"] = json!(samples.iter().flatten().map(Sample::len).max());
        if task.is_ilql() {
            let [mean, deviation] = task.ratings();
            facts["ratings"] = json!({ "mean": mean, "deviation": deviation });
        } else if is_trained {
            facts["learns_from"] =
                train_data::describe_packs(&train_data::pack(&task, &files, samples, terminal)?).into();
        }
        shown
    } else {
        let exams = present.iter().map(|&split| PromptSet::new(&task, split, &files, SamplingParams::default()));
        let exams = exams.collect::<Result<Vec<_>>>()?;
        facts["longest_prompt"] = json!(exams.iter().flat_map(|exam| &exam.prompts).map(Vec::len).max());
        examples
            .zip(&exams[0].prompts)
            .map(|(example, prompt)| asked(example, prompt, &exams[0], &files.tokenizer))
            .collect()
    };
    let (texts, examples): (String, Vec<Value>) = shown.into_iter().unzip();
    facts["examples"] = examples.into();
    let prose = format!("\nThe model writes, and is trained on, what stands between ⟦ and ⟧.\n{}", printable(&texts));
    Ok((facts, Some(("examples", prose))))
}

/// A prompt that the model answers by itself, as text and as facts.
fn asked(example: &Example, prompt: &[u32], exam: &PromptSet, tokenizer: &Tokenizer) -> (String, Value) {
    let text = |tokens| tokenizer.decode_from_start(tokens);
    let label = exam.decode_config.choices.as_ref().and_then(|choices| choices.reply(&example.target));
    let trained = label.map_or_else(|| format!("its own reply, graded against: {}", example.target), text);
    let facts = json!({ "prompt": text(prompt), "prompt_ids": prompt, "target": example.target, "trained_ids": label });
    (format!("\n--- {}\n{}⟦{trained}⟧\n", example.row.location, text(prompt)), facts)
}

/// A sample with its trained tokens marked, as text and as facts.
fn marked(example: &Example, sample: &Sample, tokenizer: &Tokenizer) -> (String, Value) {
    // A decoder may drop the space that opens its tokens, so each stretch is what it adds to the text before it.
    let (mut text, mut before, mut end) = (String::new(), String::new(), 0);
    for stretch in sample.loss_mask.chunk_by(|a, b| a == b) {
        end += stretch.len();
        let so_far = tokenizer.decode_from_start(&sample.tokens[..end]);
        let added: String = so_far.chars().skip(before.chars().count()).collect();
        text += &if stretch[0] { format!("⟦{added}⟧") } else { added };
        before = so_far;
    }
    let mut facts = json!({ "text": text, "token_ids": sample.tokens, "trained": sample.loss_mask });
    let rated =
        example.rating.inspect(|&rating| facts["rating"] = rating.into()).map(|rating| format!(", rated {rating}"));
    (format!("\n--- {}{}\n{text}\n", example.row.location, rated.unwrap_or_default()), facts)
}

pub fn physics_config(arguments: &Inspect, terminal: &Terminal) -> Result<Description> {
    let settings = crate::cli::physics::load(&arguments.path, &arguments.set)?.settings;
    let (data, splits) = (&settings.data, Splits::load(&settings.data, terminal)?);
    let windows = |split| splits.get(split).map_or(0, |record| record.windows(data.window - 1, data.stride).len());
    let rows = Map::from_iter(Split::ALL.map(|split| (split.to_string(), windows(split).into())));
    Ok((json!({ "type": "physics config", "data": splits.describe(), "rows": rows, "model": settings.model }), None))
}
