//! Cuts a record into windows, and writes an `.npz` file for each split.

use std::path::{Path, PathBuf};

use super::inputs::split_file;
use super::npz::{self, WriteOptions};
use super::splits::Splits;
use crate::physics::config::DataSettings;
use crate::task::Split;
use crate::util::error::Result;
use crate::util::files::check_output_dir_is_empty;
use crate::util::monitor::Monitor;

/// What [`write_prepared`] wrote.
pub struct Prepared {
    /// The levels, the time step and the size of each split, in words.
    pub description: String,
    pub files: Vec<PreparedFile>,
}

pub struct PreparedFile {
    pub path: PathBuf,
    pub num_windows: usize,
    /// The number of states in each window.
    pub window: usize,
}

/// Loads the data that `settings` describe, and writes their windows to the new or empty folder `out`.
pub fn write_prepared(
    settings: &DataSettings,
    out: &Path,
    options: WriteOptions,
    monitor: &dyn Monitor,
) -> Result<Prepared> {
    check_output_dir_is_empty(out)?;
    let splits = Splits::load(settings, None, monitor)?;
    splits.check_window(settings)?;

    let mut files = Vec::new();
    for (split, record) in splits.up_to(Split::Test) {
        let num_steps = settings.rollout_steps().min(record.max_series_steps());
        let window = num_steps + 1;
        if window < settings.window {
            monitor.warning(&format!("the {split} part has only {window} states, so its windows are that short"));
        }
        let path = split_file(out, split);
        let starts = record.windows(num_steps, settings.stride);
        npz::write(&path, record, &starts, num_steps, options)?;
        files.push(PreparedFile { path, num_windows: starts.len(), window });
    }
    Ok(Prepared { description: splits.describe(), files })
}
