//! `generate` and `score`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::arguments::{Generate, Score};
use super::terminal::Terminal;
use crate::adapter::{Adapter, Usage};
use crate::api::{GenerateOptions, Model, Prompt, Scored};
use crate::data::{Message, Row, Table};
use crate::error::{Error, Result};
use crate::generate::Reply;
use crate::monitor::Monitor;
use crate::task::dispatch::Group;

/// What the user gave for one reply.
enum Input {
    Text(String),
    Conversation(Vec<Message>),
}

#[derive(Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    reply: Reply,
    #[serde(skip_serializing_if = "Option::is_none")]
    expert: Option<&'a str>,
}

pub fn generate(arguments: &Generate, terminal: &Terminal) -> Result<String> {
    let adapter = arguments.model.adapter.as_ref().map(Adapter::load).transpose()?;
    let experts = arguments.dispatch.load(terminal)?;
    let usage_with = |adapter: Option<&Adapter>| {
        usage(
            arguments,
            adapter.filter(|_| arguments.as_trained).map(|adapter| adapter.manifest.usage.clone()).unwrap_or_default(),
        )
    };
    options(arguments, usage_with(adapter.as_ref())).check()?;
    if arguments.temperature == 0.0 && (arguments.top_k.is_some() || arguments.top_p.is_some()) {
        terminal.warning("--top-k and --top-p change nothing while --temperature is 0");
    }
    let rows = arguments.input.as_deref().map(Table::read).transpose()?.map(|table| table.rows).unwrap_or_default();
    let inputs = arguments.prompt.iter().map(|text| Ok(Input::Text(text.clone())));
    let inputs = inputs.chain(rows.iter().map(|row| Input::read(row, arguments.raw))).collect::<Result<Vec<_>>>()?;

    let model = Model::load(&arguments.model.model, arguments.model.precision, terminal)?;
    let groups = match &experts {
        Some(experts) => model.sort(experts, &Vec::from_iter(inputs.iter().map(Input::request)), terminal)?,
        None => vec![Group { name: "", adapter: adapter.as_ref(), indices: (0..inputs.len()).collect() }],
    };
    let place = |index: usize| rows.get(index).map_or("PROMPT".into(), |row| row.place.to_string());
    let mut answers = BTreeMap::new();
    for Group { name, adapter, indices } in groups {
        let usage = usage_with(adapter);
        if arguments.prompt.is_some()
            && usage.system.is_none()
            && adapter.is_some_and(|adapter| adapter.manifest.usage.system.is_some())
        {
            terminal.note("note: this expert was trained with a system turn; --as-trained prompts it in the same way");
        }
        let prompts: Vec<Prompt> = indices.iter().map(|&index| inputs[index].prompt(&usage, arguments.raw)).collect();
        let numbered: Vec<_> = indices.iter().copied().zip(&prompts).collect();
        let replies = model.generate_at(&numbered, &place, adapter, &options(arguments, usage), terminal)?;
        let expert = experts.is_some().then_some(name);
        answers.extend(indices.into_iter().zip(replies.into_iter().map(|reply| Answer { reply, expert })));
    }
    let answers: Vec<Answer> = answers.into_values().collect();
    let line = |Answer { reply, expert }: &Answer| {
        format!("{}{}\n", expert.map(|name| format!("[{name}] ")).unwrap_or_default(), reply.text)
    };
    Ok(if arguments.json { json_lines(&answers) } else { answers.iter().map(line).collect() })
}

fn options(arguments: &Generate, usage: Usage) -> GenerateOptions {
    GenerateOptions {
        max_new_tokens: usage
            .max_new_tokens
            .unwrap_or(GenerateOptions::default().max_new_tokens.max(arguments.min_new_tokens)),
        min_new_tokens: arguments.min_new_tokens,
        temperature: arguments.temperature,
        top_k: arguments.top_k,
        top_p: arguments.top_p,
        seed: arguments.seed,
        stop: usage.stop,
        prefill: usage.prefill,
        choices: usage.labels,
    }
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

impl Input {
    /// What dispatch goes by: the text, or the user's latest turn.
    fn request(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Conversation(messages) => {
                messages.iter().rfind(|message| message.role == "user").map_or("", |message| &message.content)
            }
        }
    }

    fn prompt(&self, usage: &Usage, raw: bool) -> Prompt {
        match self {
            Self::Text(text) if raw => Prompt::Raw(text.clone()),
            Self::Text(text) => Prompt::Chat(usage.messages(text)),
            Self::Conversation(messages) => {
                let system = usage
                    .system
                    .iter()
                    .filter(|_| messages[0].role != "system")
                    .map(|text| Message::new("system", text));
                let mut messages: Vec<Message> = system.chain(messages.iter().cloned()).collect();
                if let Some(request) = messages.iter_mut().rfind(|message| message.role == "user") {
                    request.content = usage.user_turn(&request.content);
                }
                Prompt::Chat(messages)
            }
        }
    }

    fn read(row: &Row, raw: bool) -> Result<Self> {
        const SHAPE: &str = "write them as [{\"role\": \"user\", \"content\": \"...\"}]";
        let refuse = |problem: &str, remedy| Err(Error::input(&row.place, problem, remedy));
        let [prompt, messages] = ["prompt", "messages"].map(|column| row.get(column).filter(|value| !value.is_null()));
        match (prompt, messages) {
            (Some(_), None) => row.text("prompt").map(Self::Text),
            (None, None) => refuse("the row has neither `prompt` nor `messages`", "give it one of them"),
            (Some(_), Some(_)) => refuse("the row has both `prompt` and `messages`", "keep one of them"),
            (None, Some(_)) if raw => {
                refuse("`messages` need the chat template", "leave out --raw, or give the row a `prompt`")
            }
            (None, Some(messages)) => match serde_json::from_value::<Vec<Message>>(messages.clone()) {
                Ok(messages) if messages.is_empty() => refuse("`messages` is empty", SHAPE),
                Ok(messages) => Ok(Self::Conversation(messages)),
                Err(cause) => refuse(&format!("`messages` cannot be read: {cause}"), SHAPE),
            },
        }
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
