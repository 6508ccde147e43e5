//! The keys of `[train]`.

use serde::{Deserialize, Serialize};

use crate::optim::Schedule;

/// The length of a run, its optimiser, and how often it validates and saves.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainSettings {
    /// The number of optimiser steps.
    pub steps: usize,
    /// The number of passes over the training rows, which may be a fraction. It takes the place of `steps`.
    pub epochs: Option<f64>,
    /// The number of rows in a step, over all ranks.
    pub batch_size: usize,
    /// The peak learning rate.
    pub learning_rate: f64,
    /// How the learning rate decays after the warm-up.
    pub schedule: Schedule,
    /// The number of steps over which the learning rate rises to its peak.
    pub warmup_steps: usize,
    /// AdamW's decoupled weight decay.
    pub weight_decay: f64,
    /// AdamW's `[beta1, beta2]`.
    pub betas: [f64; 2],
    /// The global norm that the gradient is clipped to. 0 clips nothing.
    pub max_grad_norm: f64,
    /// The most tokens in a prompt and its reply.
    pub max_length: usize,
    /// The most tokens in one backward pass. Gradients are accumulated over the micro-batches of a step. `None`
    /// follows the device.
    pub micro_batch_tokens: Option<usize>,
    /// The tokens whose logits the loss holds at one time. `None` follows the device.
    pub loss_chunk_tokens: Option<usize>,
    /// Whether to use gradient checkpointing. `None` uses it when memory is short.
    pub recompute: Option<bool>,
    /// The expert-parallel size: the number of ranks that a model's experts are spread over.
    pub ep_size: usize,
    /// What picks the best step. `None` follows the task.
    pub metric: Option<Metric>,
    /// The number of validation rows that replies are generated for during a supervised or ILQL run.
    pub generate_rows: Option<usize>,
    /// The number of steps between validations. The first and last step always have one, and 0 means only those.
    pub eval_every: usize,
    /// Early stopping: the run ends after this many validations in a row without a new best.
    pub patience: Option<usize>,
    /// The number of steps between checkpoints.
    pub checkpoint_every: usize,
    /// Whether the run's folder keeps a sample of its rows, for a run that continues it and for a dispatcher.
    pub keep_rows: bool,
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
            micro_batch_tokens: None,
            loss_chunk_tokens: None,
            recompute: None,
            ep_size: 1,
            metric: None,
            generate_rows: None,
            eval_every: 20,
            patience: None,
            checkpoint_every: 10,
            keep_rows: true,
        }
    }
}

impl TrainSettings {
    /// The micro-batch of a processor, and of a GPU whose free memory is unknown.
    pub const DEFAULT_MICRO_BATCH_TOKENS: usize = 1024;

    /// Returns the tokens in a micro-batch. Planning a run has always set them.
    pub fn micro_batch_tokens(&self) -> usize {
        self.micro_batch_tokens.unwrap_or(Self::DEFAULT_MICRO_BATCH_TOKENS)
    }
}

/// What picks the best step and is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// The share of replies that the grader finds right.
    Accuracy,
    /// The F1 score over all labels of all rows of a `multi_label` task.
    MicroF1,
    /// The F1 score over all fields that are not null in a `json` task.
    FieldF1,
    /// The mean reward of the replies.
    Reward,
    /// The mean cross-entropy of the reference tokens.
    #[serde(alias = "perplexity")]
    Loss,
    /// The share of reference tokens that the model finds the likeliest.
    TokenAccuracy,
    /// The share of replies that equal their reference.
    ExactMatch,
    /// The F1 score of the words that a reply shares with its reference.
    TokenF1,
    /// ROUGE-L: the F1 score of the longest common subsequence of a reply and its reference.
    RougeL,
    /// The error of ILQL's value estimates against the ratings.
    ValueError,
    /// The share of pairs whose chosen reply has gained more probability over the base model than the rejected one.
    PreferenceAccuracy,
    /// The KL divergence from the teacher for each token of the model's own replies.
    TeacherKl,
}

impl Metric {
    /// Returns the name that TOML, logs and summaries use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Accuracy => "accuracy",
            Self::MicroF1 => "micro_f1",
            Self::FieldF1 => "field_f1",
            Self::Reward => "reward",
            Self::Loss => "loss",
            Self::TokenAccuracy => "token_accuracy",
            Self::ExactMatch => "exact_match",
            Self::TokenF1 => "token_f1",
            Self::RougeL => "rouge_l",
            Self::ValueError => "value_error",
            Self::PreferenceAccuracy => "preference_accuracy",
            Self::TeacherKl => "teacher_kl",
        }
    }

    /// Returns whether the metric is measured on the reference answers, with nothing generated.
    pub fn is_teacher_forced(self) -> bool {
        matches!(self, Self::Loss | Self::TokenAccuracy | Self::ValueError | Self::PreferenceAccuracy)
    }

    /// Returns whether the metric counts the labels or fields of all rows together, and is no mean over rows.
    pub fn is_micro_averaged(self) -> bool {
        matches!(self, Self::MicroF1 | Self::FieldF1)
    }

    /// Returns whether a lower value is better for the metric called `name`, which may also be that of column physics.
    pub fn lower_is_better(name: &str) -> bool {
        name == "loss" || name == Self::TeacherKl.name() || name.ends_with("error")
    }

    /// Returns whether `score` is strictly better than `other`.
    pub fn is_better(self, score: f64, other: f64) -> bool {
        if Self::lower_is_better(self.name()) { score < other } else { score > other }
    }
}
