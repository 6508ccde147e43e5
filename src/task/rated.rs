//! The examples of ILQL: what was written, with its rating. The layout is recognised by the columns.

use serde_json::Value;

use super::layout::Example;
use super::talk::{self, PROMPTS, REPLIES, TEXTS};
use crate::config::{TaskKind, TaskSettings};
use crate::data::{Conversation, Message, Row, TURN_COLUMNS, Table};
use crate::error::{Error, Result, excerpt};
use crate::monitor::Monitor;
use crate::text::folded;

const RATINGS: &[&str] = &["reward", "rating", "score", "return", "stars", "label"];
/// Those that may list a dialogue's prompts and outputs in turn, or hold one text.
const SAMPLES: &[&str] = &["dialogue", "sample", "review", "sentence"];

pub fn columns() -> Vec<&'static str> {
    [RATINGS, SAMPLES, &talk::columns()].concat()
}

/// Rows that only judge may lack the rating, and the output too. A `text` task of `messages` becomes a `chat` task, and
/// the reverse.
pub fn read(
    table: Table,
    settings: &mut TaskSettings,
    is_first: bool,
    is_learned: bool,
    monitor: &dyn Monitor,
) -> Result<Vec<Example>> {
    let find = |name: &Option<String>, usual: &[&str], key, taken: &[&Option<String>]| {
        let is_free = |usual: &&&str| !taken.iter().copied().flatten().any(|taken| folded(taken) == **usual);
        let usual = Vec::from_iter(usual.iter().filter(is_free).copied());
        table.column(&talk::named_or(name, &usual), key).map(str::to_owned)
    };
    let required =
        |found: Result<String>, is_required: bool| if is_required { found.map(Some) } else { Ok(found.ok()) };
    let rating = required(find(&settings.reward, RATINGS, "`task.reward`", &[]), is_learned)?;
    let output = find(&settings.target, REPLIES, "`task.target`", &[&rating, &settings.input]);
    let output = required(output, is_learned && settings.target.is_some())?;
    let has_turns = table.column(&TURN_COLUMNS, "").is_ok();
    // A column such as `text` is the prompt of a row with an output, and else all that was written.
    let (prompts, texts) = (&PROMPTS[..PROMPTS.len() - 1], [TEXTS, SAMPLES].concat());
    let usual = if output.is_some() { [PROMPTS, &texts].concat() } else { texts.clone() };
    let text = find(&settings.input, &usual, "`task.input`", &[&rating, &output]);
    let other = find(&None, prompts, "", &[&rating, &output]).ok().filter(|_| settings.input.is_none());
    // Logs of generations often keep the continuation under `text`.
    let (prompt, output) = match (output, other, text) {
        (Some(output), _, text) => (text.ok(), Some(output)),
        (None, Some(prompt), text) => (Some(prompt), text.ok()),
        (None, None, Ok(text)) if rating.is_none() && settings.target.is_some() => (Some(text), None),
        (None, None, text) => (None, required(text, !has_turns)?),
    };
    if is_first && has_turns && settings.kind == TaskKind::Text {
        settings.kind = TaskKind::Chat;
        monitor.note("The rows are conversations, so they go through the chat template");
    }
    let (mut examples, mut unanswered) = (Vec::new(), Vec::new());
    for row in table.rows {
        let turns = match (prompt.is_none() && !has_turns).then_some(output.as_deref()).flatten() {
            Some(column) => sample(&row, column)?,
            None => Vec::new(),
        };
        if let ([_], TaskKind::Chat) = (&turns[..], settings.kind) {
            let remedy = "set `task.kind = \"text\"`, or name the columns with `task.input` and `task.target`";
            return Err(Error::input(&row.place, "the row has a text, but no prompt for a chat template", remedy));
        }
        let mut talk = match (settings.kind, &prompt, &output) {
            _ if !turns.is_empty() => turns.into(),
            (TaskKind::Text, Some(prompt), _) => {
                let parts = [("user", Some(prompt)), ("assistant", output.as_ref())].into_iter();
                let turn = |(role, column): (&str, Option<&String>)| {
                    Some(row.text(column?).map(|text| Message::new(role, text)))
                };
                Conversation::from(parts.filter_map(turn).collect::<Result<Vec<_>>>()?)
            }
            (_, Some(prompt), None) if !has_turns => talk::request(&row, prompt, "")?.into(),
            _ => talk::conversation(&row, prompt.as_deref(), output.as_deref(), settings)?,
        };
        talk.default_system(settings.system.as_deref());
        let reply = talk.last_reply();
        if reply.is_none() && is_learned {
            unanswered.push(row.place);
            continue;
        }
        let rating = rating.as_deref().filter(|_| reply.is_some()).map(|column| number(&row, column)).transpose()?;
        let input = talk.messages[..reply.unwrap_or(talk.messages.len())].last().map(|turn| turn.content.clone());
        let target = reply.map(|reply| talk.messages[reply].as_text("")).unwrap_or_default();
        examples.push(Example { input: input.unwrap_or_default(), target, talk: Some(Box::new(talk)), rating, row });
    }
    talk::without_unanswered(examples, &unanswered, monitor)
}

/// A whole text as one reply, or a list of prompts and outputs in turn. A table's cell can hold a list only as JSON.
fn sample(row: &Row, column: &str) -> Result<Vec<Message>> {
    let parts: Vec<String> = match row.get(column) {
        Some(list @ Value::Array(_)) => serde_json::from_value(list.clone()).unwrap_or_default(),
        _ => {
            let text = row.filled(column)?;
            let listed = serde_json::from_str(&text).ok().filter(|_| SAMPLES[..2].contains(&&folded(column)[..]));
            let Some(parts) = listed else { return Ok(vec![Message::new("assistant", text)]) };
            parts
        }
    };
    if parts.is_empty() || !parts.len().is_multiple_of(2) {
        let remedy = "list a prompt, its output, the next prompt and so on, and end with an output";
        return Err(Error::input(&row.place, format!("`{column}` is no list of an even number of texts"), remedy));
    }
    Ok(["user", "assistant"].into_iter().cycle().zip(parts).map(|(role, text)| Message::new(role, text)).collect())
}

fn number(row: &Row, column: &str) -> Result<f64> {
    let text = row.filled(column)?;
    parse(&text).ok_or_else(|| {
        let problem = format!("the rating {} in `{column}` is not a finite number", excerpt(&text));
        Error::input(
            &row.place,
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
