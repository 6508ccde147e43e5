//! Scores the weights of an export on the rows that its run was judged on, to show what quantising has cost.

use std::path::PathBuf;

use serde::Serialize;

use super::evaluator::{Evaluator, PromptOrigin};
use crate::adapter::Adapter;
use crate::checkpoint::Weights;
use crate::config::{Config, Metric, RUN_CONFIG, TaskKind};
use crate::task::{Difference, EvalResults, SeenRows, Split};
use crate::train::Summary;
use crate::train::run_dir::tuned_outputs;
use crate::util::error::{ErrorKind, Result};
use crate::util::monitor::Monitor;

/// The score of an export's weights, beside that of its run on the same rows.
///
/// Temper's own kernels compute it. llama.cpp also rounds activations, which changes a few more replies.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ExportScore {
    /// What the scores measure.
    pub metric: String,
    /// The split of the rows.
    pub split: Split,
    /// The number of rows.
    pub n: usize,
    /// The score of the run's adapter.
    pub run: f64,
    /// The score of the export's weights.
    pub export: f64,
    /// The export's score minus the run's, with its paired 95% interval.
    pub difference: Difference,
    /// The share of rows on which the export gives the run's reply when it is decoded without labels or a schema, as
    /// other programs decode it. It is `None` if the run generated no replies.
    pub agreement: Option<f64>,
}

/// The run that made an adapter.
pub(super) struct FinishedRun<'a> {
    adapter: &'a Adapter,
    pub folder: PathBuf,
    pub summary: Summary,
}

impl<'a> FinishedRun<'a> {
    /// Returns `None` unless the adapter lies in the folder of a finished run.
    pub fn of(adapter: &'a Adapter) -> Result<Option<Self>> {
        let Some(folder) = SeenRows::run_dir_of(adapter.folder()) else { return Ok(None) };
        Ok(Summary::read(&folder)?.map(|summary| Self { adapter, folder, summary }))
    }

    /// Scores the merged `weights` of `model`. If that cannot be done it is a warning, since the export itself is sound,
    /// unless the score `is_required`.
    pub fn score_export(
        &self,
        model: &str,
        weights: Weights,
        is_required: bool,
        monitor: &dyn Monitor,
    ) -> Result<Option<ExportScore>> {
        let score = Config::load(self.folder.join(RUN_CONFIG), &[]).and_then(|mut config| {
            // The folder may be somebody else's, and an export is not expected to run what it names.
            let task = &config.settings.task;
            if !is_required && (task.command.is_some() || task.kind == TaskKind::Code) {
                monitor.note("note: the export is not scored, since the run's grader runs a command or code; --score allows that");
                return Ok(None);
            }
            model.clone_into(&mut config.settings.model.source);
            self.compare(&config, weights, monitor)
        });
        match score {
            Err(error) if !is_required && error.kind() != ErrorKind::Interrupted => {
                monitor.warning(&format!("the export is not scored on the run's rows: {error}"));
                Ok(None)
            }
            other => other,
        }
    }

    fn compare(&self, config: &Config, weights: Weights, monitor: &dyn Monitor) -> Result<Option<ExportScore>> {
        let split = self.summary.split;
        let evaluator = Evaluator::new(config, &[self.adapter], Some(split), PromptOrigin::Adapter, monitor)?;
        let judge = match evaluator.task.metric() {
            Metric::ValueError => Some("by its value heads"),
            Metric::PreferenceAccuracy => Some("against its base model"),
            Metric::TeacherKl => Some("against its teacher"),
            _ => None,
        };
        if let Some(judge) = judge {
            monitor.note(&format!("note: the export is not scored, since the run was judged {judge}"));
            return Ok(None);
        }
        let mut of_run = EvalResults::read(&tuned_outputs(&self.folder, split), &evaluator.task, split, monitor)?;
        let mut evaluation = evaluator.evaluate_merged(self.adapter, weights, &of_run)?;
        let of_export = &mut evaluation.results;
        of_export.lower_failure_score(of_run.failure_score());
        of_run.lower_failure_score(of_export.failure_score());
        Ok(Some(ExportScore {
            metric: of_export.metric.name().to_owned(),
            split,
            n: of_export.score().n,
            run: of_run.score().score,
            export: of_export.score().score,
            difference: of_export.difference_from(&of_run, evaluator.exposure),
            agreement: evaluation.agreement,
        }))
    }
}
