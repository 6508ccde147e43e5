//! What the values of each column are, judged on a sample of the rows.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::data::{Row, Table, holds_turns, parse_embedded_json};
use crate::task::{find_separator, label_key, listed_answers, parse_label_list};
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::random::stream;
use crate::util::text::{fold_name, is_same_name};

const SAMPLE_ROWS: usize = 5000;
/// The most columns that are looked at, beside those that the user names.
const MAX_COLUMNS: usize = 200;
/// A column with more distinct values than this holds no labels.
const MAX_LABELS: usize = 1000;
/// The most characters in a label or a short answer.
const MAX_SHORT_CHARS: usize = 80;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Content {
    Empty,
    /// Every row has the same value.
    Constant,
    /// A running number, a code, an address or a hash.
    Identifier,
    Date,
    Number,
    /// Short values that repeat.
    Label,
    /// A word or two, or a name.
    Phrase,
    Text,
    /// The turns of a conversation.
    Turns,
    List,
    Object,
}

pub struct Column {
    pub name: String,
    /// The position among the table's columns.
    pub index: usize,
    pub content: Content,
    /// The value in each row of the sample, trimmed. A list or an object is JSON, and a missing value is empty.
    pub values: Vec<String>,
    /// The number of distinct values, counted as training counts labels.
    pub num_distinct: usize,
    /// Whether the values are lists of answers, or objects with such a list as in SQuAD.
    pub lists_answers: bool,
    /// Whether the values list labels that repeat, be it as JSON or as in `billing|urgent`.
    pub lists_labels: bool,
}

impl Column {
    fn new(name: &str, index: usize, rows: &[Row]) -> Self {
        let values: Vec<String> =
            rows.iter().map(|row| row.text_or_json(name).unwrap_or_default().trim().to_owned()).collect();
        let distinct: HashSet<String> = values.iter().filter(|value| !value.is_empty()).map(|v| label_key(v)).collect();
        let filled = || rows.iter().filter(|row| row.has_value(name)).filter_map(|row| row.get(name));
        let is_most = |predicate: &dyn Fn(&Value) -> bool| {
            2 * filled().filter(|value| predicate(value)).count() > filled().count()
        };
        let mut column = Self {
            name: name.to_owned(),
            index,
            content: Content::Empty,
            lists_labels: are_lists_of_labels(&values),
            values,
            num_distinct: distinct.len(),
            lists_answers: is_most(&|value| listed_answers(value).is_some()),
        };
        column.content = if distinct.is_empty() {
            Content::Empty
        } else if is_most(&|value| holds_turns(&parse_embedded_json(value)))
            || (is_same_name(name, "messages") && column.mostly(|value| value.starts_with("[{")))
        {
            Content::Turns
        } else if is_most(&|value| parse_embedded_json(value).is_array()) || column.lists_labels {
            Content::List
        } else if is_most(&|value| parse_embedded_json(value).is_object()) {
            Content::Object
        } else {
            column.scalar_content()
        };
        column
    }

    fn scalar_content(&self) -> Content {
        let is_code = |value: &str| {
            let has_mark = value.contains(|c: char| c.is_ascii_digit() || "@/_".contains(c));
            has_mark && value.is_ascii() && value.split_whitespace().count() <= 2
        };
        if self.num_distinct == 1 && self.values.len() > 1 {
            Content::Constant
        } else if self.mostly(is_date) {
            Content::Date
        } else if self.has_name_of_identifier() && self.is_short() {
            Content::Identifier
        } else if self.is_numeric() {
            self.numeric_content()
        } else if self.mean(count_words) >= 3.0 && (!self.is_short() || self.mostly(ends_sentence)) {
            Content::Text
        } else if self.holds_labels() {
            Content::Label
        } else if self.mostly(is_code) {
            Content::Identifier
        } else if self.mean(count_words) >= 2.5 && !self.holds_names() {
            Content::Text
        } else {
            Content::Phrase
        }
    }

    fn numeric_content(&self) -> Content {
        let numbers: Vec<f64> = self.filled().filter_map(parse_number).collect();
        let are_whole = numbers.iter().all(|number| number.fract() == 0.0);
        let is_running = numbers.is_sorted_by(|a, b| a < b) || numbers.is_sorted_by(|a, b| a > b);
        let is_unique = self.num_distinct == numbers.len();
        if are_whole && is_unique && (numbers.len() >= 50 || (numbers.len() > 2 && is_running)) {
            Content::Identifier
        } else if self.holds_labels() && (are_whole || self.num_distinct <= MAX_RATING_LABELS) {
            Content::Label
        } else {
            Content::Number
        }
    }

