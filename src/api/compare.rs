//! Puts finished runs side by side. It reads only their folders, and loads no model.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::evaluator::align_failure_scores;
use crate::config::{Metric, RUN_CONFIG, RUN_METRICS, RUN_SUMMARY};
use crate::data::read_rows;
use crate::task::{Difference, EvalResults, Exposure, SeenRows, Split};
use crate::train::Summary;
use crate::train::run_dir::{ADAPTER_DIR, tuned_outputs};
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_text, total_file_bytes};
use crate::util::monitor::Monitor;

/// Several runs, scored on the rows that all of them were judged on.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// What the scores measure.
    pub metric: String,
    /// The split of the rows. If the runs differ in that, it is the one that proves the least.
    pub split: Split,
    /// The number of rows.
    pub n: usize,
    /// The runs, in the order in which they were given.
    pub runs: Vec<ComparedRun>,
}

/// One run of a [`Comparison`].
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ComparedRun {
    /// Its folder.
    pub run: PathBuf,
    /// Its score on the shared rows.
    pub score: f64,
    /// Its score minus that of the first run, with the paired 95% interval. The first run has none.
    pub difference: Option<Difference>,
    /// The time that it took.
    pub seconds: f64,
    /// The size of its adapter's files.
    pub adapter_bytes: u64,
    /// Its value of each key of the config in which the runs differ. A key that it does not have is null.
    pub settings: BTreeMap<String, Value>,
}

struct LoadedRun {
    folder: PathBuf,
    summary: Summary,
    /// Its outputs, by the input and the number of earlier rows with that input.
    rows: BTreeMap<(String, usize), Map<String, Value>>,
    settings: BTreeMap<String, Value>,
}

/// Compares finished runs of a language model with the first of them. Each of `folders` is a run, or holds runs.
///
/// ```no_run
/// let comparison = temper::compare(&["runs/first", "runs/second"], &())?;
/// for run in &comparison.runs {
///     println!("{}: {:.3}", run.run.display(), run.score);
/// }
/// # Ok::<(), temper::Error>(())
/// ```
pub fn compare(folders: &[impl AsRef<Path>], monitor: &dyn Monitor) -> Result<Comparison> {
    let mut runs = Vec::new();
    for folder in folders {
        runs.extend(load_runs_in(folder.as_ref(), monitor)?);
    }
    compare_runs(&runs, monitor)
}

fn compare_runs(runs: &[LoadedRun], monitor: &dyn Monitor) -> Result<Comparison> {
    let [first, _, ..] = runs else {
        return Err(Error::input(
            "the comparison",
            "it needs at least two finished runs",
            "name more, or a folder of them",
        ));
    };
    let metric: Metric = serde_json::from_value(json!(first.summary.metric))
        .map_err(|cause| Error::input(first.folder.display(), cause, "compare runs of a language model"))?;
    let mut shared_keys: Vec<&(String, usize)> = first.rows.keys().collect();
    for run in runs {
        let refuse = |problem: String, help: &str| Err(Error::input(run.folder.display(), problem, help));
        if run.summary.metric != first.summary.metric {
            let problem =
                format!("it is judged by {}, and {} by {}", run.summary.metric, first.folder.display(), metric.name());
            return refuse(problem, "compare runs with the same `train.metric`");
        }
        shared_keys.retain(|key| run.rows.contains_key(key));
        if shared_keys.is_empty() {
            let help = "score each on one file with `temper eval --adapter RUN`, and compare by --against";
            return refuse("it was judged on other rows than the runs before it".to_owned(), help);
        }
    }
    warn_of_other_rows(runs, &shared_keys, monitor);

    let has_split = |split: &Split| runs.iter().any(|run| run.summary.split == *split);
    let split = Split::ALL.into_iter().find(has_split).unwrap_or(Split::Test);
    let exposure = match split {
        Split::Train => Exposure::TrainedOn,
        Split::Validation => {
            Exposure::PickedAmong(runs.iter().map(|run| SeenRows::count_candidates(&run.folder)).max().unwrap_or(1))
        }
        Split::Test => Exposure::HeldOut,
    };
    let results_of = |run: &LoadedRun| {
        EvalResults::from_saved_rows(shared_keys.iter().map(|key| run.rows[key].clone()).collect(), metric)
    };
    let mut results: Vec<EvalResults> = runs.iter().map(results_of).collect();
    align_failure_scores(&mut results, None);

    let all_keys: BTreeSet<&String> = runs.iter().flat_map(|run| run.settings.keys()).collect();
    let differs = |key: &&String| runs.iter().any(|run| run.settings.get(*key) != first.settings.get(*key));
    let differing_keys: Vec<&String> = all_keys.into_iter().filter(differs).collect();
    let mut compared = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let setting = |&key: &&String| (key.clone(), run.settings.get(key).cloned().unwrap_or_default());
        compared.push(ComparedRun {
            run: run.folder.clone(),
            score: results[index].score().score,
            difference: (index > 0).then(|| results[index].difference_from(&results[0], exposure)),
            seconds: run.summary.seconds,
            adapter_bytes: total_file_bytes(&run.folder.join(ADAPTER_DIR)),
            settings: differing_keys.iter().map(setting).collect(),
        });
    }
    Ok(Comparison { metric: metric.name().to_owned(), split, n: results[0].score().n, runs: compared })
}

