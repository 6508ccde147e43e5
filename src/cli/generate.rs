//! `generate` and `score`.

use serde::Serialize;

use super::arguments::{Generate, Score};
use super::terminal::Terminal;
use crate::adapter::{Adapter, Usage};
use crate::api::{GenerateOptions, Model, Prompt, Scored};
use crate::data::{Message, Row, Table};
use crate::error::{Error, Result};
use crate::monitor::Monitor;

pub fn generate(arguments: &Generate, terminal: &Terminal) -> Result<String> {
    let adapter = arguments.model.adapter.as_ref().map(Adapter::load).transpose()?;
    let trained = adapter.as_ref().map(|adapter| &adapter.manifest.usage);
    let usage = usage(arguments, trained.filter(|_| arguments.as_trained).cloned().unwrap_or_default());
    let defaults = GenerateOptions::default();
    let options = GenerateOptions {
        max_new_tokens: usage.max_new_tokens.unwrap_or(defaults.max_new_tokens.max(arguments.min_new_tokens)),
        min_new_tokens: arguments.min_new_tokens,
        temperature: arguments.temperature,
        top_k: arguments.top_k,
        top_p: arguments.top_p,
        seed: arguments.seed,
        stop: usage.stop.clone(),
        prefill: usage.prefill.clone(),
        choices: usage.labels.clone(),
    };
    options.check()?;
    if options.temperature == 0.0 && (options.top_k.is_some() || options.top_p.is_some()) {
        terminal.warning("--top-k and --top-p change nothing while --temperature is 0");
    }

    let from_text =
        |text: &str| if arguments.raw { Prompt::Raw(text.to_owned()) } else { Prompt::Chat(usage.messages(text)) };
    let rows = arguments.input.as_deref().map(Table::read).transpose()?.map(|table| table.rows).unwrap_or_default();
    let mut prompts = Vec::from_iter(arguments.prompt.as_deref().map(from_text));
    for row in &rows {
        prompts.push(match conversation(row, arguments.raw)? {
            None => from_text(&row.text("prompt")?),
            Some(mut messages) => {
                if let Some(system) = usage.system.as_ref().filter(|_| messages[0].role != "system") {
                    messages.insert(0, Message::new("system", system));
                }
                Prompt::Chat(messages)
            }
        });
    }
    if arguments.prompt.is_some()
        && !arguments.as_trained
        && usage.system.is_none()
        && trained.is_some_and(|usage| usage.system.is_some())
    {
        terminal.note("note: this expert was trained with a system turn; --as-trained prompts it in the same way");
    }

    let model = Model::load(&arguments.model.model, arguments.model.precision, terminal)?;
    let place = |index: usize| rows.get(index).map_or("PROMPT".into(), |row| row.place.to_string());
    let replies = model.generate_at(&prompts, &place, adapter.as_ref(), &options, terminal)?;
    Ok(if arguments.json {
        json_lines(&replies)
    } else {
        replies.iter().map(|reply| format!("{}\n", reply.text)).collect()
    })
}

/// `usage` with whatever the flags set.
fn usage(arguments: &Generate, usage: Usage) -> Usage {
    let given = |flags: &[String], otherwise| if flags.is_empty() { otherwise } else { flags.to_vec() };
    Usage {
        system: arguments.system.clone().or(usage.system),
        prompt: usage.prompt,
        prefill: arguments.prefill.clone().unwrap_or(usage.prefill),
        labels: given(&arguments.choice, usage.labels),
        stop: given(&arguments.stop, usage.stop),
        max_new_tokens: arguments.max_new_tokens.or(usage.max_new_tokens),
    }
}

/// A row's `messages`, or `None` if it has a `prompt` instead.
fn conversation(row: &Row, raw: bool) -> Result<Option<Vec<Message>>> {
    const SHAPE: &str = "write them as [{\"role\": \"user\", \"content\": \"...\"}]";
    let refuse = |problem: &str, remedy| Err(Error::input(&row.place, problem, remedy));
    let [prompt, messages] = ["prompt", "messages"].map(|column| row.get(column).filter(|value| !value.is_null()));
    match (prompt, messages) {
        (Some(_), None) => Ok(None),
        (None, None) => refuse("the row has neither `prompt` nor `messages`", "give it one of them"),
        (Some(_), Some(_)) => refuse("the row has both `prompt` and `messages`", "keep one of them"),
        (None, Some(_)) if raw => {
            refuse("`messages` need the chat template", "leave out --raw, or give the row a `prompt`")
        }
        (None, Some(messages)) => match serde_json::from_value::<Vec<Message>>(messages.clone()) {
            Ok(messages) if messages.is_empty() => refuse("`messages` is empty", SHAPE),
            Ok(messages) => Ok(Some(messages)),
            Err(cause) => refuse(&format!("`messages` cannot be read: {cause}"), SHAPE),
        },
    }
}

pub fn score(arguments: &Score, terminal: &Terminal) -> Result<String> {
    let adapter = arguments.model.adapter.as_ref().map(Adapter::load).transpose()?;
    let rows = Table::read(&arguments.input)?.rows;
    let texts = rows.iter().map(|row| row.text("text")).collect::<Result<Vec<_>>>()?;
    let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
    let model = Model::load(&arguments.model.model, arguments.model.precision, terminal)?;
    let scored = model.score_at(&texts, &|index| rows[index].place.to_string(), adapter.as_ref(), terminal)?;
    if arguments.json {
        return Ok(json_lines(&scored));
    }
    let lines = (1..).zip(&scored).map(|(row, Scored { token_ids, logprobs })| {
        let total = logprobs.iter().fold(0.0, |total, &logprob| total + f64::from(logprob));
        let perplexity =
            if logprobs.is_empty() { "-".into() } else { format!("{:.2}", (-total / logprobs.len() as f64).exp()) };
        format!("{row:>5} {:>7} {total:>16.3} {perplexity:>11}\n", token_ids.len())
    });
    Ok(format!("  row  tokens  log-probability  perplexity\n{}", lines.collect::<String>()))
}

fn json_lines(rows: &[impl Serialize]) -> String {
    rows.iter().map(|row| serde_json::to_string(row).expect("rows hold only text and numbers") + "\n").collect()
}
