//! A file of keys with its overrides: where each key was set, and errors that say so.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::FORMAT_VERSION;
use crate::util::error::{Error, Result, check_ranges, did_you_mean};
use crate::util::files::check_version;
use crate::util::limits;
use crate::util::text::{decode, diagnose_paste_artifact, read_decompressed};

#[derive(Debug, Clone)]
pub struct ConfigFile {
    path: PathBuf,
    /// The page that describes the keys.
    manual: &'static str,
    /// By dotted key.
    origins: BTreeMap<String, Origin>,
    /// About the file as a whole, such as that its encoding was a guess.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
enum Origin {
    Line(usize),
    /// With the value as it was written.
    Override(String),
}

impl ConfigFile {
    /// The file's text, with nothing known of its keys.
    pub fn open(path: &Path, manual: &'static str) -> Result<(Self, String)> {
        let check = |bytes| {
            limits::check(
                path.display(),
                "the config",
                bytes,
                limits::MAX_CONFIG_BYTES,
                "give the config here, and name the data in it",
            )
        };
        check(path.metadata().map_or(0, |metadata| metadata.len()))?;
        let (text, guess) = decode(path, read_decompressed(path)?)?;
        check(text.len() as u64)?;
        Ok((Self { path: path.to_owned(), manual, origins: BTreeMap::new(), warnings: Vec::from_iter(guess) }, text))
    }

    pub fn parse_toml(&mut self, text: &str) -> Result<Table> {
        let path = &self.path.clone();
        let line_of = |offset: usize| text.as_bytes()[..offset.min(text.len())].split(|&byte| byte == b'\n').count();
        let syntax = |cause: toml::de::Error| {
            let line = line_of(cause.span().map_or(0, |span| span.start));
            Error::input(
                format!("{}, line {line}", path.display()),
                text.lines().nth(line - 1).and_then(diagnose_paste_artifact).unwrap_or(cause.message().trim()),
                "write TOML: `key = value`, with text in quotes ('...' if it has backslashes)",
            )
        };
        self.note_lines("", DeTable::parse(text).map_err(syntax)?.get_ref(), &line_of);
        let table: Table = text.parse().map_err(syntax)?;
        if let Some(version) = table.get("format_version").and_then(Value::as_integer) {
            check_version(path, u64::try_from(version).ok(), FORMAT_VERSION)?;
        }
        Ok(table)
    }

    /// Applies `overrides` of the form `train.steps=10`.
    pub fn apply_overrides(&mut self, table: &mut Table, overrides: &[&str]) -> Result<()> {
        for assignment in overrides {
            let (key, value) = assignment.split_once('=').map(|(key, value)| (key.trim(), value)).ok_or_else(|| {
                Error::input(
                    format!("--set {assignment}"),
                    "there is no `=`",
                    "write KEY=VALUE, such as train.steps=10",
                )
            })?;
            self.origins.insert(key.to_owned(), Origin::Override(value.to_owned()));
            self.assign(table, key, value.trim().parse().unwrap_or_else(|_| Value::from(value)))?;
        }
        self.settle_length(table)
    }

    pub fn deserialize<S: Serialize + DeserializeOwned + Default>(&self, table: &mut Table) -> Result<S> {
        let mut retried = Vec::new();
        loop {
            let cause = match serde_path_to_error::deserialize(table.clone()) {
                Ok(settings) => return Ok(settings),
                Err(cause) => cause,
            };
            // A shell eats quotes, so an override such as `task.target=1` may mean text.
            let (key, problem) = (cause.path().to_string(), cause.inner().message());
            match self.origins.get(&key) {
                Some(Origin::Override(value)) if problem.ends_with("string") && !retried.contains(&key) => {
                    self.assign(table, &key, value[..].into())?;
                    retried.push(key);
                }
                _ => return Err(self.mistyped::<S>(&key, problem)),
            }
        }
    }

    /// Whether `--set` gave the key.
    pub fn is_overridden(&self, key: &str) -> bool {
        matches!(self.origins.get(key), Some(Origin::Override(_)))
    }

    /// The path that `key` gives, made absolute so that it means the same wherever the settings are saved.
    pub fn resolve_path(&self, key: &str, path: &Path) -> PathBuf {
        let is_overridden = self.is_overridden(key) || self.is_overridden(key.split('.').next().unwrap_or(key));
        let path = match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ if is_overridden => path.to_owned(),
            _ => self.path.parent().unwrap_or(Path::new("")).join(path),
        };
        path.canonicalize().or_else(|_| std::path::absolute(&path)).unwrap_or(path)
    }

