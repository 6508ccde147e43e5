//! Reads the examples of ILQL: logged texts or replies, each with a rating. The layout of a file is recognised by its
//! columns.

use std::sync::Arc;

use serde_json::Value;

use super::common::{SplitFile, has_column, list_columns};
use super::conversation::{TurnColumns, content_before, read_conversation, read_prompt};
use crate::config::{TaskKind, TaskSettings};
use crate::data::{Conversation, MESSAGE_COLUMNS, Message, PackedRow, Row, read_messages};
use crate::task::example::Example;
use crate::task::splits::Split;
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::fold_name;

// These columns are tried in order when the config names none. Logs have many columns beside the ones that matter, so a
// name such as `summary` or `target` is never guessed.
const RATING_COLUMNS: &[&str] = &["reward", "rewards", "rating", "score", "return", "stars", "label"];
const PROMPT_COLUMNS: &[&str] = &["instruction", "prompt", "question", "query", "problem", "input", "context"];
const OUTPUT_COLUMNS: &[&str] =
    &["completion", "response", "output", "generation", "continuation", "reply", "answer", "assistant"];
const TEXT_COLUMNS: &[&str] = &["text", "content", "document", "review", "sentence"];
/// The columns that may list a dialogue's prompts and outputs in turn.
const DIALOGUE_COLUMNS: &[&str] = &["dialogue", "sample", "samples"];

/// Returns the columns by which a file in this format is recognised.
pub fn known_columns() -> Vec<&'static str> {
    [RATING_COLUMNS, PROMPT_COLUMNS, OUTPUT_COLUMNS, DIALOGUE_COLUMNS, TEXT_COLUMNS, &MESSAGE_COLUMNS].concat()
}

/// Reads a file's examples. A `text` task whose first file has messages with roles becomes a `chat` task.
pub fn read(file: SplitFile, settings: &mut TaskSettings, monitor: &dyn Monitor) -> Result<Vec<Example>> {
    let columns = Columns::detect(&file, settings)?;
    columns.check_complete(&file)?;
    if file.is_first {
        monitor.note(&format!("Columns  {}", columns.describe()));
        if settings.kind == TaskKind::Text && columns.is_chat(&file.table.rows[0].unpack()) {
            settings.kind = TaskKind::Chat;
            monitor.note("The rows are conversations, so they go through the chat template");
        }
    }

    let is_train = file.split == Split::Train;
    let default_system: Option<Arc<str>> = settings.system.as_deref().map(Arc::from);
    let read_row = |row: &Row, packed| {
        let mut conversation = columns.read_conversation(row, settings)?;
        conversation.set_default_system(settings.system.as_deref());
        if is_train && conversation.last_trained_reply().is_none() {
            return Ok(None);
        }
        let example = columns.build_example(row, packed, &conversation)?;
        Ok(Some(example.with_conversation(conversation, default_system.as_ref())))
    };
    file.read_rows(read_row).report_rows_without_reply(monitor)
}

/// The columns of one file. With neither a prompt nor messages, the output is a whole text or a dialogue.
struct Columns {
    prompt: Option<String>,
    output: Option<String>,
    rating: Option<String>,
    /// Whether the file has a column such as `messages`.
    has_messages: bool,
}

