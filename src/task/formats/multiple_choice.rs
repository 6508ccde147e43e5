//! Reads the question and the options of a multiple-choice row, in the layouts of ARC, MMLU and their kin.

use serde_json::Value;

use super::common::scalar_text;
use crate::data::{Row, parse_embedded_json};
use crate::util::error::{Error, Result};

/// There is one letter for each option.
const MAX_OPTIONS: usize = 26;

pub struct AnswerOption {
    /// The row's own name for the option. The model sees a letter in its place.
    pub label: Option<String>,
    pub text: String,
}

/// Returns the letter of the option at `index`, where 0 is "A".
pub fn option_letter(index: usize) -> String {
    char::from(b'A' + index as u8).into()
}

/// Reads the options in the row's `choices`, `options`, `endings` or `question.choices`.
pub fn read_options(row: &Row) -> Result<Vec<AnswerOption>> {
    let listed = row
        .get("choices")
        .or(row.get("options"))
        .or(row.get("endings"))
        .or_else(|| row.get("question")?.get("choices"));
    match listed.and_then(|listed| parse_options(&parse_embedded_json(listed))) {
        Some(options) if (2..=MAX_OPTIONS).contains(&options.len()) => Ok(options),
        _ => {
            let help = "write them as a list of texts, or as {\"text\": [...], \"label\": [...]}, in JSON";
            Err(Error::input(&row.location, "the row has no `choices` with 2 to 26 options", help))
        }
    }
}

/// Parses a list of texts, a list of `{"label": ..., "text": ...}`, or `{"label": [...], "text": [...]}`.
fn parse_options(listed: &Value) -> Option<Vec<AnswerOption>> {
    let option =
        |label: &Value, text: &Value| Some(AnswerOption { label: scalar_text(label), text: scalar_text(text)? });
    if let Value::Array(items) = listed {
        return items.iter().map(|item| option(&item["label"], item.get("text").unwrap_or(item))).collect();
    }
    let texts = listed["text"].as_array()?;
    texts.iter().enumerate().map(|(index, text)| option(&listed["label"][index], text)).collect()
}

/// Returns the question in `column` with its options, which are lettered by position whatever their own labels are.
pub(super) fn format_question(row: &Row, column: &str) -> Result<String> {
    let mut question = match row.get(column).and_then(|question| scalar_text(&question["stem"])) {
        Some(stem) => stem,
        None => row.non_blank_text(column)?,
    };
    question += "\nOptions:";
    for (index, option) in read_options(row)?.iter().enumerate() {
        question += &format!("\n{}. {}", option_letter(index), option.text);
    }
    Ok(question)
}
