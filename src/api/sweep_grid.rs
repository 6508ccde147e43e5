//! The grid of a sweep: its keys with their values, and every combination of them.

use std::collections::BTreeMap;

use crate::util::error::{Error, Result};

const MAX_RUNS: usize = 1000;
/// The most bytes of a run's name that spell its settings.
const MAX_NAME_BYTES: usize = 120;

/// A key of the config, with the values that a sweep tries for it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct GridAxis {
    /// A dotted key, such as `train.learning_rate`.
    pub key: String,
    /// Each value as it is written after `--set KEY=`.
    pub values: Vec<String>,
}

impl GridAxis {
    /// Pairs a key with its values.
    pub fn new(key: impl Into<String>, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { key: key.into(), values: values.into_iter().map(Into::into).collect() }
    }

    /// Parses `KEY=VALUE,VALUE`. A comma within brackets or quotes belongs to its value.
    pub(crate) fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        let (key, list) = text.split_once('=').ok_or("write KEY=VALUE,VALUE, as in train.learning_rate=0.01,0.03")?;
        let mut values = Vec::new();
        let mut pending = String::new();
        for part in list.split(',') {
            pending += part;
            let value = pending.trim();
            let is_in_brackets =
                value.starts_with(['[', '{']) && value.matches(['[', '{']).count() > value.matches([']', '}']).count();
            let is_open = (is_in_brackets || value.starts_with(['"', '\''])) && value.parse::<toml::Value>().is_err();
            if is_open {
                pending.push(',');
            } else {
                values.push(std::mem::take(&mut pending).trim().to_owned());
            }
        }
        if !pending.is_empty() {
            return Err("a bracket or a quote is never closed");
        }
        Ok(Self::new(key.trim(), values))
    }
}

/// One value for each key.
#[derive(Clone, Default)]
pub(super) struct GridPoint(BTreeMap<String, String>);

impl GridPoint {
    pub fn assignments(&self) -> Vec<String> {
        self.0.iter().map(|(key, value)| format!("{key}={value}")).collect()
    }

    pub fn without_seed(&self) -> BTreeMap<String, String> {
        let mut settings = self.0.clone();
        settings.remove("seed");
        settings
    }

    /// Returns a name that follows from the settings alone. If it cannot spell them, a hash tells it from others.
    pub fn folder_name(&self) -> String {
        let spelt = self.assignments().join("+");
        let is_plain = |character: char| matches!(character, 'a'..='z' | '0'..='9' | '.' | '_' | '-' | '=' | '+');
        let mut name = spelt.to_lowercase().replace(|character| !is_plain(character), "_");
        name.truncate(MAX_NAME_BYTES);
        if name == spelt { name } else { format!("{name}-{}", &blake3::hash(spelt.as_bytes()).to_hex()[..8]) }
    }
}

/// Returns every combination of the values. The last axis varies fastest.
pub(super) fn grid_points(grid: &[GridAxis]) -> Result<Vec<GridPoint>> {
    if grid.is_empty() {
        return Err(Error::input("--grid", "no key varies", "give one, as in train.learning_rate=0.01,0.03"));
    }
    let mut points = vec![GridPoint::default()];
    for GridAxis { key, values } in grid {
        let refuse = |problem: &str, help: &str| Err(Error::input(format!("--grid {key}"), problem, help));
        if points.len().saturating_mul(values.len()) > MAX_RUNS {
            return refuse(&format!("the grid has more than {MAX_RUNS} runs"), "try fewer values at a time");
        }
        let has_repeat = (1..values.len()).any(|index| values[..index].contains(&values[index]));
        if values.is_empty() || has_repeat || points[0].0.contains_key(key) {
            return refuse(
                "it has no value, or the key or a value is given twice",
                "list each value once, with commas between",
            );
        }
        let mut extended = Vec::new();
        for point in &points {
            for value in values {
                let mut point = point.clone();
                point.0.insert(key.clone(), value.clone());
                extended.push(point);
            }
        }
        points = extended;
    }
    Ok(points)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_within_brackets_or_quotes_belongs_to_its_value() {
        let values = |text: &str| GridAxis::parse(text).map(|axis| axis.values);
        assert_eq!(values("k=[0,1],[[2],[3]]").unwrap(), ["[0,1]", "[[2],[3]]"]);
        assert_eq!(values(r#"k={input},"Well, {input}""#).unwrap(), ["{input}", r#""Well, {input}""#]);
        assert!(values("k=[0,1").is_err());
    }
}
