//! An adapter as something to train: its named parameters, how they are activated, and their gradients.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rayon::prelude::*;
use serde_json::{Value, json};

use super::classification_head::{ClassificationHead, ClassificationHeadConfig, TrainedHead};
use super::value_heads::{StoredValueHeads, ValueHeads, ValueHeadsConfig};
use super::{
    ActiveAdapters, Adapter, AdapterDefinition, AdapterKind, BaseModel, BaseWeights, CustomAdapter, Dropout, Full,
    GradRegistry, Lora, Mix, ParamSpec, Svf, TargetModule,
};
use crate::backend::{TransformerOps, contiguous, from_host, to_host};
use crate::distributed::{ParamPartition, ProcessGroup};
use crate::optim::{NamedTensors, ParameterInfo, UpdateRule};
use crate::util::error::Result;

/// A kind of adapter on chosen modules. It holds no values: the optimiser owns those.
pub struct TrainableAdapter<B: TransformerOps> {
    /// The modules that this rank holds. The implementation too covers only this rank's share.
    pub modules: Vec<TargetModule>,
    pub implementation: AdapterImpl<B>,
    /// The whole adapter, if other ranks hold some of it.
    pub sharded: Option<ShardedAdapter>,
    /// ILQL's value heads, whose parameters follow the adapter's.
    pub value_heads: Option<ValueHeadsConfig>,
    /// A classification head, whose parameters follow the adapter's. There are then no value heads.
    pub classification_head: Option<ClassificationHeadConfig>,
    pub device: B::Device,
}

/// An adapter on a sparse model whose experts are spread over several ranks.
pub struct ShardedAdapter {
    pub modules: Vec<TargetModule>,
    pub specs: Vec<ParamSpec>,
    pub partition: ParamPartition,
}

pub enum AdapterImpl<B: TransformerOps> {
    Svf(Svf<B>),
    Mix { svf: Svf<B>, mix: Mix },
    Lora(Lora),
    Full(Full),
    Custom(CustomAdapter<B>),
}

impl<B: TransformerOps> TrainableAdapter<B> {
    /// Returns an adapter that is whole on this rank, and has no heads.
    pub fn new(modules: Vec<TargetModule>, implementation: AdapterImpl<B>, device: &B::Device) -> Self {
        Self {
            modules,
            implementation,
            sharded: None,
            value_heads: None,
            classification_head: None,
            device: device.clone(),
        }
    }

    /// Lists this rank's parameters, in the order of the flat vector. Any heads get `head_update`.
    pub fn parameter_infos(&self, head_update: UpdateRule) -> Vec<ParameterInfo> {
        let mut infos = self.adapter_infos();
        if let Some(config) = &self.value_heads {
            infos.extend(config.parameter_infos(head_update));
        }
        if let Some(config) = &self.classification_head {
            infos.extend(config.parameter_infos(head_update));
        }
        infos
    }

    /// Lists the parameters without those of any heads.
    fn adapter_infos(&self) -> Vec<ParameterInfo> {
        match &self.implementation {
            AdapterImpl::Svf(svf) => svf.parameter_infos(),
            AdapterImpl::Mix { mix, .. } => vec![mix.parameter_info()],
            AdapterImpl::Lora(lora) => lora.parameter_infos(&self.modules),
            AdapterImpl::Full(full) => full.parameter_infos(),
            AdapterImpl::Custom(custom) => custom.definition.parameter_infos(&self.modules),
        }
    }

    /// Copies a flat vector to the device as named parameters.
    pub fn upload(&self, flat: &[f32]) -> NamedTensors<B> {
        let infos = self.parameter_infos(UpdateRule::NoDecay);
        NamedTensors::from_flat(infos.iter().map(ParameterInfo::name_and_shape), flat, &self.device)
    }

    /// Activates the adapter for inference.
    pub fn activate(&self, parameters: &NamedTensors<B>) -> ActiveAdapters<B> {
        self.activate_population(&[parameters])
    }

    /// Activates several sets of parameters, of which a sequence's adapter id picks one. Full fine-tuning and custom
    /// adapters allow only one set.
    pub fn activate_population(&self, population: &[&NamedTensors<B>]) -> ActiveAdapters<B> {
        self.install(ActiveAdapters::empty(), population)
    }

    /// Activates the adapter with accumulators that backward passes add to, for [`Self::gradients`].
    pub fn activate_for_training(&self, parameters: &NamedTensors<B>, dropout: Option<Dropout>) -> ActiveAdapters<B> {
        let first_layer = match &self.implementation {
            AdapterImpl::Full(full) => self.all_specs(full).iter().map(|spec| spec.layer.unwrap_or(0)).min(),
            _ => self.all_modules().iter().map(|module| module.layer).min(),
        };
        let active = ActiveAdapters {
            grads: GradRegistry::Training(HashMap::new()),
            first_trained_layer: first_layer.unwrap_or(usize::MAX),
            dropout,
            ..ActiveAdapters::empty()
        };
        self.install(active, &[parameters])
    }

