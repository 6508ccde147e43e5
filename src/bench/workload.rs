//! The five workloads, and the config and rows that each consists of.

use std::path::Path;

use rand::RngExt;
use serde_json::{Value, json};

use super::shape::ALPHABET;
use crate::adapter::{Adapter, BaseModel, NamedAdapter, TargetModule};
use crate::config::Config;
use crate::model::ModelConfig;
use crate::util::error::{Error, Result};
use crate::util::random::stream;

pub const PROMPT_TOKENS: usize = 64;
pub const NEW_TOKENS: usize = 64;
/// The prompts of `svf-step` are as long as those of `configs/topics.toml`: a shared system turn, and a query.
const SYSTEM_TOKENS: usize = 32;
const QUERY_TOKENS: usize = 16;
const NUM_LABELS: usize = 10;
const NUM_MIXED_EXPERTS: usize = 3;
/// The most tokens in the rows of one step.
const MAX_STEP_TOKENS: usize = 1 << 22;

/// The keys, or their beginnings, that a benchmark's overrides may have. The others would change what is being timed.
const OVERRIDABLE_KEYS: [&str; 7] = [
    "train.",
    "adapter.rank",
    "adapter.dropout",
    "method.samples",
    "method.population",
    "model.precision",
    "model.kv_cache_gb",
];

/// One kind of work that a [`Benchmark`](crate::Benchmark) times.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// Greedy decoding of exactly 64 tokens after one prompt of 64.
    Generate1,
    /// The same for 32 prompts that share no prefix.
    Generate32,
    /// One step of a LoRA of rank 8 on all linear layers, on 8 rows of 256 tokens.
    LoraStep,
    /// One step of REINFORCE with SVF on all MLP matrices: 8 labels are sampled for each of 16 prompts.
    SvfStep,
    /// One generation of CEM: 32 mixes of 3 SVF experts each add exactly 16 tokens to the same 10 prompts of 64.
    CemGeneration,
}

impl Workload {
    /// Every workload.
    pub const ALL: &[Self] = &[Self::Generate1, Self::Generate32, Self::LoraStep, Self::SvfStep, Self::CemGeneration];

