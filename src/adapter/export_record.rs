//! What an export keeps for Temper beside the files of another tool's format.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{BaseModel, PromptFormat};
use crate::util::error::Result;
use crate::util::files::{read_versioned, write_versioned};

const VERSION: u64 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExportRecord {
    pub usage: PromptFormat,
    pub description: Option<String>,
    /// Of an exported adapter: the model that it is for, and the template that it was trained with if that is not the model's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_model: Option<BaseModel>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// Of a merged model: the digests of the adapters that are in its weights.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub merged_adapters: Vec<String>,
}

impl ExportRecord {
    pub const FILE: &str = "temper.json";

    pub fn read(path: &Path) -> Result<Self> {
        read_versioned(path, VERSION, "export the model again")
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        write_versioned(&folder.join(Self::FILE), VERSION, self)
    }
}
