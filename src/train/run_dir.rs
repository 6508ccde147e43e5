//! A run's folder.

use std::fs::{self, File, TryLockError};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::checkpoint;
use super::run_identity::RunIdentity;
use super::summary::Summary;
use crate::config::{RUN_CONFIG, RUN_METRICS, RUN_SUMMARY};
use crate::distributed::{is_main_process, world};
use crate::report::{self, Section, tensorboard};
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_text, write_atomically};
use crate::util::monitor::Monitor;

pub const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
/// The one before it, in case that is damaged.
const PREVIOUS: &str = "checkpoint.previous.safetensors";
/// The first line of the run's config. It tells that file from one of the user's.
const CONFIG_HEADING: &str = "# The config of this run, as Temper filled it in.\n";
pub const ADAPTER_DIR: &str = "adapter";
/// A model that was initialised at random.
pub const MODEL_DIR: &str = "model";
/// A copy of the adapter that the run continues.
pub const START_ADAPTER_DIR: &str = "start";
const EVENTS: &str = "events.out.tfevents.temper";
const LOCK: &str = ".lock";

/// Whether a run is new.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// In a folder that is absent or empty.
    New,
    /// From the checkpoint in the folder.
    Resume,
    /// From the checkpoint in the folder if there is one, and else as [`Start::New`].
    ResumeOrNew,
}

/// A folder that one process alone writes to. For the other ranks, its methods do nothing.
pub struct RunDir {
    path: PathBuf,
    /// `None` on the other ranks.
    held: Option<Held>,
}

struct Held {
    metrics: File,
    _lock: File,
}

impl RunDir {
    fn has_checkpoint(path: &Path) -> bool {
        [CHECKPOINT_FILE, PREVIOUS].iter().any(|name| path.join(name).exists())
    }

    /// Refuses a start that would overwrite anything, or that has nothing to resume. Changes nothing.
    ///
    /// Returns how the run starts. One that was killed before its first checkpoint is resumed by starting it anew.
    pub fn check(path: &Path, start: Start) -> Result<Start> {
        let refuse = |problem, remedy| Err(Error::input(path.display(), problem, remedy));
        match (start, Self::has_checkpoint(path)) {
            (Start::Resume | Start::ResumeOrNew, true) => Ok(Start::Resume),
            (Start::Resume, false) if path.join(LOCK).exists() && is_unused(path) => Ok(Start::New),
            (Start::Resume, false) => {
                refuse("there is no run here to resume", "check --out, or leave out --resume to start a new run")
            }
            (Start::New, true) => {
                refuse("a run already exists here", "go on with it with --resume, or choose another folder with --out")
            }
            (Start::New | Start::ResumeOrNew, false) if !path.exists() || is_unused(path) => Ok(Start::New),
            (Start::New | Start::ResumeOrNew, false) => {
                refuse("something other than an empty folder exists here", "choose another folder with --out")
            }
        }
    }

    /// The checkpoint to resume from: the newest that is whole. Its header decides what is loaded, so it is checked now; its
    /// numbers are read again later, so that they take no memory beside the loading.
    pub fn latest_checkpoint(path: &Path, monitor: &dyn Monitor) -> Result<PathBuf> {
        let [newest, previous] = [CHECKPOINT_FILE, PREVIOUS].map(|name| path.join(name));
        let Err(error) = checkpoint::verify(&newest) else { return Ok(newest) };
        checkpoint::verify(&previous).map_err(|_| error.clone())?;
        monitor.warning(&format!(
            "{}; going on from the checkpoint before it",
            error.to_string().lines().next().unwrap_or_default()
        ));
        Ok(previous)
    }

    /// Has the newest checkpoint outlive its replacement. Where the file system has no links, there is only ever one.
    pub fn back_up_checkpoint(&self) {
        let link = self.file(".tmp-previous");
        if self.held.is_some()
            && fs::hard_link(self.file(CHECKPOINT_FILE), &link)
                .and_then(|()| fs::rename(&link, self.file(PREVIOUS)))
                .is_err()
        {
            let _ = fs::remove_file(link);
        }
    }

    /// Takes the newest checkpoint back, if there is one before it.
    pub fn restore_checkpoint_backup(&self) {
        if self.held.is_some() {
            let _ = fs::rename(self.file(PREVIOUS), self.file(CHECKPOINT_FILE));
        }
    }