impl Columns {
    /// Takes the columns that `settings` name, and guesses the others.
    fn detect(file: &SplitFile, settings: &TaskSettings) -> Result<Self> {
        let named_input = find_configured(file, &settings.input, "`task.input`")?;
        let named_output = find_configured(file, &settings.target, "`task.target`")?;
        let named_rating = find_configured(file, &settings.reward, "`task.reward`")?;
        let named = [&named_input, &named_output, &named_rating];
        let taken: Vec<String> = named.into_iter().filter_map(Option::as_deref).map(fold_name).collect();
        let guess = |names: &[&str]| {
            let is_available =
                |name: &str| !taken.iter().any(|taken| taken == name) && has_column(&file.table, &[name]);
            names.iter().copied().find(|name| is_available(name)).map(str::to_owned)
        };

        let rating = if settings.reward.is_some() { named_rating } else { guess(RATING_COLUMNS) };
        let output = named_output.or_else(|| guess(OUTPUT_COLUMNS));
        let text = guess(&[TEXT_COLUMNS, DIALOGUE_COLUMNS].concat());
        let is_input_guessed = named_input.is_none();
        let mut input = named_input.or_else(|| guess(PROMPT_COLUMNS));
        // In logs, `user` is more often an id than a turn, unless `assistant` stands beside it.
        if input.is_none() && output.as_deref() == Some("assistant") {
            input = guess(&["user"]);
        }
        let has_prompt_name = input.as_ref().is_some_and(|name| PROMPT_COLUMNS.contains(&fold_name(name).as_str()));

        let has_messages = has_column(&file.table, &MESSAGE_COLUMNS);
        Ok(if output.is_some() {
            Self { prompt: input.or(text), output, rating, has_messages }
        } else if has_prompt_name && (text.is_some() || is_input_guessed) {
            // Logs of generations often keep the continuation under `text`.
            Self { prompt: input, output: text, rating, has_messages }
        } else if rating.is_some() {
            // A lone column with a rating is a whole text.
            Self { prompt: None, output: input.or(text), rating, has_messages }
        } else {
            // A lone column without a rating holds prompts to evaluate with.
            Self { prompt: input.or(text), output: None, rating, has_messages }
        })
    }

    /// Refuses a file that lacks a column which it needs. One that only evaluates may lack the rating and the output.
    fn check_complete(&self, file: &SplitFile) -> Result<()> {
        let missing = |what: &str, config_key: &str| {
            let first = &file.table.rows[0].unpack();
            let problem = format!("no column is known to hold the {what}; there are {}", list_columns(first));
            Err(Error::input(&first.location, problem, format!("name the column with {config_key}")))
        };
        let is_train = file.split == Split::Train;
        if is_train && self.rating.is_none() {
            return missing("rating", "`task.reward`");
        }
        if self.output.is_none() && !self.has_messages {
            if self.prompt.is_none() {
                return missing("text", "`task.input`");
            }
            if is_train {
                return missing("output", "`task.target`");
            }
        }
        Ok(())
    }

    /// Returns a line such as "prompt `question`, output `answer`, rating `stars`".
    fn describe(&self) -> String {
        let output_role = if self.prompt.is_some() || self.has_messages { "output" } else { "text" };
        let mut parts = Vec::new();
        for (role, column) in [("prompt", &self.prompt), (output_role, &self.output), ("rating", &self.rating)] {
            if let Some(column) = column {
                parts.push(format!("{role} `{column}`"));
            }
        }
        parts.join(", ")
    }

    /// Returns whether `row` has messages with roles.
    fn is_chat(&self, row: &Row) -> bool {
        let holds_messages = |column: &Option<String>| column.as_ref().is_some_and(|column| has_roles(row, column));
        self.has_messages || holds_messages(&self.prompt) || holds_messages(&self.output)
    }

    fn read_conversation(&self, row: &Row, settings: &TaskSettings) -> Result<Conversation> {
        let prompt = self.prompt.as_deref();
        let output = self.output.as_deref();
        let turn_columns = TurnColumns { prompt, reply: output, template: None, allows_bare_prompts: false };
        if self.has_messages {
            return read_conversation(row, turn_columns, settings);
        }
        match (prompt, output) {
            (None, Some(output)) => read_single_column(row, output, settings),
            (Some(prompt), _) if settings.kind == TaskKind::Text || output.is_none() => {
                read_prompt_and_output(row, prompt, output)
            }
            _ => read_conversation(row, turn_columns, settings),
        }
    }

    /// Makes the example of a row. One without a reply is only a prompt, and has no rating.
    fn build_example(&self, row: &Row, packed: PackedRow, conversation: &Conversation) -> Result<Example> {
        let reply_index = conversation.last_trained_reply();
        let rating = match &self.rating {
            Some(column) if reply_index.is_some() => Some(read_rating(row, column)?),
            _ => None,
        };
        let input = content_before(conversation, reply_index.unwrap_or(conversation.messages.len()));
        let target = match reply_index {
            Some(index) => conversation.messages[index].content_with_tool_calls(),
            None => String::new(),
        };
        let mut example = Example::new(input, target, packed);
        example.rating = rating;
        Ok(example)
    }
}

/// Returns the column that the config names, if the file has it. Only the training file must.
fn find_configured(file: &SplitFile, name: &Option<String>, config_key: &str) -> Result<Option<String>> {
    let Some(name) = name else { return Ok(None) };
    match file.table.find_column(&[name], config_key) {
        Ok(column) => Ok(Some(column.to_owned())),
        Err(error) if file.split == Split::Train => Err(error),
        Err(_) => Ok(None),
    }
}

