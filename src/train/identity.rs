//! What a language model's run is a run of, and what may change when it is resumed.

use serde::{Deserialize, Serialize};

use super::state::{Pace, Subject};
use crate::adapter::esft::Selection;
use crate::config::{Metric, Settings, TrainSettings};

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
}

impl Subject for Identity {
    type Settings = Settings;

    const FREE_KEYS: &'static [&'static str] = &[
        "train.steps",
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
        self.settings.to_toml()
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
            ("task", rows, Some(&self.data)),
            ("model.template", "chat template's words", self.template.as_deref()),
            ("adapter.experts", "experts", Some(&self.experts)),
        ]
    }
}
