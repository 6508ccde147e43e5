//! Reads the examples of a `preference` task: a prompt, with a chosen and a rejected reply.
//!
//! The prompt is a text or a list of messages in a column of its own, as in TRL's explicit layouts, ShareGPT's and
//! Alpaca's. Or each of the two replies begins with it, as in TRL's implicit layouts and in HH-RLHF.

use std::sync::Arc;

use serde_json::{Value, json};

use super::chat::{self, PROMPT_COLUMNS, find_optional_column};
use super::common::{SplitFile, candidate_columns};
use super::conversation::{complete_conversation, content_before, read_history, read_prompt, read_reply};
use super::user_prompt::UserPrompt;
use crate::config::TaskSettings;
use crate::data::{MESSAGE_COLUMNS, Message, Row, RowTemplate, holds_turns, parse_embedded_json, read_messages};
use crate::task::example::{Example, RejectedReply};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

// These columns are tried in order when the config names none.
pub const CHOSEN_COLUMNS: &[&str] = &["chosen", "chosen_response", "response_chosen"];
pub const REJECTED_COLUMNS: &[&str] = &["rejected", "rejected_response", "response_rejected"];

/// Returns the columns by which a file in this format is recognised.
pub fn known_columns() -> Vec<&'static str> {
    [CHOSEN_COLUMNS, REJECTED_COLUMNS, &MESSAGE_COLUMNS[..], PROMPT_COLUMNS].concat()
}

struct PairColumns<'a> {
    /// A column of texts or of lists of messages.
    prompt: Option<&'a str>,
    /// What `task.prompt` makes the user's turn of, in place of `prompt`.
    template: Option<&'a RowTemplate>,
    chosen: &'a str,
    rejected: &'a str,
}

/// The two whole conversations of a row.
struct Sides {
    chosen: Vec<Message>,
    rejected: Vec<Message>,
}

pub fn read(
    file: SplitFile,
    settings: &TaskSettings,
    prompt: &UserPrompt,
    monitor: &dyn Monitor,
) -> Result<Vec<Example>> {
    let table = &file.table;
    chat::warn_of_decomposed_accents(table, monitor);
    let prompt_names = [&MESSAGE_COLUMNS[..], PROMPT_COLUMNS].concat();
    let columns = PairColumns {
        prompt: find_optional_column(table, &settings.input, &prompt_names, "`task.input`")?,
        template: prompt.input_template.as_ref(),
        chosen: table.find_column(&candidate_columns(&settings.target, CHOSEN_COLUMNS), "`task.target`")?,
        rejected: table.find_column(&candidate_columns(&settings.rejected, REJECTED_COLUMNS), "`task.rejected`")?,
    };
    let has_texts =
        table.rows[0].unpack().get(columns.chosen).is_some_and(|value| parse_embedded_json(value).is_string());
    if file.is_first && has_texts && columns.prompt.is_none() && columns.template.is_none() {
        monitor.note(
            "No column has a prompt, so the turns or words with which a row's two texts begin are taken as its prompt",
        );
    }

    let default_system: Option<Arc<str>> = settings.system.as_deref().map(Arc::from);
    let read_row = |row: &Row, packed| {
        let Sides { mut chosen, mut rejected } = read_sides(row, &columns)?;
        let num_shared = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
        if num_shared == chosen.len() && num_shared == rejected.len() {
            return Ok(None);
        }
        // Only what follows the shared turns is compared, so earlier replies are not trained.
        for message in &mut chosen[..num_shared] {
            message.is_masked = true;
        }
        let rejected =
            RejectedReply { num_chosen_messages: chosen.len() - num_shared, messages: rejected.split_off(num_shared) };
        check_replies(row, &chosen[num_shared..], &rejected.messages, &columns)?;
        complete_conversation(row, rejected.messages.clone(), settings)?;

        let conversation = complete_conversation(row, chosen, settings)?;
        let reply_index = conversation.last_trained_reply().expect("the chosen side has a reply");
        let input = content_before(&conversation, reply_index);
        let target = conversation.messages[reply_index].content_with_tool_calls().trim().to_owned();
        let mut example = Example::new(input, target, packed).with_conversation(conversation, default_system.as_ref());
        example.rejected = Some(Box::new(rejected));
        Ok(Some(example))
    };
    file.read_rows(read_row).report_equal_pairs(monitor)
}

