//! The examples of ILQL: what was written, with its rating. The layout is recognised by the columns.

use serde_json::Value;

use super::layout::Example;
use super::talk;
use crate::config::{TaskKind, TaskSettings};
use crate::data::{Conversation, MESSAGE_COLUMNS, Message, Row, Table, read_messages};
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::fold_name;

// Logs have many columns beside the ones that matter, so a name such as `summary` or `target` is never guessed.
const RATINGS: &[&str] = &["reward", "rewards", "rating", "score", "return", "stars", "label"];
const PROMPTS: &[&str] = &["instruction", "prompt", "question", "query", "problem", "input", "context"];
const OUTPUTS: &[&str] =
    &["completion", "response", "output", "generation", "continuation", "reply", "answer", "assistant"];
/// These may list a dialogue's prompts and outputs in turn.
const DIALOGUES: &[&str] = &["dialogue", "sample", "samples"];
const TEXTS: &[&str] = &["text", "content", "document", "review", "sentence"];

pub fn columns() -> Vec<&'static str> {
    [RATINGS, PROMPTS, OUTPUTS, DIALOGUES, TEXTS, &MESSAGE_COLUMNS].concat()
}

/// Those of one file. With neither a prompt nor turns, the output is a whole text or a dialogue.
struct Columns {
    prompt: Option<String>,
    output: Option<String>,
    rating: Option<String>,
    has_turns: bool,
}

impl Columns {
    /// A file that only judges may lack the rating, and the output too.
    fn find(table: &Table, settings: &TaskSettings, is_learned: bool) -> Result<Self> {
        let named = |name: &Option<String>, key, is_required: bool| match name
            .as_ref()
            .map(|name| table.find_column(&[name], key))
        {
            Some(Err(error)) if is_required => Err(error),
            found => Ok(found.and_then(Result::ok).map(str::to_owned)),
        };
        let (input, target) = (
            named(&settings.input, "`task.input`", is_learned)?,
            named(&settings.target, "`task.target`", is_learned)?,
        );
        let rating = named(&settings.reward, "`task.reward`", is_learned)?;
        let taken = Vec::from_iter([&input, &target, &rating].into_iter().flatten().map(|name| fold_name(name)));
        let usual = |names: &[&str]| {
            let mut free = names.iter().filter(|name| !taken.iter().any(|taken| taken == *name));
            free.find(|name| table.find_column(&[name], "").is_ok()).map(|name| name.to_string())
        };
        let rating = rating.or_else(|| usual(RATINGS).filter(|_| settings.reward.is_none()));
        let (output, text) = (target.or_else(|| usual(OUTPUTS)), usual(&[TEXTS, DIALOGUES].concat()));
        let is_prompt = |name: &String| PROMPTS.contains(&&fold_name(name)[..]);
        let user = || usual(&["user"]).filter(|_| output.as_deref() == Some("assistant"));
        let (prompt, output) = match input.clone().or_else(|| usual(PROMPTS)).or_else(user) {
            prompt if output.is_some() => (prompt.or(text), output),
            // Logs of generations often keep the continuation under `text`.
            Some(prompt) if is_prompt(&prompt) && (text.is_some() || input.is_none()) => (Some(prompt), text),
            whole if rating.is_some() => (None, whole.or(text)),
            whole => (whole.or(text), None),
        };
        let has_turns = table.find_column(&MESSAGE_COLUMNS, "").is_ok();
        let lack = match (&prompt, &output) {
            _ if rating.is_none() && is_learned => {
                Some(("rating", "`task.reward`; a table needs a header, and the ending .csv or .tsv"))
            }
            (None, None) if !has_turns => Some(("text", "`task.input`")),
            (_, None) if is_learned && !has_turns => Some(("output", "`task.target`")),
            _ => None,
        };
        let Some((what, key)) = lack else { return Ok(Self { prompt, output, rating, has_turns }) };
        let (first, remedy) = (&table.rows[0], format!("name the column with {key}"));
        let names = Vec::from_iter(first.fields().keys().map(|name| excerpt(name))).join(", ");
        Err(Error::input(&first.location, format!("no column is known to hold the {what}; there are {names}"), remedy))
    }

    fn describe(&self) -> String {
        let written = if self.prompt.is_some() || self.has_turns { "output" } else { "text" };
        let parts = [("prompt", &self.prompt), (written, &self.output), ("rating", &self.rating)];
        Vec::from_iter(parts.iter().filter_map(|(what, name)| Some(format!("{what} `{}`", name.as_ref()?)))).join(", ")
    }

    /// Whether a row has turns with roles.
    fn is_chat(&self, row: &Row) -> bool {
        self.has_turns || self.prompt.iter().chain(&self.output).any(|column| has_roles(row, column))
    }

