//! `score`.

use std::path::PathBuf;

use clap::Args;

use super::flags::{Division, ModelArguments};
use super::terminal::Terminal;
use super::text::json_lines;
use crate::adapter::Adapter;
use crate::api::{Model, Scored};
use crate::data::Table;
use crate::util::error::Result;

#[derive(Args)]
pub struct Score {
    #[command(flatten)]
    pub model: ModelArguments,
    /// Rows with `text`
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// Print one JSON line for each row
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub division: Division,
}

pub fn score(arguments: &Score, terminal: &Terminal) -> Result<String> {
    let adapter = arguments.model.adapter.as_ref().map(Adapter::load).transpose()?;
    let rows = Table::read(&arguments.input, &["text"], terminal)?.rows;
    let texts = rows.iter().map(|row| row.text("text")).collect::<Result<Vec<_>>>()?;
    let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
    let model = Model::load(&arguments.model.model, arguments.model.precision, terminal)?;
    let scored = model.score_at(&texts, &|index| rows[index].location.to_string(), adapter.as_ref(), terminal)?;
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
