//! From a config's `[adapter]` to the adapter that is trained and its initial parameters.

use std::collections::BTreeSet;
use std::sync::Arc;

use rand_distr::{Distribution, StandardNormal};
use serde_json::json;

use super::adapter_targets::{chosen_layers, is_in_layers, select_targets};
use super::mix_components::{check_mix_weights, names_of};
use super::probe::PROBE_STEP;
use crate::adapter::classification_head::ClassificationHeadConfig;
use crate::adapter::esft::ExpertSelection;
use crate::adapter::value_heads::ValueHeadsConfig;
use crate::adapter::{
    Adapter, AdapterDefinition, AdapterImpl, AdapterKind, CustomAdapter, Full, Lora, MixWeighting, NamedAdapter,
    ParamSpec, ShardedAdapter, TargetModule, TrainableAdapter,
};
use crate::backend::TransformerOps;
use crate::config::{AdapterConfig, Config, MixConfig, SvfConfig};
use crate::distributed::{ParallelGroups, ParamBlock, ParamPartition};
use crate::linear::ModelShape;
use crate::model::ModelConfig;
use crate::pretrained::Pretrained;
use crate::util::error::Result;
use crate::util::monitor::Monitor;
use crate::util::random::stream;

/// All that can be settled about the adapter before the model's weights are loaded.
pub struct AdapterPlan<'a> {
    config: &'a Config,
    adapter_config: AdapterConfig,
    /// Declares the parameters of a LoRA or of a custom adapter.
    definition: Option<Arc<dyn AdapterDefinition>>,
    pub modules: Vec<TargetModule>,
    /// The tensors that full fine-tuning replaces.
    replaced: Vec<ParamSpec>,
    /// The adapters that a mix is made of, by name.
    components: Vec<NamedAdapter>,
    /// The adapter that training continues.
    start: Option<&'a Adapter>,
    /// The layers that are adapted. `None` is the whole model.
    layers: Option<Vec<usize>>,
    pub value_heads: Option<ValueHeadsConfig>,
    pub classification_head: Option<ClassificationHeadConfig>,
    pub selection: Option<ExpertSelection>,
}

/// An adapter that is ready to train, with this rank's flat initial parameters.
pub struct InitializedAdapter<B: TransformerOps> {
    pub adapter: TrainableAdapter<B>,
    pub initial: Vec<f32>,
}

impl<'a> AdapterPlan<'a> {
    pub fn new(
        config: &'a Config,
        model_config: &ModelConfig,
        components: Vec<NamedAdapter>,
        custom: Option<Arc<dyn AdapterDefinition>>,
    ) -> Result<Self> {
        let adapter_config = config.settings.adapter_config();
        let layers = chosen_layers(config, model_config.num_layers())?;
        let mut modules: Vec<TargetModule> =
            model_config.target_modules().filter(|module| is_in_layers(&layers, Some(module.layer))).collect();
        let mut definition = custom;
        match &adapter_config {
            AdapterConfig::Svf(_) | AdapterConfig::Custom => modules = select_targets(config, modules)?,
            AdapterConfig::Lora(lora) => {
                modules = select_targets(config, modules)?;
                definition = Some(Arc::new(Lora { rank: lora.rank, alpha: lora.alpha }));
            }
            AdapterConfig::Mix(mix) => {
                check_mix_weights(config, mix, &components)?;
                modules.retain(|module| components.iter().any(|component| component.adapter.adapts(module)));
            }
            AdapterConfig::Full | AdapterConfig::Esft(_) => {}
        }
        if let Some(definition) = &definition {
            modules.retain(|module| !definition.declared_parameters(module).is_empty());
            if modules.is_empty() {
                let problem = format!("the adapter `{}` has no parameter on these matrices", definition.adapter_name());
                return Err(config.error("adapter.targets", problem, "choose matrices that it adapts"));
            }
        }
        Ok(Self {
            config,
            adapter_config,
            definition,
            modules,
            replaced: Vec::new(),
            components,
            start: None,
            layers,
            value_heads: None,
            classification_head: None,
            selection: None,
        })
    }

    fn kind(&self) -> AdapterKind {
        self.config.settings.adapter.kind
    }