    /// The same for a file that may be absent. An empty path is how `--set` takes one away.
    pub fn resolve_optional_path(&self, key: &str, path: &mut Option<PathBuf>) {
        *path = path.as_deref().filter(|path| !path.as_os_str().is_empty()).map(|path| self.resolve_path(key, path));
    }

    /// Refuses the first key that is not valid. Each comes with the values that it may have.
    pub fn check_ranges<'a>(&self, ranges: impl IntoIterator<Item = (&'a str, bool, &'a str)>) -> Result<()> {
        check_ranges(ranges, |key| self.location(key))
    }

    /// A run lasts for steps or for epochs. An override of one puts the file's other aside.
    fn settle_length(&self, table: &mut Table) -> Result<()> {
        let train = table.get_mut("train").and_then(Value::as_table_mut);
        let Some(train) = train.filter(|train| train.contains_key("steps") && train.contains_key("epochs")) else {
            return Ok(());
        };
        match ["train.steps", "train.epochs"].map(|key| self.is_overridden(key)) {
            [true, false] => train.remove("epochs"),
            [false, true] => train.remove("steps"),
            _ => return Err(self.error("train.epochs", "`train.steps` is set too", "keep one of them")),
        };
        Ok(())
    }

    /// Where a key was set, or would be.
    pub fn location(&self, key: &str) -> String {
        match self.origins.get(key.split('[').next().unwrap_or(key)) {
            Some(Origin::Line(line)) => format!("{}, line {line}, key `{key}`", self.path.display()),
            Some(Origin::Override(_)) => format!("--set {key}"),
            None => {
                let inner = self
                    .origins
                    .keys()
                    .find(|other| self.is_overridden(other) && other.starts_with(&format!("{key}.")));
                inner.map_or_else(|| format!("{}, key `{key}`", self.path.display()), |other| format!("--set {other}"))
            }
        }
    }

    pub fn error(&self, key: &str, problem: impl Display, remedy: impl Display) -> Error {
        Error::input(self.location(key), problem, remedy)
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

    pub fn assign(&self, table: &mut Table, key: &str, value: Value) -> Result<()> {
        let (mut sections, mut table) = (key.split('.'), table);
        let name = sections.next_back().unwrap_or(key);
        for section in sections {
            let inner = table.entry(section).or_insert_with(|| Table::new().into()).as_table_mut();
            table = inner.ok_or_else(|| {
                self.error(key, format!("`{section}` is not a section"), "leave out the dot and what follows")
            })?;
        }
        table.insert(name.to_owned(), value);
        Ok(())
    }

    /// Rewords serde's complaint. It quotes the unknown name first and then every known one.
    fn mistyped<S: Serialize + Default>(&self, key: &str, problem: &str) -> Error {
        let quoted: Vec<&str> = problem.split('`').skip(1).step_by(2).collect();
        match quoted.split_first() {
            Some((name, known)) if problem.starts_with("unknown field") => {
                let remedy = match section_with::<S>(name) {
                    Some(section) if section.is_empty() => format!("`{name}` belongs at the top, before any section"),
                    Some(section) => format!("did you mean `{section}.{name}`? That key belongs in [{section}]"),
                    None => did_you_mean(name, known),
                };
                self.error(key, "there is no such key", remedy)
            }
            Some((name, known)) if problem.starts_with("unknown variant") => {
                self.error(key, format!("`{name}` is not supported"), did_you_mean(name, known))
            }
            _ => {
                let plain =
                    [("usize", "a whole number, 0 or more"), ("u64", "a whole number, 0 or more"), ("f64", "a number")];
                let problem = plain
                    .iter()
                    .fold(problem.replace("a sequence", "a list"), |text, (from, to)| text.replace(from, to));
                self.error(key, problem, format!("correct the value; {} describes each key", self.manual))
            }
        }
    }
}

/// The section that has a key of this name: empty for the top level.
fn section_with<S: Serialize + Default>(name: &str) -> Option<String> {
    let serde_json::Value::Object(top) = serde_json::to_value(S::default()).ok()? else { return None };
    let section = top.iter().find(|(_, keys)| keys.get(name).is_some()).map(|(section, _)| section.clone());
    section.or_else(|| top.get(name).filter(|value| !value.is_object()).map(|_| String::new()))
}
