//! Builds a conversation from one row, for the `chat` and `rewards` formats.
//!
//! A row holds either a list of messages, as in OpenAI's and ShareGPT's layouts, or a prompt and a reply in columns of
//! their own, as in Alpaca's.

use std::fmt::Display;

use serde_json::Value;

use super::common::{candidate_columns, list_columns};
use crate::config::TaskSettings;
use crate::data::{Conversation, MESSAGE_COLUMNS, Message, Row, read_messages, read_tools};
use crate::task::example::Example;
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::fold_name;

/// The columns whose text is added to the user's turn, after the prompt.
const CONTEXT_COLUMNS: &[&str] = &["question", "input", "context"];
const SYSTEM_COLUMNS: &[&str] = &["system", "system_prompt"];
const STANDARD_ROLES: &[&str] = &["system", "user", "assistant", "tool"];
/// The roles that only particular chat templates know.
const TEMPLATE_ROLES: &[&str] = &["tool_response", "ipython", "tools", "documents"];

/// Reads the conversation in `row`, with its tools and its system turn.
///
/// `prompt_column` and `reply_column` are the file's columns for those, if it has any.
pub fn read_conversation(
    row: &Row,
    prompt_column: Option<&str>,
    reply_column: Option<&str>,
    settings: &TaskSettings,
) -> Result<Conversation> {
    let messages = read_turns(row, prompt_column, reply_column, settings)?;
    check_messages(row, &messages)?;
    let mut conversation = Conversation { messages, tools: read_tools(row)? };
    if let Some(column) = first_non_blank(row, SYSTEM_COLUMNS) {
        let system = row.text(column)?;
        if conversation.messages.first().is_none_or(|first| first.role != "system") {
            conversation.messages.insert(0, Message::new("system", system));
        }
    }
    conversation.set_default_system(settings.system.as_deref());
    Ok(conversation)
}

fn read_turns(
    row: &Row,
    prompt_column: Option<&str>,
    reply_column: Option<&str>,
    settings: &TaskSettings,
) -> Result<Vec<Message>> {
    if let Some(column) = find_messages_column(row, reply_column, settings) {
        let messages = read_messages(row, column)?;
        // The messages are only the prompt if the reply has a column of its own.
        if let Some(reply_column) = reply_column
            && (settings.target.is_some() || messages.iter().all(|message| message.role != "assistant"))
        {
            return Ok(messages.into_iter().map(Message::masked).chain(read_reply(row, reply_column)?).collect());
        }
        return Ok(messages);
    }
    if let Some(prompt_column) = prompt_column
        && let Some(reply_column) = reply_column
        && row.get(prompt_column).is_some()
    {
        let mut messages = read_history(row)?;
        messages.extend(read_prompt(row, prompt_column, reply_column)?);
        messages.extend(read_reply(row, reply_column)?);
        return Ok(messages);
    }
    let problem = format!("the row holds no conversation; its columns are {}", list_columns(row));
    let help = "give it `messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`; \
        `task.input` and `task.target` name other columns";
    Err(Error::input(&row.location, problem, help))
}

/// Returns the column in which this row has a list of messages, if it has one.
fn find_messages_column<'a>(row: &Row, reply_column: Option<&str>, settings: &'a TaskSettings) -> Option<&'a str> {
    let column = first_non_blank(row, &candidate_columns(&settings.input, &MESSAGE_COLUMNS))?;
    // Beside a column of replies, the column in `task.input` is a plain prompt unless it holds a list.
    let is_plain_prompt =
        settings.input.is_some() && reply_column.is_some() && !row.get(column).is_some_and(Value::is_array);
    if is_plain_prompt { None } else { Some(column) }
}

/// Refuses a message with an unknown role, and an empty reply that would be trained on.
fn check_messages(row: &Row, messages: &[Message]) -> Result<()> {
    for (index, message) in messages.iter().enumerate() {
        let number = index + 1;
        let role = message.role.as_str();
        if !STANDARD_ROLES.contains(&role) && !TEMPLATE_ROLES.contains(&role) {
            let problem = format!("turn {number} has the unknown role {}", excerpt(role));
            return Err(Error::input(&row.location, problem, did_you_mean(role, STANDARD_ROLES)));
        }
        if message.is_trained_reply() && message.content.trim().is_empty() && !message.calls_tools() {
            let help = "fill it in, give it \"mask\": 1, or remove the row";
            return Err(Error::input(&row.location, format!("turn {number} is an empty reply"), help));
        }
    }
    Ok(())
}

