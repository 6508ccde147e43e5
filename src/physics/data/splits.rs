//! Loads the training, validation and test data. A split without a file of its own is cut off the end of `data.train`.

use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use serde_json::json;

use super::fingerprint::count_shared_steps;
use super::record::Record;
use super::time_split::{HeldOutShares, PerSplit, split_by_time};
use crate::physics::config::{DataSettings, synthetic_levels};
use crate::task::Split;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

pub struct Splits {
    /// The validation and test records may have no series.
    records: PerSplit<Record>,
}

/// Returns the file of `split` in a folder that `temper physics prepare` wrote.
pub fn split_file(dir: &Path, split: Split) -> PathBuf {
    dir.join(format!("{split}.npz"))
}

/// The files that the splits are read from.
struct SplitFiles {
    train: PathBuf,
    validation: Option<PathBuf>,
    test: Option<PathBuf>,
    /// Whether `data.train` is a folder that `prepare` wrote, which has settled the splits.
    is_prepared: bool,
}

impl SplitFiles {
    fn new(settings: &DataSettings) -> Self {
        let DataSettings { train, validation, test, .. } = settings;
        if synthetic_levels(train).is_some() || !train.is_dir() {
            return Self {
                train: train.clone(),
                validation: validation.clone(),
                test: test.clone(),
                is_prepared: false,
            };
        }
        let prepared = |split| Some(split_file(train, split)).filter(|path| path.exists());
        Self {
            train: split_file(train, Split::Train),
            validation: validation.clone().or_else(|| prepared(Split::Validation)),
            test: test.clone().or_else(|| prepared(Split::Test)),
            is_prepared: true,
        }
    }

    fn is_held_out_file(&self, split: Split) -> bool {
        match split {
            Split::Train => false,
            Split::Validation => self.validation.is_some(),
            Split::Test => self.test.is_some(),
        }
    }

    /// Returns the shares that must be cut off the training file.
    fn held_out_shares(&self, settings: &DataSettings) -> HeldOutShares {
        let share = |split, share| if self.is_prepared || self.is_held_out_file(split) { 0.0 } else { share };
        HeldOutShares {
            validation: share(Split::Validation, settings.validation_share),
            test: share(Split::Test, settings.test_share),
        }
    }
}

impl Splits {
    pub fn load(settings: &DataSettings, monitor: &dyn Monitor) -> Result<Self> {
        let files = SplitFiles::new(settings);
        let mut train = Record::read(&files.train, settings, monitor)?;
        let read_held_out = |path: &Path| -> Result<Record> {
            let record = Record::read(path, settings, monitor)?;
            record.check_compatible(&train.grid, train.dt_seconds, &path.display().to_string(), "the training data")?;
            Ok(record)
        };
        let validation = files.validation.as_deref().map(read_held_out).transpose()?;
        let test = files.test.as_deref().map(read_held_out).transpose()?;
        let shares = files.held_out_shares(settings);

        let mut from_files: Vec<&Record> = [&validation, &test].into_iter().flatten().collect();
        if synthetic_levels(&files.train).is_none() {
            from_files.push(&train);
        }
        warn_of_unused_keys(settings, shares, &from_files, monitor);

        let parts = split_by_time(std::mem::take(&mut train.series), shares, train.npz_window_steps);
        let with_series = |series| Record { series, ..train.clone() };
        let records = PerSplit {
            train: with_series(parts.train),
            validation: validation.unwrap_or(with_series(parts.validation)),
            test: test.unwrap_or(with_series(parts.test)),
        };
        let max_states = records.train.max_series_steps() + 1;
        if max_states < settings.window {
            return Err(Error::input(
                files.train.display(),
                format!(
                    "a window has {} states, and the longest series for training has {max_states}",
                    settings.window
                ),
                "use a shorter window, or smaller shares for validation and test",
            ));
        }
        let splits = Self { records };
        splits.check_disjoint(Split::Train, Split::Validation, &files)?;
        splits.check_disjoint(Split::Train, Split::Test, &files)?;
        splits.check_disjoint(Split::Validation, Split::Test, &files)?;
        Ok(splits)
    }

