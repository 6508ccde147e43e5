//! The keys of `[method]`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::TaskKind;
use crate::backend::lm_head::KlDirection;

/// The keys of every method. Each is documented on its method's own type, in `config/method.rs`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MethodSettings {
    /// How the adapter is trained.
    pub kind: MethodKind,

    // The keys of `ReinforceConfig`. ILQL shares `temperature` and `normalize_rewards`.
    pub samples: usize,
    pub temperature: Option<f64>,
    pub baseline: Option<Baseline>,
    pub normalize_rewards: bool,
    pub reward_clip: Option<f64>,
    pub kl: f64,
    pub kl_direction: KlDirection,
    pub entropy: Option<f64>,
    pub updates: usize,
    pub clip_low: f64,
    pub clip_high: f64,
    pub redraws: usize,
    pub cut_replies: CutReplies,

    // The key of `DistillConfig`, which shares `samples`, `temperature` and `kl_direction`.
    pub teacher: Option<String>,

    // The keys of the searches: `SearchConfig`, `RandomShootingConfig`, `CemConfig` and `EsConfig`.
    pub population: usize,
    pub fitness: Fitness,
    pub tie_break: bool,
    pub bounds: [f64; 2],
    pub moving_average: f64,
    pub reevaluate_best: bool,
    pub elite_ratio: f64,
    pub min_deviation: f64,
    pub sigma: f64,

    // The keys of `SupervisedConfig`. REINFORCE shares `format_weight`, and ILQL and DPO `too_long`.
    pub mask_prompt: bool,
    pub labels_only: bool,
    pub format_weight: f64,
    pub too_long: TooLong,
    pub packing: Packing,
    pub random_concat_ratio: f64,
    pub balance: f64,

    // The keys of `IlqlConfig`. A classification head shares `head_learning_rate`, and DPO `beta`.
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
            updates: 1,
            clip_low: 0.2,
            clip_high: 0.2,
            redraws: 0,
            cut_replies: CutReplies::Keep,
            teacher: None,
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

impl MethodSettings {
    /// Returns the sampling temperature. Under REINFORCE, one sample for each prompt selects the greedy recipe of the
    /// Transformer² paper.
    pub fn temperature(&self) -> f64 {
        self.temperature.unwrap_or(if self.samples == 1 && self.kind != MethodKind::Distill { 0.0 } else { 1.0 })
    }

    /// Returns DPO's `beta`.
    pub fn dpo_beta(&self) -> f64 {
        self.beta.unwrap_or(0.1)
    }

    /// Returns REINFORCE's baseline. One sample for each prompt has none, as in the Transformer² paper.
    pub fn baseline(&self) -> Baseline {
        self.baseline.unwrap_or(if self.samples == 1 { Baseline::None } else { Baseline::LeaveOneOut })
    }

    /// Sets `temperature`, `baseline`, `entropy` and DPO's `beta` to their resolved values, so that they are saved.
    pub fn fill_in_defaults(&mut self, task: TaskKind) {
        if self.kind == MethodKind::Dpo {
            self.beta = Some(self.dpo_beta());
        }
        self.temperature = Some(self.temperature());
        self.baseline = Some(self.baseline());
        self.entropy = Some(self.entropy(task));
    }

    /// Returns whether every sample is one prompt and its reply, with only the reply trained.
    pub fn keeps_replies_apart(&self) -> bool {
        self.mask_prompt && self.random_concat_ratio == 0.0 && self.packing != Packing::CutAndFill
    }

    /// Returns the weight of the entropy bonus.
    ///
    /// Without a bonus, sampled choices soon settle on a few labels and stop trying the others. Free replies get
    /// none, since it would pay them for rambling.
    pub fn entropy(&self, task: TaskKind) -> f64 {
        self.entropy.unwrap_or(if self.samples > 1 && task == TaskKind::Choice { 0.3 } else { 0.0 })
    }
}

/// The training methods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MethodKind {
    /// The REINFORCE policy gradient.
    Reinforce,
    /// Supervised fine-tuning.
    Supervised,
    /// Implicit language Q-learning.
    Ilql,
    /// Direct preference optimisation.
    Dpo,
    /// On-policy distillation from a teacher.
    Distill,
    /// Random search.
    RandomShooting,
    /// The cross-entropy method.
    Cem,
    /// Evolution strategies.
    Es,
}

impl MethodKind {
    /// Returns whether the method compares candidates, and takes no gradient of the model.
    pub fn is_search(self) -> bool {
        matches!(self, Self::RandomShooting | Self::Cem | Self::Es)
    }
}

/// What happens to a training sample that has more than `train.max_length` tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TooLong {
    /// It is split into several samples.
    Split,
    /// It is truncated, and keeps its start.
    Cut,
    /// It is truncated, and keeps its end.
    CutStart,
    /// It is left out.
    Drop,
    /// It is an error.
    Refuse,
}

/// How training samples are packed into rows of up to `train.max_length` tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Packing {
    /// Each sample is a row.
    None,
    /// A row holds as many whole samples as fit.
    Whole,
    /// Every row is filled, and a sample that does not fit goes on in the next row.
    CutAndFill,
}

/// What a search ranks its candidates by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fitness {
    /// The grader's mean score of the candidate's replies.
    Score,
    /// The log-likelihood of the targets under the candidate, with nothing generated.
    Likelihood,
}

/// What REINFORCE subtracts from a reward to make its advantage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Baseline {
    /// The mean reward of the other samples of the same prompt, as in RLOO.
    LeaveOneOut,
    /// Nothing: the advantage is the reward.
    None,
}

/// What REINFORCE makes of a reply that reached the limit on new tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CutReplies {
    /// It is graded and trained like any other.
    Keep,
    /// It is not trained, though its reward still counts in the baseline of the others.
    Mask,
    /// It counts as a reply that broke the grader does: as wrong, or with the lowest reward of its step.
    Penalize,
}
