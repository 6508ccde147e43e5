//! Writing a model or an adapter in the formats that other tools load.

use std::path::Path;

use serde::Serialize;

use super::export_score::{ExportScore, FinishedRun};
use super::model_card::{CardFormat, ModelCard, folder_name};
use crate::adapter::{Adapter, value_heads};
use crate::backend::WeightDtype;
use crate::config::Precision;
use crate::export::{Exporter, GGUF_FILE, Quantization, WrittenLora, WrittenWeights};
use crate::pretrained::ModelFiles;
use crate::util::error::{Error, Result};
use crate::util::files::check_output_dir_is_empty;
use crate::util::monitor::Monitor;

/// What [`export()`] writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// A complete Hugging Face folder, with the adapter merged into the weights.
    #[doc(alias = "merge_and_unload")]
    Merged,
    /// A LoRA that PEFT loads. An SVF adapter is converted to one.
    Peft,
    /// The trained experts of a mixture-of-experts model, as the ESFT code loads them.
    Esft,
    /// One file for llama.cpp with the adapter merged into the weights, and a `Modelfile` for Ollama.
    Gguf,
}

/// The options of [`export()`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The number format of the tensors. [`Precision::Auto`], the default, is f32 if there is an adapter, since much of
    /// a small change is finer than bf16 can hold. Without one it is the checkpoint's own. A LoRA is always written in
    /// f32, and a GGUF file as `quantize` says.
    pub precision: Precision,
    /// For [`ExportFormat::Peft`], the rank to which an SVF adapter is truncated. `None` is as high as is exact.
    pub rank: Option<usize>,
    /// For [`ExportFormat::Gguf`], the number format of the matrices. `None` is f16.
    pub quantize: Option<Quantization>,
    /// For [`ExportFormat::Gguf`], whether the file's weights are scored on the rows that the adapter's run was judged
    /// on. `None` scores them unless they are in f32, or the run's grader would run a command or code.
    pub score: Option<bool>,
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self { precision: Precision::Auto, rank: None, quantize: None, score: None }
    }
}

/// What [`export()`] has written.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ExportSummary {
    /// The number format of the tensors, or for GGUF of those that are not quantised. It is never [`Precision::Auto`].
    pub precision: Precision,
    /// The number format of the matrices, for [`ExportFormat::Gguf`].
    pub quantization: Option<Quantization>,
    /// The rank of the LoRA, for [`ExportFormat::Peft`].
    pub rank: Option<usize>,
    /// The norm of the error from rounding or from truncating the rank, as a share of the norm of the adapter's whole
    /// change to the weights. It is 0 for an exact export.
    pub relative_error: f64,
    /// How the weights of a GGUF file score, if that was measured.
    pub score: Option<ExportScore>,
}

/// Writes `model` with `adapter` to `out`, a new or empty folder, for `transformers`, PEFT, llama.cpp, Ollama or the
/// ESFT code to load. A model card goes with it.
///
/// `model` is a source as [`Model::load`](crate::Model::load) takes it. Unless it is scored, it is never in memory
/// whole. No file appears in `out` before all are complete. An adapter that was trained on int8 or int4 is merged into
/// the weights as that precision rounds them, so that the export is the model which its run measured.
///
/// ```no_run
/// use temper::{Adapter, ExportFormat, ExportOptions, Quantization};
///
/// let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// let adapter = Adapter::load("runs/support")?;
/// temper::export(model, Some(&adapter), ExportFormat::Merged, "tuned", &ExportOptions::default(), &())?;
///
/// let mut options = ExportOptions::default();
/// options.rank = Some(16);
/// let summary = temper::export(model, Some(&adapter), ExportFormat::Peft, "lora", &options, &())?;
/// println!("rank 16 leaves an error of {:.1}%", 100.0 * summary.relative_error);
///
/// let mut options = ExportOptions::default();
/// options.quantize = Some(Quantization::Q8_0);
/// let summary = temper::export(model, Some(&adapter), ExportFormat::Gguf, "gguf", &options, &())?;
/// if let Some(score) = summary.score {
///     println!("{:.3} in the run, and {:.3} in q8_0", score.run, score.export);
/// }
/// # Ok::<(), temper::Error>(())
/// ```
#[doc(alias = "save_pretrained")]
pub fn export(
    model: &str,
    adapter: Option<&Adapter>,
    format: ExportFormat,
    out: impl AsRef<Path>,
    options: &ExportOptions,
    monitor: &dyn Monitor,
) -> Result<ExportSummary> {
    export_to(model, adapter, format, out.as_ref(), options, monitor)
}

