//! `train` and `classifier`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::flags::ConfigArguments;
use super::terminal::Terminal;
use super::text::{command, comparison};
use crate::adapter::CLASSIFIER;
use crate::api;
use crate::config::{Config, Precision, RUN_CONFIG, TaskKind, WeightInit};
use crate::task::Task;
use crate::task::dispatch::AdapterRouter;
use crate::train::run_dir::{ADAPTER_DIR, MODEL_DIR, RunDir};
use crate::train::{Start, Summary, classifier};
use crate::util::error::{Error, Result};
use crate::util::files::parent_dir;

#[derive(Args)]
pub struct TrainArgs {
    #[command(flatten)]
    pub config: ConfigArguments,
    /// The run's folder [default: runs/<the config's name>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Go on from the folder's checkpoint
    #[arg(long)]
    pub resume: bool,
}

#[derive(Args)]
pub struct Classifier {
    /// A folder with the run folder of each expert; the new run goes to its `classifier`
    pub experts: PathBuf,
    /// Rows with inputs that no expert is for [default: some everyday requests]
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    pub other: Option<PathBuf>,
    /// Override a key of the classifier's config, such as train.steps=100
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Go on from the classifier's checkpoint
    #[arg(long)]
    pub resume: bool,
}

fn run(config: &Config, out: &Path, resume: bool, terminal: &Terminal) -> Result<Summary> {
    terminal.catch_interrupts();
    api::train(config, out, start_mode(resume), terminal)
}

pub fn start_mode(resume: bool) -> Start {
    if resume { Start::Resume } else { Start::New }
}

pub fn train(arguments: &TrainArgs, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    let out = run_dir(arguments);
    let summary = run(&config, &out, arguments.resume, terminal)?;

    let adapter = out.join(ADAPTER_DIR);
    let mut output =
        format!("\n{}\nThe report is {}.\n", comparison(&summary), out.join(crate::report::REPORT_FILE).display());
    if summary.best_step > 0 {
        let bytes: u64 =
            adapter.read_dir().into_iter().flatten().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum();
        let size = if bytes < 1_000_000 {
            format!("{} KB", bytes.div_ceil(1000))
        } else {
            format!("{:.1} MB", bytes as f64 / 1e6)
        };
        output += &format!("The adapter is in {} ({size}). Try it:\n\n", adapter.display());
        output += &format!("  {}\n", try_command(&config, "--adapter", &out)?);
    }
    Ok(output)
}

pub fn classifier(arguments: &Classifier, terminal: &Terminal) -> Result<String> {
    let out = arguments.experts.join(CLASSIFIER);
    // A run that was killed before its first checkpoint starts anew either way.
    let has_begun = RunDir::check(&out, Start::New).is_err();
    let path = match (arguments.resume, has_begun) {
        (true, true) => out.join(RUN_CONFIG),
        (false, false) => classifier::prepare(&arguments.experts, arguments.other.as_deref(), terminal)?,
        (true, false) if out.exists() => classifier::config_path(&arguments.experts),
        (false, true) => {
            return Err(Error::input(
                out.display(),
                "a classifier already exists here",
                "go on with it with --resume, or remove it",
            ));
        }
        (true, false) => {
            return Err(Error::input(out.display(), "there is no run here to resume", "leave out --resume"));
        }
    };
    let config = Config::load(path, &Vec::from_iter(arguments.set.iter().map(String::as_str)))?;
    let summary = run(&config, &out, arguments.resume, terminal)?;
    let command = try_command(&config, "--experts", &arguments.experts)?;
    let verdict = match AdapterRouter::load(&arguments.experts, None, &())?.check_can_route() {
        Ok(()) => format!("Dispatch now uses {}. Try it:\n\n  {command}", out.display()),
        Err(refusal) => format!("Dispatch will not use {refusal}"),
    };
    Ok(format!("\n{}\n{verdict}\n", comparison(&summary)))
}

/// The one that is asked for, or else `runs/<name>`, unless a run is being resumed from its own config.
pub fn run_dir(arguments: &TrainArgs) -> PathBuf {
    let config = &arguments.config.config;
    let folder = parent_dir(config);
    match &arguments.out {
        Some(out) => out.clone(),
        None if arguments.resume && config.ends_with(RUN_CONFIG) && RunDir::check(folder, Start::Resume).is_ok() => {
            folder.to_owned()
        }
        None => Path::new("runs").join(config.file_stem().unwrap_or_default()),
    }
}

/// A command that puts one of the task's inputs to the expert.
fn try_command(config: &Config, flag: &str, out: &Path) -> Result<String> {
    let task = Task::load(config, &())?;
    let is_text = task.settings.kind == TaskKind::Text;
    let opening = |text: &str, words| text.split_whitespace().take(words).collect::<Vec<_>>().join(" ");
    let mut inputs = task.examples(task.selection_split()).iter().map(|example| match is_text {
        true if !task.is_ilql() => opening(&example.input, 6),
        true if example.input.is_empty() => opening(&example.target, 2),
        _ => example.first_user_turn(),
    });
    let input =
        inputs.find(|input| input.len() < 200 && !input.contains(char::is_control)).unwrap_or("Your input".into());
    let (model, random) = (&config.settings.model, out.join(MODEL_DIR));
    let source = if model.init == WeightInit::Random { random.to_string_lossy() } else { (&model.source).into() };
    let out = out.to_string_lossy();
    let mut words = vec!["generate", "--model", &source, flag, &out];
    words.extend(task.is_ilql().then_some("--beta=0,1,4"));
    match model.precision {
        Precision::Auto => {}
        Precision::F32 => words.extend(["--precision", "f32"]),
        Precision::Int8 => words.extend(["--precision", "int8"]),
        Precision::Bf16 => words.extend(["--precision", "bf16"]),
    }
    words.extend(input.starts_with('-').then_some("--"));
    words.push(&input);
    Ok(command(&words))
}
