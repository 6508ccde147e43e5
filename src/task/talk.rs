//! The examples of `chat` and `text` tasks. Each row's layout is recognised by its columns.

use serde_json::Value;

use super::layout::Example;
use crate::config::{TaskKind, TaskSettings};
use crate::data::{Conversation, Message, Row, TURN_COLUMNS, Table, read_tools, read_turns};
use crate::error::{Error, Result, excerpt, suggest};
use crate::monitor::Monitor;

const PROMPTS: &[&str] = &["instruction", "prompt", "question", "input", "query", "problem", "text"];
const REPLIES: &[&str] = &["completion", "response", "output", "answer", "reply", "target", "solution", "label"];
const TEXTS: &[&str] = &["text", "content", "document"];
/// Those after the first four are of particular templates.
const ROLES: &[&str] = &["system", "user", "assistant", "tool", "tool_response", "ipython", "tools", "documents"];

/// Every column that tells a layout.
pub fn columns() -> Vec<&'static str> {
    [&TURN_COLUMNS[..], PROMPTS, REPLIES, TEXTS].concat()
}

/// A `chat` task whose rows have nothing but text becomes a `text` task.
pub fn read(table: Table, settings: &mut TaskSettings, is_first: bool, monitor: &dyn Monitor) -> Result<Vec<Example>> {
    let has = |names: &[&str]| table.column(names, "").is_ok();
    let is_prose = has(TEXTS) && !has(&TURN_COLUMNS) && !has(REPLIES) && !has(&PROMPTS[..PROMPTS.len() - 1]);
    if is_first && is_prose && settings.input.is_none() && settings.target.is_none() && settings.system.is_none() {
        settings.kind = TaskKind::Text;
    }
    if settings.kind == TaskKind::Text {
        let column = table.column(&named_or(&settings.input, TEXTS), "`task.input`")?;
        let example = |row: Row| Ok(Example { input: row.filled(column)?, target: String::new(), talk: None, row });
        return table.rows.into_iter().map(example).collect();
    }
    for (name, key) in [(&settings.input, "`task.input`"), (&settings.target, "`task.target`")] {
        name.as_deref().map(|name| table.column(&[name], key)).transpose()?;
    }

    let (mut examples, mut unanswered) = (Vec::new(), Vec::new());
    for row in table.rows {
        let talk = conversation(&row, settings)?;
        let Some(reply) = talk.last_reply() else {
            unanswered.push(row.place);
            continue;
        };
        let input = talk.messages[..reply].last().map(|turn| turn.content.clone()).unwrap_or_default();
        let target = talk.messages[reply].as_text("").trim().to_owned();
        examples.push(Example { input, target, talk: Some(Box::new(talk)), row });
    }
    match unanswered.first() {
        Some(first) if examples.is_empty() => {
            Err(Error::input(first, "no row has a reply to learn from", "add an unmasked turn by `assistant`"))
        }
        Some(first) => {
            monitor.warning(&format!(
                "{} rows have no unmasked reply, and are left out; the first is {first}",
                unanswered.len()
            ));
            Ok(examples)
        }
        None => Ok(examples),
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

fn conversation(row: &Row, settings: &TaskSettings) -> Result<Conversation> {
    let present = |names: &[&str]| {
        names.iter().find(|name| row.get(name).is_some_and(|value| !value.is_null())).map(|name| name.to_string())
    };
    let (prompt, reply) = (present(&named_or(&settings.input, PROMPTS)), present(&named_or(&settings.target, REPLIES)));
    let turns = filled(row, &named_or(&settings.input, &TURN_COLUMNS)).filter(|_| settings.target.is_none());
    let messages = match (turns, prompt, reply) {
        (Some(turns), _, reply) if settings.input.is_none() || reply.is_none() => read_turns(row, turns)?,
        (_, Some(prompt), Some(reply)) => exchange(row, &prompt, &reply)?,
        _ => {
            let columns = Vec::from_iter(row.fields().keys().map(|name| excerpt(name))).join(", ");
            let remedy = "give it `messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`; \
                `task.input` and `task.target` name other columns";
            return Err(Error::input(
                &row.place,
                format!("the row holds no conversation; its columns are {columns}"),
                remedy,
            ));
        }
    };
    for (number, turn) in (1..).zip(&messages) {
        if !ROLES.contains(&&turn.role[..]) {
            let problem = format!("turn {number} has the unknown role {}", excerpt(&turn.role));
            return Err(Error::input(&row.place, problem, suggest(&turn.role, &ROLES[..4])));
        }
        if turn.is_trained_reply() && turn.content.trim().is_empty() && !turn.calls_tools() {
            let remedy = "fill it in, give it \"mask\": 1, or remove the row";
            return Err(Error::input(&row.place, format!("turn {number} is an empty reply"), remedy));
        }
    }
    let mut talk = Conversation { messages, tools: read_tools(row)? };
    let own = filled(row, &["system", "system_prompt"]).map(|column| row.text(column)).transpose()?;
    talk.default_system(own.as_deref().or(settings.system.as_deref()));
    Ok(talk)
}

/// Alpaca's layout, or a prompt and its completion, each of which may be text or turns.
fn exchange(row: &Row, prompt: &str, reply: &str) -> Result<Vec<Message>> {
    let is_list = |column: &str| row.get(column).is_some_and(Value::is_array);
    let mut messages = history(row)?;
    if is_list(prompt) {
        messages.extend(read_turns(row, prompt)?.into_iter().map(Message::masked));
    } else {
        let material = filled(row, &["input", "context"]).filter(|_| prompt == "instruction");
        let parts = [Some(prompt), material].into_iter().flatten().map(|column| row.filled(column));
        messages.push(Message::new("user", parts.collect::<Result<Vec<_>>>()?.join("\n\n")));
    }
    messages.extend(if is_list(reply) {
        read_turns(row, reply)?
    } else {
        vec![Message::new("assistant", row.filled(reply)?)]
    });
    Ok(messages)
}

fn history(row: &Row) -> Result<Vec<Message>> {
    let Some(history) = filled(row, &["history"]).and_then(|column| row.get(column)) else { return Ok(Vec::new()) };
    let pairs: serde_json::Result<Vec<[String; 2]>> =
        history.as_str().map_or_else(|| serde_json::from_value(history.clone()), serde_json::from_str);
    let pairs = pairs.map_err(|_| {
        Error::input(&row.place, "`history` cannot be read", "write it as [[\"a question\", \"its answer\"], ...]")
    })?;
    Ok(pairs
        .into_iter()
        .flat_map(|[asked, said]| [Message::new("user", asked), Message::new("assistant", said)])
        .collect())
}
