//! The files that may stand beside an adapter in another tool's format, be it PEFT's or ESFT's.

use std::path::Path;

use crate::adapter::value_heads::{self, IlqlDecoding, StoredValueHeads, ValueHeadsConfig};
use crate::adapter::{Adapter, ExportRecord};
use crate::checkpoint::Weights;
use crate::util::error::Result;
use crate::util::files::read_text;

/// Adds to `adapter` what else its `folder` holds: Temper's export record or else a chat template, and value heads.
pub fn read_sidecar_files(adapter: &mut Adapter, folder: &Path) -> Result<()> {
    let record_path = folder.join(ExportRecord::FILE);
    let template_path = folder.join("chat_template.jinja");
    let manifest = &mut adapter.manifest;
    if record_path.exists() {
        let record = ExportRecord::read(&record_path)?;
        manifest.prompt_format = record.prompt_format;
        manifest.description = record.description;
        manifest.chat_template = record.chat_template;
        manifest.base_model = record.base_model.unwrap_or_default();
    } else if template_path.exists() {
        manifest.chat_template = Some(read_text(&template_path)?);
    }
    adapter.value_heads = read_value_heads(folder)?;
    Ok(())
}

/// Reads the ILQL heads that an export, or trlX, left in `folder`.
fn read_value_heads(folder: &Path) -> Result<Option<StoredValueHeads>> {
    let settings_path = folder.join(value_heads::SETTINGS_FILE);
    if settings_path.exists() {
        let config = ValueHeadsConfig::read(&settings_path)?;
        return Ok(Some(StoredValueHeads::open(config, folder.join(value_heads::TENSORS_FILE))?));
    }
    let trlx_path = folder.join("pytorch_model.bin");
    if trlx_path.exists() {
        return StoredValueHeads::take_from(&mut Weights::open_file(&trlx_path)?, IlqlDecoding::default());
    }
    Ok(None)
}
