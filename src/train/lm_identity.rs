//! What identifies a language model's run, and what may change when it is resumed.

use serde::{Deserialize, Serialize};

use super::run_identity::{InputDigest, LoopConfig, RunIdentity};
use crate::adapter::esft::ExpertSelection;
use crate::config::{Config, Metric, Settings, TaskKind, TrainSettings};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LmIdentity {
    pub settings: Settings,
    /// The fingerprint of the model's weights.
    pub model: String,
    /// The digest of the task's rows.
    pub data: String,
    /// The digest of the adapters that a mix is made of.
    pub experts: String,
    pub selection: Option<ExpertSelection>,
    /// The chat template, unless it is the model's own.
    pub template: Option<String>,
    pub backend: String,
    /// Digests of the model's config, of the chat template in use, and of the tokenizer.
    #[serde(default)]
    pub model_config: Option<String>,
    #[serde(default)]
    pub chat_format: Option<String>,
    #[serde(default)]
    pub tokenizer: Option<String>,
    /// If not, the seed drew the splits, and a resumed run must draw them in the same way.
    #[serde(default)]
    pub has_fixed_splits: bool,
    /// The name of the user's [`Objective`](crate::Objective), if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub custom_objective: Option<String>,
    /// The name of the user's [`LinearAdapter`](crate::LinearAdapter), if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub custom_adapter: Option<String>,
    /// The digest of the teacher of a distillation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub teacher: Option<String>,
    /// The keys that the config left to their defaults.
    #[serde(skip)]
    pub defaulted_keys: Vec<&'static str>,
}

impl LmIdentity {
    /// Returns `config` for resuming this run. Where it leaves a key unset whose default may have changed since, with a
    /// release or with the device's free memory, the run's value stands.
    pub fn resuming(&self, config: &Config) -> Config {
        let mut config = config.clone();
        let saved = &self.settings;
        let method = &mut config.settings.method;
        if config.defaulted_keys.contains(&"method.too_long") {
            method.too_long = saved.method.too_long;
        }
        if config.defaulted_keys.contains(&"method.format_weight") {
            method.format_weight = saved.method.format_weight;
        }
        let task = &mut config.settings.task;
        if config.defaulted_keys.contains(&"task.prompt") && task.kind.has_inputs() {
            task.prompt.clone_from(&saved.task.prompt);
        }
        // Labels that were numbers stay numbers, though a file of `datasets` has names for them.
        let are_numbers = |labels: &&Vec<String>| labels.iter().all(|label| label.parse::<u64>().is_ok());
        if config.defaulted_keys.contains(&"task.labels") && task.kind == TaskKind::Choice {
            task.labels = saved.task.labels.as_ref().filter(are_numbers).cloned();
        }
        let train = &mut config.settings.train;
        train.micro_batch_tokens = train.micro_batch_tokens.or(saved.train.micro_batch_tokens);
        train.loss_chunk_tokens = train.loss_chunk_tokens.or(saved.train.loss_chunk_tokens);
        config
    }
}

impl RunIdentity for LmIdentity {
    type Settings = Settings;

    const COMMAND: &'static str = "temper train";

    const FREE_KEYS: &'static [&'static str] = &[
        "train.steps",
        "train.epochs",
        "train.checkpoint_every",
        "train.patience",
        "train.keep_rows",
        "train.recompute",
        "train.micro_batch_tokens",
        "train.loss_chunk_tokens",
        "train.ep_size",
        "model.source",
        "model.template",
        "model.kv_cache_gb",
        "task.train",
        "task.validation",
        "task.test",
        "task.schema",
        "task.header",
        "task.skip_bad_rows",
        "task.train_flag",
        "task.command",
        "task.directory",
        "task.python",
        "task.timeout",
        "task.memory_mb",
        "task.sandbox",
        "adapter.experts",
        "adapter.start",
        "adapter.selection",
        "method.mask",
        "method.teacher",
    ];

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn to_toml(&self) -> Result<String, toml::ser::Error> {
        self.settings.to_toml(&self.defaulted_keys)
    }

    fn loop_config(&self) -> LoopConfig {
        let TrainSettings { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps, .. } =
            self.settings.train;
        LoopConfig { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps }
    }

    fn backend(&self) -> &str {
        &self.backend
    }

    fn is_better(&self, score: f64, other: f64) -> bool {
        self.settings.train.metric.unwrap_or(Metric::Accuracy).is_better(score, other)
    }

    fn inputs(&self) -> Vec<InputDigest<'_>> {
        let rows = match (&self.settings.method.mask, &self.settings.task.schema) {
            (Some(_), _) => "rows or the mask",
            (None, Some(_)) => "rows or the schema",
            (None, None) => "rows",
        };
        vec![
            InputDigest { key: "model.source", description: "model's weights", digest: Some(&self.model) },
            InputDigest {
                key: "model.source",
                description: "settings in the model's config.json",
                digest: self.model_config.as_deref(),
            },
            InputDigest { key: "model.source", description: "tokenizer's files", digest: self.tokenizer.as_deref() },
            InputDigest { key: "task", description: rows, digest: Some(&self.data) },
            InputDigest {
                key: "model.template",
                description: "chat template's words",
                digest: Some(self.template.as_deref().unwrap_or_default()),
            },
            InputDigest {
                key: "model.template",
                description: "chat template's words",
                digest: self.chat_format.as_deref(),
            },
            InputDigest { key: "adapter.experts", description: "experts", digest: Some(&self.experts) },
            InputDigest { key: "method.teacher", description: "teacher's weights", digest: self.teacher.as_deref() },
        ]
    }
}
