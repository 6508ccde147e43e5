//! `train` and `classifier`.

use std::path::{Path, PathBuf};

use super::arguments::{Classifier, Train};
use super::terminal::Terminal;
use crate::adapter::CLASSIFIER;
use crate::api;
use crate::config::{Config, Init, Precision, TaskKind};
use crate::error::{Error, Result};
use crate::task::{Difference, Split, Task};
use crate::train::folder::{ADAPTER, CONFIG, MODEL, RunFolder};
use crate::train::{Start, Summary, classifier};

fn run(config: &Config, out: &Path, resume: bool, terminal: &Terminal) -> Result<Summary> {
    terminal.catch_interrupts();
    api::train(config, out, start(resume), terminal)
}

pub fn start(resume: bool) -> Start {
    if resume { Start::Resume } else { Start::New }
}

pub fn train(arguments: &Train, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    let out = folder_for(arguments);
    let summary = run(&config, &out, arguments.resume, terminal)?;

    let adapter = out.join(ADAPTER);
    let mut output =
        format!("\n{}\nThe report is {}.\n", comparison(&summary), out.join(crate::report::FILE).display());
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
    let path = match (arguments.resume, out.exists()) {
        (false, false) => classifier::prepare(&arguments.experts, arguments.other.as_deref(), terminal)?,
        (true, true) => out.join(CONFIG),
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
    Ok(format!("\n{}\nDispatch now uses {}. Try it:\n\n  {command}\n", comparison(&summary), out.display()))
}

/// The one that is asked for, or else `runs/<name>`, unless a run is being resumed from its own config.
pub fn folder_for(arguments: &Train) -> PathBuf {
    let config = &arguments.config.config;
    match (&arguments.out, config.parent()) {
        (Some(out), _) => out.clone(),
        (_, Some(folder))
            if arguments.resume && config.ends_with(CONFIG) && RunFolder::check(folder, Start::Resume).is_ok() =>
        {
            Path::new(".").join(folder)
        }
        _ => Path::new("runs").join(config.file_stem().unwrap_or_default()),
    }
}

pub fn change(Difference { mean, low, high }: &Difference) -> String {
    format!("change {mean:+.3}  (95% interval {low:+.3} to {high:+.3})")
}

pub fn comparison(summary: &Summary) -> String {
    let Summary { metric, split, base, tuned, difference, base_metrics, tuned_metrics, best_step, steps, seconds } =
        summary;
    let mut lines = vec![format!("The {metric} on {} {split} rows, after {steps} steps and {seconds:.0} s:", base.n)];
    lines.push(format!("  base    {:.3}", base.score));
    if *best_step == 0 {
        lines.push(format!(
            "  tuned   {:.3}  (no step beat the base model on validation, so the base is kept)",
            tuned.score
        ));
    } else {
        lines.push(format!("  tuned   {:.3}  (step {best_step}, the best on validation)", tuned.score));
        lines.push(format!("  {}", change(difference)));
        lines.extend(summary.caveats().into_iter().map(str::to_owned));
    }
    if !base_metrics.is_empty() {
        lines.push(format!("\n  {:<15}{:>9}{:>9}", "", "base", "tuned"));
        let pairs = base_metrics.iter().filter_map(|(name, base)| Some((name, base, tuned_metrics.get(name)?)));
        lines.extend(pairs.map(|(name, base, tuned)| format!("  {name:<15} {base:>8.3} {tuned:>8.3}")));
    }
    lines.join("\n") + "\n"
}

/// A command that puts one of the task's inputs to the expert.
fn try_command(config: &Config, flag: &str, out: &Path) -> Result<String> {
    let task = Task::load(config, &())?;
    let is_text = task.settings.kind == TaskKind::Text;
    let opening = |text: &str, words| text.split_whitespace().take(words).collect::<Vec<_>>().join(" ");
    let mut inputs = task.examples(Split::Validation).iter().map(|example| match is_text {
        true if !task.is_rated() => opening(&example.input, 6),
        true if example.input.is_empty() => opening(&example.target, 2),
        _ => example.opening(),
    });
    let input =
        inputs.find(|input| input.len() < 200 && !input.contains(char::is_control)).unwrap_or("Your input".into());
    let (model, random) = (&config.settings.model, out.join(MODEL));
    let source = if model.init == Init::Random { random.to_string_lossy() } else { (&model.source).into() };
    let (out, manner) = (out.to_string_lossy(), if is_text && !task.is_rated() { "--raw" } else { "--as-trained" });
    let mut words = vec!["generate", "--model", &source, flag, &out, manner];
    words.extend(task.is_rated().then_some("--beta=0,1,4"));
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

/// This program with these words, quoted so that a shell takes each as text.
pub fn command(words: &[&str]) -> String {
    let program = std::env::args_os().next().map_or("temper".into(), |program| program.to_string_lossy().into_owned());
    shlex::Quoter::new()
        .allow_nul(true)
        .join([&program[..]].into_iter().chain(words.iter().copied()))
        .unwrap_or_default()
}
