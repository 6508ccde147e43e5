//! The options of a multiple-choice row, and the one that its answer key names.
//!
//! A key such as `1` can be read in several ways. A file keeps to one, so each row rules out the readings that name
//! none of its options. If those that remain still disagree, the task's other files are asked, and then the user.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::as_text;
use crate::config::TaskSettings;
use crate::data::{Row, Table};
use crate::task::graders::{letter, thinking};
use crate::util::error::{Error, Result, excerpt};
use crate::util::text::to_nfc;

const REMEDY: &str = "write the answers as letters, with A for the first option; \
    if the options are letters themselves, give them labels, as in {\"text\": [...], \"label\": [...]}";

pub struct Choice {
    /// The row's own name for it. The model sees a letter in its place.
    label: Option<String>,
    pub text: String,
}

pub fn options(row: &Row) -> Result<Vec<Choice>> {
    let listed = row.get("choices").or(row.get("options")).or_else(|| row.get("question")?.get("choices"));
    let choice = |label: &Value, text: &Value| Some(Choice { label: as_text(label), text: as_text(text)? });
    let options: Option<Vec<Choice>> = match listed {
        Some(Value::Array(items)) => {
            items.iter().map(|item| choice(&item["label"], item.get("text").unwrap_or(item))).collect()
        }
        Some(columns) => columns["text"].as_array().and_then(|texts| {
            texts.iter().enumerate().map(|(index, text)| choice(&columns["label"][index], text)).collect()
        }),
        None => None,
    };
    options.filter(|options| (2..=26).contains(&options.len())).ok_or_else(|| {
        let remedy =
            "write them as a list of texts, or as {\"text\": [...], \"label\": [...]}, in a JSON or JSONL file";
        Error::input(&row.location, "the row has no `choices` with 2 to 26 options", remedy)
    })
}

/// The question with its options lettered by position, whatever their own labels.
pub fn question(row: &Row, column: &str) -> Result<String> {
    let stem = row.get(column).and_then(|question| as_text(&question["stem"]));
    let mut question = stem.map_or_else(|| row.non_blank_text(column), Ok)? + "\nOptions:";
    for (index, option) in options(row)?.iter().enumerate() {
        question += &format!("\n{}. {}", letter::at(index), option.text);
    }
    Ok(question)
}

/// A way in which a key names an option.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reading {
    Label,
    Letter,
    Text,
    FromZero,
    FromOne,
}

type Readings = BTreeSet<Reading>;

impl Reading {
    fn name(self) -> &'static str {
        match self {
            Self::Label => "as a label",
            Self::Letter => "as a letter",
            Self::Text => "as an option's text",
            Self::FromZero => "counted from 0",
            Self::FromOne => "counted from 1",
        }
    }
}

/// A file that was joined from several sources may have one reading for each of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Word,
    Number,
    NumberAmongLabels,
}

/// A row's answer.
struct Key<'a> {
    row: &'a Row,
    text: String,
    form: Form,
    /// The option that each reading names, of those that name one.
    meanings: BTreeMap<Reading, usize>,
}

impl<'a> Key<'a> {
    fn read(row: &'a Row, column: &str) -> Result<Self> {
        let options = options(row)?;
        let written = row.non_blank_text(column)?;
        let text = to_nfc(thinking::answer(&written).unwrap_or(&written).trim());
        let number = whole_number(&text);
        let is_key = |other: &str| to_nfc(other) == text || (number.is_some() && whole_number(other) == number);

        let by_label = options.iter().position(|option| option.label.as_deref().is_some_and(is_key));
        let by_letter = (0..options.len()).find(|&index| letter::at(index).eq_ignore_ascii_case(&text));
        // Of the options "1" and "1.0", the key names the one that is written like it.
        let by_text = options.iter().position(|option| to_nfc(&option.text) == text);
        let by_text = by_text.or_else(|| options.iter().position(|option| is_key(&option.text)));
        // A label in quotes is no position.
        let is_quoted_label = by_label.is_some() && row.get(column).is_some_and(Value::is_string);
        let position = number.filter(|_| !is_quoted_label);
        let named = match (by_label, number) {
            (Some(_), None) => vec![(Reading::Label, by_label)],
            _ => vec![
                (Reading::Label, by_label),
                (Reading::Letter, by_letter),
                (Reading::Text, by_text),
                (Reading::FromZero, position),
                (Reading::FromOne, position.and_then(|position| position.checked_sub(1))),
            ],
        };
        let mut meanings = BTreeMap::new();
        for (reading, index) in named {
            if let Some(index) = index.filter(|&index| index < options.len()) {
                meanings.insert(reading, index);
            }
        }
        if meanings.is_empty() {
            let problem = format!("the answer {} is none of the {} options", excerpt(&text), options.len());
            return Err(Error::input(&row.location, problem, "give the option's label, letter, text or position"));
        }
        let form = match number {
            None => Form::Word,
            Some(_) if options.iter().all(|option| option.label.is_some()) => Form::NumberAmongLabels,
            Some(_) => Form::Number,
        };
        Ok(Self { row, text, form, meanings })
    }

