//! A loaded model, and the activation of stored adapters on it.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use super::teacher::Teacher;
use crate::adapter::classification_head::ClassificationHeadConfig;
use crate::adapter::value_heads::{StoredValueHeads, ValueHeads};
use crate::adapter::{
    ActiveAdapters, Adapter, AdapterImpl, AdapterKind, BaseModel, CustomAdapter, Full, Mix, MixWeighting, NamedAdapter,
    PromptFormat, SvdCache, Svf, TargetModule, TrainableAdapter,
};
use crate::backend::{TransformerOps, WeightDtype};
use crate::data::Tokenizer;
use crate::model::Decoder;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

pub struct Pretrained<B: TransformerOps> {
    pub identity: BaseModel,
    pub decoder: Decoder<B>,
    pub tokenizer: Tokenizer,
    /// How the adapter that an export merged into this model was prompted.
    pub prompt_format: PromptFormat,
    pub svd_cache: SvdCache<B>,
    /// The implementations of the custom adapters that can be activated.
    pub custom_adapters: Vec<CustomAdapter<B>>,
    /// The model that this one is distilled from, and evaluated against.
    pub teacher: Option<Teacher<B>>,
    /// The checkpoint's own value heads.
    pub(super) value_heads: Option<StoredValueHeads>,
    /// They can be as large as the model, so they go to the device only when they first steer.
    pub(super) loaded_value_heads: OnceLock<ValueHeads<B>>,
}

/// The modules that a stored custom adapter is on, and its flat parameters in their order.
pub struct CustomParameters {
    modules: Vec<TargetModule>,
    pub values: Vec<f32>,
}

impl<B: TransformerOps> Pretrained<B> {
    /// Returns the value heads that steer with `adapter`. The checkpoint's own heads read the states of no other model.
    pub fn value_heads_for<'a>(&'a self, adapter: Option<&'a Adapter>) -> Option<&'a StoredValueHeads> {
        match adapter {
            Some(adapter) => adapter.value_heads.as_ref(),
            None => self.value_heads.as_ref(),
        }
    }

    /// Does what [`Self::activate`] does, and adds any value heads.
    pub fn activate_with_value_heads(
        &self,
        adapter: Option<&Adapter>,
        monitor: &dyn Monitor,
    ) -> Result<ActiveAdapters<B>> {
        let mut active = self.activate(adapter, monitor)?;
        let Some(stored) = self.value_heads_for(adapter) else { return Ok(active) };
        let Decoder { config, weight_dtype, device, ranks, .. } = &self.decoder;
        let heads = if adapter.is_some() {
            stored.check_compatible(config.hidden_size, config.vocab_size)?;
            stored.load(WeightDtype::F32, &ranks.model, device)?
        } else if let Some(loaded) = self.loaded_value_heads.get() {
            loaded.clone()
        } else {
            let loaded = stored.load(weight_dtype.at_least_8_bits(), &ranks.model, device)?;
            self.loaded_value_heads.get_or_init(|| loaded).clone()
        };
        active.value_heads = Some(heads);
        Ok(active)
    }

    /// Checks that `adapter` is for this model, and puts it on the device. `None` stands for the base model.
    pub fn activate(&self, adapter: Option<&Adapter>, monitor: &dyn Monitor) -> Result<ActiveAdapters<B>> {
        let Some(adapter) = adapter else { return Ok(ActiveAdapters::default()) };
        let mut active = self.activate_weights(adapter, monitor)?;
        let dtype = self.decoder.weight_dtype;
        if adapter.quantization() == Some(WeightDtype::Int4) && dtype != WeightDtype::Int4 {
            monitor.warning(&format!(
                "the adapter was trained on int4 weights, so in {} it answers differently than its run measured",
                dtype.name()
            ));
        }
        if let Some(head) = &adapter.classification_head {
            self.check_head_fits(&head.config, adapter)?;
            active.classification_head = Some(Arc::clone(head));
        }
        Ok(active)
    }

    fn check_head_fits(&self, head: &ClassificationHeadConfig, adapter: &Adapter) -> Result<()> {
        let Decoder { config, ranks, .. } = &self.decoder;
        if ranks.pipeline.size > 1 {
            let problem = "a classification head reads several layers, and so needs all of them on one rank";
            return Err(adapter.error(problem, "leave out --pp; --tp works"));
        }
        let fits = head.hidden_size == config.hidden_size
            && head.vocab_size == config.vocab_size
            && head.depth() < config.num_layers()
            && (head.start_token_id as usize) < config.vocab_size
            && head.max_tokens <= config.max_position_embeddings;
        if !fits {
            let help = "use it with the model that it was trained on";
            return Err(adapter.error("its classification head is for a model of other sizes", help));
        }
        Ok(())
    }

