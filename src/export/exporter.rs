//! What all export formats share: the checked model and adapter, and an output folder that appears whole or not at all.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use crate::adapter::{Adapter, BaseModel, BaseWeights, ExportRecord, PromptFormat, TargetModule};
use crate::backend::WeightDtype;
use crate::checkpoint::TensorDigest;
use crate::config::Precision;
use crate::pretrained::{ModelFiles, VALUE_HEADS_UNUSED};
use crate::util::error::{Error, Result};
use crate::util::files::{REDOWNLOAD_HELP, check_output_dir_is_empty, parent_dir, read_json, write_atomically};
use crate::util::monitor::Monitor;

pub(super) const USE_MERGED_HELP: &str = "use --format merged, and serve that with `transformers` or `temper serve`";

/// The content of a JSON file such as `config.json`.
pub type JsonObject = Map<String, Value>;

/// A model's files, and an adapter that has been checked against them.
pub struct Exporter<'a> {
    pub(super) files: ModelFiles,
    pub(super) base_model: BaseModel,
    pub(super) base_weights: BaseWeights,
    /// The dtype that holds the checkpoint's values without rounding.
    checkpoint_dtype: WeightDtype,
    pub(super) adapter: Option<&'a Adapter>,
    /// The matrices that an SVF or LoRA adapter adds to.
    pub(super) adapted_modules: Vec<TargetModule>,
    /// The dtype that each matrix had under an adapter which was trained on int8 or int4, by the matrix's name.
    pub(super) quantized_matrices: HashMap<String, WeightDtype>,
    pub(super) monitor: &'a dyn Monitor,
}

impl<'a> Exporter<'a> {
    /// Reads the model's tensors once, for its fingerprint, and checks that `adapter` and any value heads are for it.
    pub fn new(mut files: ModelFiles, adapter: Option<&'a Adapter>, monitor: &'a dyn Monitor) -> Result<Self> {
        if let Some(adapter) = adapter {
            adapter.require_built_in()?;
        }
        let (weights, checkpoint_dtype) = files.open_weights(Precision::Auto, monitor)?;
        let params = files.config.param_specs();
        let mut digests = HashMap::new();
        for param in &params {
            digests.insert(param.name.clone(), TensorDigest::from_matrix(&weights.read(&param.name, &param.shape)?));
        }
        let base_model = files.identity(&digests);
        let base_weights = BaseWeights::new(weights, digests);

        let mut adapted_modules = Vec::new();
        if let Some(adapter) = adapter {
            let modules: Vec<TargetModule> = files.config.target_modules().collect();
            files.config.check_esft_adapter(adapter)?;
            adapter.check_compatible(&base_model, &modules, &params)?;
            files.config.check_embedding_copies(adapter, &base_weights)?;
            adapted_modules.extend(modules.into_iter().filter(|module| adapter.adapts(module)));
        }
        if let Some(value_heads) = files.value_heads_for(adapter) {
            value_heads.check_compatible(files.config.hidden_size, files.config.vocab_size)?;
        } else if files.value_heads.is_some() {
            monitor.warning(VALUE_HEADS_UNUSED);
        }
        let quantization = adapter.and_then(Adapter::quantization);
        let quantized_matrices = quantization.map(|dtype| files.config.matrix_dtypes(dtype)).unwrap_or_default();
        Ok(Self {
            files,
            base_model,
            base_weights,
            checkpoint_dtype,
            adapter,
            adapted_modules,
            quantized_matrices,
            monitor,
        })
    }

    /// Returns the dtype of the exported weights.
    ///
    /// Unless bf16 is asked for, an adapted model is written in f32: much of a small change is finer than bf16 can
    /// hold.
    pub(super) fn output_dtype(&self, precision: Precision) -> Result<WeightDtype> {
        match precision {
            Precision::Auto if self.adapter.is_none() => Ok(self.checkpoint_dtype),
            Precision::Auto | Precision::F32 => Ok(WeightDtype::F32),
            Precision::Bf16 => Ok(WeightDtype::Bf16),
            Precision::Int8 | Precision::Int4 => {
                Err(Error::input("--precision", "a Hugging Face folder holds floats", "use f32 or bf16"))
            }
        }
    }

    /// Returns how the export is to be prompted: as the adapter was trained, or else as the model's own record says.
    pub fn prompt_format(&self) -> &PromptFormat {
        self.adapter
            .and_then(|adapter| adapter.manifest.prompt_format.if_recorded())
            .unwrap_or(&self.files.prompt_format)
    }

    /// Returns the part of `temper.json` that every format has.
    pub(super) fn common_record(&self) -> ExportRecord {
        let description = self.adapter.and_then(|adapter| adapter.manifest.description.clone());
        ExportRecord { prompt_format: self.prompt_format().clone(), description, ..ExportRecord::default() }
    }

    /// Writes the `temper.json` of an adapter that is exported without its model.
    pub(super) fn write_adapter_record(&self, adapter: &Adapter, folder: &Path) -> Result<()> {
        let record = ExportRecord {
            base_model: Some(self.base_model.clone()),
            chat_template: adapter.manifest.chat_template.clone(),
            ..self.common_record()
        };
        record.save(folder)
    }

    /// Reads the model's JSON file called `name`. Returns an empty object if the model has none.
    pub(super) fn read_model_json(&self, name: &str) -> Result<JsonObject> {
        match self.files.source.optional_file(name, self.monitor)? {
            Some(path) => read_json(&path, REDOWNLOAD_HELP),
            None => Ok(JsonObject::new()),
        }
    }

    /// Copies the model's file called `name` to `folder`, if the model has one.
    pub(super) fn copy_model_file(&self, name: &str, folder: &Path) -> Result<()> {
        let Some(path) = self.files.source.optional_file(name, self.monitor)? else { return Ok(()) };
        let content = fs::read(&path).map_err(|error| Error::reading(&path, &error))?;
        write_atomically(&folder.join(name), &content)
    }

    pub(super) fn copy_license(&self, folder: &Path) -> Result<()> {
        self.copy_model_file("LICENSE", folder)
    }

    pub fn has_value_heads(&self) -> bool {
        self.files.value_heads_for(self.adapter).is_some()
    }

    pub(super) fn write_value_heads(&self, folder: &Path) -> Result<()> {
        self.files.value_heads_for(self.adapter).map_or(Ok(()), |value_heads| value_heads.export(folder))
    }

    /// Has `write_files` fill a temporary folder, and then moves the files to `out`. So no file appears in `out` before
    /// all are complete.
    pub fn write_folder<T>(&self, out: &Path, write_files: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let write_error = |error| Error::writing(out, &error);
        check_output_dir_is_empty(out)?;
        // A folder that exists may be a mount point or the working directory, so it is filled and not replaced.
        let parent = if out.is_dir() { out } else { parent_dir(out) };
        fs::create_dir_all(parent).map_err(write_error)?;
        let temporary = tempfile::tempdir_in(parent).map_err(write_error)?;
        let staging = temporary.path().join("export");
        fs::create_dir(&staging).map_err(write_error)?;

        let result = write_files(&staging)?;
        if out.exists() {
            for entry in staging.read_dir().map_err(write_error)? {
                let entry = entry.map_err(write_error)?;
                fs::rename(entry.path(), out.join(entry.file_name())).map_err(write_error)?;
            }
        } else {
            fs::rename(&staging, out).map_err(write_error)?;
        }
        Ok(result)
    }
}
