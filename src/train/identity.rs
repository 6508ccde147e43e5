//! What a language model's run is a run of, and what may change when it is resumed.

use serde::{Deserialize, Serialize};

use super::state::{Pace, Subject};
use crate::adapter::esft::Selection;
use crate::config::{Config, Metric, Settings, TrainSettings};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub settings: Settings,
    pub model: String,
    pub data: String,
    pub experts: String,
    pub selection: Option<Selection>,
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
    /// The keys that the config left to their defaults.
    #[serde(skip)]
    pub defaulted: Vec<&'static str>,
}

impl Identity {
    /// `config` for resuming this run. Where it leaves a key unset whose default has changed since, the run's value stands.
    pub fn resuming(&self, config: &Config) -> Config {
        let (mut config, saved) = (config.clone(), &self.settings);
        let method = &mut config.settings.method;
        if config.defaulted.contains(&"method.too_long") {
            method.too_long = saved.method.too_long;
        }
        if config.defaulted.contains(&"method.format_weight") {
            method.format_weight = saved.method.format_weight;
        }
        config
    }
}

impl Subject for Identity {
    type Settings = Settings;

    const COMMAND: &'static str = "temper train";

    const FREE_KEYS: &'static [&'static str] = &[
        "train.steps",
        "train.epochs",
        "train.checkpoint_every",
        "train.patience",
        "train.recompute",
        "train.ep_size",
        "model.source",
        "model.template",
        "task.train",
        "task.validation",
        "task.test",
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
    ];

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn to_toml(&self) -> Result<String, toml::ser::Error> {
        self.settings.to_toml(&self.defaulted)
    }

    fn pace(&self) -> Pace {
        let TrainSettings { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps, .. } =
            self.settings.train;
        Pace { steps, eval_every, checkpoint_every, patience, schedule, warmup_steps }
    }

    fn backend(&self) -> &str {
        &self.backend
    }

    fn is_better(&self, score: f64, other: f64) -> bool {
        self.settings.train.metric.unwrap_or(Metric::Accuracy).is_better(score, other)
    }

    fn inputs(&self) -> Vec<(&'static str, &'static str, Option<&str>)> {
        let rows = if self.settings.method.mask.is_some() { "rows or the mask" } else { "rows" };
        vec![
            ("model.source", "model's weights", Some(&self.model)),
            ("model.source", "settings in the model's config.json", self.model_config.as_deref()),
            ("model.source", "tokenizer's files", self.tokenizer.as_deref()),
            ("task", rows, Some(&self.data)),
            ("model.template", "chat template's words", Some(self.template.as_deref().unwrap_or_default())),
            ("model.template", "chat template's words", self.chat_format.as_deref()),
            ("adapter.experts", "experts", Some(&self.experts)),
        ]
    }
}