    /// Adds a classification head, and leaves alone the layers that it does not read.
    pub fn add_classification_head(&mut self, head: ClassificationHeadConfig) -> Result<()> {
        let depth = head.depth();
        self.modules.retain(|module| module.layer < depth);
        if self.modules.is_empty() {
            let problem =
                format!("a classification head reads only the first {depth} layers, and none of them is adapted");
            return Err(self.config.error("adapter.layers", problem, "choose some of those, or remove the key"));
        }
        self.classification_head = Some(head);
        Ok(())
    }

    /// Limits the plan to these experts of a sparse model.
    pub fn select_experts(&mut self, mut selection: ExpertSelection) -> Result<()> {
        for (&layer, experts) in &mut selection.experts {
            if !is_in_layers(&self.layers, Some(layer)) {
                experts.clear();
            }
        }
        self.modules
            .retain(|module| selection.contains(module) || (selection.non_expert_modules && !module.in_expert()));
        if self.modules.is_empty() {
            return Err(self.config.error(
                "adapter.layers",
                "no selected expert is in these layers",
                "choose other layers",
            ));
        }
        self.selection = Some(selection);
        Ok(())
    }

    /// Has training continue from `start`, which must be the same kind of adapter on the same tensors.
    pub fn continue_from(&mut self, start: &'a Adapter, model_config: &ModelConfig) -> Result<()> {
        // A probe has only its head, which is fitted anew.
        if start.tensors.is_empty() && start.classification_head.is_some() {
            return Ok(());
        }
        let refuse = |problem: &str, help: String| Err(self.config.error("adapter.start", problem, help));
        if let (Some(stored), Some(new)) = (&start.value_heads, &self.value_heads) {
            let old = &stored.config;
            let sizes = |heads: &ValueHeadsConfig| [heads.q_heads, heads.width, heads.hidden, heads.vocabulary];
            if sizes(old) != sizes(new) {
                let two_qs = old.q_heads == 2;
                let help =
                    format!("use its model, with `method.two_qs = {two_qs}` and `method.head_size = {}`", old.width);
                return refuse("its value heads have other sizes", help);
            }
        }
        if start.manifest.kind != self.kind() {
            return refuse("it is of another kind", format!("set `adapter.kind = {}`", json!(start.manifest.kind)));
        }
        if let (Some(Lora { rank, alpha }), AdapterConfig::Lora(lora)) = (start.manifest.lora, &self.adapter_config)
            && (rank != lora.rank || alpha != lora.alpha)
        {
            return refuse(
                "it has another rank or alpha",
                format!("set `adapter.rank = {rank}` and `adapter.alpha = {alpha}`"),
            );
        }
        if let (Some(name), Some(definition)) = (&start.manifest.custom, &self.definition)
            && *name != definition.adapter_name()
        {
            return refuse("it is another custom adapter", format!("give the trainer the adapter `{name}`"));
        }
        if !self.covers_the_tensors_of(start, model_config) {
            let help = "set `adapter.targets` and `adapter.layers` to those that `temper inspect` shows";
            return refuse("it is on other matrices", help.into());
        }
        if self.kind() == AdapterKind::Experts && start.manifest.selection != self.selection {
            let help = "leave out `adapter.selection` and its two flags, and it keeps its own";
            return refuse("it has other experts", help.into());
        }
        model_config.check_esft_adapter(start)?;
        self.start = Some(start);
        Ok(())
    }

    fn covers_the_tensors_of(&self, start: &Adapter, model_config: &ModelConfig) -> bool {
        match (self.kind(), &self.definition) {
            (AdapterKind::Experts, _) => true,
            (AdapterKind::Full, _) => {
                let is_frozen_now = |spec: &ParamSpec| !is_in_layers(&self.layers, spec.layer);
                !model_config
                    .param_specs()
                    .iter()
                    .any(|spec| is_frozen_now(spec) && start.tensors.contains_key(&spec.name))
            }
            (AdapterKind::Custom, Some(definition)) => {
                let names: BTreeSet<String> =
                    definition.parameter_infos(&self.modules).into_iter().map(|info| info.name).collect();
                names.iter().eq(start.tensors.keys())
            }
            _ => {
                let adapted = model_config.target_modules().filter(|module| start.adapts(module));
                adapted.map(|module| module.name).eq(self.modules.iter().map(|module| module.name.clone()))
            }
        }
    }