fn warn_of_other_rows(runs: &[LoadedRun], shared_keys: &[&(String, usize)], monitor: &dyn Monitor) {
    let first = &runs[0];
    for run in runs {
        let name = run.folder.display();
        if run.rows.len() > shared_keys.len() {
            let num_own = run.rows.len() - shared_keys.len();
            monitor.warning(&format!(
                "{name}: {num_own} of its {} rows are not in every run, and are left out",
                run.rows.len()
            ));
        }
        let has_other_target = |key: &&&(String, usize)| {
            run.rows[**key].get("target").zip(first.rows[**key].get("target")).is_some_and(|(own, other)| own != other)
        };
        let num_relabelled = shared_keys.iter().filter(has_other_target).count();
        if num_relabelled > 0 {
            monitor.warning(&format!(
                "{name}: {num_relabelled} rows have another target than in the first run; each run is scored by its own"
            ));
        }
    }
}

/// Loads the run that `folder` is, or the finished runs that it holds.
fn load_runs_in(folder: &Path, monitor: &dyn Monitor) -> Result<Vec<LoadedRun>> {
    let is_run = |folder: &Path| folder.join(RUN_METRICS).exists() || folder.join(RUN_SUMMARY).exists();
    if is_run(folder) {
        let Some(summary) = Summary::read(folder)? else {
            return Err(Error::input(
                folder.display(),
                "the run has not finished",
                "go on with `temper train --resume`",
            ));
        };
        return Ok(vec![load_run(folder, summary)?]);
    }
    let mut runs = Vec::new();
    for name in list_dir(folder).into_iter().filter(|name| !name.starts_with('.') && is_run(&folder.join(name))) {
        let run_dir = folder.join(name);
        match Summary::read(&run_dir)? {
            Some(summary) => runs.push(load_run(&run_dir, summary)?),
            None => monitor.warning(&format!("{} has not finished, and is left out", run_dir.display())),
        }
    }
    if runs.is_empty() {
        return Err(Error::input(
            folder.display(),
            "there is no finished run here",
            "give a folder that `temper train` wrote",
        ));
    }
    Ok(runs)
}

fn load_run(folder: &Path, summary: Summary) -> Result<LoadedRun> {
    let outputs = tuned_outputs(folder, summary.split);
    if !outputs.exists() {
        let problem = "it has no replies of a tuned language model";
        return Err(Error::input(folder.display(), problem, "give whole folders that `temper train` wrote"));
    }
    let mut rows = BTreeMap::new();
    let mut counts = HashMap::<String, usize>::new();
    for row in read_rows(&outputs, &["input"], &())? {
        let input = row.text("input")?;
        let count = counts.entry(input.clone()).or_default();
        rows.insert((input, *count), row.into_fields());
        *count += 1;
    }

    let config_path = folder.join(RUN_CONFIG);
    let mut config: toml::Table = read_text(&config_path)?
        .parse()
        .map_err(|cause: toml::de::Error| Error::input(config_path.display(), cause.message(), "copy the run again"))?;
    config.remove("defaults");
    let mut settings = BTreeMap::new();
    for (name, value) in config {
        match value {
            toml::Value::Table(section) => {
                settings.extend(section.into_iter().map(|(key, value)| (format!("{name}.{key}"), json!(value))));
            }
            value => settings.extend([(name, json!(value))]),
        }
    }
    Ok(LoadedRun { folder: folder.to_owned(), summary, rows, settings })
}
