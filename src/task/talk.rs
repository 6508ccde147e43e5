//! The examples of `chat` and `text` tasks. The layout is recognised by the columns.

use std::fmt::Display;

use serde_json::Value;

use super::layout::Example;
use crate::config::{TaskKind, TaskSettings};
use crate::data::{Conversation, MESSAGE_COLUMNS, Message, Row, Table, read_messages, read_tools};
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::{fold_name, to_nfc};

const PROMPTS: &[&str] = &["instruction", "prompt", "question", "query", "problem", "input", "user", "text"];
/// What else belongs in the user's turn, after the prompt.
const MATERIAL: &[&str] = &["question", "input", "context"];
const REPLIES: &[&str] =
    &["completion", "response", "output", "answer", "reply", "assistant", "target", "solution", "summary", "label"];
const TEXTS: &[&str] = &["text", "content", "document"];
/// Those after the first four are of particular templates.
const ROLES: &[&str] = &["system", "user", "assistant", "tool", "tool_response", "ipython", "tools", "documents"];

/// Every column that tells a layout.
pub fn columns() -> Vec<&'static str> {
    [&MESSAGE_COLUMNS[..], PROMPTS, REPLIES, TEXTS].concat()
}

/// A `chat` task whose rows have nothing but text becomes a `text` task.
pub fn read(table: Table, settings: &mut TaskSettings, is_first: bool, monitor: &dyn Monitor) -> Result<Vec<Example>> {
    let has = |names: &[&str]| table.find_column(names, "").is_ok();
    let is_prose = has(TEXTS) && !has(&MESSAGE_COLUMNS) && !has(REPLIES) && !has(&PROMPTS[..PROMPTS.len() - 1]);
    if is_first && is_prose && settings.input.is_none() && settings.target.is_none() && settings.system.is_none() {
        settings.kind = TaskKind::Text;
        monitor.note("The rows have no replies, so they are learned as plain text; `task.input` and `task.target` name other columns");
    }
    warn_of_loose_accents(&table, monitor);
    if settings.kind == TaskKind::Text {
        let column = table.find_column(&named_or(&settings.input, TEXTS), "`task.input`")?;
        // Texts that were split at their lines have many blank ones, which hold nothing to lose.
        let is_blank = |row: &Row| row.text(column).is_ok_and(|text| text.trim().is_empty());
        let all_blank = table.rows.iter().all(is_blank);
        let example = |row: Row| {
            Ok(Example {
                input: row.non_blank_text(column)?,
                target: String::new(),
                conversation: None,
                rating: None,
                row,
            })
        };
        return table.rows.into_iter().filter(|row| all_blank || !is_blank(row)).map(example).collect();
    }
    for (name, key) in [(&settings.input, "`task.input`"), (&settings.target, "`task.target`")] {
        name.as_deref().map(|name| table.find_column(&[name], key)).transpose()?;
    }

    let [prompt, reply] = [(&settings.input, PROMPTS), (&settings.target, REPLIES)]
        .map(|(name, usual)| table.find_column(&named_or(name, usual), "").ok());
    let (mut examples, mut unanswered) = (Vec::new(), Vec::new());
    for row in table.rows {
        let talk = conversation(&row, prompt, reply, settings)?;
        let Some(reply) = talk.last_trained_reply() else {
            unanswered.push(row.location);
            continue;
        };
        let input = talk.messages[..reply].last().map(|turn| turn.content.clone()).unwrap_or_default();
        let target = talk.messages[reply].content_with_tool_calls("").trim().to_owned();
        examples.push(Example { input, target, conversation: Some(Box::new(talk)), rating: None, row });
    }
    without_unanswered(examples, &unanswered, monitor)
}

/// Tells of the rows that gave no example.
pub fn without_unanswered(
    examples: Vec<Example>,
    unanswered: &[impl Display],
    monitor: &dyn Monitor,
) -> Result<Vec<Example>> {
    match unanswered.first() {
        Some(first) if examples.is_empty() => {
            Err(Error::input(first, "no row has a reply to learn from", "add an unmasked turn by `assistant`"))
        }
        Some(first) => {
            monitor.warning(&format!(
                "{} rows have no reply to learn from, and are left out; the first is {first}",
                unanswered.len()
            ));
            Ok(examples)
        }
        None => Ok(examples),
    }
}

/// Texts and turns reach the model as they are written, as they do through other tools.
fn warn_of_loose_accents(table: &Table, monitor: &dyn Monitor) {
    fn has_any(value: &Value) -> bool {
        match value {
            Value::String(text) => !text.is_ascii() && to_nfc(text).chars().count() < text.chars().count(),
            Value::Array(items) => items.iter().any(has_any),
            other => other.as_object().is_some_and(|fields| fields.values().any(has_any)),
        }
    }
    if let Some(row) = table.rows.iter().find(|row| row.fields().values().any(has_any)) {
        monitor.warning(&format!(
            "{}: accents are stored apart from their letters, which gives other tokens than typing does; \
             convert the file to Unicode NFC unless that is meant",
            row.location
        ));
    }
}

