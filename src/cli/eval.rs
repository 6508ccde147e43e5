//! `eval`.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};

use super::flags::{AsTrained, ConfigArguments, DispatchArguments, Division, SteeringArguments, split_parser};
use super::terminal::Terminal;
use super::text::change;
use crate::adapter::Adapter;
use crate::api::{Evaluation, Evaluator};
use crate::distributed::is_main_process;
use crate::task::{EvalResults, Split};
use crate::util::error::{Error, Result};
use crate::util::files::AtomicFile;
use crate::util::monitor::Monitor;

#[derive(Args)]
pub struct Eval {
    #[command(flatten)]
    pub config: ConfigArguments,
    /// An adapter folder, a run folder, or a folder of PEFT or ESFT
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    #[command(flatten)]
    pub dispatch: DispatchArguments,
    #[command(flatten)]
    pub prompting: AsTrained,
    /// The rows to score [default: test, or validation if there is none]
    #[arg(long, value_parser = split_parser())]
    pub split: Option<Split>,
    /// Grade the `text` of this file's rows, and load no model; they are matched by `input` or `id`, or else by order
    #[arg(long, value_name = "FILE", conflicts_with_all = ["adapter", "experts"])]
    pub predictions: Option<PathBuf>,
    /// Save every reply with its verdict to this new file, as JSON lines [default: a new file in runs/]
    #[arg(long, value_name = "FILE")]
    pub outputs: Option<PathBuf>,
    /// Compare with the saved outputs of another evaluation on the same rows
    #[arg(long, value_name = "FILE")]
    pub against: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub steering: SteeringArguments,
    #[command(flatten)]
    pub division: Division,
}

pub fn eval(arguments: &Eval, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    let (betas, sweep) = (&arguments.steering.beta, arguments.steering.sweep());
    let outputs = Vec::from_iter(sweep.iter().map(|steering| outputs(arguments, steering.beta)));
    for path in outputs.iter().flatten() {
        if path.exists() {
            return Err(Error::input(path.display(), "it already exists", "give --outputs a new file"));
        }
        // So that a folder which cannot be written shows before the work, and not after it.
        AtomicFile::new(path)?;
    }
    let adapter = arguments.adapter.as_ref().map(Adapter::load).transpose()?;
    let experts = arguments.dispatch.load(terminal)?;
    let adapters = experts.as_ref().map_or_else(|| Vec::from_iter(&adapter), |experts| experts.adapters());
    let evaluator = Evaluator::new(&config, &adapters, arguments.split, arguments.prompting.as_trained, terminal)?;
    let (task, split) = (&evaluator.task, evaluator.split);
    let mut against =
        arguments.against.as_ref().map(|path| EvalResults::read(path, task, split, terminal)).transpose()?;
    if arguments.steering.is_given()
        && (arguments.predictions.is_some() || experts.is_some() || !task.can_grade_replies())
    {
        let remedy =
            "use them on one model and a task with a grader, such as `task.command`; `temper generate` needs none";
        return Err(Error::input("--beta, --temperature, --top-k and --mask", "they have no effect here", remedy));
    }
    let mut assessments = match (&arguments.predictions, &experts) {
        (Some(path), _) => vec![evaluator.assess_predictions(path)?],
        (None, Some(experts)) => vec![evaluator.assess_dispatched(experts)?],
        (None, None) => evaluator.assess_model(adapter.as_ref(), &sweep)?,
    };
    let lowest = assessments.iter().chain(&against).map(EvalResults::failure_score).fold(0.0, f64::min);
    assessments.iter_mut().chain(&mut against).for_each(|assessment| assessment.lower_failure_score(lowest));
    let mut output = String::new();
    for (index, (assessment, path)) in assessments.iter().zip(outputs).enumerate() {
        if is_main_process() {
            save(path, &arguments.config.config, split, assessment, terminal)?;
        }
        // Without other outputs, a sweep is compared with its first beta.
        let (mut facts, mut text) = describe(&evaluator, assessment, against.as_ref().or(assessments[..index].first()));
        if let Some(beta) = betas.get(index) {
            (facts["beta"], text) = (json!(beta.to_string().parse::<f64>().ok()), format!("beta {beta}: {text}"));
        }
        output += &if arguments.json { format!("{facts}\n") } else { text };
    }
    Ok(output)
}

/// The file that was asked for. A sweep has one for each beta.
fn outputs(arguments: &Eval, beta: Option<f32>) -> Option<PathBuf> {
    let path = arguments.outputs.clone()?;
    let Some(beta) = beta.filter(|_| arguments.steering.beta.len() > 1) else { return Some(path) };
    Some(path.with_file_name(format!("{}-beta-{beta}.jsonl", path.file_stem().unwrap_or_default().display())))
}

/// As facts and as text.
fn describe(evaluator: &Evaluator, assessment: &EvalResults, against: Option<&EvalResults>) -> (Value, String) {
    let (evaluation, split) = (&evaluator.summarise(assessment), evaluator.split);
    let Evaluation { metric, score, n, metrics, .. } = evaluation;
    let (mut facts, mut text) = (json!(evaluation), format!("{metric} {score:.3} on {n} {split} rows\n"));
    if let Some(other) = against {
        let difference = assessment.difference_from(other, evaluator.exposure);
        (facts["difference"], text) = (json!(difference), format!("{text}  {}\n", change(&difference)));
    }
    for (count, what) in [
        (evaluation.repeated_rows, "further rows repeat those of another split, and are left out"),
        (evaluation.cut_replies, "replies were cut at the limit on new tokens"),
        (evaluation.ungraded_replies, "replies broke the grader, and count as wrong"),
    ] {
        if count > 0 {
            text += &format!("  {count} {what}\n");
        }
    }
    text.extend(
        metrics.iter().filter(|(name, _)| *name != metric).map(|(name, value)| format!("  {name:<15}{value:>8.3}\n")),
    );
    let counts = assessment.dispatch_counts();
    if !counts.is_empty() {
        let shares: Vec<String> = counts.iter().map(|(name, count)| format!("{name} {count}")).collect();
        (facts["experts"], text) = (json!(counts), format!("{text}experts chosen: {}\n", shares.join(", ")));
    }
    (facts, text)
}

/// To the file asked for, or else to a new one in `runs/`. Failing at the latter does not cost the user the score.
fn save(
    asked: Option<PathBuf>,
    config: &Path,
    split: Split,
    assessment: &EvalResults,
    terminal: &Terminal,
) -> Result<()> {
    if let Some(path) = asked {
        return assessment.save(&path);
    }
    let saved = claim(config, split).and_then(|path| assessment.save(&path).map(|()| path));
    match saved {
        Ok(path) => terminal.note(&format!("The replies and their verdicts are in {}", path.display())),
        Err(error) => terminal.warning(&format!("the replies are not saved (--outputs names another file). {error}")),
    }
    Ok(())
}

/// Creates the first free file of a numbered series, so that evaluations side by side each get their own.
fn claim(config: &Path, split: Split) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let path = Path::new("runs")
            .join(format!("{}-{split}-{number}.jsonl", config.file_stem().unwrap_or_default().display()));
        match std::fs::create_dir_all("runs").map(|()| std::fs::File::create_new(&path)) {
            Ok(Ok(_)) => return Ok(path),
            Ok(Err(cause)) if cause.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
            Ok(Err(cause)) | Err(cause) => return Err(Error::writing(&path, &cause)),
        }
    }
}
