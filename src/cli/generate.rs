//! `generate`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use super::flags::{AsTrained, DispatchArguments, Division, ModelArguments, SteeringArguments};
use super::terminal::Terminal;
use super::text::json_lines;
use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, PromptFormat};
use crate::api::{Asked, GenerateOptions, Model, is_raw};
use crate::data::{Conversation, MESSAGE_COLUMNS, Row, Table, read_messages, read_tools};
use crate::generate::Reply;
use crate::pretrained::ModelFiles;
use crate::task::DecodingOverrides;
use crate::task::dispatch::{AdapterRouter, RoutedInputs};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

#[derive(Args)]
pub struct Generate {
    #[command(flatten)]
    pub model: ModelArguments,
    #[command(flatten)]
    pub dispatch: DispatchArguments,
    /// The user's turn
    #[arg(required_unless_present = "input", conflicts_with = "input")]
    pub prompt: Option<String>,
    /// Rows with `prompt`, `messages`, or the column that the adapter was trained on
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Continue the text as it is, without the chat template or anything of the adapter's prompt
    #[arg(long, conflicts_with_all = ["system", "as_trained"])]
    pub raw: bool,
    #[command(flatten)]
    pub prompting: AsTrained,
    /// A system turn for conversations that have none
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// The start of the reply
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prefill: Option<String>,
    /// Allow only these replies; repeat it for each
    #[arg(long, value_name = "LABEL", allow_hyphen_values = true, conflicts_with_all = ["stop", "min_new_tokens", "max_new_tokens"])]
    pub choice: Vec<String>,
    /// End a reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// The most tokens in a reply [default: 256]
    #[arg(long, value_name = "N")]
    pub max_new_tokens: Option<usize>,
    /// Forbid end tokens until a reply has this many
    #[arg(long, value_name = "N")]
    pub min_new_tokens: Option<usize>,
    /// Print one JSON line for each reply
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub steering: SteeringArguments,
    /// Sample only from the likeliest tokens that reach this probability
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// The seed of the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub division: Division,
}

#[derive(Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    reply: Reply,
    #[serde(skip_serializing_if = "Option::is_none")]
    expert: Option<&'a str>,
    /// In a sweep.
    #[serde(skip_serializing_if = "Option::is_none")]
    beta: Option<f32>,
}

pub fn generate(arguments: &Generate, terminal: &Terminal) -> Result<String> {
    let adapter = arguments.model.adapter.as_ref().map(Adapter::load).transpose()?;
    let experts = arguments.dispatch.load(terminal)?;
    let as_trained = arguments.prompting.as_trained && !arguments.raw;
    options(arguments, &usage(arguments, PromptFormat::default()), None).check()?;
    let trained_columns = trained_columns(arguments, adapter.as_ref(), experts.as_ref(), terminal)?;
    let trained_columns = Vec::from_iter(trained_columns.iter().map(String::as_str));
    let wanted = [&["prompt", "messages"], &trained_columns[..]].concat();
    let rows = arguments.input.as_deref().map(|path| Table::read(path, &wanted, terminal)).transpose()?;
    let rows = rows.map(|table| table.rows).unwrap_or_default();
    let inputs = arguments.prompt.iter().map(|text| Ok(Asked::Raw(text.clone())));
    let inputs = inputs.chain(rows.iter().map(|row| read_input(row, arguments, &trained_columns)));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;

    let is_answered = |input: &Asked| matches!(input, Asked::Chat(talk) if talk.messages.last().is_some_and(|last| last.role == "assistant"));
    if let Some(index) = inputs.iter().position(is_answered) {
        terminal.warning(&format!(
            "{}: the conversation ends with a reply, so the model adds another after it",
            rows[index].location
        ));
    }

    let model = Model::load(&arguments.model.model, arguments.model.precision, terminal)?;
    let groups = match &experts {
        Some(experts) => model.sort(experts, &Vec::from_iter(inputs.iter().map(Asked::request)), terminal)?,
        None => vec![RoutedInputs { name: "", adapter: adapter.as_ref(), indices: (0..inputs.len()).collect() }],
    };
    let place = |index: usize| rows.get(index).map_or("PROMPT".into(), |row| row.location.to_string());
    let mut answers = BTreeMap::new();
    for RoutedInputs { name, adapter, indices } in groups {
        let trained = model.usage(adapter).filter(|_| as_trained);
        let usage = usage(arguments, trained.cloned().unwrap_or_default());
        let saved = model.decoding(adapter);
        let stays_raw = arguments.raw || is_raw(&usage, saved);
        let numbered = Vec::from_iter(indices.iter().map(|&index| (index, inputs[index].framed(&usage, stays_raw))));
        let (options, sweep) =
            (options(arguments, &usage, saved.filter(|_| trained.is_some())), arguments.steering.sweep());
        if options.temperature == 0.0 && (arguments.steering.top_k.is_some() || arguments.top_p.is_some()) {
            terminal.warning("--top-k and --top-p change nothing while --temperature is 0");
        }
        for (turn, &DecodingOverrides { beta, .. }) in sweep.iter().enumerate() {
            let options = GenerateOptions { beta, ..options.clone() };
            let replies = model.generate_at(&numbered, &place, adapter, &options, terminal)?;
            let (expert, beta) = (experts.is_some().then_some(name), beta.filter(|_| sweep.len() > 1));
            let keys = indices.iter().map(|&index| (index, turn));
            answers.extend(keys.zip(replies.into_iter().map(|reply| Answer { reply, expert, beta })));
        }
    }
    let answers: Vec<Answer> = answers.into_values().collect();
    let line = |Answer { reply, expert, beta }: &Answer| {
        let tags = expert.map(str::to_owned).into_iter().chain(beta.map(|beta| format!("beta {beta}")));
        format!("{}{}\n", String::from_iter(tags.map(|tag| format!("[{tag}] "))), reply.text)
    };
    Ok(if arguments.json { json_lines(&answers) } else { answers.iter().map(line).collect() })
}

