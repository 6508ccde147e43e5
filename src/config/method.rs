//! The settings of each training method, as a type of its own.
//!
//! TOML files and checkpoints hold the flat [`MethodSettings`](super::settings::MethodSettings), because serde's tagged
//! enums lose the path of an error. [`Settings::method_config`] converts it after parsing.

use std::path::PathBuf;

use super::settings::{Baseline, CutReplies, Fitness, MethodKind, Packing, Settings, TooLong};
use crate::backend::lm_head::KlDirection;

/// The training method that `method.kind` selects, with the keys of `[method]` that apply to it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum MethodConfig {
    /// The REINFORCE policy gradient on graded replies.
    Reinforce(ReinforceConfig),
    /// Supervised fine-tuning: cross-entropy on reference replies or texts.
    Supervised(SupervisedConfig),
    /// Implicit language Q-learning on rated texts or conversations.
    Ilql(IlqlConfig),
    /// Direct preference optimisation on pairs of a chosen and a rejected reply.
    Dpo(DpoConfig),
    /// On-policy distillation: the KL divergence from a teacher on the model's own replies.
    Distill(DistillConfig),
    /// A search that draws candidates uniformly and moves to the best.
    RandomShooting(RandomShootingConfig),
    /// The cross-entropy method: a search that fits a normal distribution to the best candidates.
    Cem(CemConfig),
    /// Evolution strategies: a search that estimates a gradient from mirrored pairs of candidates.
    Es(EsConfig),
}

/// The settings of `method.kind = "reinforce"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ReinforceConfig {
    /// The number of replies that are sampled for each prompt.
    pub samples: usize,
    /// The sampling temperature. 0 is greedy decoding.
    pub temperature: f64,
    /// What is subtracted from a reward to make its advantage.
    pub baseline: Baseline,
    /// Whether the rewards of a step are standardised.
    pub normalize_rewards: bool,
    /// The largest magnitude of a reward after any standardisation. `None` clips nothing.
    pub reward_clip: Option<f64>,
    /// The weight of the KL divergence from the base model.
    pub kl: f64,
    /// Which way that divergence is taken.
    pub kl_direction: KlDirection,
    /// The weight of the entropy bonus.
    pub entropy: f64,
    /// The weight of the loss that teaches the model to give only labels when it is decoded without a constraint.
    pub format_weight: f64,
    /// The number of updates on each step's replies. From the second on, the loss is PPO's clipped one.
    pub updates: usize,
    /// How far the ratio of a token's new probability to its old one may fall below 1 before it is clipped.
    pub clip_low: f64,
    /// How far that ratio may rise above 1.
    pub clip_high: f64,
    /// How often in a step the groups with equal rewards are replaced by groups of other prompts.
    pub redraws: usize,
    /// What becomes of a reply that reached the limit on new tokens.
    pub cut_replies: CutReplies,
}

/// The settings of `method.kind = "dpo"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct DpoConfig {
    /// The scale of the implicit reward. A higher one keeps the model closer to the base model.
    pub beta: f64,
    /// What happens to a pair with a side of more than `train.max_length` tokens.
    pub too_long: TooLong,
}

/// The settings of `method.kind = "distill"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct DistillConfig {
    /// A model's name or folder, or the folder of a run or an adapter.
    pub teacher: String,
    /// The number of replies that are sampled for each prompt.
    pub samples: usize,
    /// The sampling temperature. The divergence is always taken at 1.
    pub temperature: f64,
    /// Which way the divergence is taken, where the teacher stands in for the base model.
    pub kl_direction: KlDirection,
}

/// The settings of `method.kind = "supervised"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct SupervisedConfig {
    /// Whether the prompt's tokens are left out of the loss.
    pub mask_prompt: bool,
    /// Whether the softmax covers only the labels of a `choice` task, rather than the whole vocabulary.
    pub labels_only: bool,
    /// The weight of the loss that teaches the model to give only labels when it is decoded without a constraint.
    pub format_weight: f64,
    /// What happens to a sample of more than `train.max_length` tokens.
    pub too_long: TooLong,
    /// How samples are packed into rows.
    pub packing: Packing,
    /// The probability that a packed sample attends to the sample before it.
    pub random_concat_ratio: f64,
    /// The weight of a mixture-of-experts model's load-balancing loss.
    pub balance: f64,
}

/// The settings of `method.kind = "ilql"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct IlqlConfig {
    /// The expectile that the V head regresses to.
    pub tau: f64,
    /// The discount for each token.
    pub gamma: f64,
    /// The weight of the conservative Q-learning (CQL) loss.
    pub cql_scale: f64,
    /// The weight of the advantage-weighted cross-entropy (AWAC) loss.
    pub awac_scale: f64,
    /// How strongly the AWAC loss favours tokens with a high advantage. 0 is plain cross-entropy.
    pub awac_beta: f64,
    /// The Polyak coefficient: the share of the way that a target head moves to its Q head.
    pub alpha: f64,
    /// The number of steps between two updates of the target heads.
    pub sync_every: usize,
    /// Whether there are two Q heads rather than one.
    pub two_qs: bool,
    /// The inner width of the heads. `None` derives it from the model's hidden size, which a config does not know.
    pub head_size: Option<usize>,
    /// The peak learning rate of the heads.
    pub head_learning_rate: f64,
    /// Whether the ratings are standardised.
    pub normalize_rewards: bool,
    /// What happens to a row of more than `train.max_length` tokens.
    pub too_long: TooLong,
    /// How strongly the advantage shifts the logits in generation. `None` keeps the setting of the heads.
    pub beta: Option<f64>,
    /// The sampling temperature in generation. `None` keeps the setting of the heads.
    pub temperature: Option<f64>,
    /// The number of tokens that generation samples from, where 0 is all. `None` keeps the setting of the heads.
    pub top_k: Option<usize>,
    /// A JSON file that lists, for a token, the tokens that may follow it.
    pub mask: Option<PathBuf>,
}

