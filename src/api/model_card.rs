//! An export's `README.md`, in the form of a Hugging Face model card: its base, its data and what was measured.
//!
//! A card is made to be published, so it has no row of the data and no local path.

use std::path::Path;

use serde_json::json;

use super::export_score::{ExportScore, FinishedRun};
use crate::adapter::{Adapter, PromptFormat};
use crate::backend::WeightDtype;
use crate::config::RUN_CONFIG;
use crate::export::{GGUF_FILE, Quantization};
use crate::task::{Difference, SeenRows, Split};
use crate::train::RowCounts;
use crate::util::error::Result;
use crate::util::files::{read_text, write_atomically};

const FILE: &str = "README.md";

#[derive(Clone, Copy)]
pub(super) enum CardFormat {
    Merged,
    Peft { rank: usize },
    Esft,
    Gguf(Quantization),
}

pub(super) struct ModelCard<'a> {
    pub name: &'a str,
    pub format: CardFormat,
    /// A name on the hub, or a local path.
    pub base_model: &'a str,
    pub adapter: Option<&'a Adapter>,
    pub prompt_format: &'a PromptFormat,
    pub run: Option<&'a FinishedRun<'a>>,
    pub relative_error: f64,
    pub score: Option<&'a ExportScore>,
}

/// Returns the last part of a path, which names a folder without telling where it is.
pub(super) fn folder_name(path: &Path) -> String {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    path.file_name().map_or("model".to_owned(), |name| name.to_string_lossy().into_owned())
}

impl ModelCard<'_> {
    pub fn save(&self, folder: &Path) -> Result<()> {
        let mut blocks = vec![self.front_matter(), format!("# {}", inline_code(self.name))];
        blocks.extend(self.introduction());
        if let Some(run) = self.run {
            blocks.extend(training(run)?);
            blocks.extend(self.results(run));
        } else if self.adapter.is_some() {
            blocks.push(
                "The adapter was exported apart from a finished run, so its data and its gain are unknown.".into(),
            );
        }
        blocks.extend(self.usage());
        write_atomically(&folder.join(FILE), (blocks.join("\n\n") + "\n").as_bytes())
    }

    /// Returns the base model's name on the hub, or `None` if it is a local one.
    fn hub_name(&self) -> Option<&str> {
        if Path::new(self.base_model).exists() { None } else { self.base_model.split('@').next() }
    }

    fn has_head(&self) -> bool {
        self.adapter.is_some_and(|adapter| adapter.classification_head.is_some())
    }

    fn front_matter(&self) -> String {
        let mut lines = vec!["---".to_owned()];
        // JSON's strings are valid in YAML too.
        lines.extend(self.hub_name().map(|name| format!("base_model: {}", json!(name))));
        match self.format {
            CardFormat::Merged => lines.push("library_name: transformers".into()),
            CardFormat::Peft { .. } => lines.push("library_name: peft".into()),
            CardFormat::Esft | CardFormat::Gguf(_) => {}
        }
        lines
            .push(format!("pipeline_tag: {}", if self.has_head() { "text-classification" } else { "text-generation" }));
        lines.extend(["tags: [temper]".to_owned(), "---".to_owned()]);
        lines.join("\n")
    }

    fn introduction(&self) -> Vec<String> {
        let base = inline_code(&self.hub_name().map_or_else(|| folder_name(self.base_model.as_ref()), str::to_owned));
        let what = match (self.format, self.adapter) {
            (CardFormat::Peft { rank }, _) => format!("a LoRA of rank {rank} for {base}"),
            (CardFormat::Esft, _) => format!("a set of trained experts for {base}"),
            (_, Some(_)) => format!("{base} with an adapter merged into its weights"),
            (_, None) => format!("a copy of {base}"),
        };
        let file = match self.format {
            CardFormat::Gguf(quantization) => format!(", as GGUF in {}", quantization.name()),
            _ => String::new(),
        };
        let mut blocks =
            vec![format!("This is {what}{file}. Temper exported it. The licence of the base model applies.")];
        if let Some(precision) = self.adapter.and_then(Adapter::quantization).map(WeightDtype::name) {
            blocks.push(match self.format {
                CardFormat::Peft { .. } => format!(
                    "It was trained and measured on the base model in Temper's {precision}, and may score otherwise on the original weights."
                ),
                _ => format!("The base model's weights are rounded to Temper's {precision}, as they were in training."),
            });
        }
        if let Some(description) = self.adapter.and_then(|adapter| adapter.manifest.description.as_ref()) {
            blocks.extend(["It is meant for:".to_owned(), code_block("text", description)]);
        }
        blocks
    }

    fn results(&self, run: &FinishedRun) -> Vec<String> {
        let summary = &run.summary;
        let start =
            if summary.diagnostics.base_is_start_adapter { "The adapter that it continued" } else { "Base model" };
        // Rows that were trained on prove nothing, so they get no interval.
        let gain = if summary.split == Split::Train { String::new() } else { format_difference(&summary.difference) };
        let mut table = vec![
            "| Model | Score | Change (95% interval) |".to_owned(),
            "|---|---|---|".to_owned(),
            format!("| {start} | {:.3} | |", summary.base.score),
            format!("| Tuned, as the run measured it | {:.3} | {gain} |", summary.tuned.score),
        ];
        if let Some(ExportScore { export, difference, .. }) = self.score {
            table
                .push(format!("| This file | {export:.3} | {}, from the tuned model |", format_difference(difference)));
        }

        let mut remarks = summary.remarks();
        if let Some(baseline) = &summary.baseline {
            let metric = inline_code(&baseline.metric);
            remarks.insert(
                0,
                format!("A linear model on n-grams of the same rows scores {:.3} in {metric}.", baseline.score),
            );
        }
        if let Some(agreement) = self.score.and_then(|score| score.agreement) {
            remarks.push(format!("This file gives the run's reply on {:.1}% of the rows.", 100.0 * agreement));
        }
        if self.score.is_none() && self.relative_error > 1e-3 {
            let percent = 100.0 * self.relative_error;
            remarks.push(format!(
                "This export was not scored. It differs from the adapter by {percent:.1}% of its change to the weights."
            ));
        }
        let measure =
            format!("The score is the {} on {} {} rows.", inline_code(&summary.metric), summary.tuned.n, summary.split);
        let mut blocks = vec!["## Results".to_owned(), measure, table.join("\n")];
        blocks.extend((!remarks.is_empty()).then(|| remarks.join("\n")));
        blocks
    }

    fn usage(&self) -> Vec<String> {
        let mut blocks = Vec::new();
        if let CardFormat::Gguf(_) = self.format {
            let commands = format!("ollama create my-model\nollama run my-model\n\nllama-server --model {GGUF_FILE}");
            blocks.extend([
                "Run it from this folder, with Ollama or with llama.cpp:".into(),
                code_block("sh", &commands),
            ]);
        }
        if self.has_head() {
            let code = "pipeline(\"text-classification\", model=FOLDER, trust_remote_code=True)";
            blocks.extend(["Load it with `transformers`:".into(), code_block("python", code)]);
        }
        if let Some(format) = self.prompt_format.if_recorded() {
            blocks.push("Give it only the input. The export adds the prompt that it was trained with.".into());
            let labels = Some(format.all_labels().join("\n")).filter(|labels| !labels.is_empty());
            let stop = Some(json!(format.stop).to_string()).filter(|_| !format.stop.is_empty());
            let columns = format.input_template.as_ref().map(|template| json!(template).to_string());
            for (sentence, text) in [
                ("An input is made of a row's columns in this way:", columns),
                ("It answers with these labels:", labels),
                ("Its replies keep to this schema:", format.schema.as_ref().map(|schema| format!("{schema:#}"))),
                ("Its replies end at these stop strings:", stop),
            ] {
                if let Some(text) = text {
                    blocks.extend([sentence.to_owned(), code_block("text", &text)]);
                }
            }
        }
        if !blocks.is_empty() {
            blocks.insert(0, "## Use".into());
        }
        blocks
    }
}