/// `usage` with whatever the flags set.
fn usage(arguments: &Generate, usage: PromptFormat) -> PromptFormat {
    let given = |flags: &[String], otherwise| if flags.is_empty() { otherwise } else { flags.to_vec() };
    PromptFormat {
        system: arguments.system.clone().or(usage.system),
        prefill: arguments.prefill.clone().unwrap_or(usage.prefill),
        labels: given(&arguments.choice, usage.labels),
        stop: given(&arguments.stop, usage.stop),
        max_new_tokens: arguments.max_new_tokens.or(usage.max_new_tokens),
        min_new_tokens: arguments.min_new_tokens.or(usage.min_new_tokens),
        ..usage
    }
}

/// The flags, over `usage` and what was `saved` with any value heads.
fn options(arguments: &Generate, usage: &PromptFormat, saved: Option<&IlqlDecoding>) -> GenerateOptions {
    let SteeringArguments { temperature, top_k, mask, .. } = &arguments.steering;
    let usual = GenerateOptions::of(usage, saved);
    let min_new_tokens = arguments.min_new_tokens.unwrap_or(usual.min_new_tokens);
    GenerateOptions {
        max_new_tokens: arguments.max_new_tokens.unwrap_or(usual.max_new_tokens.max(min_new_tokens)),
        min_new_tokens,
        cuts_choices: arguments.max_new_tokens.is_some() || min_new_tokens > 0 || !arguments.stop.is_empty(),
        temperature: temperature.unwrap_or(usual.temperature),
        top_k: *top_k,
        top_p: arguments.top_p,
        seed: arguments.seed,
        mask: mask.clone(),
        ..usual
    }
}

/// The columns that held the inputs of the adapters in training, or of the one that is merged into the model.
fn trained_columns(
    arguments: &Generate,
    adapter: Option<&Adapter>,
    experts: Option<&AdapterRouter>,
    terminal: &Terminal,
) -> Result<Vec<String>> {
    let adapters =
        adapter.into_iter().chain(experts.iter().flat_map(|experts| &experts.targets).map(|expert| &expert.adapter));
    let mut columns = Vec::from_iter(adapters.filter_map(|adapter| adapter.manifest.usage.input_column.clone()));
    if columns.is_empty() && arguments.input.is_some() {
        columns.extend(ModelFiles::open(&arguments.model.model, None, terminal)?.usage.input_column);
    }
    Ok(columns)
}

fn read_input(row: &Row, arguments: &Generate, trained_columns: &[&str]) -> Result<Asked> {
    let refuse = |problem: &str, remedy| Err(Error::input(&row.location, problem, remedy));
    let has = |column: &&str| row.get(column).is_some_and(|value| !value.is_null());
    // The file that an adapter was trained from may have a `prompt` column that was not its input.
    if let [column] = trained_columns
        && arguments.prompting.as_trained
        && !arguments.raw
        && has(column)
    {
        return row.text(column).map(Asked::Raw);
    }
    match (has(&"prompt"), MESSAGE_COLUMNS.into_iter().find(has)) {
        (true, None) => row.text("prompt").map(Asked::Raw),
        (false, None) => match trained_columns.iter().copied().find(has) {
            Some(column) => row.text(column).map(Asked::Raw),
            None => refuse("the row has neither `prompt` nor `messages`", "give it one of them"),
        },
        (true, Some(_)) => refuse("the row has both `prompt` and `messages`", "keep one of them"),
        (false, Some(_)) if arguments.raw => {
            refuse("`messages` need the chat template", "leave out --raw, or give the row a `prompt`")
        }
        (false, Some(column)) => {
            Ok(Asked::Chat(Conversation { messages: read_messages(row, column)?, tools: read_tools(row)? }))
        }
    }
}
