//! Exports an adapter as a LoRA folder for PEFT. An SVF adapter becomes a LoRA with the same change to each matrix.

use std::path::Path;

use super::exporter::Exporter;
use super::tensors::ExportedTensor;
use super::written::WrittenLora;
use crate::adapter::{Adapter, AdapterKind, DeltaWeight, Lora, ModuleKind, TargetModule, peft};
use crate::backend::{HostMatrix, WeightDtype};
use crate::checkpoint::{PYTORCH_METADATA, SafetensorsWriter};
use crate::util::error::Result;
use crate::util::files::write_json;

impl Exporter<'_> {
    /// Writes the LoRA to `folder`. An SVF adapter is truncated to `max_rank`.
    pub fn peft(&self, adapter: &Adapter, max_rank: Option<usize>, folder: &Path) -> Result<WrittenLora> {
        self.check_fits_peft(adapter)?;
        let lora = self.exported_lora(adapter, max_rank)?;
        self.write_tokenizer_files(folder)?;
        self.write_adapter_record(adapter, folder)?;
        self.write_value_heads(folder)?;
        self.write_peft_config(lora, folder)?;
        let writer = self.create_factors_file(lora.rank, folder)?;
        let relative_error =
            self.write_tensors(writer, &self.adapted_modules, |module| self.factors(adapter, module, lora.rank))?;
        Ok(WrittenLora { rank: lora.rank, relative_error })
    }

    fn check_fits_peft(&self, adapter: &Adapter) -> Result<()> {
        if adapter.manifest.kind == AdapterKind::Full {
            return Err(adapter.error("a fully tuned model is no LoRA", "use --format merged"));
        }
        if adapter.manifest.kind == AdapterKind::Experts {
            return Err(adapter.error("trained experts are no LoRA", "use --format merged or esft"));
        }
        if self.adapted_modules.iter().any(|module| matches!(module.kind, ModuleKind::Expert(_))) {
            let problem =
                "`transformers` holds a layer's experts as one tensor, so PEFT would drop their factors without a word";
            return Err(adapter.error(problem, "use --format merged, or train with `adapter.targets = \"attention\"`"));
        }
        Ok(())
    }

    /// Returns the rank and alpha of the export: a LoRA's own, or for SVF a rank that holds its change, at a scaling of 1.
    fn exported_lora(&self, adapter: &Adapter, max_rank: Option<usize>) -> Result<Lora> {
        if let Some(lora) = adapter.manifest.lora {
            if max_rank.is_some() {
                return Err(adapter.error("a LoRA keeps its own rank", "leave out --rank"));
            }
            return Ok(lora);
        }
        let full_rank = self.adapted_modules.iter().map(TargetModule::num_singular_values).max().unwrap_or(1);
        let rank = full_rank.min(max_rank.unwrap_or(usize::MAX));
        Ok(Lora { rank, alpha: rank as f64 })
    }

    fn write_peft_config(&self, lora: Lora, folder: &Path) -> Result<()> {
        let all_modules: Vec<TargetModule> = self.files.config.target_modules().collect();
        let fan_in_fan_out = self.files.config.weight_names.is_transposed;
        let mut config =
            peft::export_config(&self.files.source, lora, &self.adapted_modules, &all_modules, fan_in_fan_out);
        if self.files.config.multimodal.is_some() {
            // Short names would match the vision tower's modules too.
            config["target_modules"] =
                self.adapted_modules.iter().map(|module| self.name_in_transformers(module)).collect();
        }
        write_json(&folder.join(peft::CONFIG_FILE), &config)
    }

    fn name_in_transformers(&self, module: &TargetModule) -> String {
        match self.files.config.multimodal {
            Some(multimodal) => module.name.replacen("model.", multimodal.module_prefix, 1),
            None => module.name.clone(),
        }
    }

    /// Starts a safetensors file that has `A` and then `B` for each adapted module.
    fn create_factors_file(&self, rank: usize, folder: &Path) -> Result<SafetensorsWriter> {
        let mut names = Vec::new();
        let mut shapes = Vec::new();
        for module in &self.adapted_modules {
            let name = self.name_in_transformers(module);
            names.push(peft::lora_a_name(&name));
            shapes.push(vec![rank, module.in_features]);
            names.push(peft::lora_b_name(&name));
            shapes.push(vec![module.out_features, rank]);
        }
        let tensors = names.iter().map(String::as_str).zip(shapes);
        SafetensorsWriter::new(&folder.join(peft::TENSORS_FILE), PYTORCH_METADATA, WeightDtype::F32, tensors)
    }

    /// Returns the values of a module's `A` and then of its `B`, as one column.
    fn factors(&self, adapter: &Adapter, module: &TargetModule, rank: usize) -> Result<ExportedTensor> {
        if adapter.manifest.lora.is_some() {
            return Ok(ExportedTensor::unmeasured(HostMatrix::from_f32(adapter.tensors_for(module).concat(), 1)));
        }
        let weight = self.base_weights.read(&module.weight_name())?.to_f32();
        let delta = DeltaWeight::new(adapter, module, &weight, &self.base_weights, rank, self.monitor)?;
        Ok(ExportedTensor {
            values: HostMatrix::from_f32([delta.lora_a(rank), delta.lora_b(rank)].concat(), 1),
            squared_error: delta.dropped_squared_norm,
            squared_change: delta.kept_squared_norm + delta.dropped_squared_norm,
        })
    }
}