/// Reads a prompt that is a list of messages, which are masked, or a text that is joined with its context columns.
pub fn read_prompt(row: &Row, prompt_column: &str, reply_column: &str) -> Result<Vec<Message>> {
    if row.get(prompt_column).is_some_and(Value::is_array) {
        return Ok(read_messages(row, prompt_column)?.into_iter().map(Message::masked).collect());
    }
    // A column called `prompt` is often the other columns, already put together.
    let may_contain_context = fold_name(prompt_column) == "prompt";
    let mut parts: Vec<String> = Vec::new();
    for column in std::iter::once(prompt_column).chain(CONTEXT_COLUMNS.iter().copied()) {
        if fold_name(column) == fold_name(reply_column) || !is_non_blank(row, column) {
            continue;
        }
        let text = row.text(column)?;
        let is_repeat = parts.iter().any(|part| *part == text || (may_contain_context && part.contains(&text)));
        if !is_repeat {
            parts.push(text);
        }
    }
    let content = if parts.is_empty() { row.non_blank_text(prompt_column)? } else { parts.join("\n\n") };
    Ok(vec![Message::new("user", content)])
}

/// Reads a reply that is a text or a list of messages.
///
/// There is none if it is blank, or if a `label` of false marks it as a bad one, as in data for preference tuning.
fn read_reply(row: &Row, column: &str) -> Result<Vec<Message>> {
    let is_rejected = fold_name(column) != "label" && row.get("label") == Some(&Value::Bool(false));
    if is_rejected || !is_non_blank(row, column) {
        return Ok(Vec::new());
    }
    if row.get(column).is_some_and(Value::is_array) {
        return read_messages(row, column);
    }
    Ok(vec![Message::new("assistant", row.text(column)?)])
}

/// Reads the earlier turns in `history`, which lists pairs of a question and its answer, perhaps as a string of JSON.
fn read_history(row: &Row) -> Result<Vec<Message>> {
    if !is_non_blank(row, "history") {
        return Ok(Vec::new());
    }
    let pairs: serde_json::Result<Vec<[String; 2]>> = match row.get("history") {
        Some(Value::String(json)) => serde_json::from_str(json),
        value => serde_json::from_value(value.cloned().unwrap_or_default()),
    };
    let Ok(pairs) = pairs else {
        let help = "write it as [[\"a question\", \"its answer\"], ...]";
        return Err(Error::input(&row.location, "`history` cannot be read", help));
    };
    let mut messages = Vec::new();
    for [question, answer] in pairs {
        messages.push(Message::new("user", question));
        messages.push(Message::new("assistant", answer));
    }
    Ok(messages)
}

/// Returns whether the row has a value in `column` that is neither null nor blank text.
fn is_non_blank(row: &Row, column: &str) -> bool {
    match row.get(column) {
        None | Some(Value::Null) => false,
        Some(Value::String(text)) => !text.trim().is_empty(),
        Some(_) => true,
    }
}

fn first_non_blank<'a>(row: &Row, columns: &[&'a str]) -> Option<&'a str> {
    columns.iter().copied().find(|column| is_non_blank(row, column))
}

/// Returns the content of the message before the one at `index`, or nothing if that is the first.
pub fn content_before(conversation: &Conversation, index: usize) -> String {
    conversation.messages[..index].last().map(|message| message.content.clone()).unwrap_or_default()
}

/// Warns of the rows at the `skipped` locations, which have no reply. It is an error if they leave no example.
pub fn report_rows_without_reply(skipped: &[impl Display], examples: &[Example], monitor: &dyn Monitor) -> Result<()> {
    let Some(first) = skipped.first() else { return Ok(()) };
    if examples.is_empty() {
        return Err(Error::input(first, "no row has a reply to learn from", "add an unmasked turn by `assistant`"));
    }
    let count = skipped.len();
    monitor.warning(&format!("{count} rows have no reply to learn from, and are left out; the first is {first}"));
    Ok(())
}
