//! A grid search: one run for each combination of settings, and the choice among them on validation rows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::sweep_grid::{GridAxis, GridPoint, grid_points};
use super::trainer::train;
use crate::config::{Config, Metric};
use crate::task::{Split, Task};
use crate::train::checkpoint::CheckpointHeader;
use crate::train::run_dir::CHECKPOINT_FILE;
use crate::train::{LmIdentity, Start, Summary};
use crate::util::error::{Error, ErrorKind, Result};
use crate::util::files::{check_output_dir_is_empty, read_versioned, write_versioned};
use crate::util::monitor::{Monitor, check_stop};

const RECORD_FILE: &str = "sweep.json";
const FORMAT_VERSION: u64 = 1;

/// The options of [`sweep`].
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct SweepOptions {
    /// The keys that vary.
    pub grid: Vec<GridAxis>,
    /// Overrides for every run, such as `train.steps=100`.
    pub overrides: Vec<String>,
}

/// A finished [`sweep`].
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sweep {
    /// What the scores measure.
    pub metric: String,
    /// Each combination of settings, the best on validation rows first.
    pub candidates: Vec<SweepCandidate>,
    /// The folder of the run that was picked: the best on validation rows among the seeds of the first candidate.
    pub best: PathBuf,
    /// That run's result. Its test rows had no part in the choice.
    pub summary: Summary,
}

/// One combination of settings, with its run for each seed.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SweepCandidate {
    /// The value of each key of the grid but `seed`, as it was written.
    pub settings: BTreeMap<String, String>,
    /// The mean of its runs' validation scores, or `None` if one of them diverged.
    pub validation: Option<f64>,
    /// Its runs.
    pub runs: Vec<SweepRun>,
}

/// One run of a sweep.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SweepRun {
    /// Its folder.
    pub run: PathBuf,
    /// The validation score of its best step, or `None` if it diverged.
    pub validation: Option<f64>,
}

/// The content of [`RECORD_FILE`].
#[derive(Default, Serialize, Deserialize)]
struct SweepRecord {
    /// The runs that have ended, by the name of their folder.
    ended: BTreeMap<String, EndedRun>,
}

#[derive(Serialize, Deserialize)]
struct EndedRun {
    /// A hash of its settings and its rows.
    digest: String,
    validation: Option<f64>,
}

struct PlannedRun {
    point: GridPoint,
    config: Config,
    digest: String,
}

/// Trains the config at `config_path` once for each point of a grid, each in a folder within `out`, and picks the best
/// on validation rows. Runs that differ only in `seed` are judged by their mean.
///
/// Calling it again goes on where it stopped, and a larger grid reuses the runs that exist.
///
/// ```no_run
/// use temper::{GridAxis, SweepOptions};
///
/// let mut options = SweepOptions::default();
/// options.grid = vec![GridAxis::new("train.learning_rate", ["0.01", "0.03"]), GridAxis::new("seed", ["0", "1"])];
/// let sweep = temper::sweep("configs/quickstart.toml", &options, "runs/sweep", &())?;
/// println!("{}: {:.3}", sweep.best.display(), sweep.summary.tuned.score);
/// # Ok::<(), temper::Error>(())
/// ```
#[doc(alias = "GridSearchCV")]
pub fn sweep(
    config_path: impl AsRef<Path>,
    options: &SweepOptions,
    out: impl AsRef<Path>,
    monitor: &dyn Monitor,
) -> Result<Sweep> {
    sweep_in(config_path.as_ref(), options, out.as_ref(), monitor)
}

fn sweep_in(config_path: &Path, options: &SweepOptions, out: &Path, monitor: &dyn Monitor) -> Result<Sweep> {
    let (planned, metric) = plan(config_path, options, monitor)?;
    let record_path = out.join(RECORD_FILE);
    let mut record = SweepRecord::default();
    if record_path.exists() {
        record = read_versioned(&record_path, FORMAT_VERSION, "sweep into another folder with --out")?;
    } else {
        check_output_dir_is_empty(out)?;
        write_versioned(&record_path, FORMAT_VERSION, &record)?;
    }

    let mut candidates: IndexMap<BTreeMap<String, String>, Vec<SweepRun>> = IndexMap::new();
    for (number, PlannedRun { point, config, digest }) in (1..).zip(&planned) {
        check_stop(monitor)?;
        let name = point.folder_name();
        let run = out.join(&name);
        let validation = match record.ended.get(&name) {
            Some(ended)
                if ended.digest == *digest && (ended.validation.is_none() || Summary::read(&run)?.is_some()) =>
            {
                monitor.note(&format!("Run {number} of {}, {name}, has ended already", planned.len()));
                ended.validation
            }
            _ => {
                monitor.note(&format!("Run {number} of {}: {name}", planned.len()));
                let validation = train_one(config, &run, monitor)?;
                record.ended.insert(name, EndedRun { digest: digest.clone(), validation });
                write_versioned(&record_path, FORMAT_VERSION, &record)?;
                validation
            }
        };
        candidates.entry(point.without_seed()).or_default().push(SweepRun { run, validation });
    }
    pick(candidates, metric, out)
}

