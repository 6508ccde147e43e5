//! Finds an adapter's folder, and reads it in whichever format it has: Temper's, PEFT's or ESFT's.

use std::path::{Path, PathBuf};

use super::stored::{AdapterFiles, COPY_AGAIN, MANIFEST_FILE};
use super::{Adapter, esft, peft};
use crate::util::error::{Error, Result};

impl Adapter {
    /// Reads an adapter folder, the adapter of a run folder, a LoRA that PEFT saved, or a folder of ESFT.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let given = folder.as_ref();
        let Some(folder) = Self::find(given) else {
            let problem = if given.exists() {
                format!("there is no {MANIFEST_FILE} here")
            } else {
                "there is no such folder".into()
            };
            let help = "give a run folder that `temper train` wrote, its `adapter` folder, or a LoRA folder of PEFT";
            return Err(Error::input(given.display(), problem, help));
        };
        let files = |manifest: &str, tensors: &str| AdapterFiles {
            manifest: folder.join(manifest),
            tensors: folder.join(tensors),
        };
        let adapter = if folder.join(MANIFEST_FILE).exists() {
            Self::read(&folder)?
        } else if folder.join(esft::CONFIG_FILE).exists() {
            Self { files: files(esft::CONFIG_FILE, "*.safetensors"), ..esft::read(&folder)? }
        } else {
            Self { files: files(peft::CONFIG_FILE, peft::TENSORS_FILE), ..peft::read(&folder)? }
        };
        if adapter.tensors.is_empty() && adapter.value_heads.is_none() && adapter.classification_head.is_none() {
            return Err(Error::input(adapter.files.tensors.display(), "it holds no tensors", COPY_AGAIN));
        }
        Ok(adapter)
    }

    /// Returns the adapter folder that `folder` is or holds.
    pub(crate) fn find(folder: &Path) -> Option<PathBuf> {
        let is_adapter = |folder: &PathBuf| {
            [MANIFEST_FILE, peft::CONFIG_FILE, esft::CONFIG_FILE].iter().any(|name| folder.join(name).exists())
        };
        [folder.join("adapter"), folder.to_owned(), folder.join("hf_model")].into_iter().find(is_adapter)
    }
}
