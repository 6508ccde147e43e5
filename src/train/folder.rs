//! A run's folder.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::state::{self, Subject};
use crate::config::Metric;
use crate::distributed::{is_writer, world};
use crate::error::{Error, Result};
use crate::files::{check_version, names_in, read_json, read_text, write_atomically, write_json};
use crate::monitor::Monitor;
use crate::report::{self, Section, events};
use crate::task::{Difference, Score, Split};

pub const CHECKPOINT: &str = "checkpoint.safetensors";
/// The one before it, in case that is damaged.
const PREVIOUS: &str = "checkpoint.previous.safetensors";
pub const CONFIG: &str = "config.toml";
pub const ADAPTER: &str = "adapter";
/// A model that was initialised at random.
pub const MODEL: &str = "model";
const METRICS: &str = "metrics.jsonl";
const EVENTS: &str = "events.out.tfevents.temper";
const LOCK: &str = ".lock";
const SUMMARY: &str = "summary.json";
const SUMMARY_VERSION: u64 = 1;

/// Whether a run is new.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// In a folder that is absent or empty.
    New,
    /// From the checkpoint in the folder.
    Resume,
}

/// How a run ended: the untouched model against the best adapter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// What the scores measure. Higher is better, except for `loss`, `value_error` and the `error` of column physics.
    pub metric: String,
    /// The test split, or validation if there is none. Validation also picked the adapter, so it flatters.
    pub split: Split,
    /// Without the adapter.
    pub base: Score,
    /// With it.
    pub tuned: Score,
    /// Tuned minus base.
    pub difference: Difference,
    /// Every metric of the base model by name, if more than one was measured.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub base_metrics: BTreeMap<String, f64>,
    /// The same with the adapter.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tuned_metrics: BTreeMap<String, f64>,
    /// The step that scored best on validation. 0 is the untouched model.
    pub best_step: usize,
    /// The steps taken.
    pub steps: usize,
    /// The time taken, added up over resumptions.
    pub seconds: f64,
}

impl Summary {
    /// Whether less is better.
    pub(crate) fn is_error(&self) -> bool {
        self.metric == "error" || Metric::ERRORS.iter().any(|error| error.name() == self.metric)
    }

    /// What should temper the reading of its figures.
    pub(crate) fn caveats(&self) -> Vec<&'static str> {
        let Difference { low, high, .. } = self.difference;
        let all = [
            (low <= 0.0 && high >= 0.0, "The interval includes 0, so these rows do not prove a gain."),
            (if self.is_error() { low > 0.0 } else { high < 0.0 }, "The tuned model is worse on these rows."),
            (
                self.split != Split::Test,
                "These rows also picked the step, which flatters it. Set `task.test` for a fair figure.",
            ),
        ];
        let all = all.into_iter().filter_map(|(applies, caveat)| applies.then_some(caveat));
        all.map(|caveat| {
            if self.metric == "error" { caveat.trim_end_matches(" Set `task.test` for a fair figure.") } else { caveat }
        })
        .collect()
    }

    /// `None` if the run has not finished.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        const REMEDY: &str = "delete it, and `temper train --resume` will write it again";
        let path = folder.join(SUMMARY);
        if !path.exists() {
            return Ok(None);
        }
        let summary: Value = read_json(&path, REMEDY)?;
        check_version(&path, summary["format_version"].as_u64(), SUMMARY_VERSION)?;
        serde_json::from_value(summary).map_err(|cause| Error::input(path.display(), cause, REMEDY))
    }
}

/// A folder that one process alone writes to. For the other ranks, its methods do nothing.
pub struct RunFolder {
    path: PathBuf,
    metrics: Option<File>,
    _lock: Option<File>,
}

impl RunFolder {
    /// Refuses a start that would overwrite anything, or that has nothing to resume. Changes nothing.
    pub fn check(path: &Path, start: Start) -> Result<()> {
        let refuse = |problem, remedy| Err(Error::input(path.display(), problem, remedy));
        match (start, [CHECKPOINT, PREVIOUS].iter().any(|name| path.join(name).exists())) {
            (Start::Resume, true) => Ok(()),
            (Start::Resume, false) => {
                refuse("there is no run here to resume", "check --out, or leave out --resume to start a new run")
            }
            (Start::New, true) => {
                refuse("a run already exists here", "go on with it with --resume, or choose another folder with --out")
            }
            (Start::New, false) if !path.exists() || is_unused(path) => Ok(()),
            (Start::New, false) => {
                refuse("something other than an empty folder exists here", "choose another folder with --out")
            }
        }
    }

    /// The checkpoint to resume from: the newest that is whole.
    pub fn checkpoint(path: &Path, monitor: &dyn Monitor) -> Result<PathBuf> {
        let [newest, previous] = [CHECKPOINT, PREVIOUS].map(|name| path.join(name));
        let Err(error) = state::verify(&newest) else { return Ok(newest) };
        state::verify(&previous).map_err(|_| error.clone())?;
        monitor.warning(&format!(
            "{}; going on from the checkpoint before it",
            error.to_string().lines().next().unwrap_or_default()
        ));
        Ok(previous)
    }

