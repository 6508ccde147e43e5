//! The files that `[data]` names: which splits each one feeds, and reading it with its own mapping.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::budget_check::check_budgets;
use super::read_options::ReadOptions;
use super::record::Record;
use super::regrid::Resolution;
use super::time_split::HeldOutShares;
use crate::physics::config::{DataSettings, RecordFile, VariableMapping, synthetic_levels};
use crate::physics::variables::Flux;
use crate::task::Split;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Returns the file of `split` in a folder that `temper physics prepare` wrote.
pub fn split_file(dir: &Path, split: Split) -> PathBuf {
    dir.join(format!("{split}.npz"))
}

/// One file to read.
pub struct Input {
    pub file: RecordFile,
    /// What its scores are listed under.
    pub name: String,
    pub split: Split,
    /// What is cut off its end for the later splits.
    pub shares: HeldOutShares,
}

impl Input {
    /// Reads the file, and checks its budgets unless `settings` say otherwise. `network` is a trained one that it is for.
    pub fn read(&self, settings: &DataSettings, network: Option<&Resolution>, monitor: &dyn Monitor) -> Result<Record> {
        let RecordFile { path, mapping } = &self.file;
        let options = ReadOptions {
            variables: match mapping {
                Some(mapping) => VariableMapping::load(mapping)?,
                None => settings.variables.clone(),
            },
            units: settings.units.clone(),
            skip_missing: settings.skip_missing,
            network_grid: network.map(|network| network.grid.clone()),
        };
        let record = Record::read(path, &options, monitor)?;
        if settings.check_budgets && !self.is_synthetic() {
            check_budgets(&record, path, monitor)?;
        }
        Ok(record)
    }

    fn is_synthetic(&self) -> bool {
        synthetic_levels(&self.file.path).is_some()
    }
}

const WHOLE: HeldOutShares = HeldOutShares { validation: 0.0, test: 0.0 };

/// Returns the files in the order train, validation, test. A split that has files of its own takes nothing from those
/// of `data.train`.
pub fn list_inputs(settings: &DataSettings) -> Vec<Input> {
    let shares = HeldOutShares {
        validation: if settings.validation.is_some() { 0.0 } else { settings.validation_share },
        test: if settings.test.is_some() { 0.0 } else { settings.test_share },
    };
    let mut inputs = Vec::new();
    for split in Split::ALL {
        let list = settings.files(split);
        let files = &list.unwrap_or(&settings.train).files;
        for file in files {
            let name = unique_name(file, files);
            let is_prepared = synthetic_levels(&file.path).is_none() && file.path.is_dir();
            if is_prepared {
                let path = split_file(&file.path, split);
                if list.is_some() || path.exists() {
                    inputs.push(Input { file: RecordFile { path, mapping: None }, name, split, shares: WHOLE });
                }
            } else if list.is_some() {
                let shares = if split == Split::Train { shares } else { WHOLE };
                inputs.push(Input { file: file.clone(), name, split, shares });
            }
        }
    }
    inputs
}

/// Returns the name of `file` without its extension, or its whole path if another of `all` has that name.
fn unique_name(file: &RecordFile, all: &[RecordFile]) -> String {
    let num_namesakes = all.iter().filter(|other| other.path.file_stem() == file.path.file_stem()).count();
    match file.path.file_stem() {
        Some(stem) if num_namesakes == 1 => stem.to_string_lossy().into_owned(),
        _ => file.path.display().to_string(),
    }
}

/// Warns of each key of `[data]` that was set, though none of the `records` of the `inputs` depends on it.
pub fn warn_of_unused_keys(settings: &DataSettings, inputs: &[Input], records: &[Record], monitor: &dyn Monitor) {
    let mut has_npz = false;
    let mut has_netcdf = false;
    let mut uses_variables = false;
    for (input, record) in inputs.iter().zip(records).filter(|(input, _)| !input.is_synthetic()) {
        let is_netcdf = record.npz_window_steps.is_none();
        has_npz |= !is_netcdf;
        has_netcdf |= is_netcdf;
        uses_variables |= is_netcdf && input.file.mapping.is_none();
        if !is_netcdf && input.file.mapping.is_some() {
            monitor.warning(&format!("the mapping has no effect on {}, an .npz file", input.file.path.display()));
        }
    }
    let given = json!(settings);
    let defaults = json!(DataSettings::default());
    for (key, is_used) in [
        ("units", has_npz),
        ("variables", uses_variables),
        ("skip_missing", has_netcdf),
        ("validation_share", inputs.iter().any(|input| input.shares.validation == settings.validation_share)),
        ("test_share", inputs.iter().any(|input| input.shares.test == settings.test_share)),
    ] {
        if !is_used && given[key] != defaults[key] {
            monitor.warning(&format!("`data.{key}` has no effect on these data"));
        }
    }
}

/// Warns of a flux that some of the `records` have and others lack, since the network would take the lack for a 0.
pub fn warn_of_absent_fluxes(inputs: &[Input], records: &[Record], monitor: &dyn Monitor) {
    for flux in Flux::ALL {
        let has_flux = |record: &Record| record.flux_values(flux).any(|value| value != 0.0);
        if !records.iter().any(has_flux) {
            continue;
        }
        for (input, _) in inputs.iter().zip(records).filter(|(_, record)| !has_flux(record)) {
            let key = flux.name();
            let file = input.file.path.display();
            monitor.warning(&format!(
                "`{key}` is 0 throughout {file}, unlike in the other files. Map `{key} = []` in all."
            ));
        }
    }
}
