//! Exports a whole Hugging Face model folder, with the adapter merged into its weights.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Value, json};

use super::exporter::{Exporter, JsonObject};
use super::tensors::ExportedTensor;
use super::written::WrittenWeights;
use crate::adapter::{ExportRecord, ParamSpec};
use crate::backend::WeightDtype;
use crate::checkpoint::{PYTORCH_METADATA, SAFETENSORS_FILE, SafetensorsWriter, Weights, text_tower_name};
use crate::config::Precision;
use crate::util::error::Result;
use crate::util::files::write_json;

const MODEL_CONFIG: &str = "config.json";
/// The files that tell `transformers` how to prepare a multimodal model's images.
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

/// A tensor of the checkpoint, or a part of one.
enum TensorPart<'a> {
    /// One of the decoder's parameters. A tensor of stacked experts has several.
    Param {
        param: &'a ParamSpec,
        /// Whether the checkpoint holds it as `[in_features, out_features]`.
        is_transposed: bool,
    },
    /// The tensor of this name, which is no part of the text model and is copied.
    OtherTower(&'a str),
}

impl Exporter<'_> {
    /// Writes the model to `folder`.
    pub fn merged(&self, precision: Precision, folder: &Path) -> Result<WrittenWeights> {
        let dtype = self.output_dtype(precision)?;
        self.write_model_config(dtype, folder)?;
        self.write_tokenizer_files(folder)?;
        self.write_merge_record(folder)?;
        self.write_value_heads(folder)?;
        let relative_error = self.write_merged_weights(dtype, folder)?;
        Ok(WrittenWeights { dtype, relative_error })
    }

    /// Writes `config.json` for weights in `dtype`, and copies the licence and any code that the config names.
    fn write_model_config(&self, dtype: WeightDtype, folder: &Path) -> Result<()> {
        let mut config = self.read_model_json(MODEL_CONFIG)?;
        for file in remote_code_files(&config) {
            self.copy_model_file(&file, folder)?;
        }
        self.copy_license(folder)?;
        let dtype_name = if dtype == WeightDtype::F32 { "float32" } else { "bfloat16" };
        let changes = [
            ("dtype".to_owned(), json!(dtype_name)),
            ("torch_dtype".to_owned(), json!(dtype_name)),
            ("tie_word_embeddings".to_owned(), json!(self.files.config.tie_word_embeddings)),
        ];
        if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
            text_config.extend(changes.clone());
            for file in PROCESSOR_FILES {
                self.copy_model_file(file, folder)?;
            }
        }
        config.extend(changes);
        if let Some(head) = self.adapter.and_then(|adapter| adapter.classification_head.as_deref()) {
            self.write_classifier(head, &mut config, folder)?;
        }
        write_json(&folder.join(MODEL_CONFIG), &config)
    }

    /// Records which adapters are in the weights, if any, so that none of them is applied a second time.
    fn write_merge_record(&self, folder: &Path) -> Result<()> {
        let mut merged_adapters = self.files.merged_adapters.clone();
        if let Some(adapter) = self.adapter {
            merged_adapters.push(adapter.digest());
        }
        if merged_adapters.is_empty() {
            return Ok(());
        }
        let has_classification_head = self.adapter.is_some_and(|adapter| adapter.classification_head.is_some());
        ExportRecord { merged_adapters, has_classification_head, ..self.common_record() }.save(folder)
    }

    /// Writes the tensors in the checkpoint's own layout, and returns their relative error.
    fn write_merged_weights(&self, dtype: WeightDtype, folder: &Path) -> Result<f64> {
        let tensors = self.files.config.checkpoint_tensors();
        // A multimodal checkpoint has longer names for its text model, and other towers that stay as they are.
        let mut stored = Weights::new(folder, Default::default());
        if self.files.config.multimodal.is_some() {
            stored = Weights::open(&self.files.source, self.monitor)?;
        }
        let stored_names: HashMap<String, &str> =
            stored.names().filter_map(|name| Some((text_tower_name(name)?, name))).collect();

        let mut shapes = Vec::new();
        let mut parts = Vec::new();
        for tensor in &tensors {
            shapes.push((stored_names.get(&tensor.name).copied().unwrap_or(&tensor.name), tensor.shape.clone()));
            parts.extend(
                tensor.params.iter().map(|param| TensorPart::Param { param, is_transposed: tensor.is_transposed }),
            );
        }
        for name in stored.names().filter(|name| text_tower_name(name).is_none()) {
            shapes.push((name, stored.shape(name).to_vec()));
            parts.push(TensorPart::OtherTower(name));
        }

        let writer = SafetensorsWriter::new(&folder.join(SAFETENSORS_FILE), PYTORCH_METADATA, dtype, shapes)?;
        self.write_tensors(writer, &parts, |part| match *part {
            TensorPart::Param { param, is_transposed } => {
                let mut merged = self.merged_tensor(param, dtype)?;
                if is_transposed {
                    merged.values = merged.values.transposed();
                }
                Ok(merged)
            }
            TensorPart::OtherTower(name) => {
                Ok(ExportedTensor::unmeasured(stored.read(name, stored.shape(name))?.cast(dtype)))
            }
        })
    }
}

/// Returns the Python files beside a config that its `auto_map` names classes in. They are copied, and never run.
fn remote_code_files(config: &JsonObject) -> Vec<String> {
    let Some(auto_map) = config.get("auto_map").and_then(Value::as_object) else { return Vec::new() };
    let mut files = Vec::new();
    for class in auto_map.values().filter_map(Value::as_str) {
        // Only a plain name is taken, so that no path leads out of the folder.
        if let Some((module, _class_name)) = class.split_once('.')
            && module.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        {
            files.push(format!("{module}.py"));
        }
    }
    files
}
