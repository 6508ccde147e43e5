//! Chooses the columns that the model reads, and says why it reads no other.

use super::evidence::{contains_answer, determines};
use super::profile::{Column, Content, Profile};
use crate::data::THOUGHT_FIELDS;
use crate::task::{INPUT_COLUMNS, PASSAGE_COLUMNS, REJECTED_COLUMNS, SYSTEM_COLUMNS};

/// Beside those that tasks look for, these names make a column an input even if its values are short or repeat.
const FURTHER_INPUT_NAMES: &[&str] = &["instruction", "query", "premise", "hypothesis"];
/// A text whose name has one of these words is an input wherever it stands.
const USUAL_TEXT_WORDS: &[&str] =
    &["title", "subject", "body", "description", "content", "message", "sentence", "question"];
/// The names of texts that were written from the answer.
const EXPLANATION_NAMES: &[&str] = &["solution", "explanation", "rationale"];

pub fn has_name_of_input(column: &Column) -> bool {
    column.is_named(&[INPUT_COLUMNS, FURTHER_INPUT_NAMES, PASSAGE_COLUMNS].concat())
}

/// Returns whether a text's name leaves no doubt that it is there to be read.
pub fn is_usual_input(column: &Column) -> bool {
    let name = column.name.to_lowercase();
    has_name_of_input(column) || name.split(|c: char| !c.is_alphabetic()).any(|word| USUAL_TEXT_WORDS.contains(&word))
}

/// Returns whether a column is one of a row's options, by a name such as `option1`, `opa` or `choice_b`.
pub fn is_numbered_option(column: &Column) -> bool {
    let name = column.name.to_lowercase();
    let stem = name.strip_suffix(|c: char| matches!(c, '0'..='9' | 'a'..='e')).unwrap_or_default();
    ["op", "opt", "option", "choice", "ending", "sol", "answer"].contains(&stem.trim_end_matches(['_', ' ']))
}

pub fn is_rejected_reply(column: &Column) -> bool {
    column.is_named(REJECTED_COLUMNS)
}

/// Returns the columns that a model could read, other than the `target`. If none holds text, it is the longest.
pub fn text_columns<'a>(profile: &'a Profile, target: Option<&Column>) -> Vec<&'a Column> {
    let mut candidates: Vec<&Column> = profile.columns.iter().collect();
    candidates.retain(|column| {
        let is_special =
            column.is_named(SYSTEM_COLUMNS) || column.is_named(&THOUGHT_FIELDS) || is_rejected_reply(column);
        let is_scalar = !matches!(column.content, Content::Empty | Content::Turns | Content::List | Content::Object);
        is_scalar && !is_special && target.is_none_or(|target| target.index != column.index)
    });
    let is_text =
        |column: &&Column| has_name_of_input(column) || (column.content == Content::Text && column.is_dense());
    let texts: Vec<&Column> = candidates.iter().copied().filter(is_text).collect();
    if !texts.is_empty() {
        return texts;
    }
    let may_be_text = |column: &&Column| match column.content {
        Content::Phrase | Content::Label | Content::Identifier => column.is_dense() && !column.is_numeric(),
        _ => false,
    };
    // Words go before codes and names, however long those are.
    let rank = |column: &Column| {
        let is_code = column.content == Content::Identifier && !column.mostly(|value| value.contains(' '));
        (
            is_usual_input(column),
            !is_code,
            column.content != Content::Label,
            !column.holds_names(),
            column.mean_chars() as usize,
            usize::MAX - column.index,
        )
    };
    candidates.into_iter().filter(may_be_text).max_by_key(|column| rank(column)).into_iter().collect()
}

/// Returns the `texts` without those that give the `target` away. One always stays.
pub fn without_leaks<'a>(texts: &[&'a Column], target: &Column) -> Vec<&'a Column> {
    let mut inputs = texts.to_vec();
    if texts.len() > 1 {
        inputs.retain(|text| is_passage(text, texts, target) || !gives_away(text, target));
    }
    if inputs.is_empty() { texts.iter().copied().take(1).collect() } else { inputs }
}

/// Returns whether a text is what one of the `texts` asks about. It is then meant to hold the answer.
pub fn is_passage(text: &Column, texts: &[&Column], target: &Column) -> bool {
    let has_question = texts.iter().any(|other| other.index != text.index && other.holds_questions());
    text.is_named(PASSAGE_COLUMNS) || (has_question && text.index < target.index && !text.is_named(EXPLANATION_NAMES))
}

fn gives_away(column: &Column, target: &Column) -> bool {
    // A text that is repeated for each of its labels' rows describes the label.
    let describes_label = column.num_distinct <= 4 * target.num_distinct && determines(column, target);
    let is_label_within_label = column.content == Content::Label && determines(column, target);
    column.is_named(EXPLANATION_NAMES) || describes_label || is_label_within_label || contains_answer(column, target)
}

/// Returns why a column is no input.
pub fn reason_for_leaving_out(column: &Column, target: Option<&Column>) -> String {
    let is_meaningful = matches!(column.content, Content::Label | Content::Phrase | Content::Text);
    match column.content {
        _ if is_meaningful && target.is_some_and(|target| gives_away(column, target)) => "it gives the answer away",
        _ if is_rejected_reply(column) => "it holds the replies that were rejected",
        Content::Empty => "it is empty",
        _ if !column.is_dense() => "most rows have no value in it",
        Content::Constant => "it is the same in every row",
        Content::Identifier => "it holds identifiers",
        Content::Date => "it holds dates or times",
        Content::Number => "it holds numbers, and no text",
        Content::Label => return format!("it holds {} labels of another kind", column.num_distinct),
        Content::Phrase => "it holds names or single words",
        Content::Text => "it is text that was not chosen",
        Content::Turns => "it holds other conversations",
        Content::List => "it holds lists",
        Content::Object => "it holds objects",
    }
    .to_owned()
}
