//! A model and its adapter in the forms that other tools load. The model is never in memory whole.

mod companions;

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use rayon::prelude::*;

use crate::adapter::{
    Adapter, AdapterKind, BaseModel, BaseWeights, DeltaWeight, ExportRecord, Lora, ModuleKind, ParamSpec, PromptFormat,
    TargetModule, esft, peft, svd_workspace,
};
use crate::backend::{HostMatrix, WeightDtype};
use crate::checkpoint::{SAFETENSORS_FILE, SafetensorsWriter, TensorDigest};
use crate::config::Precision;
use crate::model::ModelConfig;
use crate::pretrained::{ModelFiles, VALUE_HEADS_UNUSED};
use crate::util::error::{Error, Result};
use crate::util::files::{check_output_dir_is_empty, parent_dir, write_json};
use crate::util::monitor::{Monitor, Stage, check_stop};

/// `transformers` asks for this in a safetensors file.
const PYTORCH: (&str, &str) = ("format", "pt");

pub struct Exporter<'a> {
    files: ModelFiles,
    identity: BaseModel,
    originals: BaseWeights,
    /// The checkpoint's own.
    storage: WeightDtype,
    adapter: Option<&'a Adapter>,
    /// The matrices that the adapter adds to.
    sites: Vec<TargetModule>,
    monitor: &'a dyn Monitor,
}

/// The size of an error as a share of the size of the adapter's whole change, from the sums of their squares.
/// An adapter that changes nothing has nothing to lose.
fn share([error, change]: [f64; 2]) -> f64 {
    if change > 0.0 { (error / change).sqrt() } else { 0.0 }
}

impl<'a> Exporter<'a> {
    pub fn new(mut files: ModelFiles, adapter: Option<&'a Adapter>, monitor: &'a dyn Monitor) -> Result<Self> {
        let (weights, storage) = files.open_weights(Precision::Auto, monitor)?;
        let (all, slots) = (Vec::from_iter(files.config.target_modules()), files.config.param_specs());
        let digest = |slot: &ParamSpec| {
            Ok((slot.name.clone(), TensorDigest::from_matrix(&weights.read(&slot.name, &slot.shape)?)))
        };
        let digests = slots.iter().map(digest).collect::<Result<HashMap<_, _>>>()?;
        let identity = files.identity(&digests);
        let originals = BaseWeights::new(weights, digests);
        if let Some(adapter) = adapter {
            files.config.check_esft_adapter(adapter)?;
            adapter.check_compatible(&identity, &all, &slots)?;
            files.config.check_embedding_copies(adapter, &originals)?;
        }
        let ModelConfig { hidden_size: hidden, vocab_size: vocabulary, .. } = files.config;
        files.value_heads_for(adapter).map_or(Ok(()), |critic| critic.check_compatible(hidden, vocabulary))?;
        if files.value_heads.is_some() && files.value_heads_for(adapter).is_none() {
            monitor.warning(VALUE_HEADS_UNUSED);
        }
        let sites = all.into_iter().filter(|site| adapter.is_some_and(|adapter| adapter.adapts(site))).collect();
        Ok(Self { files, identity, originals, storage, adapter, sites, monitor })
    }

    /// Writes a whole Hugging Face folder, and returns its precision and the share of error that rounding to it adds.
    ///
    /// Unless asked for bf16, an adapted model stays in f32: much of a small change is finer than bf16 can hold.
    pub fn merged(&self, precision: Precision, out: &Path) -> Result<(WeightDtype, f64)> {
        let storage = self.storage_for(precision)?;
        self.staged(out, |folder| {
            self.write_model_config(storage, folder)?;
            self.write_text_files(folder)?;
            let mut merged_adapters = self.files.merged_adapters.clone();
            merged_adapters.extend(self.adapter.map(Adapter::digest));
            if !merged_adapters.is_empty() {
                ExportRecord { merged_adapters, ..self.record() }.save(folder)?;
            }
            let all = self.files.config.checkpoint_tensors();
            let shapes = all.iter().map(|stored| (&stored.name[..], stored.shape.clone()));
            let writer = SafetensorsWriter::new(&folder.join(SAFETENSORS_FILE), PYTORCH, storage, shapes)?;
            let parts = Vec::from_iter(
                all.iter().flat_map(|stored| stored.params.iter().map(|slot| (slot, stored.is_transposed))),
            );
            let part = |&(slot, is_transposed): &(&ParamSpec, bool)| {
                let (matrix, squares) = self.merge(slot, storage)?;
                Ok((if is_transposed { matrix.transposed() } else { matrix }, squares))
            };
            Ok((storage, self.write_all(writer, &parts, part)?))
        })
    }

