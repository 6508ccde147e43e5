//! `temper eval`.

use std::io::ErrorKind::AlreadyExists;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::flags::{AsTrainedArgs, ConfigArgs, DispatchArgs, ParallelismArgs, SteeringArgs, split_parser};
use super::terminal::Terminal;
use super::text::format_difference;
use crate::adapter::Adapter;
use crate::api::Evaluation;
use crate::api::evaluator::{Evaluator, PromptOrigin, align_failure_scores};
use crate::distributed::is_main_process;
use crate::task::{Difference, EvalResults, Split};
use crate::train::run_dir::{OUTPUTS_DIR, tuned_outputs};
use crate::util::error::{Error, Result};
use crate::util::files::AtomicFile;
use crate::util::monitor::Monitor;

/// The folder for the replies, unless `--outputs` names a file.
const DEFAULT_OUTPUTS_DIR: &str = "runs";

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    /// An adapter folder, a run folder, or a folder of PEFT or ESFT
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    #[command(flatten)]
    pub dispatch: DispatchArgs,
    #[command(flatten)]
    pub prompting: AsTrainedArgs,
    /// The rows to score [default: test, or validation if there is none]
    #[arg(long, value_parser = split_parser())]
    pub split: Option<Split>,
    /// Grade the `text` of this file's rows, and load no model; they are matched by `input` or `id`, or else by order
    #[arg(long, value_name = "FILE", conflicts_with_all = ["adapter", "experts"])]
    pub predictions: Option<PathBuf>,
    /// Save every reply with its verdict to this new file, as JSON lines [default: a new file in runs/]
    #[arg(long, value_name = "FILE")]
    pub outputs: Option<PathBuf>,
    /// Compare with a run folder, or the saved outputs of another evaluation, on the same rows
    #[arg(long, value_name = "FILE")]
    pub against: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub steering: SteeringArgs,
    #[command(flatten)]
    pub parallelism: ParallelismArgs,
}

pub fn run(arguments: &EvalArgs, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    let sweep = arguments.steering.sweep();
    let output_paths: Vec<_> = sweep.iter().map(|decoding| output_path(arguments, decoding.beta)).collect();
    for path in output_paths.iter().flatten() {
        check_can_create(path)?;
    }

    let adapter = arguments.adapter.as_ref().map(Adapter::load).transpose()?;
    let adapter_set = arguments.dispatch.load(terminal)?;
    let adapters = match &adapter_set {
        Some(adapter_set) => adapter_set.router.adapters(),
        None => adapter.as_slice().iter().collect(),
    };
    let prompt_origin = if arguments.prompting.as_trained { PromptOrigin::Adapter } else { PromptOrigin::Config };
    let evaluator = Evaluator::new(&config, &adapters, arguments.split, prompt_origin, terminal)?;
    let mut against = match &arguments.against {
        Some(path) => {
            Some(EvalResults::read(&outputs_in(path, evaluator.split), &evaluator.task, evaluator.split, terminal)?)
        }
        None => None,
    };
    let can_steer = arguments.predictions.is_none() && adapter_set.is_none() && evaluator.task.can_grade_replies();
    if arguments.steering.is_given() && !can_steer {
        let help =
            "use them on one model and a task with a grader, such as `task.command`; `temper generate` needs none";
        return Err(Error::input("--beta, --temperature, --top-k and --mask", "they have no effect here", help));
    }

    let mut all_results = if let Some(path) = &arguments.predictions {
        vec![evaluator.evaluate_predictions(&outputs_in(path, evaluator.split))?]
    } else if let Some(adapter_set) = &adapter_set {
        vec![evaluator.evaluate_dispatched(adapter_set)?]
    } else {
        evaluator.evaluate_model(adapter.as_ref(), &sweep)?
    };
    align_failure_scores(&mut all_results, against.as_mut());

    let mut output = String::new();
    for (index, results) in all_results.iter().enumerate() {
        if is_main_process() {
            match &output_paths[index] {
                Some(path) => results.save(path)?,
                None => save_to_default_dir(results, &arguments.config.config, evaluator.split, terminal),
            }
        }
        // Without `--against`, the later betas of a sweep are compared with the first.
        let first_of_sweep = if index > 0 { all_results.first() } else { None };
        let baseline = against.as_ref().or(first_of_sweep);
        let report = Report {
            evaluation: Evaluation::from_results(results, &evaluator),
            split: evaluator.split,
            difference: baseline.map(|baseline| results.difference_from(baseline, evaluator.exposure)),
            results,
            beta: sweep[index].beta,
        };
        output += &if arguments.json { report.to_json_line() } else { report.to_text() };
    }
    Ok(output)
}

