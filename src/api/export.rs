//! Writing a model or an adapter in the formats that other tools load.

use std::path::Path;

use crate::adapter::{Adapter, value_heads};
use crate::backend::WeightDtype;
use crate::config::Precision;
use crate::export::{Exporter, WrittenLora, WrittenWeights};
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
}

/// The options of [`export()`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The number format of the tensors. [`Precision::Auto`], the default, is f32 if there is an adapter, since much of
    /// a small change is finer than bf16 can hold. Without one it is the checkpoint's own. A LoRA is always written in
    /// f32.
    pub precision: Precision,
    /// For [`ExportFormat::Peft`], the rank to which an SVF adapter is truncated. `None` is as high as is exact.
    pub rank: Option<usize>,
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self { precision: Precision::Auto, rank: None }
    }
}

/// What [`export()`] has written.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ExportSummary {
    /// The number format of the tensors. It is never [`Precision::Auto`].
    pub precision: Precision,
    /// The rank of the LoRA, for [`ExportFormat::Peft`].
    pub rank: Option<usize>,
    /// The norm of the error from rounding or from truncating the rank, as a share of the norm of the adapter's whole
    /// change to the weights. It is 0 for an exact export.
    pub relative_error: f64,
}

/// Writes `model` with `adapter` to `out`, a new or empty folder, for `transformers`, PEFT or the ESFT code to load.
///
/// `model` is a source as [`Model::load`](crate::Model::load) takes it. The model is never in memory whole, and no file
/// appears in `out` before all are complete.
///
/// ```no_run
/// use temper::{Adapter, ExportFormat, ExportOptions};
///
/// let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// let adapter = Adapter::load("runs/support")?;
/// temper::export(model, Some(&adapter), ExportFormat::Merged, "tuned", &ExportOptions::default(), &())?;
///
/// let mut options = ExportOptions::default();
/// options.rank = Some(16);
/// let summary = temper::export(model, Some(&adapter), ExportFormat::Peft, "lora", &options, &())?;
/// println!("rank 16 leaves an error of {:.1}%", 100.0 * summary.relative_error);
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
        adapter.refuse_classification_head(
            "written in this format",
            "use --format merged, or train with generated labels",
        )?;
    }
    let open_exporter = || Exporter::new(ModelFiles::open(model, None, monitor)?, adapter, monitor);
    let summary = match (format, adapter) {
        (ExportFormat::Merged, _) => {
            let WrittenWeights { dtype, relative_error } = open_exporter()?.merged(options.precision, out)?;
            ExportSummary { precision: precision_of(dtype), rank: None, relative_error }
        }
        (ExportFormat::Esft, Some(adapter)) => {
            let WrittenWeights { dtype, relative_error } = open_exporter()?.esft(adapter, options.precision, out)?;
            ExportSummary { precision: precision_of(dtype), rank: None, relative_error }
        }
        (ExportFormat::Peft, Some(adapter)) => {
            let WrittenLora { rank, relative_error } = open_exporter()?.peft(adapter, options.rank, out)?;
            ExportSummary { precision: Precision::F32, rank: Some(rank), relative_error }
        }
        (ExportFormat::Peft | ExportFormat::Esft, None) => {
            return Err(Error::input("--format", "there is no adapter to write", "give --adapter"));
        }
    };
    note_what_other_tools_miss(adapter, out, monitor);
    Ok(summary)
}

fn check_options(format: ExportFormat, options: &ExportOptions) -> Result<()> {
    let is_lora = format == ExportFormat::Peft;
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

fn precision_of(dtype: WeightDtype) -> Precision {
    match dtype {
        WeightDtype::F32 => Precision::F32,
        WeightDtype::Bf16 => Precision::Bf16,
        WeightDtype::Int8 => Precision::Int8,
    }
}

fn note_what_other_tools_miss(adapter: Option<&Adapter>, out: &Path, monitor: &dyn Monitor) {
    if let Some(adapter) = adapter
        && !adapter.manifest.prompt_format.stop.is_empty()
    {
        let stop = &adapter.manifest.prompt_format.stop;
        monitor
            .note(&format!("note: its replies were judged up to the stop strings {stop:?}; give them to other tools"));
    }
    if adapter.is_some_and(|adapter| adapter.classification_head.is_some()) {
        monitor.note("note: it is a classifier; load it with `pipeline(\"text-classification\", model=FOLDER, trust_remote_code=True)`");
    }
    let heads_file = value_heads::TENSORS_FILE;
    if out.join(heads_file).exists() {
        monitor.note(&format!(
            "note: the value heads are in {heads_file}; Temper steers with them, and other tools do not"
        ));
    }
}