    fn conversation(&self, row: &Row, settings: &TaskSettings) -> Result<Conversation> {
        match (self.prompt.as_deref(), self.output.as_deref()) {
            (None, Some(whole)) if !self.has_turns => {
                let turns = if has_roles(row, whole) { read_messages(row, whole)? } else { sample(row, whole)? };
                if turns.len() == 1 && settings.kind == TaskKind::Chat {
                    let remedy = "set `task.kind = \"text\"`, or name the columns with `task.input` and `task.target`";
                    return Err(Error::input(
                        &row.location,
                        "the row has a text, but no prompt for a chat template",
                        remedy,
                    ));
                }
                Ok(turns.into())
            }
            (Some(prompt), output) if !self.has_turns && (settings.kind == TaskKind::Text || output.is_none()) => {
                let blank = row.text(prompt).ok().filter(|text| text.trim().is_empty());
                let ask = || talk::request(row, prompt, output.unwrap_or_default());
                let mut turns = blank.map_or_else(ask, |text| Ok(vec![Message::new("user", text)]))?;
                turns.extend(
                    output.map(|output| row.text(output)).transpose()?.map(|text| Message::new("assistant", text)),
                );
                Ok(turns.into())
            }
            (prompt, output) => talk::conversation(row, prompt, output, settings),
        }
    }
}

fn has_roles(row: &Row, column: &str) -> bool {
    row.get(column).is_some_and(|value| value[0].is_object())
}

/// A `text` task whose turns have roles becomes a `chat` task.
pub fn read(
    table: Table,
    settings: &mut TaskSettings,
    is_first: bool,
    is_learned: bool,
    monitor: &dyn Monitor,
) -> Result<Vec<Example>> {
    let columns = Columns::find(&table, settings, is_learned)?;
    if is_first {
        monitor.note(&format!("Columns  {}", columns.describe()));
    }
    if is_first && settings.kind == TaskKind::Text && columns.is_chat(&table.rows[0]) {
        settings.kind = TaskKind::Chat;
        monitor.note("The rows are conversations, so they go through the chat template");
    }
    let (mut examples, mut unanswered) = (Vec::new(), Vec::new());
    for row in table.rows {
        let mut talk = columns.conversation(&row, settings)?;
        talk.set_default_system(settings.system.as_deref());
        let reply = talk.last_trained_reply();
        if reply.is_none() && is_learned {
            unanswered.push(row.location);
            continue;
        }
        let rating =
            columns.rating.as_deref().filter(|_| reply.is_some()).map(|column| number(&row, column)).transpose()?;
        let input = talk.messages[..reply.unwrap_or(talk.messages.len())].last().map(|turn| turn.content.clone());
        let target = reply.map(|reply| talk.messages[reply].content_with_tool_calls("")).unwrap_or_default();
        examples.push(Example {
            input: input.unwrap_or_default(),
            target,
            conversation: Some(Box::new(talk)),
            rating,
            row,
        });
    }
    talk::without_unanswered(examples, &unanswered, monitor)
}

/// A whole text as one reply, or a list of prompts and outputs in turn. A table's cell can hold a list only as JSON.
fn sample(row: &Row, column: &str) -> Result<Vec<Message>> {
    let parts: Vec<String> = match row.get(column) {
        Some(list @ Value::Array(_)) => serde_json::from_value(list.clone()).unwrap_or_default(),
        _ => {
            let text = row.non_blank_text(column)?;
            let listed = serde_json::from_str(&text).ok().filter(|_| DIALOGUES.contains(&&fold_name(column)[..]));
            let Some(parts) = listed else { return Ok(vec![Message::new("assistant", text)]) };
            parts
        }
    };
    if parts.is_empty() || !parts.len().is_multiple_of(2) {
        let remedy = "list a prompt, its output, the next prompt and so on, and end with an output";
        return Err(Error::input(&row.location, format!("`{column}` is no list of an even number of texts"), remedy));
    }
    Ok(["user", "assistant"].into_iter().cycle().zip(parts).map(|(role, text)| Message::new(role, text)).collect())
}

fn number(row: &Row, column: &str) -> Result<f64> {
    let text = row.non_blank_text(column)?;
    parse(&text).ok_or_else(|| {
        let problem = format!("the rating {} in `{column}` is not a finite number", excerpt(&text));
        Error::input(
            &row.location,
            problem,
            "write it as in -0.5, remove the row, or name another column with `task.reward`",
        )
    })
}

/// A comma is a decimal one, unless it could as well stand between thousands.
fn parse(text: &str) -> Option<f64> {
    let text = text.trim().to_lowercase().replace('−', "-");
    let number = match text.split_once(',') {
        Some((whole, fraction)) if fraction.len() != 3 || whole.trim_start_matches('-') == "0" => {
            format!("{whole}.{fraction}").parse().ok()
        }
        _ => text.parse().ok().or_else(|| text.parse::<bool>().ok().map(f64::from)),
    };
    number.filter(|&number: &f64| (number as f32).is_finite())
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn ratings_are_read_as_people_write_them() {
        let good = [" 4 ", "-0,5", "0,125", "−1.5", "+2e1", "TRUE", "false"].map(parse);
        assert_eq!(good, [4.0, -0.5, 0.125, -1.5, 20.0, 1.0, 0.0].map(Some));
        assert_eq!(["1,000", "NaN", "inf", "1e60", "good", "1,2,3"].map(parse), [None; 6]);
    }
}
