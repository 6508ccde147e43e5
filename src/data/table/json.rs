//! Reads JSON: objects one after another, usually each on its own line (JSONL), or one document that holds the rows.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::value::RawValue;

use super::builder::TableBuilder;
use super::json_document::{self, HELP, push_object};
use super::location::LineCounter;
use super::text_blocks::TextBlocks;
use crate::util::error::{Error, Result};
use crate::util::text::diagnose_paste_artifact;

/// What a file's extension says of its content.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Lines,
    Any,
}

/// Returns whether text of no known format is JSON, and not prose that opens with a bracket.
pub fn looks_like_json(text: &str) -> bool {
    let first_two: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
    first_two == "{\"" || first_two == "[{"
}

pub fn read_rows(text: &str, layout: Layout, builder: &mut TableBuilder) -> Result<()> {
    let text = &*replace_non_finite(text);
    let mut line_counter = LineCounter::new(&builder.file.location, text);
    let first_line = text.trim_start().lines().next().unwrap_or_default().trim();
    let is_second_line_indented = text.trim_start().lines().nth(1).is_some_and(|line| line.starts_with([' ', '\t']));
    match serde_json::from_str::<&RawValue>(text) {
        Ok(document) => json_document::read_rows(document.get(), layout == Layout::Lines, &mut line_counter, builder),
        Err(cause) if first_line.starts_with('[') => Err(syntax_error(text, cause, builder)),
        // The objects are pretty-printed, so each spans several lines.
        Err(_) if first_line == "{" || (first_line.ends_with(['{', '[']) && is_second_line_indented) => {
            for object in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
                let json = object.map_err(|cause| syntax_error(text, cause, builder))?.get();
                push_object(json, line_counter.location_of(json), builder)?;
            }
            Ok(())
        }
        Err(_) => read_lines(text, line_counter, builder),
    }
}

/// Reads a large file that has one object on each line.
pub fn read_blocks(blocks: &mut TextBlocks, builder: &mut TableBuilder) -> Result<()> {
    loop {
        let text = &*replace_non_finite(blocks.text());
        read_lines(text, LineCounter::new(&builder.file.location, text).after_lines(blocks.first_line()), builder)?;
        if blocks.is_last() {
            return Ok(());
        }
        blocks.advance(blocks.text().len())?;
    }
}

fn read_lines(text: &str, mut line_counter: LineCounter, builder: &mut TableBuilder) -> Result<()> {
    for line in text.lines() {
        // Files that were joined end to end may have a byte order mark in the middle.
        let json = line.trim_start_matches('\u{feff}');
        if !json.trim().is_empty() {
            push_object(json, line_counter.location_of(json), builder)?;
        }
    }
    Ok(())
}

/// Replaces the `NaN` and `Infinity` that Python writes, and that JSON does not have, by `null`.
fn replace_non_finite(text: &str) -> Cow<'_, str> {
    static STRING_OR_NON_FINITE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\\n]|\\.)*"|(NaN|-?Infinity)"#).expect("a valid pattern"));
    if !text.contains("NaN") && !text.contains("Infinity") {
        return Cow::Borrowed(text);
    }
    let replace = |found: &Captures| if found.get(1).is_some() { "null".to_owned() } else { found[0].to_owned() };
    STRING_OR_NON_FINITE.replace_all(text, replace)
}

/// Returns the error for a syntax error in a file that is parsed whole.
fn syntax_error(text: &str, cause: serde_json::Error, builder: &TableBuilder) -> Error {
    let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
    let problem = match diagnose_paste_artifact(line) {
        Some(diagnosis) => diagnosis.to_owned(),
        None => format!("it is not valid JSON: {cause}"),
    };
    Error::input(format!("{}, line {}", builder.file.location, cause.line()), problem, HELP)
}
