//! The training, validation and test parts of the data. What has no file of its own is cut off the end, by time.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use serde_json::json;

use super::seen::shared_steps;
use super::{Record, Series, Source};
use crate::physics::config::{DataSettings, SYNTHETIC};
use crate::task::Split;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

pub struct Splits {
    /// In the order of [`Split::ALL`]. Validation and test may have no series.
    records: [Record; 3],
}

impl Splits {
    pub fn load(settings: &DataSettings, monitor: &dyn Monitor) -> Result<Self> {
        // A folder is one that `prepare` wrote, which has settled the splits.
        let is_prepared = settings.train != Path::new(SYNTHETIC) && settings.train.is_dir();
        let within = |split| is_prepared.then(|| split_file(&settings.train, split));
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

        let used = [Some(&train).filter(|_| path != Path::new(SYNTHETIC)), validation.as_ref(), test.as_ref()];
        for key in unused_keys(settings, shares, used.into_iter().flatten()) {
            monitor.warning(&format!("`data.{key}` has no effect on these data"));
        }

        let has_own_file = [false, validation.is_some(), test.is_some()];
        let [first, second, third] = divide(std::mem::take(&mut train.series), shares, train.window);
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
        let splits = Self { records };
        splits.check_apart(has_own_file)?;
        Ok(splits)
    }

    /// Refuses splits that share steps: files that overlap, or parts of a file that holds some times twice.
    fn check_apart(&self, has_own_file: [bool; 3]) -> Result<()> {
        for (earlier, later) in
            [(Split::Train, Split::Validation), (Split::Train, Split::Test), (Split::Validation, Split::Test)]
        {
            let (Some(first), Some(second)) = (self.get(earlier), self.get(later)) else { continue };
            let shared = shared_steps(second, first);
            if shared == 0 {
                continue;
            }
            let problem = format!("{shared} of the {} {later} steps are also in the {earlier} data", second.steps());
            return Err(match [later, earlier].into_iter().find(|&split| has_own_file[split as usize]) {
                Some(split) => {
                    let remedy = format!("give it times of its own, or use `data.{split}_share` in its place");
                    Error::input(format!("`data.{split}`"), problem, remedy)
                }
                None => Error::input("`data.train`", problem, "remove the times that the file holds twice"),
            });
        }
        Ok(())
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
        for Record { grid, seconds, series, .. } in &self.records {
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
pub fn split_file(folder: &Path, split: Split) -> PathBuf {
    folder.join(format!("{split}.npz"))
}

/// Those that were set, though the `records` of files and the `shares` that are cut off do not depend on them.
fn unused_keys<'a>(
    settings: &DataSettings,
    shares: [f64; 2],
    records: impl Iterator<Item = &'a Record> + Clone,
) -> impl Iterator<Item = &'static str> {
    let (given, usual) = (json!(settings), json!(DataSettings::default()));
    let has = |is_npz| records.clone().any(|record| record.window.is_some() == is_npz);
    let keys = [
        ("units", has(true)),
        ("variables", has(false)),
        ("validation_share", shares[0] == settings.validation_share),
        ("test_share", shares[1] == settings.test_share),
    ];
    keys.into_iter().filter(move |&(key, is_used)| !is_used && given[key] != usual[key]).map(|(key, _)| key)
}

/// Cuts every series by time, so that neighbouring parts share one state and no step. Those that would leave less than one
/// of their file's windows for training stay whole, and are taken to stand in the order of time within their source.
fn divide(all: Vec<Series>, [validation, test]: [f64; 2], window: Option<usize>) -> [Vec<Series>; 3] {
    let bounds = |count: usize| {
        let [first, second] = [validation + test, test].map(|later| (count as f64 * (1.0 - later) + 1e-9) as usize);
        [0..first, first..second, second..count]
    };
    let mut parts = [const { Vec::new() }; 3];
    let is_short = |series: &Series| window.is_some_and(|window| bounds(series.steps())[0].len() < window);
    // For each source, how many are short, and how many of those have been placed.
    let mut short = HashMap::<Source, [usize; 2]>::new();
    for series in all.iter().filter(|series| is_short(series)) {
        short.entry(series.source.clone()).or_default()[0] += 1;
    }
    for series in all {
        match short.get_mut(&series.source) {
            Some([count @ (2..), placed]) if is_short(&series) => {
                parts[bounds(*count).partition_point(|part| part.end <= *placed)].push(series);
                *placed += 1;
            }
            _ => {
                let cuts = parts.iter_mut().zip(bounds(series.steps())).filter(|(_, steps)| !steps.is_empty());
                cuts.for_each(|(part, steps)| part.push(series.cut(steps)));
            }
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
        assert_eq!(divide(windows.clone(), [0.1, 0.2], Some(4)), [&windows[..7], &windows[7..8], &windows[8..]]);
        let [train, _, test] = divide([&[series(5000, 41)], &windows[..]].concat(), [0.0, 0.2], Some(4));
        assert_eq!((&train[1..], &test[0], &test[1..]), (&windows[..8], &series(5032, 9), &windows[8..]));
    }
}