    /// Has the newest checkpoint outlive its replacement. Where the file system has no links, there is only ever one.
    pub fn keep_previous(&self) {
        let link = self.file(".tmp-previous");
        if is_writer()
            && fs::hard_link(self.file(CHECKPOINT), &link)
                .and_then(|()| fs::rename(&link, self.file(PREVIOUS)))
                .is_err()
        {
            let _ = fs::remove_file(link);
        }
    }

    /// Takes the newest checkpoint back, if there is one before it.
    pub fn restore_previous(&self) {
        if is_writer() {
            let _ = fs::rename(self.file(PREVIOUS), self.file(CHECKPOINT));
        }
    }

    pub fn open(path: &Path, start: Start) -> Result<Self> {
        // Every rank has checked the folder before anything is put there.
        world().dissenter(&[]);
        if !is_writer() {
            return Ok(Self { path: path.to_owned(), metrics: None, _lock: None });
        }
        let open = |name: &str| {
            let file = fs::create_dir_all(path)
                .and_then(|()| File::options().create(true).write(true).truncate(false).open(path.join(name)));
            file.map_err(|cause| Error::writing(&path.join(name), &cause))
        };
        let lock = open(LOCK)?;
        // Where the file system has no locks, the run goes ahead unguarded.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::input(
                path.display(),
                "another process is running here",
                "wait for it, or choose another folder with --out",
            ));
        }
        Self::check(path, start)?;
        // Files that a killed run was still writing can be large, and are of no use.
        for folder in ["", ADAPTER, "outputs"].map(|name| path.join(name)) {
            let leftovers = names_in(&folder).into_iter().filter(|name| name.starts_with(".tmp"));
            leftovers.for_each(|name| drop(fs::remove_file(folder.join(name))));
        }
        Ok(Self { path: path.to_owned(), metrics: Some(open(METRICS)?), _lock: Some(lock) })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Puts the folder as it was when the checkpoint was saved: later metrics and any summary are dropped.
    pub fn rewind(&self, metrics_bytes: u64, subject: &impl Subject) -> Result<()> {
        let Some(mut metrics) = self.metrics.as_ref() else { return Ok(()) };
        let length = self.sync_metrics()?.min(metrics_bytes);
        let cut = metrics.set_len(length).and_then(|()| metrics.seek(SeekFrom::End(0)));
        cut.map_err(|cause| Error::writing(&self.file(METRICS), &cause))?;
        for path in [SUMMARY, report::FILE].map(|name| self.file(name)).iter().filter(|path| path.exists()) {
            fs::remove_file(path).map_err(|cause| Error::writing(path, &cause))?;
        }
        let lines = self.metrics()?;
        write_atomically(
            &self.file(EVENTS),
            &Vec::from_iter(events::opening().into_iter().chain(lines.iter().flat_map(events::of_line))),
        )?;
        let config =
            subject.to_toml().map_err(|cause| Error::writing(&self.file(CONFIG), &std::io::Error::other(cause)))?;
        write_atomically(&self.file(CONFIG), config.as_bytes())
    }

    pub fn log(&self, line: &Value) -> Result<()> {
        let Some(mut metrics) = self.metrics.as_ref() else { return Ok(()) };
        metrics
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::writing(&self.file(METRICS), &cause))?;
        let appended = File::options().append(true).create(true).open(self.file(EVENTS));
        appended
            .and_then(|mut file| file.write_all(&events::of_line(line)))
            .map_err(|cause| Error::writing(&self.file(EVENTS), &cause))
    }

    /// What has been logged.
    pub fn metrics(&self) -> Result<Vec<Value>> {
        let bytes = fs::read(self.file(METRICS)).map_err(|cause| Error::reading(&self.file(METRICS), &cause))?;
        Ok(bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    /// Makes the metrics durable and returns their length.
    pub fn sync_metrics(&self) -> Result<u64> {
        let Some(metrics) = &self.metrics else { return Ok(0) };
        let synced = metrics.sync_data().and_then(|()| metrics.metadata());
        Ok(synced.map_err(|cause| Error::writing(&self.file(METRICS), &cause))?.len())
    }

    /// Writes the report with its further `sections`, and then the summary, which marks the run as finished.
    pub fn conclude(&self, summary: &Summary, title: &str, sections: impl FnOnce() -> Vec<Section>) -> Result<()> {
        self.write(report::FILE, |path| {
            let sections = [super::overview::sections(summary, &self.metrics()?), sections()].concat();
            let config = Section::new("Config", report::verbatim(&read_text(&self.file(CONFIG))?));
            write_atomically(path, report::page(title, &[sections, vec![config]].concat()).as_bytes())
        })?;
        let mut summary = serde_json::json!(summary);
        summary["format_version"] = SUMMARY_VERSION.into();
        self.write(SUMMARY, |path| write_json(path, &summary))
    }

    pub fn write(&self, name: impl AsRef<Path>, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if is_writer() { write(&self.path.join(name)) } else { Ok(()) }
    }
}

/// Empty, but for what a run leaves if it is killed before its first checkpoint.
fn is_unused(path: &Path) -> bool {
    let is_leftover = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name == LOCK
            || name.starts_with(".tmp")
            || (name == METRICS && entry.metadata().is_ok_and(|metadata| metadata.len() == 0))
    };
    fs::read_dir(path).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_leftover)))
}