    /// Settles which tensors full fine-tuning replaces. This must wait for the weight files, since only they show
    /// whether the LM head is a tensor of its own.
    pub fn choose_replaced_tensors(&mut self, model_config: &ModelConfig) {
        if !self.kind().is_dense() {
            return;
        }
        self.replaced = match &self.selection {
            Some(selection) => model_config.esft_params(selection),
            None => {
                model_config.param_specs().into_iter().filter(|spec| is_in_layers(&self.layers, spec.layer)).collect()
            }
        };
    }

    /// Returns the modules whose SVD is needed.
    pub fn svf_modules(&self) -> &[TargetModule] {
        if matches!(self.kind(), AdapterKind::Svf | AdapterKind::Mix) { &self.modules } else { &[] }
    }

    fn num_parameters_on(&self, module: &TargetModule) -> usize {
        match &self.definition {
            Some(definition) => definition.num_parameters(module),
            None if self.kind().is_dense() => 0,
            None => module.num_singular_values(),
        }
    }

    /// Returns the parameters that a forward pass holds for one adapter. A mix counts as the SVF adapter that it makes.
    pub fn num_parameters(&self) -> f64 {
        let on_modules = self.modules.iter().map(|module| self.num_parameters_on(module) as f64);
        on_modules.chain(self.replaced.iter().map(|spec| spec.num_elements() as f64)).sum()
    }

    /// Returns the number of elements in the largest tensor that is trained whole, or 0 if there is none.
    pub fn largest_replaced_tensor(&self) -> usize {
        self.replaced.iter().map(ParamSpec::num_elements).max().unwrap_or(0)
    }

    pub fn describe(&self) -> String {
        let count = self.num_parameters();
        let num_matrices = self.modules.len();
        let adapter = match &self.adapter_config {
            AdapterConfig::Full if self.replaced.is_empty() => "none".to_owned(),
            AdapterConfig::Full | AdapterConfig::Esft(_) => {
                format!("all {count} numbers of {} tensors", self.replaced.len())
            }
            AdapterConfig::Svf(_) => format!("{count} singular values of {num_matrices} matrices"),
            AdapterConfig::Lora(lora) => format!("{count} numbers of rank {} on {num_matrices} matrices", lora.rank),
            AdapterConfig::Mix(_) => format!("a mix of {}", names_of(&self.components)),
            AdapterConfig::Custom => {
                let name = self.definition.as_ref().map(|definition| definition.adapter_name()).unwrap_or_default();
                format!("{count} numbers of `{name}` on {num_matrices} matrices")
            }
        };
        if let Some(head) = &self.classification_head {
            let ModelShape { num_labels, num_dense, num_sparse } = head.shape();
            let head =
                format!("a head from {num_dense} hidden features and {num_sparse} n-grams to {num_labels} labels");
            let train = &self.config.settings.train;
            let is_fine_tuned = train.steps > PROBE_STEP || train.epochs.is_some();
            return if is_fine_tuned { format!("{adapter}; {head}") } else { head };
        }
        let Some(heads) = &self.value_heads else { return adapter };
        format!(
            "{adapter}; value heads with {} trained numbers",
            heads.num_parameters() - heads.num_target_parameters()
        )
    }