    /// Writes trained experts as ESFT's folder, and returns the same as [`Self::merged`].
    pub fn esft(&self, adapter: &Adapter, precision: Precision, out: &Path) -> Result<(WeightDtype, f64)> {
        let selection = adapter.manifest.selection.as_ref().filter(|_| adapter.manifest.kind == AdapterKind::Experts);
        let selection =
            selection.ok_or_else(|| adapter.error("it is not of the kind experts", "use --format merged"))?;
        let (storage, slots) = (self.storage_for(precision)?, self.files.config.esft_params(selection));
        self.staged(out, |folder| {
            write_json(&folder.join(esft::CONFIG_FILE), selection)?;
            self.write_adapter_files(adapter, folder)?;
            let shapes = slots.iter().map(|slot| (&slot.name[..], slot.shape.clone()));
            let writer = SafetensorsWriter::new(&folder.join(esft::TENSORS_FILE), PYTORCH, storage, shapes)?;
            Ok((storage, self.write_all(writer, &slots, |slot| self.merge(slot, storage))?))
        })
    }

    fn storage_for(&self, precision: Precision) -> Result<WeightDtype> {
        match precision {
            Precision::Auto if self.adapter.is_none() => Ok(self.storage),
            Precision::Auto | Precision::F32 => Ok(WeightDtype::F32),
            Precision::Bf16 => Ok(WeightDtype::Bf16),
            Precision::Int8 => {
                Err(Error::input("--precision", "a Hugging Face folder holds floats", "use f32 or bf16"))
            }
        }
    }

    /// A tensor with the adapter in it, and the squares of its rounding and of its change.
    fn merge(&self, slot: &ParamSpec, storage: WeightDtype) -> Result<(HostMatrix, [f64; 2])> {
        let original = self.originals.read(&slot.name)?;
        let site = self.sites.iter().find(|site| slot.name.strip_suffix(".weight") == Some(&site.name));
        let values = match (self.adapter, site) {
            (Some(adapter), Some(site)) => {
                let mut values = original.to_f32();
                DeltaWeight::of(adapter, site, &self.originals, usize::MAX, self.monitor)?.add_to(&mut values);
                values
            }
            (Some(adapter), None) if adapter.tensors.contains_key(&slot.name) => adapter.tensors[&slot.name].clone(),
            _ => return Ok((original.cast(storage), [0.0; 2])),
        };
        let distance =
            |other: &HostMatrix| other.to_f32().iter().zip(&values).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        let merged = HostMatrix::from_f32(values.clone(), original.columns).cast(storage);
        let squares = [distance(&merged), distance(&original)];
        Ok((merged, squares))
    }

