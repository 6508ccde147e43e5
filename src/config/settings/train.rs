//! The keys of `[train]`.

use serde::{Deserialize, Serialize};

use crate::optim::Schedule;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainSettings {
    pub steps: usize,
    pub epochs: Option<f64>,
    pub batch_size: usize,
    pub learning_rate: f64,
    pub schedule: Schedule,
    pub warmup_steps: usize,
    pub weight_decay: f64,
    pub betas: [f64; 2],
    pub max_grad_norm: f64,
    pub max_length: usize,
    pub micro_batch_tokens: usize,
    pub recompute: Option<bool>,
    pub ep_size: usize,
    pub metric: Option<Metric>,
    pub generate_rows: Option<usize>,
    pub eval_every: usize,
    pub patience: Option<usize>,
    pub checkpoint_every: usize,
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            steps: 100,
            epochs: None,
            batch_size: 16,
            learning_rate: 0.01,
            schedule: Schedule::Constant,
            warmup_steps: 0,
            weight_decay: 0.0,
            betas: [0.9, 0.999],
            max_grad_norm: 1.0,
            max_length: 1024,
            micro_batch_tokens: 1024,
            recompute: None,
            ep_size: 1,
            metric: None,
            generate_rows: None,
            eval_every: 20,
            patience: None,
            checkpoint_every: 10,
        }
    }
}

/// What picks the best step and is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Accuracy,
    Reward,
    #[serde(alias = "perplexity")]
    Loss,
    TokenAccuracy,
    ExactMatch,
    TokenF1,
    RougeL,
    ValueError,
}

impl Metric {
    pub fn name(self) -> &'static str {
        ["accuracy", "reward", "loss", "token_accuracy", "exact_match", "token_f1", "rouge_l", "value_error"]
            [self as usize]
    }

    /// Whether it is measured on the reference answers, with nothing generated.
    pub fn is_teacher_forced(self) -> bool {
        matches!(self, Self::Loss | Self::TokenAccuracy | Self::ValueError)
    }

    /// Whether less is better of the metric with this name, which may also be that of column physics.
    pub fn lower_is_better(name: &str) -> bool {
        name == "loss" || name.ends_with("error")
    }

    pub fn is_better(self, score: f64, other: f64) -> bool {
        if Self::lower_is_better(self.name()) { score < other } else { score > other }
    }
}
