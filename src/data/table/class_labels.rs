//! The names of labels that the `datasets` library stores as numbers, in columns of the type `ClassLabel`.

use serde_json::{Map, Value};

/// The key of the metadata in which `datasets` describes the columns of a Parquet or Arrow file.
pub const METADATA_KEY: &str = "huggingface";

/// The `features` of the columns that have labels.
#[derive(Default)]
pub struct ClassLabels {
    features: Map<String, Value>,
}

impl ClassLabels {
    /// Parses the metadata of a file. Anything that is not as `datasets` writes it names no labels.
    pub fn new(metadata: &str) -> Self {
        let mut metadata: Value = serde_json::from_str(metadata).unwrap_or_default();
        let Some(Value::Object(mut features)) = metadata.pointer_mut("/info/features").map(Value::take) else {
            return Self::default();
        };
        features.retain(|_, feature| feature.to_string().contains("\"ClassLabel\""));
        Self { features }
    }

    /// Replaces each label's number by its name, and the -1 of a row without a label by null.
    pub fn apply(&self, fields: &mut Map<String, Value>) {
        for (name, feature) in &self.features {
            if let Some(value) = fields.get_mut(name) {
                name_labels(value, feature);
            }
        }
    }
}

fn name_labels(value: &mut Value, feature: &Value) {
    // The feature of a list's items is under `feature`, or is the only item of a list.
    let item_feature = feature.get("feature").or(feature.get(0)).unwrap_or(feature);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| name_labels(item, item_feature)),
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| name_labels(field, &item_feature[name])),
        Value::Number(id) if feature["_type"] == "ClassLabel" => {
            if id.as_i64() == Some(-1) {
                *value = Value::Null;
            } else if let Some(name) = id.as_u64().and_then(|id| feature["names"].get(id as usize)) {
                *value = name.clone();
            }
        }
        _ => {}
    }
}