    fn activate_weights(&self, adapter: &Adapter, monitor: &dyn Monitor) -> Result<ActiveAdapters<B>> {
        if adapter.manifest.kind.is_dense() {
            return self.activate_dense(adapter);
        }
        let Decoder { config, ranks, device, .. } = &self.decoder;
        let is_its_type = |custom: &&CustomAdapter<B>| Some(custom.name()) == adapter.manifest.custom;
        if let Some(custom) = self.custom_adapters.iter().find(is_its_type) {
            let CustomParameters { modules, values } = self.custom_parameters(adapter, custom)?;
            let trainable = TrainableAdapter::new(modules, AdapterImpl::Custom(custom.clone()), device);
            return Ok(trainable.activate(&trainable.upload(&values)));
        }
        adapter.require_built_in()?;

        let mut modules: Vec<TargetModule> = config.target_modules().filter(|module| adapter.adapts(module)).collect();
        adapter.check_compatible(&self.identity, &modules, &[])?;
        config.check_embedding_copies(adapter, &self.svd_cache.base_weights)?;
        modules.retain(|module| config.is_local(module, ranks));
        let values = adapter.flatten(&modules);
        let implementation = match adapter.manifest.lora {
            Some(lora) => AdapterImpl::Lora(lora),
            None => AdapterImpl::Svf(self.svf(&modules, monitor)?),
        };
        let trainable = TrainableAdapter::new(modules, implementation, device);
        Ok(trainable.activate(&trainable.upload(&values)))
    }

    fn activate_dense(&self, adapter: &Adapter) -> Result<ActiveAdapters<B>> {
        let Decoder { config, ranks, weight_dtype, device, .. } = &self.decoder;
        config.check_esft_adapter(adapter)?;
        let mut specs = config.param_specs();
        adapter.check_compatible(&self.identity, &[], &specs)?;
        specs.retain(|spec| adapter.tensors.contains_key(&spec.name));
        let full = Full { kind: adapter.manifest.kind, specs: config.local_params(specs, ranks), dtype: *weight_dtype };
        Ok(full.activate_stored(&adapter.tensors, ranks, device))
    }

    /// Matches a stored custom adapter's tensors to what its implementation declares. All of them must match.
    pub fn custom_parameters(&self, adapter: &Adapter, custom: &CustomAdapter<B>) -> Result<CustomParameters> {
        const HELP: &str = "use the implementation and the model that it was trained with";
        adapter.check_base_model(&self.identity)?;
        let mut parameters = CustomParameters { modules: Vec::new(), values: Vec::new() };
        let mut matched = HashSet::new();
        for module in self.decoder.config.target_modules() {
            let infos = custom.definition.parameter_infos(std::slice::from_ref(&module));
            if !infos.iter().any(|info| adapter.tensors.contains_key(&info.name)) {
                continue;
            }
            for info in infos {
                match adapter.tensors.get(&info.name) {
                    Some(values) if values.len() == info.num_elements() => parameters.values.extend(values),
                    _ => return Err(adapter.tensor_error(&info.name, "it is missing, or has another size", HELP)),
                }
                matched.insert(info.name);
            }
            parameters.modules.push(module);
        }
        match adapter.tensors.keys().find(|name| !matched.contains(*name)) {
            Some(name) => {
                Err(adapter.tensor_error(name, "the adapter's implementation declares no such parameter", HELP))
            }
            None => Ok(parameters),
        }
    }

    /// Returns SVF on these modules, and decomposes those that are not cached.
    pub fn svf(&self, modules: &[TargetModule], monitor: &dyn Monitor) -> Result<Svf<B>> {
        Ok(Svf::new(self.svd_cache.get_or_compute(modules, monitor)?, &self.decoder.device))
    }

    /// Returns the mix of named SVF adapters, on every matrix that any of them adapts.
    pub fn mix(
        &self,
        components: &[NamedAdapter],
        weighting: MixWeighting,
        monitor: &dyn Monitor,
    ) -> Result<TrainableAdapter<B>> {
        const HELP: &str = "mix only experts of kind svf";
        let adapters: Vec<&Adapter> = components.iter().map(|named| &named.adapter).collect();
        let modules = Adapter::svf_targets(&adapters, self.decoder.config.target_modules());
        let mut logits = Vec::new();
        for NamedAdapter { name, adapter } in components {
            adapter.refuse_classification_head("mixed", "mix experts that were trained with `adapter.head = false`")?;
            if adapter.value_heads.is_some() {
                monitor.warning(&format!("the value heads of {name} are no part of the mix"));
            }
            match adapter.manifest.kind {
                AdapterKind::Svf | AdapterKind::Mix => adapter.check_compatible(&self.identity, &modules, &[])?,
                AdapterKind::Lora => return Err(adapter.error("a LoRA cannot be mixed", HELP)),
                AdapterKind::Custom => return Err(adapter.error("a custom adapter cannot be mixed", HELP)),
                AdapterKind::Full | AdapterKind::Experts => {
                    return Err(adapter.error("it replaces whole tensors, and cannot be mixed", HELP));
                }
            }
            logits.push((name.clone(), adapter.flatten(&modules)));
        }
        let svf = self.svf(&modules, monitor)?;
        let mix = Mix::new(svf.singular_values(), &logits, weighting);
        Ok(TrainableAdapter::new(modules, AdapterImpl::Mix { svf, mix }, &self.decoder.device))
    }
}