    /// Returns a hash of a mix's components, which tells whether they have changed.
    pub fn components_digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, values) in self.components.iter().flat_map(|component| &component.adapter.tensors) {
            hasher.update(name.as_bytes()).update(bytemuck::cast_slice(values));
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }

    /// Returns which rank holds which of the flat parameters.
    pub fn partition(&self, model_config: &ModelConfig, groups: &ParallelGroups) -> ParamPartition {
        if self.kind().is_dense() {
            let owners = model_config.expert_ranks(groups);
            let blocks = self
                .replaced
                .iter()
                .map(|spec| ParamBlock { len: spec.num_elements(), owner: owners.get(&spec.name).copied() });
            return ParamPartition::new(groups, blocks);
        }
        let blocks = self.modules.iter().map(|module| ParamBlock {
            len: self.num_parameters_on(module),
            owner: model_config.expert_rank(module, groups),
        });
        ParamPartition::new(groups, blocks)
    }

    /// Builds this rank's share of the adapter on the loaded model.
    pub fn build<B: TransformerOps>(
        self,
        model: &Pretrained<B>,
        custom: Option<&CustomAdapter<B>>,
        monitor: &dyn Monitor,
    ) -> Result<InitializedAdapter<B>> {
        let decoder = &model.decoder;
        let seed = self.config.settings.seed;
        let partition = self.partition(&decoder.config, &decoder.ranks);
        let local_modules: Vec<TargetModule> =
            self.modules.iter().filter(|module| decoder.config.is_local(module, &decoder.ranks)).cloned().collect();
        if let (Some(start), None) = (self.start, custom) {
            start.check_compatible(&model.identity, &self.modules, &self.replaced)?;
        }

        let (implementation, mut initial) = match &self.adapter_config {
            AdapterConfig::Svf(svf) => {
                let logits = match self.start {
                    Some(start) => start.flatten(&local_modules),
                    None => partition.local_shard(self.initial_logits(svf)),
                };
                (AdapterImpl::Svf(model.svf(&local_modules, monitor)?), logits)
            }
            AdapterConfig::Lora(config) => {
                let lora = Lora { rank: config.rank, alpha: config.alpha };
                let factors = match self.start {
                    Some(start) => start.flatten(&local_modules),
                    None => lora.initial_values(&local_modules, seed),
                };
                (AdapterImpl::Lora(lora), factors)
            }
            AdapterConfig::Custom => {
                let custom = custom.expect("the config was checked against the trainer's adapter");
                custom.check(&local_modules, seed, &decoder.device)?;
                let values = match self.start {
                    Some(start) => model.custom_parameters(start, custom)?.values,
                    None => custom.definition.initial_values(&local_modules, seed),
                };
                (AdapterImpl::Custom(custom.clone()), values)
            }
            AdapterConfig::Full | AdapterConfig::Esft(_) => {
                let specs = decoder.config.local_params(self.replaced.clone(), &decoder.ranks);
                let values = self.initial_tensors(&specs, model)?;
                (AdapterImpl::Full(Full { kind: self.kind(), specs, dtype: decoder.weight_dtype }), values)
            }
            AdapterConfig::Mix(mix) => {
                let weighting = MixWeighting { per_matrix: mix.per_matrix, normalize: mix.normalize };
                (model.mix(&self.components, weighting, monitor)?.implementation, self.initial_mix_weights(mix))
            }
        };
        if let Some(heads) = &self.value_heads {
            initial.extend(match self.start.and_then(|start| start.value_heads.as_ref()) {
                Some(stored) => stored.parameters()?,
                None => heads.initial_values(seed),
            });
        }

        // A classification head gets its values from the probe.
        initial.resize(initial.len() + self.classification_head.as_ref().map_or(0, |head| head.num_parameters()), 0.0);
        let mut adapter = TrainableAdapter::new(local_modules, implementation, &decoder.device);
        adapter.value_heads = self.value_heads;
        adapter.classification_head = self.classification_head;
        if decoder.ranks.experts.size > 1 {
            adapter.sharded = Some(ShardedAdapter { modules: self.modules, specs: self.replaced, partition });
        }
        Ok(InitializedAdapter { adapter, initial })
    }

    /// Draws the logits of all ranks, so that they do not depend on the number of ranks.
    fn initial_logits(&self, svf: &SvfConfig) -> Vec<f32> {
        let rng = stream(self.config.settings.seed, "initial logits", &[]);
        let noise = StandardNormal.sample_iter(rng).take(self.num_parameters() as usize);
        noise.map(|noise: f64| (svf.init_mean + svf.init_std * noise) as f32).collect()
    }

    fn initial_tensors<B: TransformerOps>(&self, specs: &[ParamSpec], model: &Pretrained<B>) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(specs.iter().map(ParamSpec::num_elements).sum());
        for spec in specs {
            match self.start.and_then(|start| start.tensors.get(&spec.name)) {
                Some(tuned) => values.extend(tuned),
                None => values.extend(model.svd_cache.base_weights.read(&spec.name)?.to_f32()),
            }
        }
        Ok(values)
    }

    fn initial_mix_weights(&self, mix: &MixConfig) -> Vec<f32> {
        let num_components = self.components.len();
        let weights = mix.weights.clone().unwrap_or_else(|| vec![1.0 / num_components as f64; num_components]);
        let row: Vec<f32> = weights.into_iter().map(|weight| weight as f32).collect();
        row.repeat(if mix.per_matrix { self.modules.len() } else { 1 })
    }
}
