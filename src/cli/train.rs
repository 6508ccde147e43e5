//! `temper train`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::flags::{ConfigArgs, precision_name};
use super::terminal::Terminal;
use super::text::{format_size, format_summary, json_lines, shell_command};
use crate::api;
use crate::config::{Config, Precision, RUN_CONFIG, TaskKind, WeightInit};
use crate::report::REPORT_FILE;
use crate::task::{Example, Task};
use crate::train::Start;
use crate::train::run_dir::{ADAPTER_DIR, MODEL_DIR, RunDir};
use crate::util::error::Result;
use crate::util::files::{parent_dir, total_file_bytes};

/// The input in a suggested command has fewer bytes than this.
const SAMPLE_INPUT_BYTES: usize = 200;

#[derive(Args)]
pub struct TrainArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    /// The run's folder [default: runs/<the config's name>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Go on from the folder's checkpoint
    #[arg(long)]
    pub resume: bool,
    /// Print the summary as JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(arguments: &TrainArgs, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    let out = run_dir(arguments);
    terminal.catch_interrupts();
    let summary = api::train(&config, &out, start_mode(arguments.resume), terminal)?;
    if arguments.json {
        return Ok(json_lines(&[summary]));
    }

    let mut output = format!("\n{}\nThe report is {}.\n", format_summary(&summary), out.join(REPORT_FILE).display());
    if summary.best_step > 0 {
        let adapter_dir = out.join(ADAPTER_DIR);
        let size = format_size(total_file_bytes(&adapter_dir));
        let kind = config.settings.task.kind;
        if kind.has_labels() || kind.has_schema() {
            let command = shell_command(&["predict", &out.to_string_lossy(), "FILE"]);
            output += &format!("`{command}` answers a file of new rows.\n");
        }
        output += &format!("The adapter is in {} ({size}). Try it:\n\n", adapter_dir.display());
        output += &format!("  {}\n", suggest_generate_command(&config, "--adapter", &out));
    }
    Ok(output)
}

/// Converts the flag `--resume`.
pub fn start_mode(resume: bool) -> Start {
    if resume { Start::Resume } else { Start::New }
}

/// Returns the run's folder: that of `--out`, or of a run that is resumed from its own config, or else `runs/<name>`.
pub fn run_dir(arguments: &TrainArgs) -> PathBuf {
    if let Some(out) = &arguments.out {
        return out.clone();
    }
    let config_path = &arguments.config.config;
    let config_dir = parent_dir(config_path);
    if arguments.resume && config_path.ends_with(RUN_CONFIG) && RunDir::check(config_dir, Start::Resume).is_ok() {
        return config_dir.to_owned();
    }
    Path::new("runs").join(config_path.file_stem().unwrap_or_default())
}

/// Returns a `temper generate` that puts one of the task's inputs to what was trained. `flag` is the flag that takes
/// `folder`.
pub fn suggest_generate_command(config: &Config, flag: &str, folder: &Path) -> String {
    // A run that continues another may have too few labels in its own rows to load without it.
    let task = Task::load(config, &()).ok();
    let model = &config.settings.model;
    // A model that was trained from random weights exists only in its run.
    let source = if model.init == WeightInit::Random {
        folder.join(MODEL_DIR).to_string_lossy().into_owned()
    } else {
        model.source.clone()
    };
    let folder = folder.to_string_lossy();
    let input = task.as_ref().and_then(sample_input).unwrap_or_else(|| "Your input".into());

    let mut words = vec!["generate", "--model", &source, flag, &folder];
    if task.is_some_and(|task| task.is_ilql()) {
        words.push("--beta=0,1,4");
    }
    if model.precision != Precision::Auto {
        words.extend(["--precision", precision_name(model.precision)]);
    }
    if input.starts_with('-') {
        words.push("--");
    }
    words.push(&input);
    shell_command(&words)
}

/// Returns the first of the task's inputs that fits on a command line.
fn sample_input(task: &Task) -> Option<String> {
    for example in task.examples(task.selection_split()) {
        let input = input_of(example, task);
        if input.len() < SAMPLE_INPUT_BYTES && !input.contains(char::is_control) {
            return Some(input);
        }
    }
    None
}

/// Returns what to ask the model for `example`. A text that has no prompt gives its first words, to be continued.
fn input_of(example: &Example, task: &Task) -> String {
    let first_words = |text: &str, count| text.split_whitespace().take(count).collect::<Vec<_>>().join(" ");
    let is_text = task.settings.kind == TaskKind::Text;
    if is_text && !task.is_ilql() {
        first_words(&example.input, 6)
    } else if is_text && example.input.is_empty() {
        first_words(&example.target, 2)
    } else {
        example.first_user_turn()
    }
}
