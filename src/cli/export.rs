//! `export`.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};

use super::flags::ModelArguments;
use super::terminal::Terminal;
use crate::adapter::{Adapter, value_heads};
use crate::config::Precision;
use crate::export::Exporter;
use crate::pretrained::ModelFiles;
use crate::util::error::{Error, Result};
use crate::util::files::check_output_dir_is_empty;
use crate::util::monitor::Monitor;

#[derive(Args)]
#[command(mut_arg("precision", |arg| arg.help("The number format of a merged model; auto is f32 if there is an adapter")))]
pub struct Export {
    #[command(flatten)]
    pub model: ModelArguments,
    /// What to write
    #[arg(long)]
    pub format: Format,
    /// A new folder for it
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Cut an SVF expert to a LoRA of this rank [default: as high as is exact]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub rank: Option<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// A complete Hugging Face folder
    Merged,
    /// A LoRA that PEFT loads
    Peft,
    /// Trained experts, as the ESFT code loads them
    Esft,
}

pub fn export(arguments: &Export, terminal: &Terminal) -> Result<String> {
    let Export { model, format, out, rank, .. } = arguments;
    check_output_dir_is_empty(out)?;
    let adapter = model.adapter.as_ref().map(Adapter::load).transpose()?;
    let exporter = || {
        terminal.catch_interrupts();
        Exporter::new(ModelFiles::open(&model.model, None, terminal)?, adapter.as_ref(), terminal)
    };
    let (what, cause, error) = match (format, &adapter) {
        (Format::Merged | Format::Esft, _) if rank.is_some() => {
            return Err(Error::input("--rank", "whole tensors have no rank", "leave it out, or use --format peft"));
        }
        (Format::Merged, _) => {
            let (storage, error) = exporter()?.merged(model.precision, out)?;
            (format!("The model in {}", storage.name()), "Rounding", error)
        }
        (Format::Esft, Some(adapter)) => {
            let (storage, error) = exporter()?.esft(adapter, model.precision, out)?;
            (format!("The adapter in {}", storage.name()), "Rounding", error)
        }
        (Format::Peft | Format::Esft, None) => {
            return Err(Error::input("--format", "there is no adapter to write", "give --adapter"));
        }
        (Format::Peft, _) if !matches!(model.precision, Precision::Auto | Precision::F32) => {
            return Err(Error::input("--precision", "a LoRA is written in f32", "leave it out"));
        }
        (Format::Peft, Some(adapter)) => {
            let (rank, error) = exporter()?.peft(adapter, rank.map(usize::from), out)?;
            (format!("The LoRA of rank {rank}"), "The cut in rank", error)
        }
    };
    let usage = adapter.map(|adapter| adapter.manifest.usage).unwrap_or_default();
    if !usage.stop.is_empty() {
        terminal.note(&format!(
            "note: its replies were judged up to the stop strings {:?}; give them to other tools",
            usage.stop
        ));
    }
    if out.join(value_heads::TENSORS_FILE).exists() {
        terminal.note(&format!(
            "note: the value heads are in {}; Temper steers with them, and other tools do not",
            value_heads::TENSORS_FILE
        ));
    }
    let mut output = format!("{what} is in {}.\n", out.display());
    if error > 0.0 {
        output +=
            &format!("{cause} leaves an error of {:.1}% of the adapter's change to the weights.\n", 100.0 * error);
    }
    Ok(output)
}
