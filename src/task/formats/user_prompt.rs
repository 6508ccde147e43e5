//! Works out what `task.prompt` means for a table: which of its braces are columns, and what the model's input is.

use super::common::candidate_columns;
use crate::adapter::PromptFormat;
use crate::config::{Config, TaskSettings};
use crate::data::{ParsedTemplate, RowTemplate, Table, TemplatePart};
use crate::util::error::{Result, did_you_mean};
use crate::util::monitor::Monitor;
use crate::util::text::is_same_name;

const KEY: &str = "task.prompt";

/// The columns that hold a text which a question is about.
pub const PASSAGE_COLUMNS: &[&str] = &["context", "passage"];

/// How a row becomes the user's turn.
#[derive(Debug, Clone, Default)]
pub struct UserPrompt {
    /// The turn, with `{input}` for the input. Conversations and plain texts have none.
    pub around_input: Option<String>,
    /// What the input is made of, if it is more than one column. It is then the whole turn.
    pub input_template: Option<RowTemplate>,
}

impl UserPrompt {
    /// Reads `task.prompt` against a task's first table. `input_names` and `target_names` are the format's usual ones.
    ///
    /// If the prompt settles the column of the input, that is written to `settings`.
    pub(super) fn resolve(
        config: &Config,
        settings: &mut TaskSettings,
        table: &Table,
        input_names: &[&str],
        target_names: &[&str],
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        add_passage_to_default_prompt(config, settings, table, input_names, monitor);
        let Some(prompt) = settings.prompt.clone() else { return Ok(Self::default()) };
        let is_labels = |name: &str| settings.kind.has_labels() && name == "labels";
        let target = table.first_column(&candidate_columns(&settings.target, target_names));
        let is_target = |name: &str| target.is_some_and(|target| is_same_name(name, target));
        let ParsedTemplate { mut template, mut unknown_names } =
            RowTemplate::parse(&prompt, |name| !is_labels(name) && table.has_column(name));
        unknown_names.retain(|name| !is_labels(name));
        check_placeholders(config, &template, &unknown_names, table, monitor)?;
        let has_input = template.has_input();
        for part in &mut template.parts {
            if let TemplatePart::Column(name) = part
                && is_target(name)
            {
                let help = format!("write {{{{{name}}}}} for the braces themselves");
                if !has_input {
                    return Err(config.error(KEY, format!("{{{name}}} would show the model the answer"), help));
                }
                monitor.warning(&format!(
                    "{}: {{{name}}} is the answer, so it is not filled in; {help}",
                    config.location(KEY)
                ));
                *part = TemplatePart::Text(format!("{{{name}}}"));
            }
        }

        let has_assembled_input = settings.kind.has_assembled_input();
        if template.has_input() {
            if template.columns().is_empty() && settings.kind.has_inputs() {
                return Ok(Self { around_input: Some(with_input_placeholder(&template)), input_template: None });
            }
            // Beside other columns, `{input}` is first of all the column of that name.
            let names = [&["input"], input_names].concat();
            let input = table.find_column(&candidate_columns(&settings.input, &names), "`task.input`")?.to_owned();
            for part in template.parts.iter_mut().filter(|part| **part == TemplatePart::Input && !has_assembled_input) {
                *part = TemplatePart::Column(input.clone());
            }
            settings.input = Some(input);
        } else if has_assembled_input {
            let help = "add {input}, which stands for the problem with its options or its test";
            return Err(config.error(KEY, "it has no {input}", help));
        } else {
            let columns = template.columns();
            let input = settings.input.get_or_insert_with(|| columns[0].to_owned());
            if !columns.iter().any(|column| is_same_name(column, input)) {
                let problem = format!("the prompt leaves out `{input}`, which `task.input` names");
                return Err(config.error(KEY, problem, "add {input} to it, or remove that key"));
            }
        }

        if template.columns().len() == 1 && !template.has_input() && settings.kind.has_inputs() {
            return Ok(Self { around_input: Some(with_input_placeholder(&template)), input_template: None });
        }
        let around_input = settings.kind.has_inputs().then(|| PromptFormat::INPUT_PLACEHOLDER.to_owned());
        Ok(Self { around_input, input_template: Some(template) })
    }

    /// Returns the columns that the input is made of, if they are several.
    pub fn columns(&self) -> Vec<&str> {
        self.input_template.as_ref().map(RowTemplate::columns).unwrap_or_default()
    }

    /// Refuses a table that lacks one of those columns, and tells of the rows that have no value in one.
    pub(super) fn check_columns(&self, table: &Table, monitor: &dyn Monitor) -> Result<()> {
        for column in self.columns() {
            table.find_column(&[column], "`task.prompt`")?;
            let mut without_value = table.rows.iter().filter(|row| !row.unpack().has_value(column));
            if let Some(first) = without_value.next() {
                monitor.note(&format!(
                    "{} rows have no `{column}`, and their prompts have nothing in its place; the first is {}",
                    1 + without_value.count(),
                    first.location
                ));
            }
        }
        Ok(())
    }
}

/// Puts the passage before the question, if the config names neither the input nor a prompt and the table has both.
fn add_passage_to_default_prompt(
    config: &Config,
    settings: &mut TaskSettings,
    table: &Table,
    input_names: &[&str],
    monitor: &dyn Monitor,
) {
    let TaskSettings { prompt, input, target, kind, .. } = &config.settings.task;
    let is_default = kind.has_inputs() && prompt.is_none() && input.is_none();
    if is_default
        && table.first_column(input_names) == Some("question")
        && let Some(passage) = table.first_column(PASSAGE_COLUMNS)
        && !target.as_ref().is_some_and(|target| is_same_name(target, passage))
    {
        monitor
            .note(&format!("Each prompt has the row's `{passage}` before its `question`; `task.prompt` sets another"));
        settings.prompt = Some(format!("{{{passage}}}\n\n{}", PromptFormat::INPUT_PLACEHOLDER));
    }
}

/// Refuses a prompt that takes nothing from a row. A word in braces that is no column may be meant as text only beside
/// `{input}`.
fn check_placeholders(
    config: &Config,
    template: &RowTemplate,
    unknown_names: &[String],
    table: &Table,
    monitor: &dyn Monitor,
) -> Result<()> {
    if let Some(name) = unknown_names.first() {
        let suggestion = did_you_mean(name, &Vec::from_iter(&table.columns));
        if !template.has_input() {
            return Err(config.error(KEY, format!("there is no column `{name}`"), suggestion));
        }
        let location = config.location(KEY);
        monitor.warning(&format!("{location}: {{{name}}} is no column, so the model reads it as it is; {suggestion}"));
    }
    if !template.has_input() && template.columns().is_empty() {
        return Err(config.error(KEY, "it takes nothing from a row", "add {input}, or a column's name in braces"));
    }
    Ok(())
}

/// Returns the text of a template that has one column or the input, with `{input}` in that place.
fn with_input_placeholder(template: &RowTemplate) -> String {
    let text_of = |part: &TemplatePart| match part {
        TemplatePart::Text(text) => text.clone(),
        TemplatePart::Column(_) | TemplatePart::Input => PromptFormat::INPUT_PLACEHOLDER.to_owned(),
    };
    template.parts.iter().map(text_of).collect()
}
