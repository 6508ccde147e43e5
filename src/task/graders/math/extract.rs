//! Extracts the final answer from a worked solution in LaTeX.

use std::sync::LazyLock;

use regex::Regex;

use super::normalize::{MEANINGFUL_SUFFIXES, normalize};
use super::number;
use crate::task::graders::patterns::regex;

/// A pattern of a formula with its delimiters: `$$...$$`, `$...$`, `\(...\)` or `\[...\]`.
const FORMULA_PATTERN: &str = r"\$\$[^$]+\$\$|\$(?:\\\$|[^$\n.]|\.[0-9])+\$|(?s:\\\(.+?\\\)|\\\[.+?\\\])";

static FORMULA: LazyLock<Regex> = LazyLock::new(|| regex(FORMULA_PATTERN));

/// Matches "answer is" or "answer:" with the rest of the sentence, in which a formula may have lines of its own.
static STATED_ANSWER: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r"(?i:answer(?: is\b|\**:))[\s:*]*(?<rest>(?:{FORMULA_PATTERN}|[^.\n]|\.\S)+)")));

/// Matches a sign of prose: a line break, two words in a row, or a word that joins the steps of a solution.
static PROSE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"\n|(?:^|\s)[A-Za-z]{2,}\s+[A-Za-z]{2,}|(?:^|\s)(?:is|are|so|So|Thus|get)\b"));

/// Matches a whole text that is a value and then one word, such as "90 degrees".
static VALUE_WITH_UNIT: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(?<value>.*[0-9$})\]*]) +(?<unit>[a-z]{2,})(?:\^[23])?\.?$"));

/// Matches the argument of a `\boxed` that has no braces, as in `\boxed 7`.
static UNBRACED_ARGUMENT: LazyLock<Regex> = LazyLock::new(|| regex(r"^\s*(?<argument>[^\s$]+)"));

/// Returns the answer that `text` gives, as it is written there.
///
/// It is the first of these that exists: the last `\boxed`; what follows the last "answer is"; the whole text, if that
/// is only a formula; and the last formula or number.
pub fn extract_answer(text: &str) -> Option<String> {
    let text = &blank_unclosed_delimiters(text);
    let answer = if let Some(boxed) = last_boxed(text) {
        boxed.to_owned()
    } else if let Some(statement) = STATED_ANSWER.captures_iter(text).last() {
        let rest = &statement["rest"];
        as_bare_answer(rest)
            .or_else(|| FORMULA.find(rest).map(|formula| formula.as_str().to_owned()))
            .or_else(|| number::extract_answer(statement.get_match().as_str()))?
    } else {
        as_bare_answer(text).or_else(|| last_formula_or_number(text))?
    };
    if normalize(&answer).is_empty() { None } else { Some(answer) }
}

/// Returns the content of the last `\boxed` or `\fbox`.
pub fn last_boxed(text: &str) -> Option<&str> {
    let end_of_last = |command: &str| text.rfind(command).map(|start| start + command.len());
    let command_end = end_of_last(r"\boxed").max(end_of_last(r"\fbox"))?;
    let rest = text[command_end..].trim_start();
    let Some(inner) = rest.strip_prefix('{') else {
        return Some(UNBRACED_ARGUMENT.captures(rest)?.name("argument")?.as_str());
    };
    match until_closing_brace(inner) {
        Some(content) => Some(content),
        None if PROSE.is_match(inner) => None,
        // A stop string may have cut off the closing brace.
        None => Some(inner),
    }
}

/// Returns the text before the first `}` that has no `{` in `text`.
fn until_closing_brace(text: &str) -> Option<&str> {
    let mut depth = 0;
    for (index, c) in text.char_indices() {
        match c {
            '{' => depth += 1,
            '}' if depth == 0 => return Some(&text[..index]),
            '}' => depth -= 1,
            _ => {}
        }
    }
    None
}

fn last_formula_or_number(text: &str) -> Option<String> {
    let Some(formula) = FORMULA.find_iter(text).last() else { return number::extract_answer(text) };
    let later_number = number::extract_answer(&text[formula.end()..]);
    Some(later_number.unwrap_or_else(|| formula.as_str().to_owned()))
}

/// Returns the whole of `text` without any unit at its end, or `None` if it is prose.
fn as_bare_answer(text: &str) -> Option<String> {
    let text = text.trim();
    if PROSE.is_match(&FORMULA.replace_all(text, "0")) {
        return None;
    }
    match VALUE_WITH_UNIT.captures(text) {
        Some(captures) if !is_meaningful_suffix(&captures["unit"]) => Some(captures["value"].to_owned()),
        _ => Some(text.to_owned()),
    }
}

fn is_meaningful_suffix(word: &str) -> bool {
    MEANINGFUL_SUFFIXES.split('|').chain(["am", "pm"]).any(|suffix| suffix == word)
}

/// Replaces each `\(` and `\[` that nothing closes with a space.
///
/// A search for formulas would otherwise run from each of them to the end of the text, which takes quadratic time.
fn blank_unclosed_delimiters(text: &str) -> String {
    let mut text = text.to_owned();
    for (open, close) in [(r"\(", r"\)"), (r"\[", r"\]")] {
        let unclosed = text.split_off(text.rfind(close).unwrap_or(0));
        // In a matrix, `\\` ends a row, whatever follows it. A space keeps it apart from a bracket.
        let bracket = &open[1..];
        text += &unclosed.replace(&format!(r"\\{bracket}"), &format!(r"\\ {bracket}")).replace(open, " ");
    }
    text
}
