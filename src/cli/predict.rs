//! `temper predict`.

use std::path::PathBuf;

use clap::Args;

use super::flags::precision_parser;
use super::terminal::Terminal;
use super::text::{json_lines, printable};
use crate::api::{PredictFileOptions, Prediction, Predictor, PredictorOptions};
use crate::config::Precision;
use crate::util::error::Result;

#[derive(Args)]
pub struct PredictArgs {
    /// A run folder or an adapter folder
    run: PathBuf,
    /// Rows with the columns that the run was trained on: a file, a folder or a glob
    input: PathBuf,
    /// Write the rows with their answers to this new .csv, .tsv, .jsonl, .json, .xlsx or .parquet file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The column of the inputs [default: those that the run was trained on]
    #[arg(long, value_name = "COLUMN")]
    column: Option<String>,
    /// Give no answer to a row that has no usable input, and go on
    #[arg(long)]
    skip_bad_rows: bool,
    /// A Hugging Face name or a folder [default: the run's own]
    #[arg(long)]
    model: Option<String>,
    /// The weights' number format [default: as in training]
    #[arg(long, value_name = "P", value_parser = precision_parser())]
    precision: Option<Precision>,
    /// Print one JSON line for each row
    #[arg(long)]
    json: bool,
}

/// Prints each answer with `print` as soon as it is known.
pub fn run(arguments: &PredictArgs, terminal: &Terminal, print: fn(&str) -> Result<()>) -> Result<String> {
    let PredictArgs { run, input, out, column, skip_bad_rows, model, precision, json } = arguments;
    let predictor = Predictor::load(run, &PredictorOptions { model: model.clone(), precision: *precision }, terminal)?;
    let options = PredictFileOptions { out: out.clone(), column: column.clone(), skip_bad_rows: *skip_bad_rows };
    terminal.catch_interrupts();
    let mut print_answer = |_: &_, answer: Option<&Prediction>| match answer {
        Some(answer) if *json => print(&json_lines(&[answer])),
        None if *json => print("{}\n"),
        _ if out.is_some() => Ok(()),
        Some(answer) => print(&format!("{}\n", one_line(answer))),
        None => print("\n"),
    };
    let num_rows = predictor.predict_file(input, &options, &mut print_answer, terminal)?;
    Ok(match out {
        Some(out) if !json => printable(&format!("The {num_rows} rows with their answers are in {}.\n", out.display())),
        _ => String::new(),
    })
}

fn one_line(answer: &Prediction) -> String {
    let text = match answer {
        Prediction::Choice { label, probability, .. } => format!("{probability:.3}  {label}"),
        Prediction::MultiLabel { labels, .. } => labels.join(", "),
        Prediction::Json { value } => value.to_string(),
        Prediction::Text { text } => text.clone(),
    };
    printable(&text).replace('\n', "\\n")
}