    /// Returns the name that `temper bench` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Generate1 => "generate-1",
            Self::Generate32 => "generate-32",
            Self::LoraStep => "lora-step",
            Self::SvfStep => "svf-step",
            Self::CemGeneration => "cem-generation",
        }
    }

    /// Returns the number of prompts, or `None` for a workload that trains.
    pub(super) fn num_prompts(self) -> Option<usize> {
        match self {
            Self::Generate1 => Some(1),
            Self::Generate32 => Some(32),
            Self::LoraStep | Self::SvfStep | Self::CemGeneration => None,
        }
    }

    /// Returns the workload's sections of a config. Generation reads only `[model]`, which all have in common.
    fn config_sections(self) -> String {
        match self {
            Self::Generate1 | Self::Generate32 | Self::LoraStep => r#"
                task = { kind = "text", train = "train.jsonl", validation = "validation.jsonl" }
                adapter = { kind = "lora", rank = 8, targets = "all-linear" }
                train = { batch_size = 8, max_length = 256, learning_rate = 1e-4, weight_decay = 0.01 }"#
                .to_owned(),
            Self::SvfStep => format!(
                r#"
                task = {{ kind = "choice", system = "{}", train = "train.jsonl", validation = "validation.jsonl" }}
                adapter = {{ kind = "svf" }}
                method = {{ kind = "reinforce", samples = 8 }}
                train = {{ batch_size = 16, learning_rate = 0.02 }}"#,
                random_text("system", 0, SYSTEM_TOKENS)
            ),
            Self::CemGeneration => r#"
                adapter = { kind = "mix", experts = ["."] }
                method = { kind = "cem", population = 32, tie_break = false }
                train = { batch_size = 10 }
                [task]
                kind = "exact"
                min_new_tokens = 16
                max_new_tokens = 16
                train = "train.jsonl"
                validation = "validation.jsonl""#
                .to_owned(),
        }
    }

    /// Writes the workload's config and rows to `folder`, which holds the model's files, and loads the config.
    pub(super) fn write_config(self, folder: &Path, overrides: &[String]) -> Result<Config> {
        for text in overrides {
            if !OVERRIDABLE_KEYS.iter().any(|key| text.trim_start().starts_with(key)) {
                let help = format!("set only a key of `[train]`, or one of {}", OVERRIDABLE_KEYS[1..].join(", "));
                return Err(Error::input(format!("--set {text}"), "a benchmark does not take this key", help));
            }
        }
        let model = r#"model = { source = ".", init = "random", precision = "bf16" }"#;
        let path = folder.join(format!("{}.toml", self.name()));
        write_text(&path, &format!("{model}{}", self.config_sections()))?;
        let config = Config::load(path, &overrides.iter().map(String::as_str).collect::<Vec<_>>())?;

        let train = &config.settings.train;
        if train.batch_size.saturating_mul(train.max_length) > MAX_STEP_TOKENS {
            let problem = format!("with `train.max_length`, a step would have over {MAX_STEP_TOKENS} tokens");
            return Err(config.error("train.batch_size", problem, "lower one of the two"));
        }
        // A choice needs a row for every label.
        let num_rows = if self == Self::SvfStep { train.batch_size.max(NUM_LABELS) } else { train.batch_size };
        let rows: Vec<String> = (0..=num_rows).map(|index| self.row(index, train.max_length).to_string()).collect();
        write_text(&folder.join("train.jsonl"), &rows[..num_rows].join("\n"))?;
        write_text(&folder.join("validation.jsonl"), &rows[num_rows])?;
        Ok(config)
    }

    fn row(self, index: usize, max_length: usize) -> Value {
        let label = char::from(ALPHABET[index % NUM_LABELS]);
        match self {
            // The row's last token is the end token.
            Self::Generate1 | Self::Generate32 | Self::LoraStep => {
                json!({ "text": random_text("row", index, max_length - 1) })
            }
            Self::SvfStep => json!({ "text": random_text("query", index, QUERY_TOKENS), "label": label }),
            Self::CemGeneration => json!({ "text": random_text("prompt", index, PROMPT_TOKENS), "label": label }),
        }
    }

    /// Returns the SVF experts that the workload mixes, if it mixes any. Their values do not change the work.
    pub(super) fn mix_components(self, model: &ModelConfig) -> Vec<NamedAdapter> {
        let num_experts = if self == Self::CemGeneration { NUM_MIXED_EXPERTS } else { 0 };
        let modules: Vec<TargetModule> = model.target_modules().filter(TargetModule::in_mlp).collect();
        let num_logits = modules.iter().map(TargetModule::num_singular_values).sum();
        let expert = |index: usize| {
            let mut rng = stream(0, "benchmark expert", &[index as u64]);
            let logits: Vec<f32> = (0..num_logits).map(|_| rng.random_range(-0.3..0.3)).collect();
            let adapter = Adapter::from_flat(&BaseModel::default(), None, &modules, &logits);
            NamedAdapter { name: format!("expert-{index}"), adapter }
        };
        (0..num_experts).map(expert).collect()
    }
}

/// Returns a text of `num_tokens` letters. Those of nearby `index` begin differently, and so share no prefix.
pub fn random_text(purpose: &str, index: usize, num_tokens: usize) -> String {
    let mut rng = stream(0, purpose, &[index as u64]);
    let first = ALPHABET[index % ALPHABET.len()];
    let others = std::iter::repeat_with(|| ALPHABET[rng.random_range(..ALPHABET.len())]);
    std::iter::once(first).chain(others).take(num_tokens).map(char::from).collect()
}

fn write_text(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).map_err(|cause| Error::writing(path, &cause))
}