fn training(run: &FinishedRun) -> Result<Vec<String>> {
    let config: toml::Table = read_text(&run.folder.join(RUN_CONFIG))?.parse().unwrap_or_default();
    let mut table = vec!["| Item | Value |".to_owned(), "|---|---|".to_owned()];
    for (title, section) in [("Task", "task"), ("Adapter", "adapter"), ("Method", "method")] {
        if let Some(kind) = config.get(section).and_then(|keys| keys.get("kind")?.as_str()) {
            table.push(format!("| {title} | {} |", inline_code(kind)));
        }
    }
    let summary = &run.summary;
    table.push(format!("| Steps | {}, of which step {} is kept |", summary.steps, summary.best_step));
    if let Some(RowCounts { train, validation, test }) = summary.rows {
        table.push(format!("| Rows | {train} to train, {validation} to validate and {test} to test |"));
    } else if let Some(seen) = SeenRows::read(&run.folder)? {
        table.push(format!(
            "| Distinct inputs | {} to train and {} to validate |",
            seen.train.len(),
            seen.validation.len()
        ));
    }
    Ok(vec!["## Training".to_owned(), table.join("\n")])
}

fn format_difference(Difference { mean, low, high }: &Difference) -> String {
    format!("{mean:+.3} ({low:+.3} to {high:+.3})")
}

/// Returns a run of backticks that is longer than any in `text`, and has at least `min_len`.
fn fence_for(text: &str, min_len: usize) -> String {
    let longest_run = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(min_len.max(longest_run + 1))
}

/// Quotes a user's text within a line, so that it is not read as Markdown.
fn inline_code(text: &str) -> String {
    let fence = fence_for(text, 1);
    let padding = if text.contains('`') { " " } else { "" };
    format!("{fence}{padding}{}{padding}{fence}", text.replace(['\n', '\r'], " "))
}

fn code_block(language: &str, text: &str) -> String {
    let fence = fence_for(text, 3);
    format!("{fence}{language}\n{text}\n{fence}")
}
