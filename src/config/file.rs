//! A config file with its `--set` overrides. It remembers where each key was set, so that an error can point there.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::settings::FORMAT_VERSION;
use crate::util::error::{Error, RangeCheck, Result, check_ranges, did_you_mean};
use crate::util::files::check_version;
use crate::util::limits;
use crate::util::text::{DecodedText, decode, diagnose_paste_artifact, read_decompressed};

/// The origin of each key of a config. The keys' values are in a [`Table`] that the caller holds.
#[derive(Debug, Clone)]
pub struct ConfigFile {
    path: PathBuf,
    /// The page of the manual that describes the keys.
    manual_page: &'static str,
    /// Where each dotted key, such as `train.steps`, was set.
    origins: BTreeMap<String, Origin>,
    /// Warnings about the file as a whole, such as that its encoding was a guess.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
enum Origin {
    /// A line of the file, counted from 1.
    Line(usize),
    /// A `--set`, with the value as it was written.
    Override(String),
}

impl ConfigFile {
    /// Whether the file or an override sets this dotted key.
    pub fn is_set(&self, key: &str) -> bool {
        self.origins.contains_key(key)
    }

    /// Reads and decodes the file, and returns its text too. No key is known until that text is parsed.
    pub fn open(path: &Path, manual_page: &'static str) -> Result<(Self, String)> {
        let check_size = |num_bytes| {
            let help = "give the config here, and name the data in it";
            limits::check(path.display(), "the config", num_bytes, limits::MAX_CONFIG_BYTES, help)
        };
        check_size(path.metadata().map_or(0, |metadata| metadata.len()))?;
        let DecodedText { text, warning: encoding_warning } = decode(path, read_decompressed(path)?)?;
        check_size(text.len() as u64)?;
        let warnings = encoding_warning.into_iter().collect();
        Ok((Self { path: path.to_owned(), manual_page, origins: BTreeMap::new(), warnings }, text))
    }

    /// Parses the file's `text`, and records the line of each key.
    pub fn parse_toml(&mut self, text: &str) -> Result<Table> {
        let with_spans = DeTable::parse(text).map_err(|error| self.syntax_error(text, &error))?;
        self.record_lines("", with_spans.get_ref(), text);
        let table: Table = text.parse().map_err(|error| self.syntax_error(text, &error))?;
        if let Some(version) = table.get("format_version").and_then(Value::as_integer) {
            check_version(&self.path, u64::try_from(version).ok(), FORMAT_VERSION)?;
        }
        Ok(table)
    }

    fn syntax_error(&self, text: &str, error: &toml::de::Error) -> Error {
        let line = line_number(text, error.span().map_or(0, |span| span.start));
        Error::input(
            format!("{}, line {line}", self.path.display()),
            text.lines().nth(line - 1).and_then(diagnose_paste_artifact).unwrap_or(error.message().trim()),
            "write TOML: `key = value`, with text in quotes ('...' if it has backslashes)",
        )
    }

    fn record_lines(&mut self, prefix: &str, table: &DeTable, text: &str) {
        for (name, value) in table {
            let key = format!("{prefix}{}", name.get_ref());
            if let DeValue::Table(section) = value.get_ref() {
                self.record_lines(&format!("{key}."), section, text);
            }
            self.origins.insert(key, Origin::Line(line_number(text, name.span().start)));
        }
    }

    /// Applies `overrides` of the form `train.steps=10`. A value that is not valid TOML is taken as text.
    pub fn apply_overrides(&mut self, table: &mut Table, overrides: &[&str]) -> Result<()> {
        for assignment in overrides {
            let Some((key, written)) = assignment.split_once('=') else {
                let help = "write KEY=VALUE, such as train.steps=10";
                return Err(Error::input(format!("--set {assignment}"), "there is no `=`", help));
            };
            let key = key.trim();
            self.origins.insert(key.to_owned(), Origin::Override(written.to_owned()));
            self.assign(table, key, written.trim().parse().unwrap_or_else(|_| Value::from(written)))?;
        }
        self.choose_steps_or_epochs(table)
    }

    /// Sets a dotted `key` in `table`, and creates the sections that it names.
    pub fn assign(&self, mut table: &mut Table, key: &str, value: Value) -> Result<()> {
        let mut sections = key.split('.');
        let name = sections.next_back().unwrap_or(key);
        for section in sections {
            let Some(inner) = table.entry(section).or_insert_with(|| Table::new().into()).as_table_mut() else {
                let help = "leave out the dot and what follows";
                return Err(self.error(key, format!("`{section}` is not a section"), help));
            };
            table = inner;
        }
        table.insert(name.to_owned(), value);
        Ok(())
    }

    /// Leaves at most one of `train.steps` and `train.epochs` in `table`. An override of one beats the file's other.
    fn choose_steps_or_epochs(&self, table: &mut Table) -> Result<()> {
        let Some(train) = table.get_mut("train").and_then(Value::as_table_mut) else { return Ok(()) };
        if !train.contains_key("steps") || !train.contains_key("epochs") {
            return Ok(());
        }
        let overrides_steps = self.is_overridden("train.steps");
        if overrides_steps == self.is_overridden("train.epochs") {
            return Err(self.error("train.epochs", "`train.steps` is set too", "keep one of them"));
        }
        train.remove(if overrides_steps { "epochs" } else { "steps" });
        Ok(())
    }