/// Returns the tuned model's replies to `split` if `path` is a run's folder, and otherwise `path` itself.
fn outputs_in(path: &Path, split: Split) -> PathBuf {
    if path.join(OUTPUTS_DIR).is_dir() { tuned_outputs(path, split) } else { path.to_owned() }
}

/// Returns the file that `--outputs` asks for. A sweep has one for each beta.
fn output_path(arguments: &EvalArgs, beta: Option<f32>) -> Option<PathBuf> {
    let path = arguments.outputs.as_ref()?;
    match beta {
        Some(beta) if arguments.steering.beta.len() > 1 => {
            let stem = path.file_stem().unwrap_or_default().display();
            Some(path.with_file_name(format!("{stem}-beta-{beta}.jsonl")))
        }
        _ => Some(path.clone()),
    }
}

/// Tries the file now, so that a folder which cannot be written shows before the work, and not after it.
fn check_can_create(path: &Path) -> Result<()> {
    if path.exists() {
        return Err(Error::input(path.display(), "it already exists", "give --outputs a new file"));
    }
    AtomicFile::new(path)?;
    Ok(())
}

/// Saves the replies to a new file in [`DEFAULT_OUTPUTS_DIR`]. A failure is only a warning, so that the user still gets
/// the score.
fn save_to_default_dir(results: &EvalResults, config_path: &Path, split: Split, terminal: &Terminal) {
    let saved = create_numbered_file(config_path, split).and_then(|path| results.save(&path).map(|()| path));
    match saved {
        Ok(path) => terminal.note(&format!("The replies and their verdicts are in {}", path.display())),
        Err(error) => terminal.warning(&format!("the replies are not saved (--outputs names another file). {error}")),
    }
}

/// Creates the first free file of a numbered series, so that evaluations side by side each get their own.
fn create_numbered_file(config_path: &Path, split: Split) -> Result<PathBuf> {
    let stem = config_path.file_stem().unwrap_or_default().display();
    let mut number = 1;
    loop {
        let path = Path::new(DEFAULT_OUTPUTS_DIR).join(format!("{stem}-{split}-{number}.jsonl"));
        std::fs::create_dir_all(DEFAULT_OUTPUTS_DIR).map_err(|cause| Error::writing(&path, &cause))?;
        match std::fs::File::create_new(&path) {
            Ok(_) => return Ok(path),
            Err(cause) if cause.kind() == AlreadyExists => number += 1,
            Err(cause) => return Err(Error::writing(&path, &cause)),
        }
    }
}

/// What is printed of one evaluation.
struct Report<'a> {
    evaluation: Evaluation,
    split: Split,
    difference: Option<Difference>,
    results: &'a EvalResults,
    beta: Option<f32>,
}

impl Report<'_> {
    fn to_json_line(&self) -> String {
        let mut object = json!(self.evaluation);
        if let Some(difference) = &self.difference {
            object["difference"] = json!(difference);
        }
        let dispatch_counts = self.results.dispatch_counts();
        if !dispatch_counts.is_empty() {
            object["experts"] = json!(dispatch_counts);
        }
        if let Some(beta) = self.beta {
            // Going through its text keeps 0.1 from widening to 0.10000000149.
            object["beta"] = json!(beta.to_string().parse::<f64>().ok());
        }
        format!("{object}\n")
    }

    fn to_text(&self) -> String {
        let Evaluation { metric, score, n, metrics, .. } = &self.evaluation;
        let mut text = self.beta.map(|beta| format!("beta {beta}: ")).unwrap_or_default();
        text += &format!("{metric} {score:.3} on {n} {} rows\n", self.split);
        if let Some(difference) = &self.difference {
            text += &format!("  {}\n", format_difference(difference));
        }
        for (count, remark) in [
            (self.evaluation.repeated_rows, "further rows repeat those of another split, and are left out"),
            (self.evaluation.cut_replies, "replies were cut at the limit on new tokens"),
            (self.evaluation.ungraded_replies, "replies broke the grader, and count as wrong"),
        ] {
            if count > 0 {
                text += &format!("  {count} {remark}\n");
            }
        }
        for (name, value) in metrics {
            if name != metric {
                text += &format!("  {name:<15}{value:>8.3}\n");
            }
        }
        let dispatch_counts = self.results.dispatch_counts();
        if !dispatch_counts.is_empty() {
            let counts: Vec<String> = dispatch_counts.iter().map(|(name, count)| format!("{name} {count}")).collect();
            text += &format!("experts chosen: {}\n", counts.join(", "));
        }
        text
    }
}