    /// An identifier of something other than the row repeats as labels do, and only its name tells.
    fn has_name_of_identifier(&self) -> bool {
        let name = fold_name(&self.name);
        // Pandas leaves the column of its index without a name.
        if (name.is_empty() || name.starts_with("unnamed")) && self.is_numeric() {
            return true;
        }
        let is_of_label = ["label", "class", "category", "intent", "topic"].iter().any(|word| name.starts_with(word));
        !is_of_label && (name == "id" || name.ends_with("_id") || name.ends_with(" id") || name.ends_with(".id"))
    }

    /// Returns the values that are not missing.
    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.values.iter().map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Returns the share of those values that satisfy `predicate`.
    pub fn share(&self, predicate: impl Fn(&str) -> bool) -> f64 {
        self.mean(|value| f64::from(predicate(value)))
    }

    pub fn mostly(&self, predicate: impl Fn(&str) -> bool) -> bool {
        self.share(predicate) >= 0.9
    }

    pub fn mean(&self, measure: impl Fn(&str) -> f64) -> f64 {
        self.filled().map(measure).sum::<f64>() / self.filled().count().max(1) as f64
    }

    pub fn mean_chars(&self) -> f64 {
        self.mean(|value| value.chars().count() as f64)
    }

    /// Returns whether more than half of the rows have a value.
    pub fn is_dense(&self) -> bool {
        2 * self.filled().count() > self.values.len()
    }

    /// Returns whether the column, or the field of an object that it is, has one of these names.
    pub fn is_named(&self, names: &[&str]) -> bool {
        let field = self.name.rsplit('.').next().unwrap_or_default();
        names.iter().any(|name| is_same_name(field, name))
    }

    pub fn is_short(&self) -> bool {
        self.mostly(|value| value.chars().count() <= MAX_SHORT_CHARS)
    }

    pub fn is_numeric(&self) -> bool {
        self.mostly(|value| parse_number(value).is_some())
    }

    /// Returns whether the values are short, and few enough that each occurs twice on average.
    pub fn holds_labels(&self) -> bool {
        let max_labels = MAX_LABELS.min(self.filled().count() / 2);
        self.is_short() && (2..=max_labels).contains(&self.num_distinct)
    }

    /// Returns whether the values are a few words that each begin with a capital, as the names of people are.
    pub fn holds_names(&self) -> bool {
        let is_capitalised = |word: &str| word.starts_with(char::is_uppercase);
        self.mostly(|value| value.split_whitespace().count() <= 4 && value.split_whitespace().all(is_capitalised))
    }

    pub fn holds_questions(&self) -> bool {
        self.share(|value| value.ends_with(['?', '？'])) >= 0.8
    }
}

fn are_lists_of_labels(values: &[String]) -> bool {
    let filled = values.iter().map(String::as_str).filter(|value| !value.is_empty());
    let separator = find_separator(filled.clone());
    let lists: Option<Vec<Vec<String>>> =
        filled.clone().map(|value| parse_label_list(&value.into(), separator)).collect();
    let lists = lists.unwrap_or_default();
    let labels: HashSet<String> = lists.iter().flatten().map(|label| label_key(label)).collect();
    let num_uses: usize = lists.iter().map(Vec::len).sum();
    let are_labels = (2..=MAX_LABELS.min(num_uses / 3)).contains(&labels.len())
        && labels.iter().all(|label| label.chars().count() <= MAX_SHORT_CHARS && !label.starts_with('{'));
    // Words or tags of a text repeat within a row, and labels do not.
    let has_repeats =
        lists.iter().any(|list| list.len() > 2 && list.iter().collect::<HashSet<_>>().len() + 1 < list.len());
    if !are_labels || has_repeats || lists.iter().all(|list| list.len() == 1) {
        return false;
    }
    if filled.clone().all(|value| value.starts_with('[')) {
        return true;
    }
    // A comma may as well stand within a label, a name or a number. Then its parts never stand alone.
    let alone: HashSet<String> = lists.iter().filter(|list| list.len() == 1).map(|list| label_key(&list[0])).collect();
    let parts: HashSet<String> =
        lists.iter().filter(|list| list.len() > 1).flatten().map(|part| label_key(part)).collect();
    let is_numeric = labels.iter().all(|label| parse_number(label).is_some());
    (separator == Some('|') || 2 * parts.intersection(&alone).count() > parts.len())
        && !(is_numeric && separator == Some(','))
}

/// A rating with more distinct values than this is no label.
pub const MAX_RATING_LABELS: usize = 11;

/// Parses a number with a decimal point or a decimal comma.
fn parse_number(value: &str) -> Option<f64> {
    value.replace(',', ".").parse().ok().filter(|number: &f64| number.is_finite())
}

