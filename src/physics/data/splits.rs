//! Loads the training, validation and test data. A split without a file of its own is cut off the end of `data.train`.

use bytemuck::cast_slice;

use super::fingerprint::count_shared_steps;
use super::inputs::{Input, list_inputs, warn_of_absent_fluxes, warn_of_unused_keys};
use super::record::Record;
use super::regrid::Resolution;
use super::source::Source;
use super::time_split::{PerSplit, split_by_time, split_each_series};
use crate::physics::config::DataSettings;
use crate::task::Split;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

const SHORT_DATA_HELP: &str = "use a shorter window, or smaller shares for validation and test";

pub struct Splits {
    /// The validation and test records may have no series.
    records: PerSplit<Record>,
}

impl Splits {
    /// Reads and checks every file, and brings them all to the resolution of a trained `network`, or else to one that
    /// they have in common.
    pub fn load(settings: &DataSettings, network: Option<&Resolution>, monitor: &dyn Monitor) -> Result<Self> {
        let inputs = list_inputs(settings);
        let mut records = Vec::new();
        for input in &inputs {
            records.push(input.read(settings, network, monitor)?);
        }
        warn_of_unused_keys(settings, &inputs, &records, monitor);
        warn_of_absent_fluxes(&inputs, &records, monitor);
        let resolution = match network {
            Some(resolution) => resolution.clone(),
            None => {
                let paths = inputs.iter().map(|input| input.file.path.as_path());
                Resolution::common(&paths.zip(&records).collect::<Vec<_>>())?
            }
        };

        let mut parts: PerSplit<Vec<Record>> = PerSplit::default();
        let has_several_files =
            Split::ALL.into_iter().any(|split| settings.files(split).is_some_and(|list| list.files.len() > 1));
        for (input, record) in inputs.iter().zip(records) {
            let mut record = resolution.apply(record, &input.file.path, monitor)?;
            if has_several_files {
                let source = Source::Name(input.name.as_str().into());
                for series in &mut record.series {
                    series.source = source.clone();
                }
            }
            add_parts(&mut parts, record, input);
        }
        let Some(train) = join(parts.train) else {
            return Err(Error::input("`data.train`", "no time step is left for training", SHORT_DATA_HELP));
        };
        let validation = join(parts.validation).unwrap_or_else(|| train.with_series(Vec::new()));
        let test = join(parts.test).unwrap_or_else(|| train.with_series(Vec::new()));
        let splits = Self { records: PerSplit { train, validation, test } };
        splits.check_disjoint(Split::Train, Split::Validation, settings)?;
        splits.check_disjoint(Split::Train, Split::Test, settings)?;
        splits.check_disjoint(Split::Validation, Split::Test, settings)?;
        Ok(splits)
    }

    /// Returns an error unless every file of the training data has a window of `data.window` states.
    pub fn check_window(&self, settings: &DataSettings) -> Result<()> {
        let max_states = self.train().max_window_steps() + 1;
        if max_states >= settings.window {
            return Ok(());
        }
        let whose = self.train().shortest_file().map_or(String::new(), |(name, _)| format!(" of `{name}`"));
        let problem = format!(
            "a window has {} states, and the longest series for training{whose} has {max_states}",
            settings.window
        );
        Err(Error::input(&settings.train, problem, SHORT_DATA_HELP))
    }

    /// Returns an error if two splits share steps: their files overlap, or one file holds some times twice.
    fn check_disjoint(&self, earlier: Split, later: Split, settings: &DataSettings) -> Result<()> {
        let Some(earlier_record) = self.get(earlier) else { return Ok(()) };
        let Some(later_record) = self.get(later) else { return Ok(()) };
        let num_shared = count_shared_steps(later_record, earlier_record);
        if num_shared == 0 {
            return Ok(());
        }
        let problem =
            format!("{num_shared} of the {} {later} steps are also in the {earlier} data", later_record.num_steps());
        let has_own_files = |&split: &Split| split != Split::Train && settings.files(split).is_some();
        match [later, earlier].into_iter().find(has_own_files) {
            Some(split) => {
                let help = format!("give it times of its own, or use `data.{split}_share` in its place");
                Err(Error::input(format!("`data.{split}`"), problem, help))
            }
            None => Err(Error::input("`data.train`", problem, "remove the times that it holds twice")),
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

    /// Returns the records of [`Self::up_to`].
    pub fn records_up_to(&self, last: Split) -> Vec<&Record> {
        self.up_to(last).into_iter().map(|(_, record)| record).collect()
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
                for rows in [&series.states, &series.advection, &series.surface] {
                    hasher.update(cast_slice(rows.values()));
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

/// Returns the parts that are not empty as one record, on the grid of the first.
fn join(mut parts: Vec<Record>) -> Option<Record> {
    parts.retain(|part| !part.series.is_empty());
    let mut parts = parts.into_iter();
    let mut joined = parts.next()?;
    for part in parts {
        joined.series.extend(part.series);
        joined.is_joined = true;
    }
    Some(joined)
}

/// Adds `record` to its split, less the shares that are cut off its end for the later ones.
fn add_parts(parts: &mut PerSplit<Vec<Record>>, mut record: Record, input: &Input) {
    match input.split {
        Split::Train => {
            let all = std::mem::take(&mut record.series);
            let series = match record.npz_window_steps {
                Some(window_steps) => split_each_series(all, input.shares, window_steps),
                None => split_by_time(all, input.shares),
            };
            parts.train.push(record.with_series(series.train));
            parts.validation.push(record.with_series(series.validation));
            parts.test.push(record.with_series(series.test));
        }
        Split::Validation => parts.validation.push(record),
        Split::Test => parts.test.push(record),
    }
}
