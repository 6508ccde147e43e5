//! Reads a config file, applies overrides and validates the result.

use std::path::Path;

use super::settings::{DataSettings, Settings};
use super::yaml::{self, StableNnPhysKeys};
use crate::config::{ConfigFile, FORMAT_VERSION};
use crate::util::error::{Result, check_ranges};
use crate::util::monitor::Monitor;

/// The page that error messages point to.
const MANUAL: &str = "docs/reference/physics.md";

/// What to train on and how: a TOML or YAML file, as described in `docs/reference/physics.md`.
#[derive(Debug, Clone)]
pub struct Config {
    pub(crate) settings: Settings,
    /// Knows where each key was set, for error messages.
    pub(crate) file: ConfigFile,
    /// It is `Some` for a config of the StableNN-Phys trainer.
    pub(crate) stablenn_phys: Option<StableNnPhysKeys>,
}

impl Config {
    /// Reads a file and applies `overrides` of the form `train.steps=10`.
    ///
    /// Paths in the file are relative to it, and those in overrides to the working directory.
    pub fn load(path: impl AsRef<Path>, overrides: &[&str]) -> Result<Self> {
        let path = path.as_ref();
        let (mut file, text) = ConfigFile::open(path, MANUAL)?;
        let (mut table, stablenn_phys) =
            if is_yaml(path) { yaml::parse(path, &text, &mut file)? } else { (file.parse_toml(&text)?, None) };
        file.apply_overrides(&mut table, overrides)?;
        let mut settings: Settings = file.deserialize(&mut table)?;
        check_ranges(settings.range_checks(), |key| file.location(key))?;

        let DataSettings { train, validation, test, .. } = &mut settings.data;
        train.resolve_paths("data.train", &file);
        for (key, held_out) in [("data.validation", validation), ("data.test", test)] {
            // An empty path is how `--set` unsets a key.
            held_out.take_if(|list| list.files.is_empty());
            if let Some(list) = held_out {
                list.resolve_paths(key, &file);
            }
        }
        settings.format_version = Some(FORMAT_VERSION);
        Ok(Self { settings, file, stablenn_phys })
    }

    /// Passes on the warnings that came up while the file was read.
    pub(crate) fn emit_warnings(&self, monitor: &dyn Monitor) {
        for warning in &self.file.warnings {
            monitor.warning(warning);
        }
    }
}

fn is_yaml(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
}
