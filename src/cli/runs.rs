//! `train` and `eval`.

use std::path::{Path, PathBuf};

use super::arguments::{Eval, Train};
use super::terminal::Terminal;
use crate::adapter::Adapter;
use crate::api::{self, Evaluation};
use crate::config::{Config, Precision};
use crate::error::{Error, Result};
use crate::task::{Split, Task, save_outputs};
use crate::train::folder::{ADAPTER, CHECKPOINT, CONFIG};
use crate::train::{Start, Summary};

pub fn train(arguments: &Train, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    let out = arguments.out.clone().unwrap_or_else(|| default_folder(&arguments.config.config, arguments.resume));
    terminal.catch_interrupts();
    let summary = api::train(&config, &out, if arguments.resume { Start::Resume } else { Start::New }, terminal)?;

    let adapter = out.join(ADAPTER);
    let mut output = format!("\n{}\n", comparison(&summary));
    if summary.best_step > 0 {
        let bytes: u64 =
            adapter.read_dir().into_iter().flatten().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum();
        output += &format!("The expert is in {} ({} KB). Try it:\n\n", adapter.display(), bytes.div_ceil(1000));
        output += &format!("  {}\n", try_command(&config, &out)?);
    }
    Ok(output)
}

/// `runs/<name>`, unless a run is being resumed from its own config.
fn default_folder(config: &Path, resume: bool) -> PathBuf {
    match config.parent() {
        Some(folder) if resume && config.ends_with(CONFIG) && folder.join(CHECKPOINT).exists() => {
            Path::new(".").join(folder)
        }
        _ => Path::new("runs").join(config.file_stem().unwrap_or_default()),
    }
}

pub fn comparison(summary: &Summary) -> String {
    let Summary { metric, split, base, tuned, difference, best_step, steps, seconds } = summary;
    let mut lines = vec![format!("The {metric} on {} {split} rows, after {steps} steps and {seconds:.0} s:", base.n)];
    lines.push(format!("  base    {:.3}", base.score));
    if *best_step == 0 {
        lines.push(format!(
            "  tuned   {:.3}  (no step beat the base model on validation, so the base is kept)",
            tuned.score
        ));
    } else {
        lines.push(format!("  tuned   {:.3}  (step {best_step}, the best on validation)", tuned.score));
        lines.push(format!(
            "  change {:+.3}  (95% interval {:+.3} to {:+.3})",
            difference.mean, difference.low, difference.high
        ));
        if difference.high < 0.0 {
            lines.push("The tuned model is worse on these rows.".into());
        } else if difference.low <= 0.0 {
            lines.push("The interval includes 0, so these rows do not prove a gain.".into());
        }
        if *split == Split::Validation {
            lines.push("These rows also picked the step, which flatters it. Set `task.test` for a fair figure.".into());
        }
    }
    lines.join("\n") + "\n"
}

/// A command that puts one of the task's inputs to the expert, quoted so that a shell takes every word as text.
fn try_command(config: &Config, out: &Path) -> Result<String> {
    let task = Task::load(config, &())?;
    let mut inputs = task.examples(Split::Validation).iter().map(|example| &example.input[..]);
    let input = inputs.find(|input| input.len() < 200 && !input.contains(char::is_control)).unwrap_or("Your input");
    let program = std::env::args_os().next().map_or("temper".into(), |program| program.to_string_lossy().into_owned());
    let (model, out) = (&config.settings.model, out.to_string_lossy());
    let mut words = vec![&program[..], "generate", "--model", &model.source, "--adapter", &out, "--as-trained"];
    match model.precision {
        Precision::Auto => {}
        Precision::F32 => words.extend(["--precision", "f32"]),
        Precision::Bf16 => words.extend(["--precision", "bf16"]),
    }
    words.extend(input.starts_with('-').then_some("--"));
    words.push(input);
    Ok(shlex::Quoter::new().allow_nul(true).join(words).unwrap_or_default())
}

pub fn eval(arguments: &Eval, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    if let Some(path) = arguments.outputs.as_ref().filter(|path| path.exists()) {
        return Err(Error::input(path.display(), "it already exists", "give --outputs a new file"));
    }
    let task = Task::load(&config, terminal)?;
    let split = arguments.split.unwrap_or(task.final_split());
    let graded = match &arguments.predictions {
        Some(path) => api::grade_predictions(&task, split, path)?,
        None => api::grade_model(
            &task,
            arguments.adapter.as_ref().map(Adapter::load).transpose()?.as_ref(),
            split,
            terminal,
        )?,
    };
    if let Some(path) = &arguments.outputs {
        save_outputs(path, &graded)?;
    }
    let evaluation @ Evaluation { metric, score, n } = &Evaluation::of(&graded);
    Ok(if arguments.json {
        format!("{}\n", serde_json::json!(evaluation))
    } else {
        format!("{metric} {score:.3} on {n} {split} rows\n")
    })
}