/// Loads the config of every run, so that a mistake in the grid shows before any training.
fn plan(config_path: &Path, options: &SweepOptions, monitor: &dyn Monitor) -> Result<(Vec<PlannedRun>, Metric)> {
    let mut planned = Vec::new();
    let mut first_judge = None;
    let mut has_effect = vec![false; options.grid.len()];
    for point in grid_points(&options.grid)? {
        check_stop(monitor)?;
        let assignments = point.assignments();
        let overrides: Vec<&str> = options.overrides.iter().chain(&assignments).map(String::as_str).collect();
        let config = Config::load(config_path, &overrides)?;
        for (axis, has_effect) in options.grid.iter().zip(&mut has_effect) {
            *has_effect |= !config.is_unused(&axis.key);
        }
        let task = Task::load(&config, &())?;
        task.require_examples(Split::Validation)?;

        // The input is left out, since the grid may vary the prompt that it is made with.
        let validation_rows: Vec<String> =
            task.examples(Split::Validation).iter().map(|example| example.row.json().to_owned()).collect();
        let judge = (task.metric(), validation_rows);
        if *first_judge.get_or_insert_with(|| judge.clone()) != judge {
            let problem = "its runs would be judged on different validation rows or by different metrics";
            return Err(Error::input("--grid", problem, "give all the same `task.validation` and `train.metric`"));
        }
        let digest = blake3::hash(json!([config.settings, task.digest()]).to_string().as_bytes()).to_hex().to_string();
        drop(task);
        planned.push(PlannedRun { point, config, digest });
    }
    if let Some((axis, _)) = options.grid.iter().zip(has_effect).find(|(_, has_effect)| !has_effect) {
        let problem = "the key has no effect with this adapter and method";
        return Err(Error::input(format!("--grid {}", axis.key), problem, "vary another"));
    }
    let (metric, _) = first_judge.expect("a grid has at least one point");
    Ok((planned, metric))
}

/// Trains or resumes one run, and returns its best validation score. Returns `None` if it diverges.
fn train_one(config: &Config, run: &Path, monitor: &dyn Monitor) -> Result<Option<f64>> {
    match train(config, run, Start::ResumeOrNew, monitor) {
        Ok(_) => Ok(CheckpointHeader::<LmIdentity>::read(&run.join(CHECKPOINT_FILE))?.best().map(|best| best.score)),
        Err(error) if error.kind() == ErrorKind::Diverged => {
            monitor.warning(&format!(
                "{} diverged, and its settings are ruled out: {}",
                run.display(),
                error.headline()
            ));
            Ok(None)
        }
        Err(error) if error.kind() == ErrorKind::Interrupted => {
            Err(Error::interrupted(format!("stopped in {}; the same command goes on from there", run.display())))
        }
        Err(error) => Err(error),
    }
}

fn pick(
    runs_by_settings: IndexMap<BTreeMap<String, String>, Vec<SweepRun>>,
    metric: Metric,
    out: &Path,
) -> Result<Sweep> {
    let sign = if Metric::lower_is_better(metric.name()) { 1.0 } else { -1.0 };
    let rank = |validation: Option<f64>| validation.map_or(f64::INFINITY, |score| sign * score);
    let mut candidates = Vec::new();
    for (settings, runs) in runs_by_settings {
        let total: Option<f64> = runs.iter().map(|run| run.validation).sum();
        candidates.push(SweepCandidate { settings, validation: total.map(|total| total / runs.len() as f64), runs });
    }
    candidates.sort_by(|left, right| rank(left.validation).total_cmp(&rank(right.validation)));

    let finished_runs = candidates[0].runs.iter().filter(|_| candidates[0].validation.is_some());
    let best = finished_runs.min_by(|left, right| rank(left.validation).total_cmp(&rank(right.validation)));
    let Some(best) = best.map(|best| best.run.clone()) else {
        return Err(Error::diverged(out.display(), "every setting diverged", "try a lower `train.learning_rate`"));
    };
    let summary =
        Summary::read(&best)?.ok_or_else(|| Error::input(best.display(), "its summary is gone", "sweep again"))?;
    Ok(Sweep { metric: metric.name().to_owned(), candidates, best, summary })
}
