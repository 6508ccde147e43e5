//! `temper score`.

use std::path::PathBuf;

use clap::Args;

use super::flags::{ModelArgs, ParallelismArgs, precision_for};
use super::terminal::Terminal;
use super::text::json_lines;
use crate::api::{Model, Scored, model_source};
use crate::data::read_rows;
use crate::util::error::Result;

#[derive(Args)]
pub struct ScoreArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Rows with `text`
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// Print one JSON line for each row
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub parallelism: ParallelismArgs,
}

pub fn run(arguments: &ScoreArgs, terminal: &Terminal) -> Result<String> {
    let adapter = arguments.model.load_adapter()?;
    let rows = read_rows(&arguments.input, &["text"], terminal)?;
    let texts = rows.iter().map(|row| row.text("text")).collect::<Result<Vec<_>>>()?;
    let texts: Vec<&str> = texts.iter().map(String::as_str).collect();

    let source = model_source(arguments.model.model.as_deref(), adapter.as_ref())?;
    let model = Model::load(&source, precision_for(arguments.model.precision, &adapter), terminal)?;
    let location_of = |index: usize| rows[index].location.to_string();
    let scored = model.score_with_locations(&texts, &location_of, adapter.as_ref(), terminal)?;
    Ok(if arguments.json { json_lines(&scored) } else { format_table(&scored) })
}

fn format_table(scored: &[Scored]) -> String {
    let mut table = "  row  tokens  log-probability  perplexity\n".to_owned();
    for (index, Scored { token_ids, logprobs }) in scored.iter().enumerate() {
        // The `sum` of no floats is -0.0, which would print with its sign.
        let total = logprobs.iter().fold(0.0, |total, &logprob| total + f64::from(logprob));
        let perplexity =
            if logprobs.is_empty() { "-".into() } else { format!("{:.2}", (-total / logprobs.len() as f64).exp()) };
        table += &format!("{:>5} {:>7} {total:>16.3} {perplexity:>11}\n", index + 1, token_ids.len());
    }
    table
}