/// The settings that the three gradient-free searches share.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct SearchConfig {
    /// The number of candidates in a step.
    pub population: usize,
    /// What the candidates are ranked by.
    pub fitness: Fitness,
    /// Whether candidates with equal scores are ranked by the log-probability of their right replies.
    pub tie_break: bool,
}

/// The range of each parameter of a candidate. TOML writes it as `[low, high]`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bounds {
    /// The lowest value.
    pub low: f64,
    /// The highest value.
    pub high: f64,
}

/// The settings of `method.kind = "random_shooting"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RandomShootingConfig {
    /// The population and its ranking.
    pub search: SearchConfig,
    /// The range that each parameter is drawn from.
    pub bounds: Bounds,
    /// The share of the old parameters that an update keeps.
    pub moving_average: f64,
    /// Whether the current parameters are one of the candidates. They win ties.
    pub reevaluate_best: bool,
}

/// The settings of `method.kind = "cem"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct CemConfig {
    /// The population and its ranking.
    pub search: SearchConfig,
    /// The range that each parameter is kept in.
    pub bounds: Bounds,
    /// The share of the old distribution that an update keeps.
    pub moving_average: f64,
    /// Whether the current parameters are one of the candidates. They win ties.
    pub reevaluate_best: bool,
    /// The share of the candidates, best first, that the next distribution is fitted to.
    pub elite_ratio: f64,
    /// The lowest standard deviation of a parameter, which keeps the search from freezing.
    pub min_deviation: f64,
}

/// The settings of `method.kind = "es"`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct EsConfig {
    /// The population, which is even, and its ranking.
    pub search: SearchConfig,
    /// The standard deviation of the noise that is added to the parameters.
    pub sigma: f64,
}

impl MethodConfig {
    /// Returns the shared settings of a search, or `None` for a method that follows gradients.
    pub fn search(&self) -> Option<&SearchConfig> {
        match self {
            Self::RandomShooting(config) => Some(&config.search),
            Self::Cem(config) => Some(&config.search),
            Self::Es(config) => Some(&config.search),
            Self::Reinforce(_) | Self::Supervised(_) | Self::Ilql(_) | Self::Dpo(_) | Self::Distill(_) => None,
        }
    }
}

impl CemConfig {
    /// Returns the number of elite candidates, rounded down.
    pub fn num_elites(&self) -> usize {
        // The epsilon keeps 0.29 of 100 from being rounded down to 28.
        (self.elite_ratio * self.search.population as f64 + 1e-9) as usize
    }
}

impl Settings {
    /// Returns the settings of the method that `method.kind` selects, with their defaults resolved.
    pub fn method_config(&self) -> MethodConfig {
        let method = &self.method;
        let search =
            SearchConfig { population: method.population, fitness: method.fitness, tie_break: method.tie_break };
        let [low, high] = method.bounds;
        let bounds = Bounds { low, high };
        match method.kind {
            MethodKind::Reinforce => MethodConfig::Reinforce(ReinforceConfig {
                samples: method.samples,
                temperature: method.temperature(),
                baseline: method.baseline(),
                normalize_rewards: method.normalize_rewards,
                reward_clip: method.reward_clip,
                kl: method.kl,
                kl_direction: method.kl_direction,
                entropy: method.entropy(self.task.kind),
                format_weight: method.format_weight,
                updates: method.updates,
                clip_low: method.clip_low,
                clip_high: method.clip_high,
                redraws: method.redraws,
                cut_replies: method.cut_replies,
            }),
            MethodKind::Dpo => MethodConfig::Dpo(DpoConfig { beta: method.dpo_beta(), too_long: method.too_long }),
            MethodKind::Distill => MethodConfig::Distill(DistillConfig {
                teacher: method.teacher.clone().unwrap_or_default(),
                samples: method.samples,
                temperature: method.temperature(),
                kl_direction: method.kl_direction,
            }),
            MethodKind::Supervised => MethodConfig::Supervised(SupervisedConfig {
                mask_prompt: method.mask_prompt,
                labels_only: method.labels_only,
                format_weight: method.format_weight,
                too_long: method.too_long,
                packing: method.packing,
                random_concat_ratio: method.random_concat_ratio,
                balance: method.balance,
            }),
            MethodKind::Ilql => MethodConfig::Ilql(IlqlConfig {
                tau: method.tau,
                gamma: method.gamma,
                cql_scale: method.cql_scale,
                awac_scale: method.awac_scale,
                awac_beta: method.awac_beta,
                alpha: method.alpha,
                sync_every: method.sync_every,
                two_qs: method.two_qs,
                head_size: method.head_size,
                head_learning_rate: method.head_learning_rate,
                normalize_rewards: method.normalize_rewards,
                too_long: method.too_long,
                beta: method.beta,
                temperature: method.temperature,
                top_k: method.top_k,
                mask: method.mask.clone(),
            }),
            MethodKind::RandomShooting => MethodConfig::RandomShooting(RandomShootingConfig {
                search,
                bounds,
                moving_average: method.moving_average,
                reevaluate_best: method.reevaluate_best,
            }),
            MethodKind::Cem => MethodConfig::Cem(CemConfig {
                search,
                bounds,
                moving_average: method.moving_average,
                reevaluate_best: method.reevaluate_best,
                elite_ratio: method.elite_ratio,
                min_deviation: method.min_deviation,
            }),
            MethodKind::Es => MethodConfig::Es(EsConfig { search, sigma: method.sigma }),
        }
    }
}