    /// Writes a LoRA for PEFT, and returns its rank and the share of error in cutting an expert to the `most` allowed.
    pub fn peft(&self, adapter: &Adapter, most: Option<usize>, out: &Path) -> Result<(usize, f64)> {
        let lora = match (adapter.manifest.kind, adapter.manifest.lora, most) {
            (AdapterKind::Full, ..) => {
                return Err(adapter.error("a fully tuned model is no LoRA", "use --format merged"));
            }
            (AdapterKind::Experts, ..) => {
                return Err(adapter.error("trained experts are no LoRA", "use --format merged or esft"));
            }
            _ if self.sites.iter().any(|site| matches!(site.kind, ModuleKind::Expert(_))) => {
                let problem = "`transformers` holds a layer's experts as one tensor, so PEFT would drop their factors without a word";
                return Err(
                    adapter.error(problem, "use --format merged, or train with `adapter.targets = \"attention\"`")
                );
            }
            (_, Some(_), Some(_)) => return Err(adapter.error("a LoRA keeps its own rank", "leave out --rank")),
            (_, Some(lora), None) => lora,
            (_, None, most) => {
                let rank = self
                    .sites
                    .iter()
                    .map(TargetModule::num_singular_values)
                    .max()
                    .unwrap_or(1)
                    .min(most.unwrap_or(usize::MAX));
                Lora { rank, alpha: rank as f64 }
            }
        };
        let factors = |site: &TargetModule| {
            if adapter.manifest.lora.is_some() {
                return Ok((HostMatrix::from_f32(adapter.tensors_for(site).concat(), 1), [0.0; 2]));
            }
            let update = DeltaWeight::of(adapter, site, &self.originals, lora.rank, self.monitor)?;
            let [kept, lost] = update.squares;
            Ok((HostMatrix::from_f32(update.factors(lora.rank).concat(), 1), [lost, kept + lost]))
        };
        self.staged(out, |folder| {
            let all = Vec::from_iter(self.files.config.target_modules());
            self.write_adapter_files(adapter, folder)?;
            let (model, is_transposed) = (&self.files.source, self.files.config.weight_names.is_transposed);
            write_json(&folder.join(peft::CONFIG_FILE), &peft::config(model, lora, &self.sites, &all, is_transposed))?;
            let names = Vec::from_iter(self.sites.iter().flat_map(|site| peft::names(&site.name)));
            let shapes = self
                .sites
                .iter()
                .flat_map(|site| [vec![lora.rank, site.in_features], vec![site.out_features, lora.rank]]);
            let tensors = names.iter().map(String::as_str).zip(shapes);
            let writer = SafetensorsWriter::new(&folder.join(peft::TENSORS_FILE), PYTORCH, WeightDtype::F32, tensors)?;
            Ok((lora.rank, self.write_all(writer, &self.sites, factors)?))
        })
    }

    /// How the export is to be prompted.
    fn usage(&self) -> &PromptFormat {
        self.adapter.and_then(|adapter| adapter.manifest.usage.if_recorded()).unwrap_or(&self.files.usage)
    }

    fn record(&self) -> ExportRecord {
        let description = self.adapter.and_then(|adapter| adapter.manifest.description.clone());
        ExportRecord { usage: self.usage().clone(), description, ..ExportRecord::default() }
    }

    /// What goes beside an adapter that is exported by itself.
    fn write_adapter_files(&self, adapter: &Adapter, folder: &Path) -> Result<()> {
        self.write_text_files(folder)?;
        let (base_model, chat_template) = (Some(self.identity.clone()), adapter.manifest.chat_template.clone());
        ExportRecord { base_model, chat_template, ..self.record() }.save(folder)
    }

    /// Writes the numbers that `make` gives for each item, a few side by side, and returns the [`share`] of its squares.
    fn write_all<I: Sync>(
        &self,
        mut writer: SafetensorsWriter,
        items: &[I],
        make: impl Fn(&I) -> Result<(HostMatrix, [f64; 2])> + Sync,
    ) -> Result<f64> {
        let (mut sums, mut done) = ([0.0; 2], 0);
        for together in items.chunks(svd_workspace(&self.sites).0) {
            check_stop(self.monitor)?;
            self.monitor.progress(Stage::Export, done, items.len() as u64);
            for (matrix, squares) in together.par_iter().map(&make).collect::<Result<Vec<_>>>()? {
                writer.write(matrix.values.bytes())?;
                (sums, done) = ([sums[0] + squares[0], sums[1] + squares[1]], done + 1);
            }
        }
        self.monitor.progress(Stage::Export, done, done);
        writer.finish().map(|()| share(sums))
    }

    /// No file appears in `out` before all are complete.
    fn staged<T>(&self, out: &Path, fill: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let on_disk = |cause| Error::writing(out, &cause);
        // A folder that exists may be a mount point or the working directory, so it is filled and not replaced.
        let parent = if out.is_dir() { out } else { parent_dir(out) };
        check_output_dir_is_empty(out)?;
        let staging = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent)).map_err(on_disk)?;
        let filled = staging.path().join("export");
        fs::create_dir(&filled).map_err(on_disk)?;
        let result = fill(&filled)?;
        self.files.value_heads_for(self.adapter).map_or(Ok(()), |critic| critic.export(&filled))?;
        if !out.exists() {
            return fs::rename(&filled, out).map(|()| result).map_err(on_disk);
        }
        for entry in filled.read_dir().map_err(on_disk)? {
            entry.and_then(|entry| fs::rename(entry.path(), out.join(entry.file_name()))).map_err(on_disk)?;
        }
        Ok(result)
    }
}