/// Refuses a pair unless each side goes on from the shared turns with a reply.
fn check_replies(row: &Row, chosen: &[Message], rejected: &[Message], columns: &PairColumns) -> Result<()> {
    for (messages, column) in [(chosen, columns.chosen), (rejected, columns.rejected)] {
        if messages.first().is_some_and(|first| first.role != "assistant") {
            let problem = format!("`{}` and `{}` answer different prompts", columns.chosen, columns.rejected);
            return Err(Error::input(&row.location, problem, "give both the same turns before their replies"));
        }
        if !messages.iter().any(Message::is_trained_reply) {
            return Err(Error::input(
                &row.location,
                format!("`{column}` has no reply"),
                "fill it in, or remove the row",
            ));
        }
    }
    Ok(())
}

fn read_sides(row: &Row, columns: &PairColumns) -> Result<Sides> {
    let chosen = read_side(row, columns.chosen)?;
    let rejected = read_side(row, columns.rejected)?;
    // Some data sets repeat the prompt in a column, though both sides begin with it.
    if chosen.first().is_some_and(|first| first.role != "assistant") {
        return Ok(Sides { chosen, rejected });
    }
    let mut prompt = read_history(row)?;
    match (columns.template, columns.prompt) {
        (Some(template), _) => prompt.push(Message::new("user", template.fill(row, "")?)),
        (None, Some(column)) if is_list_of_turns(row, column) => prompt.extend(read_messages(row, column)?),
        (None, Some(column)) => prompt.extend(read_prompt(row, column, columns.chosen)?),
        (None, None) => return split_at_shared_words(row, &chosen, &rejected),
    }
    Ok(Sides { chosen: [prompt.clone(), chosen].concat(), rejected: [prompt, rejected].concat() })
}

fn is_list_of_turns(row: &Row, column: &str) -> bool {
    row.get(column).is_some_and(|value| holds_turns(&parse_embedded_json(value)))
}

/// Reads a text, a list of messages, or a single message as ShareGPT has it. In a table, the last two are JSON in a cell.
fn read_side(row: &Row, column: &str) -> Result<Vec<Message>> {
    if is_list_of_turns(row, column) {
        return read_messages(row, column);
    }
    let as_list: Value = json!([row.get(column).map(parse_embedded_json)]);
    if holds_turns(&as_list) {
        let mut wrapped = Row::new("", [(column.to_owned(), as_list)].into_iter().collect());
        wrapped.location = row.location.clone();
        return read_messages(&wrapped, column);
    }
    match row.get(column).and_then(Value::as_str).and_then(read_transcript) {
        Some(messages) => Ok(messages),
        None => read_reply(row, column),
    }
}

/// Reads a dialogue as Anthropic's HH-RLHF writes it, with a blank line and `Human:` or `Assistant:` before each turn.
fn read_transcript(text: &str) -> Option<Vec<Message>> {
    let exchanges = text.trim_start().strip_prefix("Human:")?;
    let mut messages = Vec::new();
    for exchange in exchanges.split("\n\nHuman:") {
        for (index, content) in exchange.split("\n\nAssistant:").enumerate() {
            messages.push(Message::new(if index == 0 { "user" } else { "assistant" }, content.trim()));
        }
    }
    (messages.len() > 1).then_some(messages)
}

/// Takes the whole words with which two texts begin as the user's turn, and the rest of each as its reply.
fn split_at_shared_words(row: &Row, chosen: &[Message], rejected: &[Message]) -> Result<Sides> {
    let no_prompt = || {
        let help = "add a column `prompt`, or name the column of the prompts with `task.input`";
        Error::input(&row.location, "the row has no prompt, and its two replies begin differently", help)
    };
    let ([Message { content: chosen, .. }], [Message { content: rejected, .. }]) = (chosen, rejected) else {
        return Err(no_prompt());
    };
    let shared = chosen.char_indices().zip(rejected.chars()).take_while(|((_, a), b)| a == b);
    let last_space = shared.filter(|((_, character), _)| character.is_whitespace()).last();
    let prompt_len = last_space.map_or(0, |((index, _), _)| index);
    let prompt = chosen[..prompt_len].trim();
    if prompt.is_empty() {
        return Err(no_prompt());
    }
    let side =
        |text: &str| vec![Message::new("user", prompt), Message::new("assistant", text[prompt_len..].trim_start())];
    Ok(Sides { chosen: side(chosen), rejected: side(rejected) })
}