/// Returns whether `column` holds a list of objects, such as messages with roles are.
fn has_roles(row: &Row, column: &str) -> bool {
    row.get(column).is_some_and(|value| value[0].is_object())
}

/// Reads a row whose one column holds messages, a dialogue or a whole text.
fn read_single_column(row: &Row, column: &str, settings: &TaskSettings) -> Result<Conversation> {
    let messages =
        if has_roles(row, column) { read_messages(row, column)? } else { read_text_or_dialogue(row, column)? };
    if messages.len() == 1 && settings.kind == TaskKind::Chat {
        let help = "set `task.kind = \"text\"`, or name the columns with `task.input` and `task.target`";
        return Err(Error::input(&row.location, "the row has a text, but no prompt for a chat template", help));
    }
    Ok(messages.into())
}

/// Reads a prompt and any output as they are written. Either may be blank.
fn read_prompt_and_output(row: &Row, prompt_column: &str, output_column: Option<&str>) -> Result<Conversation> {
    let mut messages = match row.text(prompt_column) {
        Ok(text) if text.trim().is_empty() => vec![Message::new("user", text)],
        _ => read_prompt(row, prompt_column, output_column.unwrap_or_default())?,
    };
    if let Some(column) = output_column {
        messages.push(Message::new("assistant", row.text_or_json(column)?));
    }
    Ok(messages.into())
}

/// Reads a whole text as one reply, or a list of texts as prompts and outputs in turn.
fn read_text_or_dialogue(row: &Row, column: &str) -> Result<Vec<Message>> {
    let texts: Vec<String> = if let Some(list @ Value::Array(_)) = row.get(column) {
        serde_json::from_value(list.clone()).unwrap_or_default()
    } else {
        // A cell of a CSV file can hold a list only as JSON.
        let text = row.non_blank_text(column)?;
        match serde_json::from_str(&text) {
            Ok(texts) if DIALOGUE_COLUMNS.contains(&fold_name(column).as_str()) => texts,
            _ => return Ok(vec![Message::new("assistant", text)]),
        }
    };
    if texts.is_empty() || !texts.len().is_multiple_of(2) {
        let help = "list a prompt, its output, the next prompt and so on, and end with an output";
        return Err(Error::input(&row.location, format!("`{column}` is no list of an even number of texts"), help));
    }
    let roles = ["user", "assistant"].into_iter().cycle();
    Ok(roles.zip(texts).map(|(role, text)| Message::new(role, text)).collect())
}

fn read_rating(row: &Row, column: &str) -> Result<f64> {
    let text = row.non_blank_text(column)?;
    parse_rating(&text).ok_or_else(|| {
        let problem = format!("the rating {} in `{column}` is not a finite number", excerpt(&text));
        let help = "write it as in -0.5, remove the row, or name another column with `task.reward`";
        Error::input(&row.location, problem, help)
    })
}

/// Parses a number that is finite as an `f32`, or a boolean as 1 or 0.
///
/// A comma is a decimal comma, unless it could as well be a thousands separator. Such a number is refused.
fn parse_rating(text: &str) -> Option<f64> {
    let mut text = text.trim().to_lowercase().replace('−', "-");
    if let Ok(is_good) = text.parse::<bool>() {
        return Some(f64::from(is_good));
    }
    if let Some((integer, fraction)) = text.split_once(',')
        && (fraction.len() != 3 || integer.trim_start_matches('-') == "0")
    {
        text = format!("{integer}.{fraction}");
    }
    text.parse().ok().filter(|&rating: &f64| (rating as f32).is_finite())
}

#[cfg(test)]
mod tests {
    use super::parse_rating;

    #[test]
    fn ratings_are_read_as_people_write_them() {
        let good = [" 4 ", "-0,5", "0,125", "−1.5", "+2e1", "TRUE", "false"].map(parse_rating);
        assert_eq!(good, [4.0, -0.5, 0.125, -1.5, 20.0, 1.0, 0.0].map(Some));
        assert_eq!(["1,000", "NaN", "inf", "1e60", "good", "1,2,3"].map(parse_rating), [None; 6]);
    }
}