fn named_or<'a>(name: &'a Option<String>, usual: &[&'a str]) -> Vec<&'a str> {
    name.as_deref().map_or_else(|| usual.to_vec(), |name| vec![name])
}

/// The first of `names` that has something in this row.
fn filled<'a>(row: &Row, names: &[&'a str]) -> Option<&'a str> {
    let is_filled = |value: &Value| !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty());
    names.iter().copied().find(|name| row.get(name).is_some_and(is_filled))
}

/// `prompt` and `reply` are the file's columns for them, if it has any.
pub fn conversation(
    row: &Row,
    prompt: Option<&str>,
    reply: Option<&str>,
    settings: &TaskSettings,
) -> Result<Conversation> {
    let is_turns =
        |column: &&str| settings.input.is_none() || reply.is_none() || row.get(column).is_some_and(Value::is_array);
    let turns = filled(row, &named_or(&settings.input, &MESSAGE_COLUMNS)).filter(is_turns);
    let messages = match (turns.map(|column| read_messages(row, column)).transpose()?, prompt, reply) {
        (Some(turns), _, Some(reply))
            if settings.target.is_some() || turns.iter().all(|turn| turn.role != "assistant") =>
        {
            turns.into_iter().map(Message::masked).chain(completion(row, reply)?).collect()
        }
        (Some(turns), ..) => turns,
        (_, Some(prompt), Some(reply)) if row.get(prompt).is_some() => {
            [history(row)?, request(row, prompt, reply)?, completion(row, reply)?].concat()
        }
        _ => {
            let columns = Vec::from_iter(row.fields().keys().map(|name| excerpt(name))).join(", ");
            let remedy = "give it `messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`; \
                `task.input` and `task.target` name other columns";
            return Err(Error::input(
                &row.location,
                format!("the row holds no conversation; its columns are {columns}"),
                remedy,
            ));
        }
    };
    for (number, turn) in (1..).zip(&messages) {
        if !ROLES.contains(&&turn.role[..]) {
            let problem = format!("turn {number} has the unknown role {}", excerpt(&turn.role));
            return Err(Error::input(&row.location, problem, did_you_mean(&turn.role, &ROLES[..4])));
        }
        if turn.is_trained_reply() && turn.content.trim().is_empty() && !turn.calls_tools() {
            let remedy = "fill it in, give it \"mask\": 1, or remove the row";
            return Err(Error::input(&row.location, format!("turn {number} is an empty reply"), remedy));
        }
    }
    let mut talk = Conversation { messages, tools: read_tools(row)? };
    let own = filled(row, &["system", "system_prompt"]).map(|column| row.text(column)).transpose()?;
    if let Some(own) = own.filter(|_| talk.messages.first().is_none_or(|first| first.role != "system")) {
        talk.messages.insert(0, Message::new("system", own));
    }
    talk.set_default_system(settings.system.as_deref());
    Ok(talk)
}

/// A prompt, as turns or as text with its material.
pub fn request(row: &Row, prompt: &str, reply: &str) -> Result<Vec<Message>> {
    if row.get(prompt).is_some_and(Value::is_array) {
        return Ok(read_messages(row, prompt)?.into_iter().map(Message::masked).collect());
    }
    let mut parts = Vec::<String>::new();
    for column in
        [prompt].into_iter().chain(MATERIAL.iter().copied()).filter(|column| fold_name(column) != fold_name(reply))
    {
        let part = filled(row, &[column]).map(|column| row.text(column)).transpose()?;
        // A `prompt` is often the other columns, already put together.
        let is_new = |part: &String| {
            parts.iter().all(|other| other != part && (fold_name(prompt) != "prompt" || !other.contains(part)))
        };
        parts.extend(part.filter(is_new));
    }
    Ok(vec![Message::new("user", if parts.is_empty() { row.non_blank_text(prompt)? } else { parts.join("\n\n") })])
}

/// None if it is blank, or if a `label` of false marks it as a bad one, as in data for preference tuning.
fn completion(row: &Row, reply: &str) -> Result<Vec<Message>> {
    let is_rejected = fold_name(reply) != "label" && row.get("label") == Some(&Value::Bool(false));
    match filled(row, &[reply]).and_then(|column| row.get(column)).filter(|_| !is_rejected) {
        None => Ok(Vec::new()),
        Some(Value::Array(_)) => read_messages(row, reply),
        Some(_) => Ok(vec![Message::new("assistant", row.text(reply)?)]),
    }
}

fn history(row: &Row) -> Result<Vec<Message>> {
    let Some(history) = filled(row, &["history"]).and_then(|column| row.get(column)) else { return Ok(Vec::new()) };
    let pairs: serde_json::Result<Vec<[String; 2]>> =
        history.as_str().map_or_else(|| serde_json::from_value(history.clone()), serde_json::from_str);
    let pairs = pairs.map_err(|_| {
        Error::input(&row.location, "`history` cannot be read", "write it as [[\"a question\", \"its answer\"], ...]")
    })?;
    Ok(pairs
        .into_iter()
        .flat_map(|[asked, said]| [Message::new("user", asked), Message::new("assistant", said)])
        .collect())
}
