//! The public functions. They fix the backend, so no Burn type shows in a signature.

mod model;

use std::path::Path;

pub use model::{GenerateOptions, Model, Prompt, Scored};
use serde::Serialize;

use crate::adapter::Adapter;
use crate::backend::{Selected, open_device};
use crate::config::Config;
use crate::data::{Row, Table};
use crate::error::{Error, Result};
use crate::generate::Sampling;
use crate::memory::Estimate;
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::dispatch::Experts;
use crate::task::{Draw, Exam, Example, Graded, Score, Split, Task};
use crate::train::{Start, Summary};

/// Runs `work` on a thread of the pool. Each kernel would otherwise have to be handed over and waited for.
fn in_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| work())
}

/// Trains the adapter that `config` describes, and writes the run to the folder `out`.
pub fn train(config: &Config, out: impl AsRef<Path>, start: Start, monitor: &dyn Monitor) -> Result<Summary> {
    let (out, device) = (out.as_ref(), open_device()?);
    in_pool(|| crate::train::train::<Selected>(config, out, start, device, monitor))
}

/// A model's score on one split.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// What the score measures.
    pub metric: String,
    /// An accuracy from 0 to 1, or a mean reward.
    pub score: f64,
    /// The number of rows, less any on which the grader failed.
    pub n: usize,
}

impl Evaluation {
    pub(crate) fn of(task: &Task, graded: &[Graded]) -> Self {
        let Score { score, n } = Score::of(graded);
        Self { metric: task.metric().to_owned(), score, n }
    }
}

/// Grades greedy replies to one split of the task in `config`.
pub fn evaluate(config: &Config, adapter: Option<&Adapter>, split: Split, monitor: &dyn Monitor) -> Result<Evaluation> {
    let task = Task::load(config, monitor)?;
    Ok(Evaluation::of(&task, &grade_model(&task, adapter, split, monitor)?))
}

/// The split as an exam, and the task's model, once it is known that `adapters` fit beside it.
fn prepare<'a>(
    task: &'a Task,
    adapters: &[&Adapter],
    split: Split,
    monitor: &dyn Monitor,
) -> Result<(Exam<'a>, Pretrained<Selected>)> {
    let (config, device) = (task.config, open_device()?);
    task.require(split)?;
    task.ready()?;
    let files = ModelFiles::open(&config.settings.model.source, config.template_date(), monitor)?;
    let exam = Exam::new(task, split, &files, Sampling::default())?;
    files.tokenizer.template.warn_if_plain(monitor);
    let (weights, storage) = files.weights(config.settings.model.precision, monitor)?;
    let sites = Adapter::stretched(adapters, files.architecture.sites());
    let estimate = Estimate::new::<Selected>(&files.architecture, storage).loading().adapting(&sites);
    estimate.generating(exam.examples.len() as f64, exam.longest()).check(&config.place("model.source"))?;
    Ok((exam, files.load::<Selected>(weights, storage, device, monitor)?))
}

pub(crate) fn grade_model<'a>(
    task: &'a Task,
    adapter: Option<&Adapter>,
    split: Split,
    monitor: &dyn Monitor,
) -> Result<Vec<Graded<'a>>> {
    in_pool(|| {
        let (exam, model) = prepare(task, adapter.as_slice(), split, monitor)?;
        exam.evaluate(&model, &model.overlay(adapter, monitor)?, monitor)
    })
}

/// Each row is answered by the expert chosen for it, with the task's own prompt.
pub(crate) fn grade_dispatched<'a>(
    task: &'a Task,
    experts: &Experts,
    split: Split,
    monitor: &dyn Monitor,
) -> Result<Vec<Graded<'a>>> {
    in_pool(|| {
        let (exam, model) = prepare(task, &experts.adapters(), split, monitor)?;
        let inputs: Vec<&str> = exam.examples.iter().map(|example| &example.input[..]).collect();
        let mut answers = vec![("", String::new()); inputs.len()];
        for group in experts.sort(&model, &inputs, monitor)? {
            let draws: Vec<Draw> = group.indices.iter().copied().map(Draw::greedy).collect();
            let replies = exam.reply(&model, &model.overlay(group.adapter, monitor)?, &draws, monitor)?;
            group.indices.iter().zip(replies).for_each(|(&row, reply)| answers[row] = (group.name, reply.text));
        }
        let mut graded = task.evaluate(task.examples(split), answers.iter().map(|(_, text)| &text[..]), monitor)?;
        graded.iter_mut().zip(&answers).for_each(|(row, (name, _))| row.expert = Some((*name).to_owned()));
        Ok(graded)
    })
}

/// Grades the `text` of each row of a file, in the split's order.
pub(crate) fn grade_predictions<'a>(
    task: &'a Task,
    split: Split,
    path: &Path,
    monitor: &dyn Monitor,
) -> Result<Vec<Graded<'a>>> {
    let (examples, rows) = (task.require(split)?, Table::read(path)?.rows);
    if rows.len() != examples.len() {
        let problem = format!("it has {} rows, but the {split} split has {}", rows.len(), examples.len());
        return Err(Error::input(
            path.display(),
            problem,
            "give one prediction for each row, in order, or choose another --split",
        ));
    }
    let is_astray = |(row, example): &(&Row, &Example)| row.text("input").is_ok_and(|input| input != example.input);
    if let Some((row, example)) = rows.iter().zip(examples).find(is_astray) {
        monitor.warning(&format!(
            "{}: its `input` is not that of {}; predictions must be in the split's order",
            row.place, example.row.place
        ));
    }
    let texts = rows.iter().map(|row| row.text("text")).collect::<Result<Vec<_>>>()?;
    task.ready()?;
    task.evaluate(task.examples(split), texts.iter().map(String::as_str), monitor)
}
