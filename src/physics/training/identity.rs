//! What a checkpoint records of a physics run, so that only the same run can resume from it.

use serde::{Deserialize, Serialize};

use crate::physics::config::{Settings, TrainSettings};
use crate::physics::spec::NetworkSpec;
use crate::train::run_identity::{InputDigest, LoopConfig, RunIdentity};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PhysicsIdentity {
    #[serde(rename = "physics")]
    pub settings: Settings,
    #[serde(rename = "design")]
    pub spec: NetworkSpec,
    #[serde(rename = "data")]
    pub data_digest: String,
    pub backend: String,
}

impl RunIdentity for PhysicsIdentity {
    type Settings = Settings;

    const COMMAND: &'static str = "temper physics train";

    const FREE_KEYS: &'static [&'static str] = &[
        "train.steps",
        "train.checkpoint_every",
        "train.patience",
        "data.train",
        "data.validation",
        "data.test",
        "data.check_budgets",
    ];

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn to_toml(&self) -> Result<String, toml::ser::Error> {
        toml::to_string(&self.settings)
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
        score < other
    }

    fn inputs(&self) -> Vec<InputDigest<'_>> {
        vec![InputDigest { key: "data.train", description: "records", digest: Some(&self.data_digest) }]
    }
}
