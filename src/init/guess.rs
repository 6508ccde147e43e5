//! What kind of task a file's rows are for, judged by their columns and their values.

use std::collections::BTreeSet;

use crate::data::{MESSAGE_COLUMNS, Row, Table};
use crate::task::{INPUT_COLUMNS, TARGET_COLUMNS, label_key};
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::text::fold_name;

/// A target with more values than this is no label.
const MOST_LABELS: usize = 200;
/// A rating of a plain text with more values than this is no label.
const MOST_GRADES: usize = 11;
/// The most characters in a label or a short answer.
const SHORT: usize = 60;
/// The first two are never labels.
const RATINGS: &[&str] = &["reward", "rewards", "rating", "score", "return", "stars"];
const REPLIES: &[&str] = &["completion", "response", "output", "reply", "generation", "dialogue"];

pub enum Guess {
    /// Among so many labels.
    Choice(usize),
    Exact,
    Number,
    Math,
    MultipleChoice,
    Code,
    Chat,
    Text,
    Rated,
}

/// The columns to name in the config. Those that are `None` are found by the task itself.
#[derive(Default)]
pub struct Columns {
    pub input: Option<String>,
    pub target: Option<String>,
    pub reward: Option<String>,
}

/// A column of plain values.
struct Profile<'a> {
    name: &'a str,
    values: Vec<String>,
    /// Counted as training counts labels.
    distinct: usize,
}

impl<'a> Profile<'a> {
    fn of(name: &'a str, rows: &[Row]) -> Option<Self> {
        let values = Vec::from_iter(
            rows.iter().filter_map(|row| row.non_blank_text(name).ok()).map(|value| value.trim().to_owned()),
        );
        let distinct = BTreeSet::from_iter(values.iter().map(|value| label_key(value))).len();
        (2 * values.len() > rows.len()).then_some(Self { name, values, distinct })
    }

    fn mostly(&self, holds: impl Fn(&str) -> bool) -> bool {
        10 * self.values.iter().filter(|value| holds(value)).count() >= 9 * self.values.len()
    }

    fn length(&self) -> usize {
        self.values.iter().map(String::len).sum::<usize>() / self.values.len()
    }

    fn is_short(&self) -> bool {
        self.mostly(|value| value.chars().count() <= SHORT)
    }

    fn is_numeric(&self) -> bool {
        self.mostly(|value| value.replace(',', ".").parse::<f64>().is_ok())
    }

    fn is_labels(&self) -> bool {
        self.is_short() && (2..=MOST_LABELS.min(self.values.len() / 2)).contains(&self.distinct)
    }

    fn is_identifier(&self) -> bool {
        let name = fold_name(self.name);
        ["", "id", "idx", "index", "url", "date", "time"].contains(&&name[..])
            || name.ends_with("_id")
            || name.starts_with("unnamed")
    }
}

/// `given` are the columns that the user has named.
pub fn guess(table: &Table, given: Columns) -> Result<(Guess, Columns)> {
    let (first, has) = (&table.rows[0], |names: &[&str]| table.find_column(names, "").is_ok());
    let profiles = Vec::from_iter(first.fields().keys().filter_map(|name| Profile::of(name, &table.rows)));
    let called = |names: &[&str]| {
        names.iter().find_map(|name| profiles.iter().find(|profile| fold_name(profile.name) == fold_name(name)))
    };
    let named = |name: &Option<String>, flag: &str| {
        let found = name.as_deref().map(|name| {
            let names = Vec::from_iter(profiles.iter().map(|profile| profile.name));
            called(&[name]).ok_or_else(|| {
                Error::input(flag, format!("most rows have no text in a column `{name}`"), did_you_mean(name, &names))
            })
        });
        found.transpose()
    };
    let names_turns = given.input.as_ref().is_some_and(|name| first.get(name).is_some_and(|value| value.is_array()));
    let input = if names_turns { None } else { named(&given.input, "--input")? };
    let target = named(&given.target, "--target")?;
    let rating = called(RATINGS).filter(|rating| {
        rating.is_numeric() && target.is_none_or(|target| target.name != rating.name && !target.is_labels())
    });
    if let Some(rating) = rating
        .filter(|rating| rating.distinct > MOST_GRADES || has(REPLIES) || has(&MESSAGE_COLUMNS) || has(&RATINGS[..2]))
    {
        return Ok((Guess::Rated, Columns { reward: Some(rating.name.to_owned()), ..given }));
    }
    let known = [
        (has(&["test_list", "entry_point"]), Guess::Code),
        (
            has(&["choices", "options"])
                || first.get("question").is_some_and(|question| question["choices"].is_array()),
            Guess::MultipleChoice,
        ),
        (
            (names_turns || has(&MESSAGE_COLUMNS) || has(&["instruction"])) && input.is_none() && target.is_none(),
            Guess::Chat,
        ),
    ];
    if let Some((_, guess)) = known.into_iter().find(|(holds, _)| *holds) {
        return Ok((guess, given));
    }

    let free = |taken: Option<&Profile>| {
        Vec::from_iter(
            profiles.iter().filter(|own| !own.is_identifier() && taken.is_none_or(|taken| taken.name != own.name)),
        )
    };
    let usual = called(TARGET_COLUMNS)
        .or_else(|| called(REPLIES))
        .filter(|usual| input.is_none_or(|input| input.name != usual.name));
    let target = target.or(usual);
    let texts = Vec::from_iter(free(target).into_iter().filter(|own| !own.is_numeric() && !own.is_labels()));
    // Of two texts with names that tell nothing, the first is the input.
    let wordy = || {
        texts
            .iter()
            .find(|own| own.mostly(|value| value.contains(' ')))
            .or_else(|| texts.iter().max_by_key(|own| own.length()))
            .copied()
    };
    let input = input
        .or_else(|| called(INPUT_COLUMNS).filter(|usual| target.is_none_or(|target| target.name != usual.name)))
        .or_else(wordy);
    let input = input.ok_or_else(|| {
        Error::input(&first.location, "no column looks like a text for the model to read", "name one with --input")
    })?;
    let others = free(Some(input));
    let target = target.or_else(|| {
        others.iter().rfind(|own| own.is_labels()).or(others.last().filter(|own| own.distinct > 1)).copied()
    });
    let guess = match target {
        None => Guess::Text,
        Some(target) if target.mostly(|value| value.contains("####")) => Guess::Number,
        Some(target) if target.mostly(|value| value.contains("\\boxed")) || fold_name(input.name) == "problem" => {
            Guess::Math
        }
        Some(target) if target.is_labels() && !(target.is_numeric() && fold_name(target.name) == "answer") => {
            Guess::Choice(target.distinct)
        }
        Some(target) if target.is_numeric() => Guess::Number,
        Some(target) if target.is_short() && target.length() < SHORT / 3 => Guess::Exact,
        Some(_) => Guess::Chat,
    };
    Ok((
        guess,
        Columns {
            input: Some(input.name.to_owned()),
            target: target.map(|target| target.name.to_owned()),
            reward: None,
        },
    ))
}
