//! A config file and its overrides, read into settings that have been checked.

mod adapter;
mod check;
mod defaults;
mod document;
mod method;
pub mod reward;
mod scope;
mod settings;

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

pub use adapter::*;
pub use document::ConfigFile;
pub use method::*;
pub use settings::*;

use crate::config::reward::Reward;
use crate::optim::Search;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// In a run's folder: its config with every key filled in, its log, and its result.
pub(crate) const RUN_CONFIG: &str = "config.toml";
pub(crate) const RUN_METRICS: &str = "metrics.jsonl";
pub(crate) const RUN_SUMMARY: &str = "summary.json";

/// What to train or evaluate: a TOML file, as described in `docs/configuration.md`.
#[derive(Clone)]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) document: ConfigFile,
    /// Keys that were set but are of no use, each with the key that makes it so.
    unused: Vec<(&'static str, &'static str)>,
    /// Keys that were left to a default which depends on other keys or on the data.
    pub(crate) defaulted: Vec<&'static str>,
    /// In a run's own config, the labels that the run found in its training rows.
    pub(crate) recorded_labels: Option<Vec<String>>,
    pub(crate) reward: Option<Arc<dyn Reward>>,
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
        let (mut document, text) = ConfigFile::open(path.as_ref(), "docs/configuration.md")?;
        let mut table = document.parse_toml(&text)?;
        if is_physics_config(&table) {
            let remedy = "for column physics use `temper physics train`; a language model's rows go in [task]";
            return Err(document.error("data", "only a config of column physics has this section", remedy));
        }
        let is_run_config = path.as_ref().ends_with(RUN_CONFIG) && path.as_ref().with_file_name(RUN_METRICS).exists();
        let recorded = defaults::release(&mut table, is_run_config);
        document.apply_overrides(&mut table, overrides)?;
        let defaulted = defaults::unset_keys(&table);
        Settings::prepare(&mut table);
        let mut unused = Vec::new();
        let settings = loop {
            let settings: Settings = document.deserialize(&mut table)?;
            match settings.prune(&mut table) {
                pruned if pruned.is_empty() => break settings,
                pruned => unused = pruned,
            }
        };
        if recorded.is_some() {
            // A run's config has every key of its adapter and method, whether or not the user chose it.
            unused.retain(|(key, _)| document.is_overridden(key));
        }
        let recorded_labels = recorded
            .filter(|_| !document.is_overridden("task.train"))
            .and_then(|mut section| section.remove("task.labels")?.try_into().ok());
        let mut config = Self { settings, document, unused, defaulted, recorded_labels, reward: None, search: None };
        config.settings.fit_defaults(&table);
        config.resolve_paths();
        config.check()?;
        Ok(config)
    }

    /// Has `reward` grade the replies, in place of the task's own grader. The task's kind still decides how rows are
    /// read and replies are made; `command` asks for nothing but an input.
    pub fn with_reward(self, reward: impl Reward + 'static) -> Self {
        Self { reward: Some(Arc::new(reward)), ..self }
    }

    /// Has `search` propose the candidates, in place of the config's own search. Its `method.population` and
    /// `method.fitness` still hold. It is an error if `method.kind` follows gradients.
    pub fn with_search(self, search: impl Search + 'static) -> Result<Self> {
        if !self.settings.method.kind.is_search() {
            return Err(self.error(
                "method.kind",
                "only a search can be replaced by another",
                "set it to \"random_shooting\"",
            ));
        }
        Ok(Self { search: Some(Arc::new(search)), ..self })
    }

    /// Unused keys are no error, so that `--set method.kind=cem` works on a config that was written for another method.
    pub(crate) fn emit_warnings(&self, monitor: &dyn Monitor) {
        self.document.warnings.iter().for_each(|warning| monitor.warning(warning));
        for (key, chooser) in &self.unused {
            monitor.warning(&format!("{}: the key has no effect with this `{chooser}`", self.location(key)));
        }
    }

    /// Where a key was set, or would be.
    pub(crate) fn location(&self, key: &str) -> String {
        self.document.location(key)
    }

    pub(crate) fn error(&self, key: &str, problem: impl Display, remedy: impl Display) -> Error {
        self.document.error(key, problem, remedy)
    }

    fn resolve_paths(&mut self) {
        let resolve = |key: &str, path: &Path| self.document.resolve_path(key, path);
        let Settings { model, task, adapter, method, .. } = &mut self.settings;
        adapter.experts.iter_mut().for_each(|path| *path = resolve("adapter.experts", path));
        if task.command.is_some() || task.directory.is_some() {
            let (key, path) =
                task.directory.as_deref().map_or(("task.command", Path::new(".")), |path| ("task.directory", path));
            task.directory = Some(resolve(key, path));
        }
        // A link is not followed, or a virtual environment's Python would become the system's.
        if let Some(python) = &mut task.python
            && let (Some(folder), Some(name)) =
                (python.parent().filter(|folder| *folder != Path::new("")), python.file_name())
        {
            *python = resolve("task.python", folder).join(name);
        }
        for (key, path) in [
            ("adapter.start", &mut adapter.start),
            ("adapter.selection", &mut adapter.selection),
            ("method.mask", &mut method.mask),
            ("task.train", &mut task.train),
            ("task.validation", &mut task.validation),
            ("task.test", &mut task.test),
        ] {
            self.document.resolve_optional_path(key, path);
        }
        model.template = model.template.take().filter(|path| !path.as_os_str().is_empty());
        if let Some(path) = model.template.as_mut().filter(|path| *path != Path::new(PLAIN_TEMPLATE)) {
            *path = resolve("model.template", path);
        }
        let model_folder = resolve("model.source", Path::new(&model.source));
        if !model.source.is_empty() && (model_folder.exists() || model.source.starts_with(['.', '~'])) {
            model.source = model_folder.display().to_string();
        }
    }
}

pub(crate) fn is_physics_config(table: &toml::Table) -> bool {
    table.contains_key("data") && !table.contains_key("task")
}