    /// Returns an error if two splits share steps: their files overlap, or one file holds some times twice.
    fn check_disjoint(&self, earlier: Split, later: Split, files: &SplitFiles) -> Result<()> {
        let Some(earlier_record) = self.get(earlier) else { return Ok(()) };
        let Some(later_record) = self.get(later) else { return Ok(()) };
        let num_shared = count_shared_steps(later_record, earlier_record);
        if num_shared == 0 {
            return Ok(());
        }
        let problem =
            format!("{num_shared} of the {} {later} steps are also in the {earlier} data", later_record.num_steps());
        match [later, earlier].into_iter().find(|&split| files.is_held_out_file(split)) {
            Some(split) => {
                let help = format!("give it times of its own, or use `data.{split}_share` in its place");
                Err(Error::input(format!("`data.{split}`"), problem, help))
            }
            None => Err(Error::input("`data.train`", problem, "remove the times that the file holds twice")),
        }
    }

    pub fn train(&self) -> &Record {
        &self.records.train
    }

    fn record(&self, split: Split) -> &Record {
        match split {
            Split::Train => &self.records.train,
            Split::Validation => &self.records.validation,
            Split::Test => &self.records.test,
        }
    }

    /// Returns the data of `split`, if it has any.
    pub fn get(&self, split: Split) -> Option<&Record> {
        Some(self.record(split)).filter(|record| !record.series.is_empty())
    }

    /// Returns the splits that have data, in the order train, validation, test, up to and including `last`.
    pub fn up_to(&self, last: Split) -> Vec<(Split, &Record)> {
        Split::ALL[..=last as usize].iter().filter_map(|&split| Some((split, self.get(split)?))).collect()
    }

    /// Returns `split` if it has data, and otherwise the nearest split before it that has.
    pub fn get_or_earlier(&self, split: Split) -> (Split, &Record) {
        self.up_to(split).pop().unwrap_or((Split::Train, self.train()))
    }

    /// Returns a hash of all the data, by which a checkpoint recognises them.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for split in Split::ALL {
            let record = self.record(split);
            hasher.update(cast_slice(&record.grid.mass));
            hasher.update(&record.dt_seconds.to_le_bytes());
            hasher.update(&record.series.len().to_le_bytes());
            for series in &record.series {
                for row in series.states.iter().chain(&series.advection).chain(&series.surface) {
                    hasher.update(cast_slice(row));
                }
            }
        }
        hasher.finalize().to_hex()[..32].to_owned()
    }

    pub fn describe(&self) -> String {
        let parts: Vec<String> = self
            .up_to(Split::Test)
            .into_iter()
            .map(|(split, record)| format!("{split} {}", record.describe()))
            .collect();
        let Record { grid, dt_seconds, .. } = self.train();
        format!("{} levels, steps of {dt_seconds} s; {}", grid.num_levels(), parts.join(", "))
    }
}

/// Warns of each key of `[data]` that was set, though neither the records `from_files` nor the `shares` depend on it.
fn warn_of_unused_keys(settings: &DataSettings, shares: HeldOutShares, from_files: &[&Record], monitor: &dyn Monitor) {
    let has_npz = from_files.iter().any(|record| record.npz_window_steps.is_some());
    let has_netcdf = from_files.iter().any(|record| record.npz_window_steps.is_none());
    let given = json!(settings);
    let defaults = json!(DataSettings::default());
    for (key, is_used) in [
        ("units", has_npz),
        ("variables", has_netcdf),
        ("validation_share", shares.validation == settings.validation_share),
        ("test_share", shares.test == settings.test_share),
    ] {
        if !is_used && given[key] != defaults[key] {
            monitor.warning(&format!("`data.{key}` has no effect on these data"));
        }
    }
}
