//! [`Config`]: validated settings, with the file that they came from.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use jiff::civil::Date;
use toml::Table;

use super::file::ConfigFile;
use super::reward::Reward;
use super::run_files::{RUN_CONFIG, RUN_METRICS};
use super::settings::Settings;
use super::unused_keys::{UnusedKey, remove_unused_keys};
use super::{combinations, dependent_defaults, paths, ranges, recorded_defaults};
use crate::optim::Search;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// What to train or evaluate: a TOML file, as described in `docs/reference/configuration.md`.
#[derive(Clone)]
pub struct Config {
    pub(crate) settings: Settings,
    /// Where each key was set.
    pub(crate) file: ConfigFile,
    /// The keys that were set, but have no effect.
    unused_keys: Vec<UnusedKey>,
    /// The keys that were left to a default which depends on other keys or on the data.
    pub(crate) defaulted_keys: Vec<&'static str>,
    /// In a run's own config, the labels that the run found in its training rows.
    pub(crate) recorded_labels: Option<Vec<String>>,
    /// The reward of [`Self::with_reward`].
    pub(crate) reward: Option<Arc<dyn Reward>>,
    /// The search of [`Self::with_search`].
    pub(crate) search: Option<Arc<dyn Search>>,
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("settings", &self.settings).finish_non_exhaustive()
    }
}

impl Config {
    /// Reads a file and applies `overrides` of the form `train.steps=10`.
    ///
    /// Paths in the file are relative to it, and those in overrides to the working directory.
    pub fn load(path: impl AsRef<Path>, overrides: &[&str]) -> Result<Self> {
        let path = path.as_ref();
        let (mut file, text) = ConfigFile::open(path, "docs/reference/configuration.md")?;
        let mut table = file.parse_toml(&text)?;
        if is_physics_config(&table) {
            let help = "for column physics use `temper physics train`; a language model's rows go in [task]";
            return Err(file.error("data", "only a config of column physics has this section", help));
        }

        let mut recorded = recorded_defaults::take_section(&mut table);
        if recorded.is_none() && is_in_run_folder(path) {
            recorded = recorded_defaults::infer_section(&table);
        }
        if let Some(recorded) = &recorded {
            recorded_defaults::unset_unchanged_keys(&mut table, recorded);
        }

        file.apply_overrides(&mut table, overrides)?;
        let defaulted_keys = recorded_defaults::unset_keys(&table);
        dependent_defaults::infer_kinds(&mut table);

        // Removing a key can leave others unused, as `adapter.targets = "selected"` does to `adapter.selection`.
        let mut unused_keys = Vec::new();
        let mut settings = loop {
            let settings: Settings = file.deserialize(&mut table)?;
            let removed = remove_unused_keys(&settings, &mut table);
            if removed.is_empty() {
                break settings;
            }
            unused_keys.extend(removed);
        };

        let mut recorded_labels = None;
        if let Some(mut recorded) = recorded {
            // A run's config has every key of its adapter and method, whether or not the user chose it.
            unused_keys.retain(|unused| file.is_overridden(unused.key));
            if !file.is_overridden("task.train") {
                recorded_labels = recorded.remove("task.labels").and_then(|labels| labels.try_into().ok());
            }
        }

        dependent_defaults::fill_in(&mut settings, &table);
        paths::make_absolute(&mut settings, &file);
        ranges::check(&settings, &file)?;
        combinations::check(&settings, &file)?;
        Ok(Self { settings, file, unused_keys, defaulted_keys, recorded_labels, reward: None, search: None })
    }

    /// Makes `reward` grade the replies, in place of the task's own grader.
    ///
    /// The task's kind still decides how rows are read and replies are made; `command` asks for nothing but an input.
    pub fn with_reward(self, reward: impl Reward + 'static) -> Self {
        Self { reward: Some(Arc::new(reward)), ..self }
    }

    /// Makes `search` propose the candidates, in place of the config's own search.
    ///
    /// `method.population` and `method.fitness` still hold. It is an error if `method.kind` follows gradients.
    pub fn with_search(self, search: impl Search + 'static) -> Result<Self> {
        if !self.settings.method.kind.is_search() {
            let problem = "only a search can be replaced by another";
            return Err(self.error("method.kind", problem, "set it to \"random_shooting\""));
        }
        Ok(Self { search: Some(Arc::new(search)), ..self })
    }