    /// Converts `table` to settings of type `S`.
    ///
    /// A shell removes quotes, so an override such as `task.target=1` may mean text. Where serde wants a string, such
    /// an override is turned into one in `table`.
    pub fn deserialize<S: Serialize + DeserializeOwned + Default>(&self, table: &mut Table) -> Result<S> {
        let mut retried_keys = Vec::new();
        loop {
            let error = match serde_path_to_error::deserialize(table.clone()) {
                Ok(settings) => return Ok(settings),
                Err(error) => error,
            };
            let key = error.path().to_string();
            let message = error.inner().message();
            match self.origins.get(&key) {
                Some(Origin::Override(written)) if message.ends_with("string") && !retried_keys.contains(&key) => {
                    self.assign(table, &key, Value::from(written.as_str()))?;
                    retried_keys.push(key);
                }
                _ => return Err(self.reword_serde_error::<S>(&key, message)),
            }
        }
    }

    /// Turns serde's `message` about `key` into an error for someone who does not know Rust.
    fn reword_serde_error<S: Serialize + Default>(&self, key: &str, message: &str) -> Error {
        // Serde puts the unknown name in backticks, and then every known one.
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        if let Some((name, known)) = quoted.split_first() {
            if message.starts_with("unknown field") {
                let help = help_for_misplaced_key::<S>(name).unwrap_or_else(|| did_you_mean(name, known));
                return self.error(key, "there is no such key", help);
            }
            if message.starts_with("unknown variant") {
                return self.error(key, format!("`{name}` is not supported"), did_you_mean(name, known));
            }
        }
        let problem = message
            .replace("a sequence", "a list")
            .replace("usize", "a whole number, 0 or more")
            .replace("u64", "a whole number, 0 or more")
            .replace("f64", "a number");
        self.error(key, problem, format!("correct the value; {} describes each key", self.manual_page))
    }

    /// Returns whether a `--set` gave `key`.
    pub fn is_overridden(&self, key: &str) -> bool {
        matches!(self.origins.get(key), Some(Origin::Override(_)))
    }

    /// Returns whether a `--set` gave the table at `key`, or anything in it.
    pub fn overrides_part_of(&self, key: &str) -> bool {
        let prefix = format!("{key}.");
        self.origins.keys().any(|other| (other == key || other.starts_with(&prefix)) && self.is_overridden(other))
    }

    /// Returns the absolute form of the `path` that `key` gives.
    ///
    /// A path in the file is relative to the file, and a path in an override to the working directory.
    pub fn resolve_path(&self, key: &str, path: &Path) -> PathBuf {
        let section = key.split('.').next().unwrap_or(key);
        let path = if let Ok(below_home) = path.strip_prefix("~")
            && let Some(home) = std::env::home_dir()
        {
            home.join(below_home)
        } else if self.is_overridden(key) || self.is_overridden(section) {
            path.to_owned()
        } else {
            self.path.parent().unwrap_or(Path::new("")).join(path)
        };
        path.canonicalize().or_else(|_| std::path::absolute(&path)).unwrap_or(path)
    }

    /// Makes an optional `path` absolute in place. An empty path becomes `None`, which is how `--set` unsets one.
    pub fn resolve_optional_path(&self, key: &str, path: &mut Option<PathBuf>) {
        *path = match path.as_deref() {
            Some(given) if !given.as_os_str().is_empty() => Some(self.resolve_path(key, given)),
            _ => None,
        };
    }

    /// Returns an error at `key` unless its value `is_valid`. `allowed` completes the help "make it ...".
    pub fn check_range(&self, key: &str, is_valid: bool, allowed: &str) -> Result<()> {
        check_ranges([RangeCheck::new(key, is_valid, allowed)], |key| self.location(key))
    }

    /// Returns where `key` was set, or would be, for a message. The key may end in an index, as `task.stop[1]` does.
    pub fn location(&self, key: &str) -> String {
        let without_index = key.split('[').next().unwrap_or(key);
        match self.origins.get(without_index) {
            Some(Origin::Line(line)) => format!("{}, line {line}, key `{key}`", self.path.display()),
            Some(Origin::Override(_)) => format!("--set {key}"),
            None => {
                // The key may be a section that only an override of one of its keys created.
                let prefix = format!("{key}.");
                match self.origins.keys().find(|inner| inner.starts_with(&prefix) && self.is_overridden(inner)) {
                    Some(inner) => format!("--set {inner}"),
                    None => format!("{}, key `{key}`", self.path.display()),
                }
            }
        }
    }

    /// Returns an input error that is located at `key`.
    pub fn error(&self, key: &str, problem: impl Display, help: impl Display) -> Error {
        Error::input(self.location(key), problem, help)
    }
}

/// Returns the line, counted from 1, that holds the byte at `offset`.
fn line_number(text: &str, offset: usize) -> usize {
    text.as_bytes()[..offset.min(text.len())].split(|&byte| byte == b'\n').count()
}

/// Says where a key called `name` belongs, if the settings `S` have one anywhere.
fn help_for_misplaced_key<S: Serialize + Default>(name: &str) -> Option<String> {
    let defaults = serde_json::to_value(S::default()).ok()?;
    let top_level = defaults.as_object()?;
    for (section, keys) in top_level {
        if keys.get(name).is_some() {
            return Some(format!("did you mean `{section}.{name}`? That key belongs in [{section}]"));
        }
    }
    if top_level.get(name)?.is_object() {
        return None;
    }
    Some(format!("`{name}` belongs at the top, before any section"))
}
