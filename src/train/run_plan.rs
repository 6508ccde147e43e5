//! A run just before its weights are loaded: its final settings, the memory that it needs, and what the user is told.

use super::adapter_plan::AdapterPlan;
use super::memory::{self, ActivationPlan, activation_plans};
use super::probe::PROBE_STEP;
use super::train_data::{TrainData, describe_packs};
use crate::adapter::AdapterKind;
use crate::backend::{DeviceProfile, TransformerOps, WeightDtype};
use crate::config::{FORMAT_VERSION, Settings};
use crate::distributed::world;
use crate::memory::MemoryEstimate;
use crate::model::MemoryLimits;
use crate::pretrained::ModelFiles;
use crate::task::{Split, SplitEvaluator, Task};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The validation rows that are answered during a run in which the replies do not pick the step.
pub const DEFAULT_GENERATE_ROWS: usize = 32;

pub struct RunPlan<'a> {
    pub task: &'a Task<'a>,
    pub files: &'a ModelFiles,
    pub adapter: &'a AdapterPlan<'a>,
    pub data: &'a TrainData<'a>,
    pub dtype: WeightDtype,
    /// Whether the weights are in memory already.
    pub is_loaded: bool,
}

/// How a run divides its work so that it fits.
pub struct MemoryPlan {
    pub activations: ActivationPlan,
    pub loss_chunk_tokens: usize,
    /// The memory that the run needs, in words.
    pub description: String,
    /// The peak of the tensors on a GPU, without the weights if those are loaded already.
    pub device_bytes: f64,
}

impl RunPlan<'_> {
    /// Returns the settings with nothing left to a default that depends on the data, the model, the device or the day.
    pub fn resolved_settings(&self, memory: &MemoryPlan) -> Settings {
        let task = self.task;
        let mut settings = Settings {
            format_version: Some(FORMAT_VERSION),
            task: task.settings.clone(),
            ..task.config.settings.clone()
        };
        let Settings { model, adapter, method, train, .. } = &mut settings;
        model.template_date = self.files.tokenizer.template.uses_date().then(|| self.files.date.to_string());
        // Full fine-tuning of a list of layers leaves the embedding and the LM head alone, so there a list of all
        // layers does not mean the same as no list.
        if matches!(adapter.kind, AdapterKind::Svf | AdapterKind::Lora | AdapterKind::Custom) {
            let mut layers: Vec<usize> = self.adapter.modules.iter().map(|module| module.layer).collect();
            layers.dedup();
            adapter.layers = Some(layers);
        }
        method.fill_in_defaults(task.settings.kind);
        if let Some(heads) = &self.adapter.value_heads {
            method.head_size = Some(heads.width);
            method.beta.get_or_insert(heads.decoding.beta.into());
            method.top_k = Some(heads.decoding.top_k.unwrap_or(0));
        }
        if let Some(epochs) = train.epochs {
            let probe_steps = if adapter.head { PROBE_STEP } else { 0 };
            train.steps = probe_steps + self.data.sampler(train).steps_in(epochs);
        }
        train.micro_batch_tokens = Some(memory.activations.micro_batch_tokens);
        train.loss_chunk_tokens = Some(memory.loss_chunk_tokens);
        train.metric = Some(task.metric());
        if (task.is_supervised() || task.has_pairs()) && task.metric().is_teacher_forced() {
            train.generate_rows.get_or_insert(DEFAULT_GENERATE_ROWS);
        }
        settings
    }

    /// Chooses the fastest of the [`activation_plans`] that fits beside the work of `evaluators`. If none does, it refuses
    /// the run.
    pub fn plan_memory<B: TransformerOps>(
        &self,
        evaluators: &[&SplitEvaluator],
        profile: DeviceProfile,
    ) -> Result<MemoryPlan> {
        let config = self.task.config;
        let with_weights = |limits, profile| {
            let estimate = MemoryEstimate::new::<B>(&self.files.config, self.dtype, limits, profile);
            if self.is_loaded { estimate } else { estimate.with_model_weights(&self.files.ranks) }
        };
        // The run records one set of sizes, so all ranks take those of the rank with the least memory.
        let least_of_all_ranks = |own: usize| world().all_gather_objects(vec![own]).into_iter().min().unwrap_or(own);
        let loss_chunk_tokens = least_of_all_ranks(with_weights(self.files.limits, profile).loss_chunk_tokens());
        let limits = MemoryLimits { loss_chunk_tokens: Some(loss_chunk_tokens), ..self.files.limits };
        let estimate_for = |activations, profile| {
            let estimate = with_weights(limits, profile);
            let mut estimate =
                memory::with_training(estimate, self.adapter, self.files, config, self.data, activations);
            for evaluator in evaluators {
                estimate = estimate.with_evaluation(evaluator, config);
            }
            estimate
        };

        let plans = activation_plans(&config.settings.train, profile);
        let (&leanest, faster) = plans.split_last().expect("every config allows some plan");
        let mut activations =
            faster.iter().copied().find(|&plan| estimate_for(plan, profile).fits_safely()).unwrap_or(leanest);
        activations.micro_batch_tokens = least_of_all_ranks(activations.micro_batch_tokens);

        let mut description = estimate_for(activations, profile).check(&config.location("model.source"))?;
        if self.is_loaded {
            description += " beside the weights";
        }
        if profile.gpu.is_some() && config.settings.method_config().search().is_none() {
            description += &format!(", in micro-batches of {} tokens", activations.micro_batch_tokens);
        }
        if activations.gradient_checkpointing {
            description += ", recomputing each layer";
        }
        let device_bytes = estimate_for(activations, profile.apart_from_host()).peak_bytes();
        Ok(MemoryPlan { activations, loss_chunk_tokens, description, device_bytes })
    }

    /// Tells the user what is about to be trained.
    pub fn announce<B: TransformerOps>(
        &self,
        custom_objective: Option<String>,
        memory: &MemoryPlan,
        monitor: &dyn Monitor,
    ) {
        let model = self.files.source.name();
        monitor.note(&format!(
            "Model    {model} in {} on {}{}",
            self.dtype.name(),
            B::describe(),
            self.files.ranks.describe()
        ));
        let rows = Split::ALL.map(|split| format!("{} {split}", self.task.examples(split).len()));
        monitor.note(&format!("Data     {} rows", rows.join(", ")));
        if let TrainData::References { packs, .. } = self.data {
            monitor.note(&format!("Learns   from {}", describe_packs(packs)));
        }
        if let Some(name) = custom_objective {
            monitor.note(&format!("Loss     `{name}`, in place of the built-in one"));
        }
        if let Some(selection) = &self.adapter.selection {
            monitor.note(&format!("Selects  {}", selection.describe()));
        }
        monitor.note(&format!("Adapter  {}", self.adapter.describe()));
        monitor.note(&format!("Needs    {}", memory.description));
    }
}
