//! Exports the trained experts of a mixture-of-experts model as a folder that ESFT's own code loads.

use std::path::Path;

use super::exporter::Exporter;
use super::written::WrittenWeights;
use crate::adapter::{Adapter, AdapterKind, esft};
use crate::checkpoint::{PYTORCH_METADATA, SafetensorsWriter};
use crate::config::Precision;
use crate::util::error::Result;
use crate::util::files::write_json;

impl Exporter<'_> {
    /// Writes the selection and its tensors to `folder`.
    pub fn esft(&self, adapter: &Adapter, precision: Precision, folder: &Path) -> Result<WrittenWeights> {
        let selection = match &adapter.manifest.selection {
            Some(selection) if adapter.manifest.kind == AdapterKind::Experts => selection,
            _ => return Err(adapter.error("it is not of the kind experts", "use --format merged")),
        };
        let dtype = self.output_dtype(precision)?;
        let params = self.files.config.esft_params(selection);
        write_json(&folder.join(esft::CONFIG_FILE), selection)?;
        self.write_tokenizer_files(folder)?;
        self.write_adapter_record(adapter, folder)?;
        self.write_value_heads(folder)?;
        let shapes = params.iter().map(|param| (param.name.as_str(), param.shape.clone()));
        let writer = SafetensorsWriter::new(&folder.join(esft::TENSORS_FILE), PYTORCH_METADATA, dtype, shapes)?;
        let relative_error = self.write_tensors(writer, &params, |param| self.merged_tensor(param, dtype))?;
        Ok(WrittenWeights { dtype, relative_error })
    }
}
