//! Works out which option the answer key of a multiple-choice row names.
//!
//! A key such as `1` may be a label, an option's text, or an index from 0 or from 1. A file keeps to one convention, so
//! each row rules out the conventions under which it would name none of its options. If those that remain still
//! disagree, the task's other files are consulted, and after that the user gets an error.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::common::SplitFile;
use super::multiple_choice::{AnswerOption, option_letter, read_options};
use crate::config::TaskSettings;
use crate::data::thinking::strip_thinking;
use crate::data::{BadRows, ReadOptions, Row, RowLocation, Split, Table};
use crate::util::error::{Error, Result, excerpt};
use crate::util::text::to_nfc;

/// A way in which a key names an option.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Convention {
    Label,
    Letter,
    Text,
    ZeroBased,
    OneBased,
}

type Conventions = BTreeSet<Convention>;

impl Convention {
    fn describe(self) -> &'static str {
        match self {
            Self::Label => "as a label",
            Self::Letter => "as a letter",
            Self::Text => "as an option's text",
            Self::ZeroBased => "counted from 0",
            Self::OneBased => "counted from 1",
        }
    }
}

/// What a key looks like. A file that was joined from several sources may have one convention for each kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum KeyKind {
    Word,
    Number,
    /// A number in a row whose options all have labels.
    NumberWithLabels,
}

impl KeyKind {
    const ALL: [Self; 3] = [Self::Word, Self::Number, Self::NumberWithLabels];
}

/// For each kind of key, the conventions that a file allows.
type ConventionsByKind = BTreeMap<KeyKind, Conventions>;

/// The answer of one row.
struct AnswerKey {
    location: RowLocation,
    text: String,
    kind: KeyKind,
    /// The index of the option that the key names under each convention. It lacks those under which it names none.
    options: BTreeMap<Convention, usize>,
}

impl AnswerKey {
    fn read(row: &Row, column: &str) -> Result<Self> {
        let options = read_options(row)?;
        let written = row.non_blank_text(column)?;
        let text = to_nfc(strip_thinking(&written).unwrap_or(&written).trim());
        let mut named = options_by_convention(&text, &options);
        // A label that is written as a string is not an index.
        if named.contains_key(&Convention::Label) && row.get(column).is_some_and(Value::is_string) {
            named.remove(&Convention::ZeroBased);
            named.remove(&Convention::OneBased);
        }
        if named.is_empty() {
            let problem = format!("the answer {} is none of the {} options", excerpt(&text), options.len());
            return Err(Error::input(&row.location, problem, "give the option's label, letter, text or position"));
        }
        let kind = match parse_integer(&text) {
            None => KeyKind::Word,
            Some(_) if options.iter().all(|option| option.label.is_some()) => KeyKind::NumberWithLabels,
            Some(_) => KeyKind::Number,
        };
        Ok(Self { location: row.location.clone(), text, kind, options: named })
    }

    /// Returns the conventions under which the key names an option.
    fn conventions(&self) -> Conventions {
        self.options.keys().copied().collect()
    }

    /// Returns the option that the key names under `conventions`, if they agree on one.
    fn option_under(&self, conventions: &Conventions) -> Option<usize> {
        let mut named = conventions.iter().filter_map(|convention| self.options.get(convention).copied());
        let first = named.next()?;
        if named.all(|other| other == first) { Some(first) } else { None }
    }

    /// Returns the key's meanings under `conventions`, such as "B counted from 0 or A counted from 1".
    fn describe(&self, conventions: &Conventions) -> String {
        let mut meanings = Vec::new();
        for (convention, &index) in &self.options {
            if conventions.contains(convention) {
                meanings.push(format!("{} {}", option_letter(index), convention.describe()));
            }
        }
        meanings.join(" or ")
    }

    /// Returns the correct option, given the conventions that its file allows for keys of its kind.
    fn resolve(&self, allowed: &Conventions) -> Result<usize> {
        // In a file that mixes letters and texts no convention fits all the keys, so each must be clear by itself.
        let conventions = if allowed.is_empty() { &self.conventions() } else { allowed };
        self.option_under(conventions).ok_or_else(|| {
            let problem = format!(
                "the answer {} could be option {}, and the other rows do not settle it",
                excerpt(&self.text),
                self.describe(conventions)
            );
            let help = "write the answers as letters, with A for the first option; \
                if the options are letters themselves, give them labels, as in {\"text\": [...], \"label\": [...]}";
            Error::input(&self.location, problem, help)
        })
    }
}

/// Returns the index of the option that `key` names under each convention under which it names one.
fn options_by_convention(key: &str, options: &[AnswerOption]) -> BTreeMap<Convention, usize> {
    let number = parse_integer(key);
    let equals_key = |text: &str| to_nfc(text) == key || (number.is_some() && parse_integer(text) == number);

    let by_label = options.iter().position(|option| option.label.as_deref().is_some_and(equals_key));
    // A word that is one of the row's labels means nothing else.
    if let Some(index) = by_label
        && number.is_none()
    {
        return BTreeMap::from([(Convention::Label, index)]);
    }
    let by_letter = (0..options.len()).find(|&index| option_letter(index).eq_ignore_ascii_case(key));
    // Of the options "1" and "1.0", the key names the one that is written like it.
    let by_exact_text = options.iter().position(|option| to_nfc(&option.text) == key);
    let by_text = by_exact_text.or_else(|| options.iter().position(|option| equals_key(&option.text)));

    let mut named = BTreeMap::new();
    for (convention, index) in [
        (Convention::Label, by_label),
        (Convention::Letter, by_letter),
        (Convention::Text, by_text),
        (Convention::ZeroBased, number),
        (Convention::OneBased, number.and_then(|number| number.checked_sub(1))),
    ] {
        if let Some(index) = index
            && index < options.len()
        {
            named.insert(convention, index);
        }
    }
    named
}

