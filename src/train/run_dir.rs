//! A run's folder: the names of its files, the lock on it, and the log that is appended to at every step.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::checkpoint;
use super::overview;
use super::rollout_log::{FirstAndLastGroups, ROLLOUTS_FILE};
use super::rollout_report;
use super::run_identity::RunIdentity;
use super::step_metrics::step_lines;
use super::summary::Summary;
use crate::config::{RUN_CONFIG, RUN_METRICS, RUN_SUMMARY};
use crate::distributed::{is_main_process, world};
use crate::report::{self, REPORT_FILE, Section, tensorboard};
use crate::task::Split;
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_text, write_atomically};
use crate::util::monitor::Monitor;

/// The newest checkpoint.
pub const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
/// The checkpoint before the newest, in case the newest is damaged.
const BACKUP_CHECKPOINT_FILE: &str = "checkpoint.previous.safetensors";
/// The adapter of the best step so far.
pub const ADAPTER_DIR: &str = "adapter";
/// The trained model, if it was initialised at random.
pub const MODEL_DIR: &str = "model";
/// A copy of the adapter that the run continues.
pub const START_ADAPTER_DIR: &str = "start";
/// The replies of the evaluations.
pub const OUTPUTS_DIR: &str = "outputs";
const TENSORBOARD_FILE: &str = "events.out.tfevents.temper";
const LOCK_FILE: &str = ".lock";
/// How the names of files and folders begin while they are being written.
const TEMPORARY_PREFIX: &str = ".tmp";
/// The first line of the run's config. It tells that file from a config of the user's.
const CONFIG_HEADING: &str = "# The config of this run, as Temper filled it in.\n";

/// Whether a run is new, or resumes from a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ResumeMode")]
pub enum Start {
    /// Starts a new run, in a folder that is absent or empty.
    New,
    /// Resumes from the checkpoint in the folder.
    Resume,
    /// Resumes if the folder has a checkpoint, and otherwise starts as [`Start::New`] does.
    ResumeOrNew,
}

/// The folder of a run. Only the main process writes to it; on the other ranks, the methods that write do nothing.
pub struct RunDir {
    path: PathBuf,
    /// This is `None` on all ranks but the main one.
    open_files: Option<OpenFiles>,
}

struct OpenFiles {
    metrics: File,
    /// The folder is locked for as long as this file is open.
    _lock: File,
}

impl RunDir {
    /// Refuses a start that would overwrite anything, or that has nothing to resume. It changes nothing on disk.
    ///
    /// Returns how the run really starts: [`Start::New`] or [`Start::Resume`]. A run that was killed before its first
    /// checkpoint is resumed by starting it anew.
    pub fn check(path: &Path, start: Start) -> Result<Start> {
        let refuse = |problem, help| Err(Error::input(path.display(), problem, help));
        if path.join(CHECKPOINT_FILE).exists() || path.join(BACKUP_CHECKPOINT_FILE).exists() {
            if start == Start::New {
                let help = "go on with it with --resume, or choose another folder with --out";
                return refuse("a run already exists here", help);
            }
            return Ok(Start::Resume);
        }
        if start == Start::Resume {
            let was_killed_early = path.join(LOCK_FILE).exists() && holds_only_leftovers(path);
            if !was_killed_early {
                let help = "check --out, or leave out --resume to start a new run";
                return refuse("there is no run here to resume", help);
            }
        } else if path.exists() && !holds_only_leftovers(path) {
            return refuse("something other than an empty folder exists here", "choose another folder with --out");
        }
        Ok(Start::New)
    }

    /// Returns the checkpoint to resume from: the newest that is undamaged.
    ///
    /// Its header decides what is loaded, so the whole file is verified now. Its tensors are read again later, so that
    /// they take no memory while the model is being loaded.
    pub fn latest_checkpoint(path: &Path, monitor: &dyn Monitor) -> Result<PathBuf> {
        let newest = path.join(CHECKPOINT_FILE);
        let Err(error) = checkpoint::verify(&newest) else { return Ok(newest) };
        let backup = path.join(BACKUP_CHECKPOINT_FILE);
        if checkpoint::verify(&backup).is_err() {
            return Err(error);
        }
        let message = error.to_string();
        let problem = message.lines().next().unwrap_or_default();
        monitor.warning(&format!("{problem}; going on from the checkpoint before it"));
        Ok(backup)
    }

