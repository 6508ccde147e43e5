//! `temper export`.

use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};

use super::flags::{ModelArgs, precision_name};
use super::terminal::Terminal;
use crate::api::{self, ExportFormat, ExportOptions};
use crate::util::error::Result;

#[derive(Args)]
#[command(mut_arg("precision", |arg| arg.help("The number format of a merged model; auto is f32 if there is an adapter")))]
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
}

fn format_parser() -> impl TypedValueParser<Value = ExportFormat> {
    let values = [
        PossibleValue::new("merged").help("A complete Hugging Face folder"),
        PossibleValue::new("peft").help("A LoRA that PEFT loads"),
        PossibleValue::new("esft").help("Trained experts, as the ESFT code loads them"),
    ];
    PossibleValuesParser::new(values).try_map(|name| match name.as_str() {
        "merged" => Ok(ExportFormat::Merged),
        "peft" => Ok(ExportFormat::Peft),
        "esft" => Ok(ExportFormat::Esft),
        _ => Err("unknown value"),
    })
}

pub fn run(arguments: &ExportArgs, terminal: &Terminal) -> Result<String> {
    let ExportArgs { model, format, out, rank } = arguments;
    let adapter = model.load_adapter()?;
    let options = ExportOptions { precision: model.precision, rank: rank.map(usize::from) };
    terminal.catch_interrupts();
    let source = api::model_source(model.model.as_deref(), adapter.as_ref())?;
    let summary = api::export(&source, adapter.as_ref(), *format, out, &options, terminal)?;

    let written = match summary.rank {
        Some(rank) => format!("The LoRA of rank {rank}"),
        None if *format == ExportFormat::Merged => format!("The model in {}", precision_name(summary.precision)),
        None => format!("The adapter in {}", precision_name(summary.precision)),
    };
    let mut output = format!("{written} is in {}.\n", out.display());
    if summary.relative_error > 0.0 {
        let cause = if summary.rank.is_some() { "The cut in rank" } else { "Rounding" };
        let percent = 100.0 * summary.relative_error;
        output += &format!("{cause} leaves an error of {percent:.1}% of the adapter's change to the weights.\n");
    }
    Ok(output)
}
