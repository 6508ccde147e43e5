//! A reader of Hugging Face's config files, which takes their fields one by one, so that whatever is left at the end
//! can be refused by name.

use std::fmt::Display;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::util::error::{Error, Result};
use crate::util::files::{REDOWNLOAD_HELP, read_json};

/// This is larger than any real model's sizes, and small enough that their products cannot overflow.
const MAX_SIZE: usize = 1 << 24;
const RESTORE_HELP: &str = "restore the model's original config.json";

/// The fields of a JSON object that have not been taken yet.
pub struct HfConfigReader<'a> {
    path: &'a Path,
    /// For error messages: the name of the enclosing field and a dot, or nothing at the top level.
    prefix: String,
    fields: Map<String, Value>,
}

impl<'a> HfConfigReader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        Ok(Self { path, prefix: String::new(), fields: read_json(path, REDOWNLOAD_HELP)? })
    }

    /// Returns an error that names the file and `field`.
    pub fn error(&self, field: &str, problem: impl Display, help: &str) -> Error {
        Error::input(format!("{}, field `{}{field}`", self.path.display(), self.prefix), problem, help)
    }

    /// Sets a field, so that the reader of a related family finds what it expects.
    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.fields.insert(field.to_owned(), value.into());
    }

    /// Sets a field that is absent to the value that `transformers` gives it.
    pub fn set_default(&mut self, field: &str, value: impl Into<Value>) {
        self.fields.entry(field).or_insert(value.into());
    }

    /// Moves a field, if it is present, to the name that `transformers` reads it as.
    pub fn rename(&mut self, alias: &str, field: &str) {
        if let Some(value) = self.fields.shift_remove(alias) {
            self.set(field, value);
        }
    }

    /// Takes fields that cannot change what the model computes. Their names are separated by spaces.
    pub fn ignore(&mut self, fields: &str) {
        for field in fields.split(' ') {
            self.fields.shift_remove(field);
        }
    }

    /// Returns whether a field is present, even if it is null.
    pub fn contains(&self, field: &str) -> bool {
        self.fields.contains_key(field)
    }

    /// Takes a field of any type. Returns `None` if it is absent or null.
    pub fn take<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>> {
        let value = self.fields.shift_remove(field).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| self.error(field, cause, RESTORE_HELP))
    }

    /// Takes a field that is an object, and returns a reader of that object.
    pub fn nested(&mut self, field: &str) -> Result<Option<Self>> {
        Ok(self.take(field)?.map(|fields| Self { path: self.path, prefix: format!("{}{field}.", self.prefix), fields }))
    }

    /// Puts back as `field` what is left of a [`Self::nested`] object.
    pub fn set_nested(&mut self, field: &str, nested: Self) {
        self.set(field, nested.fields);
    }

    /// Takes a field with `take`, such as [`Self::size`], and refuses a config in which it is absent or null.
    pub fn required<T>(&mut self, field: &str, take: impl FnOnce(&mut Self, &str) -> Result<Option<T>>) -> Result<T> {
        take(self, field)?.ok_or_else(|| self.error(field, "it is missing", RESTORE_HELP))
    }

    /// Takes a boolean that is false by default.
    pub fn flag(&mut self, field: &str) -> Result<bool> {
        Ok(self.take(field)?.unwrap_or(false))
    }

    /// Takes a whole number from 1 to [`MAX_SIZE`].
    pub fn size(&mut self, field: &str) -> Result<Option<usize>> {
        let size = self.take::<usize>(field)?;
        let is_valid = size.is_none_or(|size| (1..=MAX_SIZE).contains(&size));
        self.ensure(field, is_valid, &format!("from 1 to {MAX_SIZE}"))?;
        Ok(size)
    }

    /// Takes a size for which null means something other than absence: only an absent field has the `default`.
    pub fn nullable_size(&mut self, field: &str, default: Option<usize>) -> Result<Option<usize>> {
        if self.contains(field) { self.size(field) } else { Ok(default) }
    }

    /// Takes a number above 0.
    pub fn positive(&mut self, field: &str) -> Result<Option<f64>> {
        let number = self.take::<f64>(field)?;
        self.ensure(field, number.is_none_or(|number| number > 0.0), "above 0")?;
        Ok(number)
    }

    /// Refuses `field` unless `condition` holds. `requirement` completes the sentence "it must be ...".
    pub fn ensure(&self, field: &str, condition: bool, requirement: &str) -> Result<()> {
        if condition { Ok(()) } else { Err(self.error(field, format!("it must be {requirement}"), RESTORE_HELP)) }
    }

    /// Takes a field, and refuses it if it is set to none of the `supported` values. The error suggests the first.
    pub fn allow_only(&mut self, field: &str, supported: &[Value]) -> Result<()> {
        let Some(value) = self.take::<Value>(field)? else {
            return Ok(());
        };
        // JSON values tell 1 from 1.0.
        let is_same = |other: &Value| *other == value || (other.is_number() && other.as_f64() == value.as_f64());
        if supported.iter().any(is_same) {
            return Ok(());
        }
        let help = format!("use a model in which it is {}", supported[0]);
        Err(self.error(field, format!("{value} is not supported"), &help))
    }

    /// Refuses the first field that has not been taken, unless it is null or `is_ignored`.
    pub fn deny_unknown_fields(self, is_ignored: impl Fn(&str) -> bool) -> Result<()> {
        for (field, value) in &self.fields {
            if !value.is_null() && !is_ignored(field) {
                let help = "use another model or, if the field has no bearing on the model's output, \
                    remove it from a copy of the folder";
                return Err(self.error(field, "Temper does not implement this field, and will not ignore it", help));
            }
        }
        Ok(())
    }
}
