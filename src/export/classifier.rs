//! The files that make a merged export a sequence classifier for `transformers`.
//!
//! None of its own classes has a head that reads several layers and n-grams, so the export brings one as Python code.

use std::path::Path;

use serde_json::{Map, json};

use super::exporter::{Exporter, JsonObject};
use crate::adapter::PromptFormat;
use crate::adapter::classification_head::{
    ClassificationHead, LAST_TOKEN_SQUARED_NORM, MEAN_SQUARED_NORM, NGRAM_SQUARED_NORM,
};
use crate::backend::WeightDtype;
use crate::checkpoint::{PYTORCH_METADATA, SafetensorsWriter};
use crate::optim::UpdateRule;
use crate::util::error::Result;
use crate::util::files::write_atomically;

const MODELING_FILE: &str = "modeling_temper.py";
const MODELING_SOURCE: &str = include_str!("modeling_temper.py");
const CLASS_NAME: &str = "TemperForSequenceClassification";
const HEAD_FILE: &str = "classification_head.safetensors";

impl Exporter<'_> {
    /// Writes the head and its code to `folder`, and adds what they need to the model's `config`.
    pub(super) fn write_classifier(
        &self,
        head: &ClassificationHead,
        config: &mut JsonObject,
        folder: &Path,
    ) -> Result<()> {
        let infos = head.config.parameter_infos(UpdateRule::Frozen);
        let shapes = infos.iter().map(|info| (info.name.as_str(), info.shape.to_vec()));
        let mut writer = SafetensorsWriter::new(&folder.join(HEAD_FILE), PYTORCH_METADATA, WeightDtype::F32, shapes)?;
        for values in head.tensors() {
            writer.write(bytemuck::cast_slice(&values))?;
        }
        writer.finish()?;
        write_atomically(&folder.join(MODELING_FILE), MODELING_SOURCE.as_bytes())?;

        let labels = head.config.labels.iter().enumerate();
        let id2label: Map<_, _> = labels.clone().map(|(id, label)| (id.to_string(), json!(label))).collect();
        let label2id: Map<_, _> = labels.map(|(id, label)| (label.clone(), json!(id))).collect();
        config.insert("id2label".into(), id2label.into());
        config.insert("label2id".into(), label2id.into());
        config.insert("problem_type".into(), json!(head.config.problem_type));
        config.insert("architectures".into(), json!([CLASS_NAME]));
        let auto_map = config.entry("auto_map").or_insert(json!({}));
        auto_map["AutoModelForSequenceClassification"] = json!(format!("modeling_temper.{CLASS_NAME}"));
        let settings = json!({
            "prompt": self.prompt_format().prompt.as_deref().unwrap_or(PromptFormat::INPUT_PLACEHOLDER),
            "layers": head.config.layers,
            "last_token_layers": head.config.num_last_token_layers(),
            "start_token_id": head.config.start_token_id,
            "max_tokens": head.config.max_tokens,
            "mean_squared_norm": MEAN_SQUARED_NORM,
            "last_token_squared_norm": LAST_TOKEN_SQUARED_NORM,
            "ngram_squared_norm": NGRAM_SQUARED_NORM,
        });
        config.insert("classification_head".into(), settings);
        Ok(())
    }
}