    fn readings(&self) -> Readings {
        self.meanings.keys().copied().collect()
    }

    /// The option that all of `readings` name, if they agree.
    fn option(&self, readings: &Readings) -> Option<usize> {
        let named = BTreeSet::from_iter(readings.iter().filter_map(|reading| self.meanings.get(reading).copied()));
        named.first().copied().filter(|_| named.len() == 1)
    }

    /// Such as "B counted from 0 or A counted from 1".
    fn describe(&self, readings: &Readings) -> String {
        let meanings = self.meanings.iter().filter(|(reading, _)| readings.contains(reading));
        Vec::from_iter(meanings.map(|(reading, &index)| format!("{} {}", letter::at(index), reading.name())))
            .join(" or ")
    }
}

/// Also as a table writes it, with `.0`.
fn whole_number(text: &str) -> Option<usize> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

/// The readings that fit all of `keys`.
fn shared<'a>(keys: impl Iterator<Item = &'a Key<'a>>) -> Readings {
    keys.map(Key::readings).reduce(|a, b| &a & &b).unwrap_or_default()
}

/// The readings that a file leaves open for its keys of one form.
fn open_readings(keys: &[Key], form: Form) -> Readings {
    let of_all = shared(keys.iter());
    if of_all.is_empty() { shared(keys.iter().filter(|key| key.form == form)) } else { of_all }
}

/// The position of each row's right option.
pub fn right_options(table: &Table, column: &str, settings: &TaskSettings) -> Result<Vec<usize>> {
    let keys = table.rows.iter().map(|row| Key::read(row, column)).collect::<Result<Vec<_>>>()?;
    let mut by_form = BTreeMap::new();
    for form in BTreeSet::from_iter(keys.iter().map(|key| key.form)) {
        let own = Vec::from_iter(keys.iter().filter(|key| key.form == form));
        let mut readings = open_readings(&keys, form);
        if readings.is_empty() && form != Form::Word {
            return Err(contradiction(&own));
        }
        if !readings.is_empty() && own.iter().any(|key| key.option(&readings).is_none()) {
            readings = narrowed_by_splits(readings, form, column, settings);
        }
        by_form.insert(form, readings);
    }
    let right_option = |key: &Key| {
        // Where letters and texts are mixed, each key must speak for itself.
        let readings = Some(by_form[&key.form].clone()).filter(|readings| !readings.is_empty());
        let readings = readings.unwrap_or_else(|| key.readings());
        key.option(&readings).ok_or_else(|| {
            let (answer, meanings) = (excerpt(&key.text), key.describe(&readings));
            let problem =
                format!("the answer {answer} could be option {meanings}, and the other rows do not settle it");
            Error::input(&key.row.location, problem, REMEDY)
        })
    };
    keys.iter().map(right_option).collect()
}

/// Those of `readings` that fit the whole files of all splits. A file that fits none of them has a way of its own.
fn narrowed_by_splits(readings: Readings, form: Form, column: &str, settings: &TaskSettings) -> Readings {
    let mut narrowed = readings.clone();
    for path in [&settings.train, &settings.validation, &settings.test].into_iter().flatten() {
        // What cannot be read is no evidence, and is refused when its own turn comes.
        let Ok(table) = Table::read(path, &[column], &()) else { continue };
        let keys = Vec::from_iter(table.rows.iter().filter_map(|row| Key::read(row, column).ok()));
        let fitting = &readings & &open_readings(&keys, form);
        if !fitting.is_empty() {
            narrowed = &narrowed & &fitting;
        }
    }
    if narrowed.is_empty() { readings } else { narrowed }
}

/// For keys that no one reading fits. It names the two rows that rule out the last readings.
fn contradiction(keys: &[&Key]) -> Error {
    let (mut earlier, mut readings) = (keys[0], keys[0].readings());
    let mut later = earlier;
    for key in keys {
        let left = &readings & &key.readings();
        if left.is_empty() {
            later = key;
            break;
        }
        if left != readings {
            (earlier, readings) = (key, left);
        }
    }
    let problem = format!(
        "the answers follow no one rule: {} must be option {} here, but {} must be option {} in {}",
        excerpt(&later.text),
        later.describe(&later.readings()),
        excerpt(&earlier.text),
        earlier.describe(&readings),
        earlier.row.location
    );
    Error::input(
        &later.row.location,
        problem,
        "correct the row, or write the answers as letters, with A for the first option",
    )
}