fn export_to(
    model: &str,
    adapter: Option<&Adapter>,
    format: ExportFormat,
    out: &Path,
    options: &ExportOptions,
    monitor: &dyn Monitor,
) -> Result<ExportSummary> {
    check_output_dir_is_empty(out)?;
    check_options(format, options)?;
    if let Some(adapter) = adapter
        && format != ExportFormat::Merged
    {
        let help = "use --format merged, or train a model that writes its labels, with `temper init --generate-labels`";
        adapter.refuse_classification_head("written in this format", help)?;
    }
    if adapter.is_none() && matches!(format, ExportFormat::Peft | ExportFormat::Esft) {
        return Err(Error::input("--format", "there is no adapter to write", "give --adapter"));
    }
    let run = adapter.map(FinishedRun::of).transpose()?.flatten();
    if options.score == Some(true) && run.is_none() {
        let help = "give a finished run's folder as the adapter, or leave it out";
        return Err(Error::input("--score", "there is no run whose rows could be scored", help));
    }

    let exporter = Exporter::new(ModelFiles::open(model, None, monitor)?, adapter, monitor)?;
    let name = folder_name(out);
    let summary = exporter.write_folder(out, |folder| {
        let mut summary = ExportSummary {
            precision: Precision::F32,
            quantization: None,
            rank: None,
            relative_error: 0.0,
            score: None,
        };
        let mut set_weights = |WrittenWeights { dtype, relative_error }| {
            summary.precision = Precision::of(dtype);
            summary.relative_error = relative_error;
        };
        let card_format = match (format, adapter) {
            (ExportFormat::Peft, Some(adapter)) => {
                let WrittenLora { rank, relative_error } = exporter.peft(adapter, options.rank, folder)?;
                summary.rank = Some(rank);
                summary.relative_error = relative_error;
                CardFormat::Peft { rank }
            }
            (ExportFormat::Esft, Some(adapter)) => {
                set_weights(exporter.esft(adapter, options.precision, folder)?);
                CardFormat::Esft
            }
            (ExportFormat::Gguf, _) => {
                let quantization = options.quantize.unwrap_or(Quantization::F16);
                let plan = exporter.plan_gguf(&name, quantization)?;
                summary.quantization = Some(quantization);
                summary.relative_error = exporter.write_gguf(&plan, folder)?;
                if let Some(run) = &run
                    && options.score.unwrap_or(quantization != Quantization::F32)
                {
                    let weights = plan.read_weights(&folder.join(GGUF_FILE));
                    summary.score = run.score_export(model, weights, options.score == Some(true), monitor)?;
                }
                CardFormat::Gguf(quantization)
            }
            _ => {
                set_weights(exporter.merged(options.precision, folder)?);
                CardFormat::Merged
            }
        };
        let card = ModelCard {
            name: &name,
            format: card_format,
            base_model: model,
            adapter,
            prompt_format: exporter.prompt_format(),
            run: run.as_ref(),
            relative_error: summary.relative_error,
            score: summary.score.as_ref(),
        };
        card.save(folder)?;
        Ok(summary)
    })?;
    note_what_other_tools_miss(adapter, format, exporter.has_value_heads(), monitor);
    Ok(summary)
}

fn check_options(format: ExportFormat, options: &ExportOptions) -> Result<()> {
    let is_lora = format == ExportFormat::Peft;
    let is_gguf = format == ExportFormat::Gguf;
    if !is_gguf && (options.quantize.is_some() || options.score == Some(true)) {
        let flag = if options.quantize.is_some() { "--quantize" } else { "--score" };
        return Err(Error::input(flag, "it is only for GGUF", "leave it out, or use --format gguf"));
    }
    if is_gguf && options.precision != Precision::Auto {
        return Err(Error::input("--precision", "a GGUF file has number formats of its own", "use --quantize"));
    }
    if !is_lora && options.rank.is_some() {
        return Err(Error::input("--rank", "whole tensors have no rank", "leave it out, or use --format peft"));
    }
    if options.rank == Some(0) {
        return Err(Error::input("--rank", "the value is out of range", "make it at least 1"));
    }
    if is_lora && !matches!(options.precision, Precision::Auto | Precision::F32) {
        return Err(Error::input("--precision", "a LoRA is written in f32", "leave it out"));
    }
    Ok(())
}

fn note_what_other_tools_miss(
    adapter: Option<&Adapter>,
    format: ExportFormat,
    has_value_heads: bool,
    monitor: &dyn Monitor,
) {
    if let Some(adapter) = adapter
        && !adapter.manifest.prompt_format.stop.is_empty()
    {
        let stop = &adapter.manifest.prompt_format.stop;
        let tools = if format == ExportFormat::Gguf { "llama.cpp; the Modelfile has them" } else { "other tools" };
        monitor.note(&format!("note: its replies were judged up to the stop strings {stop:?}; give them to {tools}"));
    }
    if format == ExportFormat::Peft && adapter.and_then(Adapter::quantization) == Some(WeightDtype::Int4) {
        monitor.warning(
            "the adapter was trained on int4 weights, and PEFT will put it on the original ones, where it answers differently; --format merged exports what the run measured",
        );
    }
    if adapter.is_some_and(|adapter| adapter.classification_head.is_some()) {
        monitor.note("note: it is a classifier; load it with `pipeline(\"text-classification\", model=FOLDER, trust_remote_code=True)`");
    }
    let heads_file = value_heads::TENSORS_FILE;
    if has_value_heads && format == ExportFormat::Gguf {
        monitor.warning("GGUF has no place for ILQL's value heads, so the export answers without their steering");
    } else if has_value_heads {
        monitor.note(&format!(
            "note: the value heads are in {heads_file}; Temper steers with them, and other tools do not"
        ));
    }
}
