//! The keys of a config and their defaults. `docs/configuration.md` explains each, and `scope.rs` fits some to others.

use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};

use crate::adapter::{AdapterKind, Targets};
use crate::backend::head::KlDirection;
use crate::text::composed;

pub const VERSION: u64 = 1;
/// The name of the chat format for base models.
pub const PLAIN: &str = "plain";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub format_version: Option<u64>,
    pub seed: u64,
    pub model: ModelSettings,
    pub task: TaskSettings,
    pub adapter: AdapterSettings,
    pub method: MethodSettings,
    pub train: TrainSettings,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    pub source: String,
    pub precision: Precision,
    pub init: Init,
    /// [`PLAIN`], or a file.
    pub template: Option<PathBuf>,
    pub template_date: Option<String>,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self {
            source: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
            precision: Precision::Auto,
            init: Init::Pretrained,
            template: None,
            template_date: None,
        }
    }
}

/// Where a model's weights come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Init {
    Pretrained,
    Random,
}

/// The number format of a model's frozen weights. Everything that is trained is f32.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// The checkpoint's own values, unrounded: bf16 for bf16, and f32 for f32 and f16.
    #[default]
    Auto,
    /// 32-bit floats.
    F32,
    /// 16-bit brain floats: half the memory, and faster.
    Bf16,
    /// 8-bit integers: half the memory again, for a small loss of accuracy.
    Int8,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskSettings {
    pub kind: TaskKind,
    pub train: Option<PathBuf>,
    pub validation: Option<PathBuf>,
    pub test: Option<PathBuf>,
    pub input: Option<String>,
    pub target: Option<String>,
    pub reward: Option<String>,
    pub system: Option<String>,
    pub prompt: Option<String>,
    pub prefill: Option<String>,
    #[serde(deserialize_with = "labels")]
    pub labels: Option<Vec<String>>,
    pub pattern: Option<String>,
    pub ignore_case: Option<bool>,
    pub stop: Option<Vec<String>>,
    pub min_new_tokens: Option<usize>,
    pub max_new_tokens: Option<usize>,
    pub shots: Option<usize>,
    pub command: Option<Vec<String>>,
    pub directory: Option<PathBuf>,
    pub timeout: Option<f64>,
    pub python: Option<PathBuf>,
    pub memory_mb: Option<u64>,
    pub sandbox: Option<bool>,
    pub ids: Option<Ids>,
}

/// For each split, the first and last `task_id` that it takes from its file.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ids {
    pub train: Option<[u64; 2]>,
    pub validation: Option<[u64; 2]>,
    pub test: Option<[u64; 2]>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    #[default]
    Choice,
    Exact,
    Number,
    Math,
    MultipleChoice,
    Code,
    Command,
    Chat,
    Text,
}

impl TaskKind {
    /// Whether a row is one input with its target, and not a conversation or a text.
    pub fn has_inputs(self) -> bool {
        !matches!(self, Self::Chat | Self::Text)
    }
}

/// Labels may be written as numbers or booleans, as they may be in the rows.
fn labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    let as_text = |label| match label {
        toml::Value::String(text) => Ok(composed(text.trim())),
        toml::Value::Float(number) => Ok(number.to_string()),
        toml::Value::Integer(_) | toml::Value::Boolean(_) => Ok(label.to_string()),
        _ => Err(serde::de::Error::custom("a label must be text or a number")),
    };
    Option::<Vec<_>>::deserialize(deserializer)?.map(|labels| labels.into_iter().map(as_text).collect()).transpose()
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdapterSettings {
    pub kind: AdapterKind,
    pub description: Option<String>,
    pub start: Option<PathBuf>,
    pub targets: Targets,
    pub layers: Option<Vec<usize>>,
    pub top_layers: Option<usize>,
    pub init_mean: f64,
    pub init_std: f64,
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub experts: Vec<PathBuf>,
    pub weights: Option<Vec<f64>>,
    pub per_matrix: bool,
    pub normalize: bool,
    pub selection: Option<PathBuf>,
    pub score: Relevance,
    pub threshold: Option<f64>,
    pub score_tokens: usize,
    pub shared_experts: Option<bool>,
    pub non_expert_modules: Option<bool>,
}

/// How the experts of a sparse model are scored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Relevance {
    Token,
    Gate,
}

impl Relevance {
    /// That of the ESFT paper.
    pub fn usual_threshold(self) -> f64 {
        if self == Self::Token { 0.2 } else { 0.1 }
    }
}

impl AdapterSettings {
    /// Whether only some experts of a sparse model are adapted.
    pub fn selects(&self) -> bool {
        self.kind == AdapterKind::Experts || self.targets == Targets::Selected
    }
}

impl Default for AdapterSettings {
    fn default() -> Self {
        Self {
            kind: AdapterKind::Svf,
            description: None,
            start: None,
            targets: Targets::Mlp,
            layers: None,
            top_layers: None,
            init_mean: 0.1,
            init_std: 0.01,
            rank: 8,
            alpha: 16.0,
            dropout: 0.0,
            experts: Vec::new(),
            weights: None,
            per_matrix: false,
            normalize: true,
            selection: None,
            score: Relevance::Token,
            threshold: None,
            score_tokens: 8192,
            shared_experts: None,
            non_expert_modules: None,
        }
    }
}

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

    /// Whether every sample is one prompt and its reply, with only the reply trained.
    pub fn keeps_replies_apart(&self) -> bool {
        self.mask_prompt && self.random_concat_ratio == 0.0 && self.packing != Packing::CutAndFill
    }

    /// The small sum keeps 0.29 of 100 from being rounded down to 28.
    pub fn elites(&self) -> usize {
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
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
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

    /// Those of which less is better.
    pub const ERRORS: [Self; 2] = [Self::Loss, Self::ValueError];

    pub fn is_better(self, score: f64, other: f64) -> bool {
        if Self::ERRORS.contains(&self) { score < other } else { score > other }
    }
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
