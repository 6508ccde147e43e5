//! A run just before its weights are loaded: its final settings, the memory that it needs, and what the user is told.

use super::adapter_plan::AdapterPlan;
use super::memory;
use super::train_data::{TrainData, describe_packs};
use crate::adapter::AdapterKind;
use crate::backend::{TransformerOps, WeightDtype};
use crate::config::{FORMAT_VERSION, Settings};
use crate::memory::MemoryEstimate;
use crate::pretrained::ModelFiles;
use crate::task::{RunEvaluators, Split, Task};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The validation rows that are answered during a run in which the replies do not pick the step.
const DEFAULT_GENERATE_ROWS: usize = 32;

pub struct RunPlan<'a> {
    pub task: &'a Task<'a>,
    pub files: &'a ModelFiles,
    pub adapter: &'a AdapterPlan<'a>,
    pub data: &'a TrainData<'a>,
    pub dtype: WeightDtype,
    /// Whether the weights are in memory already.
    pub is_loaded: bool,
}

pub struct MemoryPlan {
    /// The memory that the run needs, in words.
    description: String,
    pub gradient_checkpointing: bool,
}

impl RunPlan<'_> {
    /// Returns the settings with nothing left to a default that depends on the data, the model or the day.
    pub fn resolved_settings(&self) -> Settings {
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
            train.steps = self.data.sampler(train).steps_in(epochs);
        }
        train.metric = Some(task.metric());
        if task.is_supervised() && task.metric().is_teacher_forced() {
            train.generate_rows.get_or_insert(DEFAULT_GENERATE_ROWS);
        }
        settings
    }

    /// Refuses a run that does not fit in memory. Unless `train.recompute` decides, gradient checkpointing is turned on
    /// only if the run does not fit without it.
    pub fn check_memory<B: TransformerOps>(
        &self,
        evaluators: &RunEvaluators,
        device: &B::Device,
    ) -> Result<MemoryPlan> {
        let config = self.task.config;
        let check = |gradient_checkpointing: bool| {
            let mut estimate = MemoryEstimate::new::<B>(&self.files.config, self.dtype, device);
            if !self.is_loaded {
                estimate = estimate.with_model_weights(&self.files.ranks);
            }
            let description =
                memory::with_training(estimate, self.adapter, self.files, config, self.data, gradient_checkpointing)
                    .with_evaluation(&evaluators.selection, config)
                    .with_evaluation(evaluators.final_split(), config)
                    .check(&config.location("model.source"))?;
            Ok(MemoryPlan { description: description.to_string(), gradient_checkpointing })
        };
        match config.settings.train.recompute {
            Some(gradient_checkpointing) => check(gradient_checkpointing),
            None => check(false).or_else(|_| check(true)),
        }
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
        let beside = if self.is_loaded { " beside the weights" } else { "" };
        let recomputing = if memory.gradient_checkpointing { ", recomputing each layer" } else { "" };
        monitor.note(&format!("Needs    {}{beside}{recomputing}", memory.description));
    }
}
