//! `inspect`. Each description is one JSON object, which is also what the plain output is made from.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::arguments::Inspect;
use super::runs::comparison;
use super::terminal::Terminal;
use crate::adapter::critic::StoredCritic;
use crate::adapter::{Adapter, esft, peft};
use crate::checkpoint::Source;
use crate::config::{Config, Document, Precision, is_of_physics};
use crate::data::{Sample, Tokenizer};
use crate::error::{Error, Result};
use crate::generate::Sampling;
use crate::physics::data::Splits;
use crate::physics::design::{self, Design};
use crate::pretrained::ModelFiles;
use crate::task::{Assessor, Exam, Example, Split, Task, references};
use crate::train::folder::CHECKPOINT;
use crate::train::identity::Identity;
use crate::train::state::Header;
use crate::train::{Summary, selection, supervised};

/// Facts, and text that the plain output shows in place of the facts named beside it.
type Description = (Value, Option<(&'static str, String)>);

pub fn inspect(arguments: &Inspect, terminal: &Terminal) -> Result<String> {
    let path = &arguments.path;
    let (facts, prose) = if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
        let (mut document, text) = Document::open(path, "")?;
        if is_of_physics(&document.parse_toml(&text)?) {
            physics_config(arguments, terminal)?
        } else {
            config(arguments, terminal)?
        }
    } else if !arguments.set.is_empty() {
        return Err(Error::input("--set", "only a config has keys", "leave it out, or give a .toml file"));
    } else if path.is_file() && !Source::is_model_file(path) {
        return Err(Error::input(
            path.display(),
            "this file is not a .toml config",
            "for a model, an adapter or a run, give its folder",
        ));
    } else if path.join(design::FILE).exists() {
        physics(path)?
    } else if path.join(CHECKPOINT).exists() {
        run(path)?
    } else if ["adapter.json", "adapter.safetensors", "adapter", peft::CONFIG, esft::CONFIG]
        .iter()
        .any(|name| path.join(name).exists())
        && !path.join("config.json").exists()
    {
        (adapter(path)?, None)
    } else {
        (model(path, terminal)?, None)
    };
    if arguments.json {
        return Ok(format!("{facts}\n"));
    }
    let (replaced, prose) = prose.unwrap_or_default();
    let facts = facts.as_object().into_iter().flatten().filter(|(name, value)| *name != replaced && !value.is_null());
    Ok(facts.map(|(name, value)| format!("{:<18}{}\n", name.replace('_', " "), plain(value))).collect::<String>()
        + &prose)
}

fn plain(value: &Value) -> String {
    let is_set = |value: &Value| !value.is_null() && *value != "" && *value != json!([]);
    match value {
        Value::String(text) => printable(text).replace('\n', "\\n"),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            let fields = fields.iter().filter(|(_, value)| is_set(value));
            fields
                .map(|(name, value)| format!("{name}: {}", plain(value)))
                .collect::<Vec<_>>()
                .join(&format!("\n{:18}", ""))
        }
        Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

/// The text with control characters spelt out, so that a data file cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

fn config(arguments: &Inspect, terminal: &Terminal) -> Result<Description> {
    let config = Config::load(&arguments.path, &Vec::from_iter(arguments.set.iter().map(String::as_str)))?;
    config.warn_of_oddities(terminal);
    let task = Task::load(&config, terminal)?;
    let files = ModelFiles::of(&config, None, terminal)?;
    selection::given(&config, &files.architecture, None, None)?;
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
    let shown: Vec<(String, Value)> = if task.is_supervised() || task.is_rated() {
        let is_trained = present[0] == Split::Train;
        let samples = match is_trained {
            true => references::to_learn(&task, &files, terminal)?,
            false => references::to_judge(&task, present[0], &files, terminal)?,
        };
        present[1..].iter().try_for_each(|&split| Assessor::new(&task, split, &files, terminal).map(drop))?;
        let shown =
            examples.zip(&samples).flat_map(|(example, samples)| samples.iter().map(move |sample| (example, sample)));
        let shown = shown.map(|(example, sample)| marked(example, sample, &files.tokenizer)).collect();
        facts["longest_sample"] = json!(samples.iter().flatten().map(Sample::len).max());
        if task.is_rated() {
            let [mean, deviation] = task.ratings();
            facts["ratings"] = json!({ "mean": mean, "deviation": deviation });
        } else if is_trained {
            facts["learns_from"] = supervised::describe(&supervised::packs(&task, &files, samples, terminal)?).into();
        }
        shown
    } else {
        let exams = present.iter().map(|&split| Exam::new(&task, split, &files, Sampling::default()));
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
fn asked(example: &Example, prompt: &[u32], exam: &Exam, tokenizer: &Tokenizer) -> (String, Value) {
    let text = |tokens| tokenizer.decode_with_special(tokens);
    let label = exam.rules.choices.as_ref().and_then(|choices| choices.reply(&example.target));
    let trained = label.map_or_else(|| format!("its own reply, graded against: {}", example.target), text);
    let facts = json!({ "prompt": text(prompt), "prompt_ids": prompt, "target": example.target, "trained_ids": label });
    (format!("\n--- {}\n{}⟦{trained}⟧\n", example.row.place, text(prompt)), facts)
}

/// A sample with its trained tokens marked, as text and as facts.
fn marked(example: &Example, sample: &Sample, tokenizer: &Tokenizer) -> (String, Value) {
    // A decoder may drop the space that opens its tokens, so each stretch is what it adds to the text before it.
    let (mut text, mut before, mut end) = (String::new(), String::new(), 0);
    for stretch in sample.trained.chunk_by(|a, b| a == b) {
        end += stretch.len();
        let so_far = tokenizer.decode_with_special(&sample.tokens[..end]);
        let added: String = so_far.chars().skip(before.chars().count()).collect();
        text += &if stretch[0] { format!("⟦{added}⟧") } else { added };
        before = so_far;
    }
    let mut facts = json!({ "text": text, "token_ids": sample.tokens, "trained": sample.trained });
    let rated =
        example.rating.inspect(|&rating| facts["rating"] = rating.into()).map(|rating| format!(", rated {rating}"));
    (format!("\n--- {}{}\n{text}\n", example.row.place, rated.unwrap_or_default()), facts)
}

fn physics_config(arguments: &Inspect, terminal: &Terminal) -> Result<Description> {
    let settings = super::physics::load(&arguments.path, &arguments.set)?.settings;
    let (data, splits) = (&settings.data, Splits::load(&settings.data, terminal)?);
    let windows = |split| splits.get(split).map_or(0, |record| record.windows(data.window - 1, data.stride).len());
    let rows = Map::from_iter(Split::ALL.map(|split| (split.to_string(), windows(split).into())));
    Ok((json!({ "type": "physics config", "data": splits.describe(), "rows": rows, "model": settings.model }), None))
}

/// A run of column physics, or its export.
fn physics(path: &Path) -> Result<Description> {
    let ((design, parameters), summary) = (Design::load(path)?, Summary::read(path)?);
    let facts = json!({
        "type": "physics",
        "levels": design.levels(),
        "dt_seconds": design.dt_seconds,
        "parameters": parameters.len(),
        "model": design.settings,
        "best_step": summary.as_ref().map(|summary| summary.best_step),
        "summary": summary,
    });
    Ok((facts, summary.map(|summary| ("summary", format!("\n{}", comparison(&summary))))))
}

fn run(path: &Path) -> Result<Description> {
    let (header, summary) = (Header::<Identity>::read(&path.join(CHECKPOINT))?, Summary::read(path)?);
    let settings = &header.identity.settings;
    let prose =
        summary.as_ref().map_or("Unless it is still running, go on with `temper train --resume`.\n".into(), comparison);
    let facts = json!({
        "type": "run",
        "finished": summary.is_some(),
        "model": settings.model.source,
        "backend": header.identity.backend,
        "step": header.step,
        "steps": settings.train.steps,
        "best_step": header.best_step(),
        "validation": Map::from_iter(header.scores.iter().map(|&(step, score)| (step.to_string(), score.into()))),
        "summary": summary,
    });
    Ok((facts, Some(("summary", format!("\n{prose}")))))
}

fn adapter(path: &Path) -> Result<Value> {
    let Adapter { manifest, tensors, critic, .. } = &Adapter::load(path)?;
    let matrices: BTreeSet<_> =
        tensors.keys().filter_map(|name| name.trim_end_matches(".weight").split(".lora_").next()).collect();
    let parts: BTreeSet<_> = matrices.iter().filter_map(|name| name.rsplit('.').next()).collect();
    Ok(json!({
        "type": "adapter",
        "kind": manifest.kind,
        "description": manifest.description,
        "lora": manifest.lora,
        "selection": manifest.selection.as_ref().map(esft::Selection::describe),
        "made_from": manifest.made_from,
        "base_model": Some(&manifest.base_model).filter(|model| !model.source.is_empty()),
        "matrices": matrices.len(),
        "parts": parts,
        "layers": BTreeSet::from_iter(matrices.iter().filter_map(|name| name.split('.').find_map(|part| part.parse::<usize>().ok()))),
        "parameters": tensors.values().map(Vec::len).sum::<usize>(),
        "own_template": manifest.chat_template.is_some().then_some(true),
        "usage": manifest.usage,
        "value_heads": critic.as_ref().map(value_heads),
    }))
}

fn value_heads(StoredCritic { spec, .. }: &StoredCritic) -> Value {
    let decoding = &spec.decoding;
    json!({
        "q_heads": spec.q_heads,
        "width": spec.width,
        "beta": decoding.beta,
        "temperature": decoding.temperature,
        "top_k": decoding.top_k,
        "raw": decoding.raw,
        "masked_tokens": Some(decoding.transitions.len()).filter(|&count| count > 0),
    })
}

fn model(path: &Path, terminal: &Terminal) -> Result<Value> {
    let mut files = ModelFiles::open(&path.to_string_lossy(), None, terminal)?;
    // A folder's weights are checked too. Those on the hub are not worth a download.
    let storage =
        path.exists().then(|| files.weights(Precision::Auto, terminal)).transpose()?.map(|(_, storage)| storage.name());
    let architecture = &files.architecture;
    Ok(json!({
        "type": "model",
        "family": architecture.family,
        "parameters": architecture.parameters() as u64,
        "precision": storage,
        "layers": architecture.layers(),
        "hidden_size": architecture.hidden,
        "mlp_size": architecture.intermediate,
        "experts": architecture.sparse.as_ref().map(|sparse| json!({
            "layers": sparse.layers.len(),
            "in_each": sparse.router.experts,
            "per_token": sparse.router.chosen,
            "size": sparse.width,
            "shared_size": sparse.shared_width,
        })),
        "heads": architecture.heads.queries,
        "key_value_heads": architecture.heads.keys,
        "head_size": architecture.heads.width,
        "vocabulary": architecture.vocabulary,
        "tied_head": architecture.tied_head,
        "context": architecture.context,
        "sliding_window": architecture.windows.iter().flatten().next(),
        "end_tokens": architecture.end_tokens,
        "chat_template": files.tokenizer.foreign_template().is_none(),
        "value_heads": files.critic.as_ref().map(value_heads),
    }))
}