/// Returns whether a value has a date or a time in digits or with a month's name, and no other words.
fn is_date(value: &str) -> bool {
    const MONTHS: &str = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec";
    static DATE: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = format!(r"(?i-u)\d+[-/.]\d\d?[-/.]\d+|\d:\d\d|\d[ ./-]+({MONTHS})|({MONTHS})[a-z]*[ ./-]+\d");
        Regex::new(&pattern).expect("a valid pattern")
    });
    static OTHER_PARTS: LazyLock<Regex> = LazyLock::new(|| {
        let words = format!("({MONTHS}|mon|tue|wed|thu|fri|sat|sun)[a-z]*|[ap]m|utc|gmt|[a-z]{{1,3}}t|t|z|st|nd|rd|th");
        Regex::new(&format!(r"(?i-u)^([\d ,./:+-]|{words})+$")).expect("a valid pattern")
    });
    value.len() <= 50 && DATE.is_match(value) && OTHER_PARTS.is_match(value)
}

fn ends_sentence(value: &str) -> bool {
    value.ends_with(['.', '?', '!', '。', '？', '！'])
}

/// Returns whether a character belongs to a script that puts no spaces between its words, such as Chinese or Thai.
pub fn is_unspaced_script(character: char) -> bool {
    matches!(character, '\u{0e00}'..='\u{0eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{3040}'..='\u{9fff}')
}

fn count_words(value: &str) -> f64 {
    value.split_whitespace().count() as f64 + value.chars().filter(|&c| is_unspaced_script(c)).count() as f64 / 3.0
}

/// The columns of a table, in order.
pub struct Profile {
    pub columns: Vec<Column>,
}

impl Profile {
    /// Profiles a table's columns, and the fields within objects that the user has `named`.
    pub fn new(table: &Table, named: &[&str]) -> Self {
        let num_rows = table.rows.len();
        let mut indices =
            rand::seq::index::sample(&mut stream(0, "profile", &[]), num_rows, num_rows.min(SAMPLE_ROWS)).into_vec();
        indices.sort_unstable();
        let rows: Vec<Row> = indices.into_iter().map(|index| table.rows[index].unpack()).collect();

        let mut profile = Self { columns: Vec::new() };
        for name in table.columns.iter().take(MAX_COLUMNS) {
            profile.add(name, &rows);
        }
        // A web service may put all that matters one object deeper.
        if !profile.columns.iter().any(|column| matches!(column.content, Content::Text | Content::Turns)) {
            profile.replace_objects_by_fields(&rows);
        }
        for name in named {
            if profile.get(name).is_none() && table.has_column(name) {
                profile.add(name, &rows);
            }
        }
        profile
    }

    fn add(&mut self, name: &str, rows: &[Row]) {
        self.columns.push(Column::new(name, self.columns.len(), rows));
    }

    fn replace_objects_by_fields(&mut self, rows: &[Row]) {
        for column in std::mem::take(&mut self.columns) {
            let object = rows.iter().find_map(|row| row.get(&column.name)?.as_object());
            let fields = object.into_iter().flat_map(|object| object.keys()).take(MAX_COLUMNS);
            let fields: Vec<Column> =
                fields.map(|field| Column::new(&format!("{}.{field}", column.name), 0, rows)).collect();
            let has_text = fields.iter().any(|field| matches!(field.content, Content::Text | Content::Turns));
            // The stem of a question with options is read by the task itself.
            let is_replaced = has_text && !fields.iter().any(|field| field.is_named(&["choices"]));
            for column in if is_replaced { fields } else { vec![column] } {
                self.columns.push(Column { index: self.columns.len(), ..column });
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| is_same_name(&column.name, name))
    }

    /// Returns the column with the earliest of `names`, among those that have any value.
    pub fn first_named(&self, names: &[&str]) -> Option<&Column> {
        let has_name = |name: &&str| self.columns.iter().find(|c| c.is_named(&[name]) && c.content != Content::Empty);
        names.iter().find_map(has_name)
    }

    pub fn with_content(&self, content: Content) -> Vec<&Column> {
        self.columns.iter().filter(|column| column.content == content).collect()
    }

    /// Returns the column that the user has named with `flag`.
    pub fn given(&self, name: &str, flag: &str) -> Result<&Column> {
        let names: Vec<&str> = self.columns.iter().map(|column| column.name.as_str()).collect();
        match self.get(name) {
            Some(column) if column.content != Content::Empty => Ok(column),
            Some(_) => Err(Error::input(flag, format!("the column `{name}` is empty"), "name another")),
            None => Err(Error::input(flag, format!("there is no column `{name}`"), did_you_mean(name, &names))),
        }
    }
}
