//! `temper export`.

use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};

use super::flags::{ModelArgs, one_of, precision_name};
use super::terminal::Terminal;
use super::text::{format_difference, json_lines, shell_words};
use crate::api::{self, ExportFormat, ExportOptions, ExportScore};
use crate::export::Quantization;
use crate::util::error::Result;

const QUANTIZATIONS: &[(&str, Quantization)] = &[
    ("f32", Quantization::F32),
    ("f16", Quantization::F16),
    ("bf16", Quantization::Bf16),
    ("q8_0", Quantization::Q8_0),
    ("q4_0", Quantization::Q4_0),
];

#[derive(Args)]
#[command(mut_arg("precision", |arg| arg.help("The number format of a merged model; auto, the default, is f32 if there is an adapter")))]
pub struct ExportArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// What to write
    #[arg(long, value_parser = format_parser())]
    pub format: ExportFormat,
    /// A new folder for it
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Cut an SVF expert to a LoRA of this rank [default: as high as is exact]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub rank: Option<u16>,
    /// The number format of a GGUF file's matrices [default: f16]
    #[arg(long, value_name = "TYPE", value_parser = one_of(QUANTIZATIONS))]
    pub quantize: Option<Quantization>,
    /// Score a GGUF file on the run's test rows [default: unless it is f32, or the grader runs a command or code]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub score: Option<bool>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

fn format_parser() -> impl TypedValueParser<Value = ExportFormat> {
    let values = [
        PossibleValue::new("merged").help("A complete Hugging Face folder"),
        PossibleValue::new("gguf").help("One file for llama.cpp, and a Modelfile for Ollama"),
        PossibleValue::new("peft").help("A LoRA that PEFT loads"),
        PossibleValue::new("esft").help("Trained experts, as the ESFT code loads them"),
    ];
    PossibleValuesParser::new(values).try_map(|name| match name.as_str() {
        "merged" => Ok(ExportFormat::Merged),
        "gguf" => Ok(ExportFormat::Gguf),
        "peft" => Ok(ExportFormat::Peft),
        "esft" => Ok(ExportFormat::Esft),
        _ => Err("unknown value"),
    })
}

pub fn run(arguments: &ExportArgs, terminal: &Terminal) -> Result<String> {
    let ExportArgs { model, format, out, rank, quantize, score, json } = arguments;
    let adapter = model.load_adapter()?;
    let options = ExportOptions {
        precision: model.precision.unwrap_or_default(),
        rank: rank.map(usize::from),
        quantize: *quantize,
        score: *score,
    };
    terminal.catch_interrupts();
    let source = api::model_source(model.model.as_deref(), adapter.as_ref())?;
    let summary = api::export(&source, adapter.as_ref(), *format, out, &options, terminal)?;

    if *json {
        return Ok(json_lines(&[summary]));
    }

    let number_format = summary.quantization.map_or(precision_name(summary.precision), Quantization::name);
    let written = match summary.rank {
        Some(rank) => format!("The LoRA of rank {rank}"),
        None if *format == ExportFormat::Esft => format!("The adapter in {number_format}"),
        None => format!("The model in {number_format}"),
    };
    let mut output = format!("{written} is in {}.\n", out.display());
    if let Some(score) = &summary.score {
        output += &format_score(score, number_format);
    } else if summary.relative_error > 0.0 {
        let cause = if summary.rank.is_some() { "The cut in rank" } else { "Rounding" };
        let percent = 100.0 * summary.relative_error;
        output += &format!("{cause} leaves an error of {percent:.1}% of the adapter's change to the weights.\n");
    }
    if *format == ExportFormat::Gguf {
        let modelfile = out.join("Modelfile");
        let command = shell_words(&["ollama", "create", "my-model", "-f", &modelfile.to_string_lossy()]);
        output += &format!("\nGive it to Ollama:\n\n  {command}\n");
    }
    Ok(output)
}

fn format_score(score: &ExportScore, number_format: &str) -> String {
    let ExportScore { metric, split, n, run, export, difference, agreement } = score;
    let mut text = format!("The {metric} on {n} {split} rows:\n  run     {run:.3}\n  {number_format:<7} {export:.3}\n");
    text += &format!("  {}\n", format_difference(difference));
    if let Some(agreement) = agreement {
        text += &format!("Decoded freely, it gives the run's reply on {:.1}% of the rows.\n", 100.0 * agreement);
    }
    text
}