    /// Creates the folder if need be, and locks it. Every rank must call this.
    pub fn open(path: &Path, start: Start) -> Result<Self> {
        // Every rank has checked the folder before anything is put there.
        world().barrier();
        if !is_main_process() {
            return Ok(Self { path: path.to_owned(), open_files: None });
        }
        let lock = open_for_writing(path, LOCK_FILE)?;
        // Any other error means that the file system has no locks, and then the run goes ahead unguarded.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let help = "wait for it, or choose another folder with --out";
            return Err(Error::input(path.display(), "another process is running here", help));
        }
        // Another run may have used the folder between the first check and the lock.
        Self::check(path, start)?;
        remove_temporary_files(path);
        let metrics = open_for_writing(path, RUN_METRICS)?;
        Ok(Self { path: path.to_owned(), open_files: Some(OpenFiles { metrics, _lock: lock }) })
    }

    /// Returns the path of the file or folder called `name` in the run's folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Calls `write` with the path of `name` in the run's folder, on the main process only.
    pub fn write(&self, name: impl AsRef<Path>, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if self.open_files.is_some() { write(&self.path.join(name)) } else { Ok(()) }
    }

    /// Writes the run's config, with every key filled in.
    pub fn write_config(&self, identity: &impl RunIdentity) -> Result<()> {
        self.write(RUN_CONFIG, |path| {
            let config = identity.to_toml().map_err(|error| Error::writing(path, &io::Error::other(error)))?;
            write_atomically(path, format!("{CONFIG_HEADING}{config}").as_bytes())
        })
    }

    /// Makes the newest checkpoint the backup too, so that it outlives its replacement.
    ///
    /// The backup is a hard link. Where the file system has none, there is only ever one checkpoint.
    pub fn back_up_checkpoint(&self) {
        if self.open_files.is_none() {
            return;
        }
        let link = self.file(&format!("{TEMPORARY_PREFIX}-previous"));
        let linked = fs::hard_link(self.file(CHECKPOINT_FILE), &link);
        if linked.and_then(|()| fs::rename(&link, self.file(BACKUP_CHECKPOINT_FILE))).is_err() {
            let _ = fs::remove_file(link);
        }
    }

    /// Replaces the newest checkpoint with the backup, if there is one.
    pub fn restore_checkpoint_backup(&self) {
        if self.open_files.is_some() {
            let _ = fs::rename(self.file(BACKUP_CHECKPOINT_FILE), self.file(CHECKPOINT_FILE));
        }
    }

    /// Appends a line to `metrics.jsonl`, and its numbers to the TensorBoard file.
    pub fn log(&self, line: &Value) -> Result<()> {
        let Some(mut metrics) = self.metrics_file() else { return Ok(()) };
        metrics.write_all(format!("{line}\n").as_bytes()).map_err(|error| self.write_error(RUN_METRICS, &error))?;
        let events = File::options().append(true).create(true).open(self.file(TENSORBOARD_FILE));
        events
            .and_then(|mut events| events.write_all(&tensorboard::encode_metrics_line(line)))
            .map_err(|error| self.write_error(TENSORBOARD_FILE, &error))
    }

    /// Returns the lines of `metrics.jsonl`, without any that is not valid JSON.
    pub fn read_metrics(&self) -> Result<Vec<Value>> {
        let path = self.file(RUN_METRICS);
        let bytes = fs::read(&path).map_err(|error| Error::reading(&path, &error))?;
        Ok(bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    /// Flushes `metrics.jsonl` to the disk, and returns its length in bytes. On the other ranks it returns 0.
    pub fn sync_metrics(&self) -> Result<u64> {
        let Some(metrics) = self.metrics_file() else { return Ok(0) };
        let write_error = |error| self.write_error(RUN_METRICS, &error);
        metrics.sync_data().map_err(write_error)?;
        Ok(metrics.metadata().map_err(write_error)?.len())
    }

    /// Puts the folder as it was at a checkpoint that saw `metrics_bytes` of the log. Later metrics are dropped, and so
    /// are any summary and report.
    pub fn rewind(&self, metrics_bytes: u64) -> Result<()> {
        let Some(mut metrics) = self.metrics_file() else { return Ok(()) };
        let write_error = |error| self.write_error(RUN_METRICS, &error);
        metrics.set_len(self.sync_metrics()?.min(metrics_bytes)).map_err(write_error)?;
        metrics.seek(SeekFrom::End(0)).map_err(write_error)?;

        for name in [RUN_SUMMARY, REPORT_FILE] {
            if self.file(name).exists() {
                fs::remove_file(self.file(name)).map_err(|error| self.write_error(name, &error))?;
            }
        }

        let mut events = tensorboard::file_header();
        for line in self.read_metrics()? {
            events.extend(tensorboard::encode_metrics_line(&line));
        }
        write_atomically(&self.file(TENSORBOARD_FILE), &events)
    }

    /// Writes the report, and then the summary, which marks the run as finished.
    ///
    /// `task_sections` makes the sections between the curves and the config. Only the main process calls it.
    pub fn write_report_and_summary(
        &self,
        summary: &Summary,
        title: &str,
        task_sections: impl FnOnce() -> Vec<Section>,
    ) -> Result<()> {
        self.write(REPORT_FILE, |path| {
            let metrics = self.read_metrics()?;
            let mut sections = overview::sections(summary, &metrics);
            let saved_groups = FirstAndLastGroups::read(&self.file(ROLLOUTS_FILE))?;
            sections.extend(rollout_report::section(&step_lines(&metrics), &saved_groups));
            sections.extend(task_sections());
            sections.push(Section::new("Config", [report::preformatted(&read_text(&self.file(RUN_CONFIG))?)]));
            write_atomically(path, report::page(title, &sections).as_bytes())
        })?;
        self.write(RUN_SUMMARY, |path| summary.save(path))
    }

    fn metrics_file(&self) -> Option<&File> {
        Some(&self.open_files.as_ref()?.metrics)
    }

    fn write_error(&self, name: &str, error: &io::Error) -> Error {
        Error::writing(&self.file(name), error)
    }
}

/// Returns the file of the tuned model's replies to the rows of `split`, in the run at `run_dir`.
pub fn tuned_outputs(run_dir: &Path, split: Split) -> PathBuf {
    run_dir.join(OUTPUTS_DIR).join(format!("{split}-tuned.jsonl"))
}

/// Opens the file `name` in `folder` without truncating it, and creates both if need be.
fn open_for_writing(folder: &Path, name: &str) -> Result<File> {
    let path = folder.join(name);
    let write_error = |error| Error::writing(&path, &error);
    fs::create_dir_all(folder).map_err(write_error)?;
    File::options().create(true).write(true).truncate(false).open(&path).map_err(write_error)
}

/// Removes what a killed run was still writing. It can be large, and is of no use.
fn remove_temporary_files(run_dir: &Path) {
    for subfolder in ["", ADAPTER_DIR, START_ADAPTER_DIR, OUTPUTS_DIR] {
        let folder = run_dir.join(subfolder);
        for name in list_dir(&folder) {
            if name.starts_with(TEMPORARY_PREFIX) {
                let path = folder.join(name);
                let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
            }
        }
    }
}

/// Returns whether `path` is a folder that is empty, but for what a run leaves if it is killed before its first
/// checkpoint.
fn holds_only_leftovers(path: &Path) -> bool {
    let Ok(mut entries) = fs::read_dir(path) else { return false };
    entries.all(|entry| entry.is_ok_and(|entry| is_leftover(&entry)))
}

fn is_leftover(entry: &fs::DirEntry) -> bool {
    match entry.file_name().to_string_lossy().as_ref() {
        LOCK_FILE => true,
        RUN_CONFIG => read_text(&entry.path()).is_ok_and(|text| text.starts_with(CONFIG_HEADING)),
        RUN_METRICS => entry.metadata().is_ok_and(|metadata| metadata.len() == 0),
        name => name.starts_with(TEMPORARY_PREFIX),
    }
}