    pub fn open(path: &Path, start: Start) -> Result<Self> {
        // Every rank has checked the folder before anything is put there.
        world().barrier();
        if !is_main_process() {
            return Ok(Self { path: path.to_owned(), held: None });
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
        for folder in ["", ADAPTER_DIR, START_ADAPTER_DIR, "outputs"].map(|name| path.join(name)) {
            for name in list_dir(&folder).into_iter().filter(|name| name.starts_with(".tmp")) {
                let leftover = folder.join(name);
                let _ = if leftover.is_dir() { fs::remove_dir_all(leftover) } else { fs::remove_file(leftover) };
            }
        }
        Ok(Self { path: path.to_owned(), held: Some(Held { metrics: open(RUN_METRICS)?, _lock: lock }) })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn write_config(&self, subject: &impl RunIdentity) -> Result<()> {
        self.write(RUN_CONFIG, |path| {
            let config = subject.to_toml().map_err(|cause| Error::writing(path, &std::io::Error::other(cause)))?;
            write_atomically(path, format!("{CONFIG_HEADING}{config}").as_bytes())
        })
    }

    /// Puts the folder as it was when the checkpoint was saved: later metrics and any summary are dropped.
    pub fn rewind(&self, metrics_bytes: u64) -> Result<()> {
        let Some(mut metrics) = self.held.as_ref().map(|held| &held.metrics) else { return Ok(()) };
        let length = self.sync_metrics()?.min(metrics_bytes);
        let cut = metrics.set_len(length).and_then(|()| metrics.seek(SeekFrom::End(0)));
        cut.map_err(|cause| Error::writing(&self.file(RUN_METRICS), &cause))?;
        for path in [RUN_SUMMARY, report::REPORT_FILE].map(|name| self.file(name)).iter().filter(|path| path.exists()) {
            fs::remove_file(path).map_err(|cause| Error::writing(path, &cause))?;
        }
        let lines = self.read_metrics()?;
        write_atomically(
            &self.file(EVENTS),
            &Vec::from_iter(
                tensorboard::file_header().into_iter().chain(lines.iter().flat_map(tensorboard::encode_metrics_line)),
            ),
        )
    }

    pub fn log(&self, line: &Value) -> Result<()> {
        let Some(mut metrics) = self.held.as_ref().map(|held| &held.metrics) else { return Ok(()) };
        metrics
            .write_all(format!("{line}\n").as_bytes())
            .map_err(|cause| Error::writing(&self.file(RUN_METRICS), &cause))?;
        let appended = File::options().append(true).create(true).open(self.file(EVENTS));
        appended
            .and_then(|mut file| file.write_all(&tensorboard::encode_metrics_line(line)))
            .map_err(|cause| Error::writing(&self.file(EVENTS), &cause))
    }

    /// What has been logged.
    pub fn read_metrics(&self) -> Result<Vec<Value>> {
        let bytes =
            fs::read(self.file(RUN_METRICS)).map_err(|cause| Error::reading(&self.file(RUN_METRICS), &cause))?;
        Ok(bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    /// Makes the metrics durable and returns their length.
    pub fn sync_metrics(&self) -> Result<u64> {
        let Some(Held { metrics, .. }) = &self.held else { return Ok(0) };
        let synced = metrics.sync_data().and_then(|()| metrics.metadata());
        Ok(synced.map_err(|cause| Error::writing(&self.file(RUN_METRICS), &cause))?.len())
    }

    /// Writes the report with its further `sections`, and then the summary, which marks the run as finished.
    pub fn write_report_and_summary(
        &self,
        summary: &Summary,
        title: &str,
        sections: impl FnOnce() -> Vec<Section>,
    ) -> Result<()> {
        self.write(report::REPORT_FILE, |path| {
            let sections = [super::overview::sections(summary, &self.read_metrics()?), sections()].concat();
            let config = Section::new("Config", report::preformatted(&read_text(&self.file(RUN_CONFIG))?));
            write_atomically(path, report::page(title, &[sections, vec![config]].concat()).as_bytes())
        })?;
        self.write(RUN_SUMMARY, |path| summary.save(path))
    }

    pub fn write(&self, name: impl AsRef<Path>, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if self.held.is_some() { write(&self.path.join(name)) } else { Ok(()) }
    }
}

/// Empty, but for what a run leaves if it is killed before its first checkpoint.
fn is_unused(path: &Path) -> bool {
    let is_leftover = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name == LOCK
            || name.starts_with(".tmp")
            || (name == RUN_CONFIG && read_text(&entry.path()).is_ok_and(|text| text.starts_with(CONFIG_HEADING)))
            || (name == RUN_METRICS && entry.metadata().is_ok_and(|metadata| metadata.len() == 0))
    };
    fs::read_dir(path).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_leftover)))
}
