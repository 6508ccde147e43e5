//! The training, validation and test parts of the data. What has no file of its own is cut off the end, by time.

use std::path::{Path, PathBuf};

use bytemuck::cast_slice;

use super::{Record, Series, npz};
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::physics::config::{DataSettings, SYNTHETIC};
use crate::task::Split;

pub struct Splits {
    /// In the order of [`Split::ALL`]. Validation and test may have no series.
    records: [Record; 3],
}

impl Splits {
    pub fn load(settings: &DataSettings, monitor: &dyn Monitor) -> Result<Self> {
        // A folder is one that `prepare` wrote, which has settled the splits.
        let is_prepared = settings.train != Path::new(SYNTHETIC) && settings.train.is_dir();
        let within = |split| is_prepared.then(|| file_of(&settings.train, split));
        let path = within(Split::Train).unwrap_or(settings.train.clone());
        let mut train = Record::read(&path, settings, monitor)?;
        let own = |given: &Option<PathBuf>, split| {
            let Some(path) = given.clone().or(within(split).filter(|path| path.exists())) else { return Ok(None) };
            let record = Record::read(&path, settings, monitor)?;
            record.check_fits(&train.grid, train.seconds, &path.display().to_string(), "the training data")?;
            Ok(Some(record))
        };
        let (validation, test) = (own(&settings.validation, Split::Validation)?, own(&settings.test, Split::Test)?);
        let share = |own: &Option<Record>, share| if own.is_some() || is_prepared { 0.0 } else { share };
        let shares = [share(&validation, settings.validation_share), share(&test, settings.test_share)];

        let window = (path != Path::new(SYNTHETIC) && npz::is_npz(&path)?).then_some(settings.window);
        let [first, second, third] = divide(std::mem::take(&mut train.series), shares, window);
        let with = |series| Record { series, ..train.clone() };
        let records = [with(first), validation.unwrap_or(with(second)), test.unwrap_or(with(third))];
        if records[0].longest() + 1 < settings.window {
            return Err(Error::input(
                path.display(),
                format!(
                    "a window has {} states, and the longest series for training has {}",
                    settings.window,
                    records[0].longest() + 1
                ),
                "use a shorter window, or smaller shares for validation and test",
            ));
        }
        Ok(Self { records })
    }

    pub fn train(&self) -> &Record {
        &self.records[0]
    }

    pub fn get(&self, split: Split) -> Option<&Record> {
        Some(&self.records[split as usize]).filter(|record| !record.series.is_empty())
    }

    /// The splits that have data, up to `last`.
    pub fn up_to(&self, last: Split) -> Vec<(Split, &Record)> {
        Split::ALL[..=last as usize].iter().filter_map(|&split| Some((split, self.get(split)?))).collect()
    }

    /// The last of those.
    pub fn latest(&self, last: Split) -> (Split, &Record) {
        self.up_to(last).pop().unwrap_or((Split::Train, self.train()))
    }

    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for Record { grid, seconds, series } in &self.records {
            hasher.update(cast_slice(&grid.mass)).update(&seconds.to_le_bytes()).update(&series.len().to_le_bytes());
            for row in series.iter().flat_map(|series| [&series.states, &series.advection, &series.surface]).flatten() {
                hasher.update(cast_slice(row));
            }
        }
        hasher.finalize().to_hex()[..32].to_owned()
    }

    pub fn describe(&self) -> String {
        let parts = self.up_to(Split::Test).into_iter().map(|(split, record)| format!("{split} {}", record.describe()));
        let Record { grid, seconds, .. } = self.train();
        format!("{} levels, steps of {seconds} s; {}", grid.levels(), Vec::from_iter(parts).join(", "))
    }
}

/// In a folder that `prepare` wrote.
pub fn file_of(folder: &Path, split: Split) -> PathBuf {
    folder.join(format!("{split}.npz"))
}

/// Cuts every series by time, so that neighbouring parts share one state and no step. Those of an `.npz` that are too
/// short for that and a `window` are windows already, and are taken to stand in the order of time within each source.
fn divide(all: Vec<Series>, [validation, test]: [f64; 2], window: Option<usize>) -> [Vec<Series>; 3] {
    let bounds = |count: usize| {
        let [first, second] = [validation + test, test].map(|later| (count as f64 * (1.0 - later) + 1e-9) as usize);
        [0..first, first..second, second..count]
    };
    let mut parts = [const { Vec::new() }; 3];
    let is_long = |series: &Series| window.is_none_or(|window| bounds(series.steps())[0].len() + 1 >= window);
    if all.iter().any(is_long) || all.windows(2).all(|pair| pair[0].source < pair[1].source) {
        for series in &all {
            for (part, steps) in parts.iter_mut().zip(bounds(series.steps())).filter(|(_, steps)| !steps.is_empty()) {
                part.push(series.cut(steps));
            }
        }
    } else {
        let mut all = all;
        all.sort_by_key(|series| series.source);
        for group in all.chunk_by(|a, b| a.source == b.source) {
            parts.iter_mut().zip(bounds(group.len())).for_each(|(part, some)| part.extend_from_slice(&group[some]));
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(first: usize, states: usize) -> Series {
        let rows = Vec::from_iter((first..first + states).map(|time| vec![time as f32]));
        Series { states: rows.clone(), advection: rows.clone(), surface: rows, ..Series::default() }
    }

    #[test]
    fn no_step_is_in_two_splits() {
        assert_eq!(
            divide(vec![series(0, 233)], [0.0, 0.3], Some(20)),
            [vec![series(0, 163)], vec![], vec![series(162, 71)]]
        );
        let windows = Vec::from_iter((0..10).map(|index| series(100 * index, 5)));
        assert_eq!(divide(windows.clone(), [0.1, 0.2], Some(5)), [&windows[..7], &windows[7..8], &windows[8..]]);
    }
}