    /// Reports the warnings about the file, and the keys that have no effect.
    ///
    /// Such keys are no error, so that `--set method.kind=cem` works on a config that was written for another method.
    pub(crate) fn emit_warnings(&self, monitor: &dyn Monitor) {
        for warning in &self.file.warnings {
            monitor.warning(warning);
        }
        for UnusedKey { key, because_of } in &self.unused_keys {
            monitor.warning(&format!("{}: the key has no effect with this `{because_of}`", self.location(key)));
        }
    }

    /// Returns whether `key` was set, but has no effect.
    pub(crate) fn is_unused(&self, key: &str) -> bool {
        self.unused_keys.iter().any(|unused| unused.key == key)
    }

    /// Returns where `key` was set, or would be, for a message.
    pub(crate) fn location(&self, key: &str) -> String {
        self.file.location(key)
    }

    /// Returns an input error that is located at `key`.
    pub(crate) fn error(&self, key: &str, problem: impl Display, help: impl Display) -> Error {
        self.file.error(key, problem, help)
    }

    /// Returns the date that chat templates are given as today's, if the config sets one.
    pub(crate) fn template_date(&self) -> Option<Date> {
        self.settings.model.template_date.as_ref()?.parse().ok()
    }
}

/// Returns whether a parsed TOML file is a config of column physics rather than of a language model.
pub fn is_physics_config(table: &Table) -> bool {
    table.contains_key("data") && !table.contains_key("task")
}

/// Returns whether `path` is the config that a run wrote to its own folder.
fn is_in_run_folder(path: &Path) -> bool {
    path.ends_with(RUN_CONFIG) && path.with_file_name(RUN_METRICS).exists()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::AdapterKind;
    use crate::config::{AdapterConfig, Baseline, LoraConfig, MethodConfig};

    fn load(overrides: &[&str]) -> Result<Config> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("task.toml");
        std::fs::write(&path, "task.train = 'rows.jsonl'").unwrap();
        Config::load(path, overrides)
    }

    fn unused_keys(config: &Config) -> Vec<&str> {
        config.unused_keys.iter().map(|unused| unused.key).collect()
    }

    #[test]
    fn the_typed_settings_have_their_defaults_resolved() {
        let settings = load(&["adapter.kind=lora", "adapter.rank=3", "method.samples=1"]).unwrap().settings;
        assert_eq!(settings.adapter_config(), AdapterConfig::Lora(LoraConfig { rank: 3, alpha: 6.0, dropout: 0.0 }));
        let MethodConfig::Reinforce(greedy) = settings.method_config() else { panic!("the default is REINFORCE") };
        assert_eq!(greedy.temperature, 0.0);
        assert_eq!(greedy.baseline, Baseline::None);
        assert_eq!(greedy.entropy, 0.0);

        let settings = load(&["method.kind=cem", "method.population=100", "method.elite_ratio=0.29"]).unwrap().settings;
        let MethodConfig::Cem(cem) = settings.method_config() else { panic!("the method is CEM") };
        assert_eq!(cem.num_elites(), 29);
        assert!(cem.search.tie_break);
    }

    #[test]
    fn a_custom_adapter_takes_targets_and_layers_but_no_key_of_another_adapter() {
        let overrides = ["adapter.kind=custom", "adapter.targets=attention", "adapter.layers=[1]", "adapter.rank=4"];
        let config = load(&overrides).unwrap();
        assert_eq!(config.settings.adapter.kind, AdapterKind::Custom);
        assert_eq!(unused_keys(&config), ["adapter.rank"]);
    }

    #[test]
    fn a_key_that_leaves_another_unused_is_reported_too() {
        let config = load(&["adapter.kind=full", "adapter.targets=selected", "adapter.score=gate"]).unwrap();
        assert_eq!(unused_keys(&config), ["adapter.targets", "adapter.score"]);
    }

    #[test]
    fn packing_is_a_word_and_not_a_switch() {
        let error = load(&["method.kind=supervised", "method.packing=true"]).unwrap_err().to_string();
        assert!(error.contains("method.packing"), "{error}");
    }
}
