//! Builds a conversation from one row, for the `chat` and `rewards` formats.
//!
//! A row holds either a list of messages, as in OpenAI's and ShareGPT's layouts, or a prompt and a reply in columns of
//! their own, as in Alpaca's.

use serde_json::Value;

use super::common::{candidate_columns, list_columns};
use crate::config::TaskSettings;
use crate::data::{
    Conversation, MESSAGE_COLUMNS, Message, Row, RowTemplate, THOUGHT_FIELDS, conversation_with_tools, holds_turns,
    read_messages,
};
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::text::is_same_name;

/// The columns whose text is added to the user's turn, after the prompt.
pub const CONTEXT_COLUMNS: &[&str] = &["question", "input", "context"];
pub const SYSTEM_COLUMNS: &[&str] = &["system", "system_prompt"];
const STANDARD_ROLES: &[&str] = &["system", "user", "assistant", "tool"];
/// The roles that only particular chat templates know.
const TEMPLATE_ROLES: &[&str] = &["tool_response", "ipython", "tools", "documents"];

/// Where a file has its prompts and its replies, unless it has whole conversations.
#[derive(Clone, Copy)]
pub struct TurnColumns<'a> {
    pub prompt: Option<&'a str>,
    pub reply: Option<&'a str>,
    /// What `task.prompt` makes the user's turn of, in place of `prompt`.
    pub template: Option<&'a RowTemplate>,
    /// Whether a row may be a prompt without a reply.
    pub allows_bare_prompts: bool,
}

/// Reads the conversation in `row`, with its tools and its system turn.
pub fn read_conversation(row: &Row, columns: TurnColumns, settings: &TaskSettings) -> Result<Conversation> {
    complete_conversation(row, read_turns(row, columns, settings)?, settings)
}

/// Checks the `messages` of `row`, and adds its tools and its system turn.
pub fn complete_conversation(row: &Row, messages: Vec<Message>, settings: &TaskSettings) -> Result<Conversation> {
    check_messages(row, &messages)?;
    let mut conversation = conversation_with_tools(row, messages)?;
    if let Some(column) = first_non_blank(row, SYSTEM_COLUMNS) {
        let system = row.text(column)?;
        if conversation.messages.first().is_none_or(|first| first.role != "system") {
            conversation.messages.insert(0, Message::new("system", system));
        }
    }
    conversation.set_default_system(settings.system.as_deref());
    Ok(conversation)
}

fn read_turns(row: &Row, columns: TurnColumns, settings: &TaskSettings) -> Result<Vec<Message>> {
    let TurnColumns { prompt: prompt_column, reply: reply_column, template, allows_bare_prompts } = columns;
    let lacks_needed_reply = reply_column.is_none() && !allows_bare_prompts;
    let read_any_reply = || match reply_column {
        Some(column) => read_reply(row, column),
        None => Ok(Vec::new()),
    };
    if let Some(template) = template {
        if lacks_needed_reply {
            let help = "name the column of the replies with `task.target`; whole conversations take no `task.prompt`";
            return Err(Error::input(&row.location, "the row has no reply to go with its prompt", help));
        }
        let mut messages = read_history(row)?;
        messages.push(Message::new("user", template.fill(row, "")?));
        messages.extend(read_any_reply()?);
        return Ok(messages);
    }
    if let Some(column) = find_messages_column(row, !lacks_needed_reply, settings) {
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
        && !lacks_needed_reply
        && row.get(prompt_column).is_some()
    {
        let mut messages = read_history(row)?;
        messages.extend(read_prompt(row, prompt_column, reply_column.unwrap_or_default())?);
        messages.extend(read_any_reply()?);
        return Ok(messages);
    }
    let problem = format!("the row holds no conversation; its columns are {}", list_columns(row));
    let help = "give it `messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`; \
        `task.input` and `task.target` name other columns";
    Err(Error::input(&row.location, problem, help))
}

/// Returns the column in which this row has a list of messages, if it has one.
fn find_messages_column<'a>(row: &Row, may_be_prompt: bool, settings: &'a TaskSettings) -> Option<&'a str> {
    let column = first_non_blank(row, &candidate_columns(&settings.input, &MESSAGE_COLUMNS))?;
    // Where a prompt is enough, as beside a column of replies, `task.input` is a plain one unless it holds a list.
    let is_plain_prompt = settings.input.is_some() && may_be_prompt && !row.get(column).is_some_and(Value::is_array);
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
    let may_contain_context = is_same_name(prompt_column, "prompt");
    let mut parts: Vec<String> = Vec::new();
    for column in std::iter::once(prompt_column).chain(CONTEXT_COLUMNS.iter().copied()) {
        if is_same_name(column, reply_column) || !row.has_value(column) {
            continue;
        }
        let text = row.text_or_json(column)?;
        let is_repeat = parts.iter().any(|part| *part == text || (may_contain_context && part.contains(&text)));
        if !is_repeat {
            parts.push(text);
        }
    }
    let content = if parts.is_empty() { row.non_blank_text(prompt_column)? } else { parts.join("\n\n") };
    Ok(vec![Message::new("user", content)])
}

/// Reads a reply that is a text or a list of messages. Any other list or object is a reply in JSON.
///
/// There is none if it is blank. A column such as `reasoning` has the thoughts before it.
pub fn read_reply(row: &Row, column: &str) -> Result<Vec<Message>> {
    if !row.has_value(column) {
        return Ok(Vec::new());
    }
    if row.get(column).is_some_and(holds_turns) {
        return read_messages(row, column);
    }
    let reply = Message::new("assistant", row.text_or_json(column)?);
    let has_thoughts = |name: &&str| !is_same_name(name, column) && row.get(name).is_some_and(Value::is_string);
    Ok(vec![match THOUGHT_FIELDS.into_iter().find(has_thoughts) {
        Some(name) => reply.with_thoughts(row.text(name)?),
        None => reply,
    }])
}

/// Reads the earlier turns in `history`, which lists pairs of a question and its answer, perhaps as a string of JSON.
pub fn read_history(row: &Row) -> Result<Vec<Message>> {
    if !row.has_value("history") {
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

fn first_non_blank<'a>(row: &Row, columns: &[&'a str]) -> Option<&'a str> {
    columns.iter().copied().find(|column| row.has_value(column))
}

/// Returns the content of the message before the one at `index`, or nothing if that is the first.
pub fn content_before(conversation: &Conversation, index: usize) -> String {
    conversation.messages[..index].last().map(|message| message.content.clone()).unwrap_or_default()
}
