//! A loaded model. Its work is in `generation.rs`, `scoring.rs` and `dispatch.rs`.

use std::fmt;
use std::path::Path;

use crate::adapter::value_heads::IlqlDecoding;
use crate::adapter::{Adapter, CustomAdapter, LinearAdapter, PromptFormat, TargetModule};
use crate::backend::{DeviceInfo, on_thread_pool, open_device};
use crate::config::Precision;
use crate::memory::MemoryEstimate;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::SeenRows;
use crate::train::backends::{Backend, Preferred};
use crate::train::run_dir::MODEL_DIR;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// A frozen pretrained model. It exists once in memory, and any number of adapters can be used with it.
pub struct Model<B: Backend = Preferred> {
    pub(crate) pretrained: Pretrained<B::Burn>,
}

impl<B: Backend> fmt::Debug for Model<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("source", &self.pretrained.identity.source).finish_non_exhaustive()
    }
}

impl Model {
    /// Loads a model on the default backend.
    ///
    /// `source` is a folder, a checkpoint of trlX or NeMo, or a Hugging Face name with an optional `@revision`, which
    /// is downloaded if it is not cached.
    #[doc(alias = "from_pretrained")]
    pub fn load(source: &str, precision: Precision, monitor: &dyn Monitor) -> Result<Self> {
        Self::load_on(source, precision, monitor)
    }
}

impl<B: Backend> Model<B> {
    /// Loads a model as [`Model::load`] does, on the backend `B`.
    pub fn load_on(source: &str, precision: Precision, monitor: &dyn Monitor) -> Result<Self> {
        Self::load_reusing(source, None, precision, monitor)
    }

    /// Lets the model run stored adapters of a custom type. The type is recognised by its [`LinearAdapter::name`].
    pub fn with_adapter_type(mut self, implementation: impl LinearAdapter) -> Self {
        self.pretrained.custom_adapters.insert(0, CustomAdapter::new(implementation));
        self
    }

    /// Limits the KV cache of the sequences that are generated together to this many gigabytes, which must be above 0.
    ///
    /// By default it takes 1.5 GB on a processor, and up to half of the free memory on a GPU. A sequence that needs more
    /// runs alone.
    pub fn with_kv_cache_gb(mut self, gigabytes: f64) -> Result<Self> {
        if !(gigabytes.is_finite() && gigabytes > 0.0) {
            return Err(Error::input("option kv-cache-gb", format!("{gigabytes} is out of range"), "make it above 0"));
        }
        self.pretrained.decoder.limits.kv_cache_bytes = Some(gigabytes * 1e9);
        Ok(self)
    }

    /// Loads `source`. A caller that has already opened its config and tokenizer passes them as `opened`.
    pub(crate) fn load_reusing(
        source: &str,
        opened: Option<ModelFiles>,
        precision: Precision,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let device = open_device::<B::Burn>()?;
        on_thread_pool(|| {
            let mut files = match opened {
                Some(files) => files,
                None => ModelFiles::open(source, None, monitor)?,
            };
            let (weights, dtype) = files.open_weights(precision, monitor)?;
            MemoryEstimate::new::<B::Burn>(&files.config, dtype, files.limits, B::Burn::profile(&device))
                .with_model_weights(&files.ranks)
                .check(source)?;
            Ok(Self { pretrained: files.load(weights, dtype, device, monitor)? })
        })
    }

    /// Returns how `adapter` was prompted in training. Without such a record, it returns the prompt format of the
    /// adapter that an export merged into the model, if that is known.
    pub(crate) fn trained_format<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a PromptFormat> {
        let adapter_format = adapter.and_then(|adapter| adapter.manifest.prompt_format.if_recorded());
        adapter_format.or(self.pretrained.prompt_format.if_recorded())
    }

    /// Returns the decoding settings that were saved with the ILQL value heads which go with `adapter`, if any do.
    pub(crate) fn saved_decoding<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a IlqlDecoding> {
        self.pretrained.value_heads_for(adapter).map(|value_heads| &value_heads.config.decoding)
    }

    /// Returns every linear layer that an adapter could change.
    pub(super) fn target_modules(&self) -> Vec<TargetModule> {
        self.pretrained.decoder.config.target_modules().collect()
    }

    /// Estimates the memory that `adapters` need beside the loaded weights. The caller adds its own work.
    pub(crate) fn memory_for(&self, adapters: &[&Adapter]) -> MemoryEstimate<'_> {
        let Pretrained { decoder, svd_cache, .. } = &self.pretrained;
        let svf_targets = Adapter::svf_targets(adapters, decoder.config.target_modules());
        MemoryEstimate::new::<B::Burn>(
            &decoder.config,
            decoder.weight_dtype,
            decoder.limits,
            B::Burn::profile(&decoder.device),
        )
        .with_svd(&svd_cache.uncached(&svf_targets))
    }

    /// Returns an error if `estimate` exceeds the available memory.
    pub(crate) fn check_memory(&self, estimate: MemoryEstimate) -> Result<()> {
        estimate.check(&self.pretrained.identity.source)?;
        Ok(())
    }
}

/// Returns the source of the model to load: the `given` one, or else the one that `adapter` was trained on.
pub(crate) fn model_source(given: Option<&str>, adapter: Option<&Adapter>) -> Result<String> {
    const HELP: &str = "name the model with --model";
    if let Some(source) = given {
        return Ok(source.to_owned());
    }
    let Some(adapter) = adapter else { return Err(Error::input("--model", "there is no model and no adapter", HELP)) };
    // A model that was trained from random weights exists only in its run.
    if let Some(own_model) = SeenRows::run_dir_of(adapter.folder()).map(|run_dir| run_dir.join(MODEL_DIR))
        && own_model.is_dir()
    {
        return Ok(own_model.display().to_string());
    }
    let source = &adapter.manifest.base_model.source;
    if source.is_empty() {
        return Err(adapter.error("it does not record its model", HELP));
    }
    if Path::new(source).is_absolute() && !Path::new(source).exists() {
        return Err(adapter.error(format!("its model was in {source}, which does not exist here"), HELP));
    }
    Ok(source.clone())
}
