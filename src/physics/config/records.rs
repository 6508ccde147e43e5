//! The value of `data.train`, `data.validation` and `data.test`: one file, or a list of files with their mappings.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::Value;

use crate::config::ConfigFile;

/// Returns the number of levels if `path` names a simulated column in place of a file.
pub fn synthetic_levels(path: &Path) -> Option<usize> {
    match path.to_str()? {
        "synthetic" => Some(34),
        // The time that the wave analysis takes grows with the cube of the levels, so this one suits examples and
        // tests.
        "synthetic-coarse" => Some(8),
        _ => None,
    }
}

/// The files of one split. It is written as a path, a table or a list of those; an empty path is no file.
#[derive(Debug, Clone, Default)]
pub struct RecordList {
    pub files: Vec<RecordFile>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordFile {
    pub path: PathBuf,
    /// A TOML file that takes the place of `data.variables` for this record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mapping: Option<PathBuf>,
}

impl RecordList {
    pub fn single(path: PathBuf) -> Self {
        Self { files: vec![RecordFile { path, mapping: None }] }
    }

    /// Makes the paths absolute. `key` is the key of `config` that gave them.
    pub(super) fn resolve_paths(&mut self, key: &str, config: &ConfigFile) {
        for RecordFile { path, mapping } in &mut self.files {
            if synthetic_levels(path).is_none() {
                *path = config.resolve_path(key, path);
            }
            config.resolve_optional_path(key, mapping);
        }
    }
}

impl fmt::Display for RecordList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths: Vec<String> = self.files.iter().map(|file| file.path.display().to_string()).collect();
        f.write_str(&paths.join(", "))
    }
}

impl Serialize for RecordList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.files[..] {
            [RecordFile { path, mapping: None }] => path.serialize(serializer),
            files => files.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for RecordList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let values = match Value::deserialize(deserializer)? {
            Value::Array(values) => values,
            value => vec![value],
        };
        let mut files = Vec::new();
        for value in values {
            match value {
                Value::String(path) if path.is_empty() => {}
                Value::String(path) => files.push(RecordFile { path: path.into(), mapping: None }),
                Value::Table(table) => files.push(table.try_into().map_err(|cause| D::Error::custom(cause.message()))?),
                _ => return Err(D::Error::custom("expected a list, a table with `path`, or a path as a string")),
            }
        }
        Ok(Self { files })
    }
}
