//! A JSON object whose fields are taken one by one, so that whatever is left at the end can be refused by name.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::util::error::{Error, Result};

/// Larger than any real model's sizes, and small enough that their products cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;
const RESTORE: &str = "restore the model's original config.json";

pub struct Fields<'a> {
    path: &'a Path,
    /// The enclosing field and a dot, if there is one.
    prefix: String,
    map: Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn new(path: &'a Path, map: Map<String, Value>) -> Self {
        Self { path, prefix: String::new(), map }
    }

    pub fn refuse(&self, name: &str, problem: impl std::fmt::Display, remedy: &str) -> Error {
        Error::input(format!("{}, field `{}{name}`", self.path.display(), self.prefix), problem, remedy)
    }

    /// Has a field stand for one of another family's.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.map.insert(name.to_owned(), value.into());
    }

    pub fn contains(&self, name: &str) -> bool {
        self.map.contains_key(name)
    }

    /// `None` for a field that is absent or null.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.map.shift_remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| self.refuse(name, cause, RESTORE))
    }

    pub fn nested(&mut self, name: &str) -> Result<Option<Self>> {
        Ok(self.take(name)?.map(|map| Self { path: self.path, prefix: format!("{name}."), map }))
    }

    pub fn required<T>(&mut self, name: &str, take: impl FnOnce(&mut Self, &str) -> Result<Option<T>>) -> Result<T> {
        take(self, name)?.ok_or_else(|| self.refuse(name, "it is missing", RESTORE))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub fn size(&mut self, name: &str) -> Result<Option<usize>> {
        let size = self.take::<usize>(name)?;
        self.ensure(
            name,
            size.is_none_or(|size| (1..=LARGEST_SIZE).contains(&size)),
            &format!("from 1 to {LARGEST_SIZE}"),
        )?;
        Ok(size)
    }

    pub fn positive(&mut self, name: &str) -> Result<Option<f64>> {
        let number = self.take::<f64>(name)?;
        self.ensure(name, number.is_none_or(|number| number > 0.0), "above 0")?;
        Ok(number)
    }

    pub fn ensure(&self, name: &str, holds: bool, rule: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.refuse(name, format!("it must be {rule}"), RESTORE)) }
    }

    /// Takes a field that is supported with only these values.
    pub fn only(&mut self, name: &str, supported: &[Value]) -> Result<()> {
        let same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        match self.take::<Value>(name)? {
            Some(value) if !supported.iter().any(|supported| same(supported, &value)) => Err(self.refuse(
                name,
                format!("{value} is not supported"),
                &format!("use a model in which it is {}", supported[0]),
            )),
            _ => Ok(()),
        }
    }

    /// Refuses the first field left that is set and not `inert`.
    pub fn finish(self, inert: impl Fn(&str) -> bool) -> Result<()> {
        match self.map.iter().find(|(name, value)| !value.is_null() && !inert(name)) {
            None => Ok(()),
            Some((name, _)) => Err(self.refuse(
                name,
                "Temper does not implement this field, and will not ignore it",
                "use another model or, if the field has no bearing on the model's output, remove it from a copy of the folder",
            )),
        }
    }
}
