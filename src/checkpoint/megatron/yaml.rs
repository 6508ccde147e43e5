//! Finds the YAML file in which NeMo describes a model, and reads its keys with OmegaConf's interpolations resolved.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::layout::{ConfigDir, ShardLayout};
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_text};

/// How deeply interpolations may be nested, which also ends circular ones.
const MAX_INTERPOLATION_DEPTH: usize = 8;
const MAX_SIZE: f64 = 16e6;

/// The help for a YAML file whose content is wrong.
pub const ORIGINAL_YAML_HELP: &str = "use the YAML file that the model was trained with";

pub struct NemoYaml {
    /// The path for messages, in which an unpacked file goes by the name of its archive.
    display_path: PathBuf,
    root: Value,
    /// The JSON pointer to the mapping that has the model's keys.
    model_section: &'static str,
}

impl NemoYaml {
    /// Finds the one YAML file beside the shards that describes a model.
    pub fn find(layout: &ShardLayout) -> Result<Self> {
        for dir in layout.config_dirs() {
            if let Some(yaml) = Self::find_in(&dir)? {
                return Ok(yaml);
            }
        }
        Err(Error::input(
            layout.path.display(),
            "there are Megatron shards, but no YAML file with `num_layers`",
            "copy the YAML file that the model was trained with there, as model_config.yaml",
        ))
    }

    fn find_in(dir: &ConfigDir) -> Result<Option<Self>> {
        let usual_name = ["model_config.yaml", "hparams.yaml"].into_iter().find(|name| dir.path.join(name).exists());
        let names: Vec<String> = match usual_name {
            Some(name) => vec![name.to_owned()],
            None => list_dir(&dir.path)
                .into_iter()
                .filter(|name| name.ends_with(".yaml") || name.ends_with(".yml"))
                .collect(),
        };
        let mut found = Vec::new();
        for name in &names {
            if let Some(yaml) = Self::read(&dir.path.join(name), dir.display_path.join(name))? {
                found.push(yaml);
            }
        }
        if found.len() > 1 {
            let problem = format!("several YAML files describe a model: {}", names.join(", "));
            return Err(Error::input(dir.display_path.display(), problem, "name the right one model_config.yaml"));
        }
        Ok(found.pop())
    }

    /// Parses a YAML file, or returns `None` if it describes no model.
    fn read(path: &Path, display_path: PathBuf) -> Result<Option<Self>> {
        let text = read_text(path)?;
        if !text.contains("num_layers") {
            return Ok(None);
        }
        let options = serde_saphyr::options! { non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString };
        let root: Value = serde_saphyr::from_str_with_options(&text, options).map_err(|cause| {
            let cause = cause.to_string();
            let first_line = cause.lines().next().unwrap_or_default().trim_start_matches("error: ");
            Error::input(display_path.display(), format!("it cannot be read as YAML: {first_line}"), ORIGINAL_YAML_HELP)
        })?;
        for model_section in ["", "/model", "/cfg"] {
            if root.pointer(&format!("{model_section}/num_layers")).is_some() {
                return Ok(Some(Self { display_path, root, model_section }));
            }
        }
        Ok(None)
    }

    /// Returns an error about one key.
    pub fn key_error(&self, key: &str, problem: impl Display, help: &str) -> Error {
        Error::input(format!("{}, key `{key}`", self.display_path.display()), problem, help)
    }

    /// Returns the string at a dotted key as it is written.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.unresolved(key)?.as_str()
    }

    /// Returns the resolved value at a dotted key, or `None` if it is absent or null.
    pub fn value(&self, key: &str) -> Result<Option<Value>> {
        let Some(written) = self.unresolved(key) else { return Ok(None) };
        match self.resolve(written, MAX_INTERPOLATION_DEPTH) {
            Some(Value::Null) => Ok(None),
            Some(value) => Ok(Some(value)),
            None => Err(self.key_error(key, format!("{written} cannot be worked out"), "write its value there")),
        }
    }

    /// Returns the positive integer at a key, or `None` if it is absent or null.
    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        let Some(value) = self.value(key)? else { return Ok(None) };
        match value.as_f64() {
            Some(number) if number.fract() == 0.0 && (1.0..=MAX_SIZE).contains(&number) => Ok(Some(number as usize)),
            _ => Err(self.key_error(key, format!("{value} is no size"), ORIGINAL_YAML_HELP)),
        }
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| self.key_error(key, "it is missing", ORIGINAL_YAML_HELP))
    }

    /// Returns the boolean at a key, or `None` if it is absent or null.
    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        match self.value(key)? {
            None => Ok(None),
            Some(Value::Bool(flag)) => Ok(Some(flag)),
            Some(_) => Err(self.key_error(key, "it must be true or false", ORIGINAL_YAML_HELP)),
        }
    }

    fn unresolved(&self, key: &str) -> Option<&Value> {
        self.root.pointer(&format!("{}/{}", self.model_section, key.replace('.', "/")))
    }

    /// Resolves OmegaConf's `${.key}`, `${model.key}` and `${multiply:a, b}`. Returns `None` if that is not possible.
    fn resolve(&self, value: &Value, depth_left: usize) -> Option<Value> {
        let Some(text) = value.as_str().map(str::trim) else { return Some(value.clone()) };
        let Some(expression) = text.strip_prefix("${").and_then(|text| text.strip_suffix('}')) else {
            // A number such as `1e-5` may come as text.
            return Some(text.parse::<f64>().map_or_else(|_| value.clone(), Value::from));
        };
        let depth_left = depth_left.checked_sub(1)?;
        if let Some(factors) = expression.strip_prefix("multiply:")
            && let Some((left, right)) = factors.split_once(',')
        {
            let left = self.resolve(&left.into(), depth_left)?.as_f64()?;
            let right = self.resolve(&right.into(), depth_left)?.as_f64()?;
            return Some((left * right).into());
        }
        let target = match expression.strip_prefix('.').or(expression.strip_prefix("model.")) {
            Some(model_key) => self.unresolved(model_key)?,
            None => self.root.pointer(&format!("/{}", expression.replace('.', "/")))?,
        };
        self.resolve(target, depth_left)
    }
}