    fn install(&self, mut active: ActiveAdapters<B>, population: &[&NamedTensors<B>]) -> ActiveAdapters<B> {
        if let Some(config) = &self.value_heads {
            active.value_heads = Some(ValueHeads::from_parameters(config, population[0], &mut active.grads));
        }
        if let Some(config) = &self.classification_head {
            if active.grads.is_training() {
                active.trained_head = Some(TrainedHead::from_parameters(config, population[0], &mut active.grads));
            } else {
                let infos = config.parameter_infos(UpdateRule::Frozen);
                let flat: Vec<f32> = infos.iter().flat_map(|info| to_host(population[0].get(&info.name))).collect();
                active.classification_head = Some(Arc::new(ClassificationHead::from_flat(config.clone(), &flat)));
            }
        }
        match &self.implementation {
            AdapterImpl::Svf(svf) => svf.install(&mut active, population),
            AdapterImpl::Mix { svf, mix } => {
                let weights: Vec<Vec<f32>> =
                    population.iter().map(|candidate| to_host(candidate.get(Mix::WEIGHTS))).collect();
                let flat_logits: Vec<Vec<f32>> = weights.par_iter().map(|weights| mix.logits(weights)).collect();
                let logits: Vec<NamedTensors<B>> =
                    flat_logits.into_iter().map(|flat| self.upload_logits(svf, &flat)).collect();
                svf.install(&mut active, &logits.iter().collect::<Vec<_>>());
            }
            AdapterImpl::Lora(lora) => lora.install(&mut active, &self.modules, population, &self.device),
            AdapterImpl::Full(full) => full.install(&mut active, population[0]),
            AdapterImpl::Custom(custom) => custom.install(&mut active, &self.modules, population[0]),
        }
        active
    }

    fn upload_logits(&self, svf: &Svf<B>, flat: &[f32]) -> NamedTensors<B> {
        NamedTensors::from_flat(svf.parameter_infos().iter().map(ParameterInfo::name_and_shape), flat, &self.device)
    }

    /// Returns the gradient of every trained parameter, summed over all backward passes through `active`.
    pub fn gradients(&self, parameters: &NamedTensors<B>, active: ActiveAdapters<B>) -> NamedTensors<B> {
        let accumulated = |name: &str| active.grads.take(name, &self.device);
        let mut grads = NamedTensors::default();
        match &self.implementation {
            AdapterImpl::Svf(svf) => grads = svf.gradients(parameters, &active),
            AdapterImpl::Mix { svf, mix } => {
                let weights = parameters.get(Mix::WEIGHTS);
                let [_, num_adapters] = weights.dims();
                let weights = to_host(weights);
                let grad_logits = svf.gradients(&self.upload_logits(svf, &mix.logits(&weights)), &active);
                let grad = mix.backward(&weights, &grad_logits.to_flat());
                grads.insert(Mix::WEIGHTS, from_host(grad, num_adapters, &self.device));
            }
            AdapterImpl::Lora(_) => {
                // The fused kernel works on the transposed factors.
                for info in self.adapter_infos() {
                    grads.insert(&info.name, contiguous(accumulated(&info.name).transpose()));
                }
            }
            AdapterImpl::Full(_) | AdapterImpl::Custom(_) => {
                for info in self.adapter_infos() {
                    grads.insert(&info.name, accumulated(&info.name));
                }
            }
        }
        if let Some(config) = &self.value_heads {
            for spec in config.trained_tensors() {
                grads.insert(&spec.name, accumulated(&spec.name));
            }
        }
        if self.classification_head.is_some() {
            for name in TrainedHead::<B>::TRAINED_TENSORS {
                grads.insert(name, accumulated(name));
            }
        }
        grads
    }

    /// Returns the adapted modules of all ranks.
    fn all_modules(&self) -> &[TargetModule] {
        self.sharded.as_ref().map_or(&self.modules, |sharded| &sharded.modules)
    }

    /// Returns the replaced tensors of all ranks.
    fn all_specs<'a>(&'a self, full: &'a Full) -> &'a [ParamSpec] {
        self.sharded.as_ref().map_or(&full.specs, |sharded| &sharded.specs)
    }

    pub fn partition(&self) -> ParamPartition {
        self.sharded.as_ref().map(|sharded| sharded.partition.clone()).unwrap_or_default()
    }

