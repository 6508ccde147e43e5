//! Text with a row's columns in it, as in `{premise}\n{hypothesis}`.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::table::Row;
use crate::util::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TemplatePart {
    Text(String),
    /// The value of this column.
    Column(String),
    /// The task's input, where that is more than a column, as a question with its options is.
    Input,
}

/// A prompt that is made of several columns.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RowTemplate {
    pub parts: Vec<TemplatePart>,
}

/// A parsed prompt.
pub struct ParsedTemplate {
    pub template: RowTemplate,
    /// The words in braces that are no column, and have stayed text.
    pub unknown_names: Vec<String>,
}

impl RowTemplate {
    /// Parses `{input}`, and each name in braces that `is_column`. Doubled braces around such a name are text.
    ///
    /// All other braces are text too, such as those of JSON and those after a LaTeX command, as in `\boxed{answer}`.
    pub fn parse(text: &str, is_column: impl Fn(&str) -> bool) -> ParsedTemplate {
        static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{([^{}\n]+)\}").expect("a valid pattern"));
        let mut parts = Vec::new();
        let mut unknown_names = Vec::new();
        let mut consumed = 0;
        for captures in PLACEHOLDER.captures_iter(text) {
            let (found, name) = (captures.get_match(), &captures[1]);
            let before = &text[consumed..found.start()];
            let command = before.trim_end_matches(|character: char| character.is_ascii_alphabetic());
            // A `\n` in a TOML string with single quotes is no command.
            let follows_latex_command = command.ends_with('\\') && before.len() - command.len() > 1;
            let is_doubled = before.ends_with('{') && text[found.end()..].starts_with('}');
            let part = match name {
                "input" => TemplatePart::Input,
                _ if follows_latex_command => continue,
                _ if !is_column(name) => {
                    if !is_doubled && name.chars().all(|c| c.is_alphanumeric() || "_.- ".contains(c)) {
                        unknown_names.push(name.to_owned());
                    }
                    continue;
                }
                _ if is_doubled => TemplatePart::Text(name.to_owned()),
                _ => TemplatePart::Column(name.to_owned()),
            };
            parts.extend([TemplatePart::Text(before.to_owned()), part]);
            consumed = found.end();
        }
        parts.push(TemplatePart::Text(text[consumed..].to_owned()));
        parts.retain(|part| *part != TemplatePart::Text(String::new()));
        ParsedTemplate { template: Self { parts }, unknown_names }
    }

    /// Returns the template that is nothing but one column.
    pub fn of_column(name: &str) -> Self {
        Self { parts: vec![TemplatePart::Column(name.to_owned())] }
    }

    /// Returns each column once, in order.
    pub fn columns(&self) -> Vec<&str> {
        let mut columns = Vec::new();
        for part in &self.parts {
            if let TemplatePart::Column(name) = part
                && !columns.contains(&name.as_str())
            {
                columns.push(name.as_str());
            }
        }
        columns
    }

    pub fn has_input(&self) -> bool {
        self.parts.contains(&TemplatePart::Input)
    }

    /// Returns the text with the row's values, trimmed. A list or an object is written as JSON.
    ///
    /// A column may lack its value, unless all do. Braces in a value stay as they are.
    pub fn fill(&self, row: &Row, input: &str) -> Result<String> {
        let columns = self.columns();
        if !self.has_input() && !columns.iter().any(|column| row.has_value(column)) {
            let problem = format!("the row has no value in `{}`", columns.join("` or `"));
            return Err(Error::input(&row.location, problem, "give it one, or remove the row"));
        }
        let mut text = String::new();
        for part in &self.parts {
            match part {
                TemplatePart::Text(literal) => text += literal,
                TemplatePart::Input => text += input,
                TemplatePart::Column(name) if row.has_value(name) => text += row.text_or_json(name)?.trim(),
                TemplatePart::Column(_) => {}
            }
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_columns_are_filled_in_and_only_once() {
        let fields = json!({ "a": " {b} ", "b": ["x", 1], "answer": "7", "none": null });
        let row = Row::new("a row", serde_json::from_value(fields).unwrap());
        let prompt = r#"{a}|{B}|{none}|{{a}}|{input}|{"a": 1}|\boxed{answer}|{c}|{{c}}|\n{a}"#;
        let parsed = RowTemplate::parse(prompt, |name| row.get(name).is_some());
        let expected = r#"{b}|["x", 1]||{a}|in|{"a": 1}|\boxed{answer}|{c}|{{c}}|\n{b}"#;
        assert_eq!(parsed.template.fill(&row, "in").unwrap(), expected);
        assert_eq!(parsed.template.columns(), ["a", "B", "none"]);
        assert_eq!(parsed.unknown_names, ["c"]);
        assert!(RowTemplate::of_column("none").fill(&row, "").is_err());
    }
}
