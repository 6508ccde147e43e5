//! The keys of `[method]`.

use super::TaskKind;
use crate::backend::lm_head::KlDirection;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MethodSettings {
    pub kind: MethodKind,
    pub samples: usize,
    pub temperature: Option<f64>,
    pub baseline: Option<Baseline>,
    pub normalize_rewards: bool,
    pub reward_clip: Option<f64>,
    pub kl: f64,
    pub kl_direction: KlDirection,
    pub entropy: Option<f64>,
    pub population: usize,
    pub fitness: Fitness,
    pub tie_break: bool,
    pub bounds: [f64; 2],
    pub moving_average: f64,
    pub reevaluate_best: bool,
    pub elite_ratio: f64,
    pub min_deviation: f64,
    pub sigma: f64,
    pub mask_prompt: bool,
    pub labels_only: bool,
    pub format_weight: f64,
    pub too_long: TooLong,
    pub packing: Packing,
    pub random_concat_ratio: f64,
    pub balance: f64,
    pub tau: f64,
    pub gamma: f64,
    pub cql_scale: f64,
    pub awac_scale: f64,
    pub awac_beta: f64,
    pub alpha: f64,
    pub sync_every: usize,
    pub two_qs: bool,
    pub head_size: Option<usize>,
    pub head_learning_rate: f64,
    pub beta: Option<f64>,
    pub top_k: Option<usize>,
    pub mask: Option<PathBuf>,
}

impl Default for MethodSettings {
    fn default() -> Self {
        Self {
            kind: MethodKind::Reinforce,
            samples: 8,
            temperature: None,
            baseline: None,
            normalize_rewards: false,
            reward_clip: None,
            kl: 0.0,
            kl_direction: KlDirection::PolicyBase,
            entropy: None,
            population: 32,
            fitness: Fitness::Score,
            tie_break: false,
            bounds: [0.0, 1.0],
            moving_average: 0.0,
            reevaluate_best: true,
            elite_ratio: 0.2,
            min_deviation: 0.01,
            sigma: 0.1,
            mask_prompt: true,
            labels_only: false,
            format_weight: 0.0,
            too_long: TooLong::Cut,
            packing: Packing::None,
            random_concat_ratio: 0.0,
            balance: 0.0,
            tau: 0.7,
            gamma: 0.99,
            cql_scale: 0.1,
            awac_scale: 1.0,
            awac_beta: 0.0,
            alpha: 0.2,
            sync_every: 1,
            two_qs: true,
            head_size: None,
            head_learning_rate: 0.001,
            beta: None,
            top_k: None,
            mask: None,
        }
    }
}

/// One sample for each prompt selects the paper's recipe: greedy, and without a baseline.
impl MethodSettings {
    pub fn temperature(&self) -> f64 {
        self.temperature.unwrap_or(if self.samples == 1 { 0.0 } else { 1.0 })
    }

    pub fn baseline(&self) -> Baseline {
        self.baseline.unwrap_or(if self.samples == 1 { Baseline::None } else { Baseline::LeaveOneOut })
    }

    /// Sets the keys whose defaults are worked out when they are asked for.
    pub fn fill_in_defaults(&mut self, task: TaskKind) {
        self.temperature = Some(self.temperature());
        self.baseline = Some(self.baseline());
        self.entropy = Some(self.entropy(task));
    }

    /// Whether every sample is one prompt and its reply, with only the reply trained.
    pub fn keeps_replies_apart(&self) -> bool {
        self.mask_prompt && self.random_concat_ratio == 0.0 && self.packing != Packing::CutAndFill
    }

    /// The small sum keeps 0.29 of 100 from being rounded down to 28.
    pub fn num_elites(&self) -> usize {
        (self.elite_ratio * self.population as f64 + 1e-9) as usize
    }

    /// Without a bonus, sampled choices soon settle on a few labels and stop trying the others. Free replies get
    /// none, since it would pay them for rambling.
    pub fn entropy(&self, task: TaskKind) -> f64 {
        self.entropy.unwrap_or(if self.samples > 1 && task == TaskKind::Choice { 0.3 } else { 0.0 })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MethodKind {
    Reinforce,
    Supervised,
    Ilql,
    RandomShooting,
    Cem,
    Es,
}

impl MethodKind {
    /// Whether it compares candidates, and takes no gradient of the model.
    pub fn is_search(self) -> bool {
        matches!(self, Self::RandomShooting | Self::Cem | Self::Es)
    }
}

/// What becomes of a training sample that has more than `train.max_length` tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TooLong {
    Split,
    Cut,
    CutStart,
    Drop,
    Refuse,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Packing {
    None,
    Whole,
    CutAndFill,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fitness {
    Score,
    Likelihood,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Baseline {
    LeaveOneOut,
    None,
}