    /// Splits a flat vector into the adapter's parameters and those of its heads.
    pub fn split_off_heads<'a>(&self, flat: &'a [f32]) -> (&'a [f32], &'a [f32]) {
        let of_value_heads = self.value_heads.as_ref().map_or(0, ValueHeadsConfig::num_parameters);
        let of_classifier = self.classification_head.as_ref().map_or(0, ClassificationHeadConfig::num_parameters);
        flat.split_at(flat.len() - of_value_heads - of_classifier)
    }

    /// Returns the flat parameters that give exactly the base model.
    pub fn base_parameters(&self, base_weights: &BaseWeights, seed: u64) -> Result<Vec<f32>> {
        let len = self.parameter_infos(UpdateRule::NoDecay).iter().map(ParameterInfo::num_elements).sum();
        let mut flat = Vec::with_capacity(len);
        match &self.implementation {
            AdapterImpl::Full(full) => {
                for spec in &full.specs {
                    flat.extend(base_weights.read(&spec.name)?.to_f32());
                }
            }
            AdapterImpl::Custom(custom) => flat.extend(custom.definition.initial_values(&self.modules, seed)),
            AdapterImpl::Svf(_) | AdapterImpl::Mix { .. } | AdapterImpl::Lora(_) => {}
        }
        flat.resize(len, 0.0);
        Ok(flat)
    }

    /// Returns the `ρ - 1` of each matrix whose singular values are changed, gathered from the expert-parallel `group`.
    pub fn singular_value_deltas(&self, flat: &[f32], group: &ProcessGroup) -> Vec<(&TargetModule, Vec<f64>)> {
        let (flat, _) = self.split_off_heads(flat);
        let local = match &self.implementation {
            AdapterImpl::Svf(svf) => svf.deltas(flat),
            AdapterImpl::Mix { svf, mix } => svf.deltas(&mix.logits(flat)),
            AdapterImpl::Lora(_) | AdapterImpl::Full(_) | AdapterImpl::Custom(_) => Vec::new(),
        };
        let mut by_name: HashMap<String, Vec<f64>> = group.all_gather_objects(local).into_iter().collect();
        self.all_modules().iter().filter_map(|module| Some((module, by_name.remove(&module.name)?))).collect()
    }

    pub fn mix(&self) -> Option<&Mix> {
        match &self.implementation {
            AdapterImpl::Mix { mix, .. } => Some(mix),
            _ => None,
        }
    }

    /// Makes the adapter to save, from the flat parameters of all ranks. A mix becomes an ordinary SVF adapter, which
    /// needs none of its components.
    pub fn to_stored(&self, model: &BaseModel, flat: &[f32]) -> Adapter {
        let (flat, flat_heads) = self.split_off_heads(flat);
        let modules = self.all_modules();
        let mut adapter = match &self.implementation {
            AdapterImpl::Svf(_) => Adapter::from_flat(model, None, modules, flat),
            AdapterImpl::Mix { mix, .. } => {
                let mut adapter = Adapter::from_flat(model, None, modules, &mix.logits(flat));
                let weights: Value = mix.describe(flat);
                adapter.manifest.made_from = Some(json!({ "mix": weights }));
                adapter
            }
            AdapterImpl::Lora(lora) => Adapter::from_flat(model, Some(*lora), modules, flat),
            AdapterImpl::Full(full) => {
                let lengths = self.all_specs(full).iter().map(|spec| (spec.name.clone(), spec.num_elements()));
                Adapter::from_tensors(model, full.kind, None, cut_by_name(lengths, flat))
            }
            AdapterImpl::Custom(custom) => {
                let infos = custom.definition.parameter_infos(modules);
                let lengths = infos.iter().map(|info| (info.name.clone(), info.num_elements()));
                let mut adapter = Adapter::from_tensors(model, AdapterKind::Custom, None, cut_by_name(lengths, flat));
                adapter.manifest.custom = Some(custom.name());
                adapter
            }
        };
        adapter.value_heads =
            self.value_heads.as_ref().map(|config| StoredValueHeads::from_parameters(config, flat_heads));
        if let Some(config) = &self.classification_head {
            adapter.classification_head = Some(Arc::new(ClassificationHead::from_flat(config.clone(), flat_heads)));
        }
        adapter
    }
}

/// Cuts `flat` into vectors of the given names and lengths.
fn cut_by_name(lengths: impl Iterator<Item = (String, usize)>, mut flat: &[f32]) -> BTreeMap<String, Vec<f32>> {
    let mut vectors = BTreeMap::new();
    for (name, len) in lengths {
        vectors.insert(name, flat.split_off(..len).expect("the flat vector covers every tensor").to_vec());
    }
    vectors
}
