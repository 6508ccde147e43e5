//! The public functions. They fix the backend, so no Burn type shows in a signature.

mod model;

use std::path::Path;

pub use model::{GenerateOptions, Model, Prompt, Scored};
use serde::Serialize;

use crate::adapter::Adapter;
use crate::backend::{Selected, open_device};
use crate::config::Config;
use crate::data::Table;
use crate::error::{Error, Result};
use crate::generate::Sampling;
use crate::memory::Estimate;
use crate::monitor::Monitor;
use crate::pretrained::ModelFiles;
use crate::task::{Exam, Graded, Split, Task, mean_score};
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
    /// From 0 to 1.
    pub score: f64,
    /// The number of rows.
    pub n: usize,
}

impl Evaluation {
    pub(crate) fn of(graded: &[Graded]) -> Self {
        Self { metric: Task::METRIC.to_owned(), score: mean_score(graded), n: graded.len() }
    }
}

/// Grades greedy replies to one split of the task in `config`.
pub fn evaluate(config: &Config, adapter: Option<&Adapter>, split: Split, monitor: &dyn Monitor) -> Result<Evaluation> {
    Ok(Evaluation::of(&grade_model(&Task::load(config, monitor)?, adapter, split, monitor)?))
}

pub(crate) fn grade_model<'a>(
    task: &'a Task,
    adapter: Option<&Adapter>,
    split: Split,
    monitor: &dyn Monitor,
) -> Result<Vec<Graded<'a>>> {
    let (config, device) = (task.config, open_device()?);
    task.require(split)?;
    in_pool(|| {
        let files = ModelFiles::open(&config.settings.model.source, config.template_date(), monitor)?;
        let exam = Exam::new(task, split, &files, Sampling::default())?;
        files.tokenizer.template.warn_if_plain(monitor);
        let (weights, storage) = files.weights(config.settings.model.precision, monitor)?;
        let sites = adapter.map(|adapter| adapter.sites(files.architecture.sites())).unwrap_or_default();
        let estimate = Estimate::new::<Selected>(&files.architecture, storage).loading().adapting(&sites);
        estimate.generating(exam.examples.len() as f64, exam.longest()).check(&config.place("model.source"))?;
        let model = files.load::<Selected>(weights, storage, device, monitor)?;
        exam.evaluate(&model, &model.overlay(adapter, monitor)?, monitor)
    })
}

/// Grades the `text` of each row of a file, in the split's order.
pub(crate) fn grade_predictions<'a>(task: &'a Task, split: Split, path: &Path) -> Result<Vec<Graded<'a>>> {
    let (examples, rows) = (task.require(split)?, Table::read(path)?.rows);
    if rows.len() != examples.len() {
        let problem = format!("it has {} rows, but the {split} split has {}", rows.len(), examples.len());
        return Err(Error::input(
            path.display(),
            problem,
            "give one prediction for each row, in order, or choose another --split",
        ));
    }
    examples.iter().zip(rows).map(|(example, row)| Ok(task.grade(example, row.text("text")?))).collect()
}
