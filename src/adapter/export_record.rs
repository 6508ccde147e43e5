//! `temper.json`: what an export keeps for Temper beside the files of another tool's format.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{BaseModel, PromptFormat};
use crate::util::error::Result;
use crate::util::files::{read_versioned, write_versioned};

const FORMAT_VERSION: u64 = 1;

/// What Temper knows of an exported adapter or model, and the other tool's format has no room for.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExportRecord {
    /// How the export is to be prompted.
    #[serde(rename = "usage")]
    pub prompt_format: PromptFormat,
    /// The requests that it is for, which dispatch reads.
    pub description: Option<String>,
    /// For an exported adapter, the model that it was trained on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_model: Option<BaseModel>,
    /// For an exported adapter, the chat template that it was trained with, if that is not the model's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// For a merged model, the digests of the adapters that are in its weights.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub merged_adapters: Vec<String>,
    /// Whether the export is a sequence classifier, whose answers come from a head beside the model.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_classification_head: bool,
}

impl ExportRecord {
    /// The name of the record in an export's folder.
    pub const FILE: &str = "temper.json";

    /// Reads the record from the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        read_versioned(path, FORMAT_VERSION, "export the model again")
    }

    /// Writes the record to [`Self::FILE`] in `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        write_versioned(&folder.join(Self::FILE), FORMAT_VERSION, self)
    }
}
