//! A config file and its overrides, read into settings that have been checked.

mod check;
mod scope;
mod settings;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use settings::*;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use crate::error::{Error, Result, suggest};
use crate::files::check_version;
use crate::monitor::Monitor;
use crate::reward::Reward;
use crate::text::{decode, stray_mark, unpacked};

/// What to train or evaluate: a TOML file, as described in `docs/configuration.md`.
#[derive(Debug, Clone)]
pub struct Config {
    pub(crate) settings: Settings,
    path: PathBuf,
    /// By dotted key.
    origins: BTreeMap<String, Origin>,
    /// Keys that were set but are of no use, each with the key that makes it so.
    unused: Vec<(&'static str, &'static str)>,
    /// A warning, if the file's encoding was a guess.
    guess: Option<String>,
    pub(crate) reward: Option<Arc<dyn Reward>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Origin {
    Line(usize),
    Override,
}

impl Config {
    /// Reads a file and applies `overrides` of the form `train.steps=10`.
    ///
    /// Paths in the file are relative to it, and those in overrides to the working directory.
    pub fn load(path: impl AsRef<Path>, overrides: &[&str]) -> Result<Self> {
        let path = path.as_ref();
        let (text, guess) = decode(path, unpacked(path)?)?;
        let line_of = |offset: usize| text.as_bytes()[..offset.min(text.len())].split(|&byte| byte == b'\n').count();
        let syntax = |cause: toml::de::Error| {
            let line = line_of(cause.span().map_or(0, |span| span.start));
            Error::input(
                format!("{}, line {line}", path.display()),
                text.lines().nth(line - 1).and_then(stray_mark).unwrap_or(cause.message().trim()),
                "write TOML: `key = value`, with text in quotes ('...' if it has backslashes)",
            )
        };
        let mut config = Self {
            settings: Settings::default(),
            path: path.to_owned(),
            origins: BTreeMap::new(),
            unused: Vec::new(),
            guess,
            reward: None,
        };
        config.note_lines("", DeTable::parse(&text).map_err(syntax)?.get_ref(), &line_of);
        let mut table: Table = text.parse().map_err(syntax)?;
        if let Some(version) = table.get("format_version").and_then(Value::as_integer) {
            check_version(path, u64::try_from(version).ok(), VERSION)?;
        }

        let mut written = BTreeMap::new();
        for assignment in overrides {
            let (key, value) = assignment.split_once('=').map(|(key, value)| (key.trim(), value)).ok_or_else(|| {
                Error::input(
                    format!("--set {assignment}"),
                    "there is no `=`",
                    "write KEY=VALUE, such as train.steps=10",
                )
            })?;
            config.origins.insert(key.to_owned(), Origin::Override);
            config.assign(&mut table, key, value.trim().parse().unwrap_or_else(|_| Value::from(value)))?;
            written.insert(key.to_owned(), value);
        }
        Settings::prepare(&mut table);
        config.settle_length(&mut table)?;
        config.settings = loop {
            let cause = match serde_path_to_error::deserialize::<_, Settings>(table.clone()) {
                Ok(settings) => match settings.prune(&mut table) {
                    unused if unused.is_empty() => break settings,
                    unused => {
                        config.unused = unused;
                        continue;
                    }
                },
                Err(cause) => cause,
            };
            // A shell eats quotes, so an override such as `task.target=1` may mean text.
            let (key, problem) = (cause.path().to_string(), cause.inner().message());
            match written.remove(&key).filter(|_| problem.ends_with("string")) {
                Some(value) => config.assign(&mut table, &key, value.into())?,
                None => return Err(config.mistyped(&key, problem)),
            }
        };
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

    /// A run lasts for steps or for epochs. An override of one puts the file's other aside.
    fn settle_length(&self, table: &mut Table) -> Result<()> {
        let train = table.get_mut("train").and_then(Value::as_table_mut);
        let Some(train) = train.filter(|train| train.contains_key("steps") && train.contains_key("epochs")) else {
            return Ok(());
        };
        match ["train.steps", "train.epochs"].map(|key| self.origins.get(key) == Some(&Origin::Override)) {
            [true, false] => train.remove("epochs"),
            [false, true] => train.remove("steps"),
            _ => return Err(self.fault("train.epochs", "`train.steps` is set too", "keep one of them")),
        };
        Ok(())
    }

    /// Unused keys are no error, so that `--set method.kind=cem` works on a config that was written for another method.
    pub(crate) fn warn_of_oddities(&self, monitor: &dyn Monitor) {
        self.guess.iter().for_each(|guess| monitor.warning(guess));
        for (key, chooser) in &self.unused {
            monitor.warning(&format!("{}: the key has no effect with this `{chooser}`", self.place(key)));
        }
    }

    /// Where a key was set, or would be.
    pub(crate) fn place(&self, key: &str) -> String {
        match self.origins.get(key.split('[').next().unwrap_or(key)) {
            Some(Origin::Line(line)) => format!("{}, line {line}, key `{key}`", self.path.display()),
            Some(Origin::Override) => format!("--set {key}"),
            None => {
                let inner = self
                    .origins
                    .iter()
                    .find(|(other, origin)| **origin == Origin::Override && other.starts_with(&format!("{key}.")));
                inner.map_or_else(
                    || format!("{}, key `{key}`", self.path.display()),
                    |(other, _)| format!("--set {other}"),
                )
            }
        }
    }

    pub(crate) fn fault(&self, key: &str, problem: impl Display, remedy: impl Display) -> Error {
        Error::input(self.place(key), problem, remedy)
    }

    fn note_lines(&mut self, prefix: &str, table: &DeTable, line_of: &dyn Fn(usize) -> usize) {
        for (key, value) in table {
            let name = format!("{prefix}{}", key.get_ref());
            if let DeValue::Table(inner) = value.get_ref() {
                self.note_lines(&format!("{name}."), inner, line_of);
            }
            self.origins.insert(name, Origin::Line(line_of(key.span().start)));
        }
    }

    fn assign(&self, table: &mut Table, key: &str, value: Value) -> Result<()> {
        let (mut sections, mut table) = (key.split('.'), table);
        let name = sections.next_back().unwrap_or(key);
        for section in sections {
            let inner = table.entry(section).or_insert_with(|| Table::new().into()).as_table_mut();
            table = inner.ok_or_else(|| {
                self.fault(key, format!("`{section}` is not a section"), "leave out the dot and what follows")
            })?;
        }
        table.insert(name.to_owned(), value);
        Ok(())
    }

    /// Rewords serde's complaint. It quotes the unknown name first and then every known one.
    fn mistyped(&self, key: &str, problem: &str) -> Error {
        let quoted: Vec<&str> = problem.split('`').skip(1).step_by(2).collect();
        match quoted.split_first() {
            Some((name, known)) if problem.starts_with("unknown field") => {
                let remedy = match section_with(name) {
                    Some(section) if section.is_empty() => format!("`{name}` belongs at the top, before any section"),
                    Some(section) => format!("did you mean `{section}.{name}`? That key belongs in [{section}]"),
                    None => suggest(name, known),
                };
                self.fault(key, "there is no such key", remedy)
            }
            Some((name, known)) if problem.starts_with("unknown variant") => {
                self.fault(key, format!("`{name}` is not supported"), suggest(name, known))
            }
            _ => {
                let plain =
                    [("usize", "a whole number, 0 or more"), ("u64", "a whole number, 0 or more"), ("f64", "a number")];
                let problem = plain
                    .iter()
                    .fold(problem.replace("a sequence", "a list"), |text, (from, to)| text.replace(from, to));
                self.fault(key, problem, "correct the value; docs/configuration.md describes each key")
            }
        }
    }

    /// Makes every path absolute, so that the settings mean the same wherever they are saved.
    fn resolve_paths(&mut self) {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        let resolve = |key: &str, path: &Path| {
            let overridden =
                [key, key.split('.').next().unwrap_or(key)].map(|key| self.origins.get(key) == Some(&Origin::Override));
            let path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ if overridden.contains(&true) => path.to_owned(),
                _ => folder.join(path),
            };
            path.canonicalize().or_else(|_| std::path::absolute(&path)).unwrap_or(path)
        };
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
            // An empty path is how `--set` takes a file away.
            *path = path.as_deref().filter(|path| !path.as_os_str().is_empty()).map(|path| resolve(key, path));
        }
        model.template = model.template.take().filter(|path| !path.as_os_str().is_empty());
        if let Some(path) = model.template.as_mut().filter(|path| *path != Path::new(PLAIN)) {
            *path = resolve("model.template", path);
        }
        let model_folder = resolve("model.source", Path::new(&model.source));
        if !model.source.is_empty() && (model_folder.exists() || model.source.starts_with(['.', '~'])) {
            model.source = model_folder.display().to_string();
        }
    }
}

/// The section that has a key of this name: empty for the top level.
fn section_with(name: &str) -> Option<String> {
    let serde_json::Value::Object(top) = serde_json::to_value(Settings::default()).ok()? else { return None };
    let section = top.iter().find(|(_, keys)| keys.get(name).is_some()).map(|(section, _)| section.clone());
    section.or_else(|| top.get(name).filter(|value| !value.is_object()).map(|_| String::new()))
}