/// Parses a whole number, which a spreadsheet may have written with `.0`.
fn parse_integer(text: &str) -> Option<usize> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

/// Returns the conventions that fit all of `keys`. There are none if there are no keys.
fn common_conventions<'a>(keys: impl Iterator<Item = &'a AnswerKey>) -> Conventions {
    keys.map(AnswerKey::conventions).reduce(|a, b| &a & &b).unwrap_or_default()
}

/// Returns the conventions that fit all of a file's keys, or if there are none, those that fit each kind of key.
fn allowed_conventions(keys: &[AnswerKey]) -> ConventionsByKind {
    let for_all_keys = common_conventions(keys.iter());
    let for_kind = |kind: KeyKind| {
        if for_all_keys.is_empty() {
            common_conventions(keys.iter().filter(|key| key.kind == kind))
        } else {
            for_all_keys.clone()
        }
    };
    KeyKind::ALL.into_iter().map(|kind| (kind, for_kind(kind))).collect()
}

/// The conventions that the keys of one file follow.
pub struct FileConventions(ConventionsByKind);

impl FileConventions {
    /// Returns the index of the correct option of a row of that file.
    pub fn correct_option(&self, row: &Row, column: &str) -> Result<usize> {
        let key = AnswerKey::read(row, column)?;
        key.resolve(&self.0[&key.kind])
    }
}

/// Resolves the answer keys of one task's files, which all keep their keys in the same column.
pub struct AnswerKeyResolver<'a> {
    options: ReadOptions<'a>,
    /// What each of the task's whole files allows. They are read once, when a key first turns out to be ambiguous.
    split_files: Option<Vec<ConventionsByKind>>,
}

impl<'a> AnswerKeyResolver<'a> {
    pub fn new(options: ReadOptions<'a>) -> Self {
        Self { options, split_files: None }
    }

    /// Returns the conventions of a file whose keys are in `column`. A key that names no option is no evidence.
    pub fn conventions(&mut self, file: &SplitFile, column: &str, settings: &TaskSettings) -> Result<FileConventions> {
        let keys = read_keys(&file.table, column);
        let mut allowed = allowed_conventions(&keys);
        for (&kind, conventions) in &mut allowed {
            let keys_of_kind: Vec<&AnswerKey> = keys.iter().filter(|key| key.kind == kind).collect();
            if conventions.is_empty() {
                if kind != KeyKind::Word && !keys_of_kind.is_empty() {
                    return Err(contradiction_error(&keys_of_kind));
                }
            } else if keys_of_kind.iter().any(|key| key.option_under(conventions).is_none()) {
                let split_files =
                    self.split_files.get_or_insert_with(|| scan_split_files(column, settings, self.options));
                *conventions = narrow_by_files(conventions, kind, split_files);
            }
        }
        Ok(FileConventions(allowed))
    }
}

fn read_keys(table: &Table, column: &str) -> Vec<AnswerKey> {
    table.rows.iter().filter_map(|row| AnswerKey::read(&row.unpack(), column).ok()).collect()
}

/// Returns the conventions that the file of each split allows, whatever `task.ids` leaves out of it.
///
/// A file or a row that cannot be read is no evidence. It is refused when its own split is read.
fn scan_split_files(column: &str, settings: &TaskSettings, options: ReadOptions) -> Vec<ConventionsByKind> {
    let mut files = Vec::new();
    for split in Split::ALL {
        let options = ReadOptions { split: Some(split), ..options };
        if let Some(source) = settings.source(split)
            && let Ok(table) = Table::read(source, options, &mut BadRows::default(), &())
        {
            files.push(allowed_conventions(&read_keys(&table, column)));
        }
    }
    files
}

/// Returns those of `conventions` that all the `files` allow for keys of `kind`, or all of them if the files disagree.
fn narrow_by_files(conventions: &Conventions, kind: KeyKind, files: &[ConventionsByKind]) -> Conventions {
    let mut narrowed = conventions.clone();
    for file in files {
        let shared = conventions & &file[&kind];
        // A file that allows none of them follows a convention of its own, and is no evidence.
        if !shared.is_empty() {
            narrowed = &narrowed & &shared;
        }
    }
    if narrowed.is_empty() { conventions.clone() } else { narrowed }
}

/// Returns the error for keys that no one convention fits. It names the two rows that rule out the last conventions.
fn contradiction_error(keys: &[&AnswerKey]) -> Error {
    let mut earlier = keys[0];
    let mut later = earlier;
    let mut conventions = earlier.conventions();
    for key in keys {
        let remaining = &conventions & &key.conventions();
        if remaining.is_empty() {
            later = key;
            break;
        }
        if remaining != conventions {
            earlier = key;
            conventions = remaining;
        }
    }
    let problem = format!(
        "the answers follow no one rule: {} must be option {} here, but {} must be option {} in {}",
        excerpt(&later.text),
        later.describe(&later.conventions()),
        excerpt(&earlier.text),
        earlier.describe(&conventions),
        earlier.location
    );
    let help = "correct the row, or write the answers as letters, with A for the first option";
    Error::input(&later.location, problem, help)
}
