//! A tiny model with an adapter, and ways to generate and differentiate with it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use burn::backend::Autodiff;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::adapter::{ActiveAdapters, AdapterImpl, Dropout, TargetModule, TrainableAdapter};
use crate::backend::TransformerOps;
use crate::config::{MethodConfig, Precision, ReinforceConfig, Settings};
use crate::data::Sample;
use crate::generate::{ChoiceTrie, DecodeConfig, Request, SchedulerConfig, generate_tokens};
use crate::method::{Episode, Objective, Reinforce, Sequence, StepBatch};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::train::{MicroBatching, ObjectiveBatch, TrainedModel, accumulate_gradients};
use crate::util::random::stream;

pub const MODELS: [&str; 7] = ["llama", "llama-bias", "mistral", "qwen2", "qwen3", "gpt2", "gpt-neox"];
pub const SPARSE: [&str; 8] =
    ["granitemoe", "granite4-moe", "olmoe", "qwen2-moe", "qwen3-moe", "mixtral", "deepseek-v2", "deepseek-v2-lite"];
/// The dense models that also come with the gradient of a LoRA.
pub const WITH_LORA: [&str; 10] =
    ["granite", "granite4", "smollm3", "olmo2", "olmo3", "phi3", "gemma2", "gemma3", "lfm2", "qwen3.5"];

pub fn all_models() -> impl Iterator<Item = &'static str> {
    MODELS.into_iter().chain(WITH_LORA).chain(SPARSE)
}

/// A tiny model with a random SVF adapter on all its matrices, and what `transformers` computed from both.
pub struct Fixture<B: TransformerOps> {
    pub model: Pretrained<B>,
    pub modules: Vec<TargetModule>,
    pub svf: TrainableAdapter<B>,
    pub logits: Vec<f32>,
    pub expected: HashMap<String, Vec<f32>>,
    _svd_cache: TempDir,
}

/// A prompt, with the number that keys its random draws.
pub struct KeyedPrompt {
    pub key: u64,
    pub tokens: Vec<u32>,
}

impl KeyedPrompt {
    pub fn max_new_tokens(&self) -> usize {
        3 + self.key as usize % 17
    }
}

pub fn model_dir(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models").join(name)
}

/// Returns the default settings of REINFORCE, without an entropy bonus.
pub fn reinforce_config() -> ReinforceConfig {
    let MethodConfig::Reinforce(config) = Settings::default().method_config() else { panic!("another default method") };
    ReinforceConfig { entropy: 0.0, ..config }
}

/// Returns a sampled reply for the REINFORCE loss.
pub fn episode(prompt: &[u32], reply: &[u32], advantage: f64, labels: Option<&ChoiceTrie>) -> Episode {
    Episode::sampled(Sequence::from_sample(Sample::from_prompt_and_reply(prompt, reply), labels), advantage)
}

/// Activates flat parameters for inference.
pub fn activate<B: TransformerOps>(adapter: &TrainableAdapter<B>, parameters: &[f32]) -> ActiveAdapters<B> {
    adapter.activate(&adapter.upload(parameters))
}

/// How a gradient is computed. Only `dropout` and `labels` may change its value.
#[derive(Clone, Copy)]
pub struct PassOptions<'a> {
    pub micro_batch_tokens: usize,
    pub gradient_checkpointing: bool,
    pub dropout: Option<Dropout>,
    pub labels: Option<&'a ChoiceTrie>,
}

impl PassOptions<'_> {
    pub fn with_micro_batch_tokens(micro_batch_tokens: usize) -> Self {
        Self { micro_batch_tokens, gradient_checkpointing: false, dropout: None, labels: None }
    }
}

pub struct LossAndGradient {
    pub metrics: Map<String, Value>,
    pub gradient: Vec<f32>,
}

impl LossAndGradient {
    pub fn metric(&self, name: &str) -> f64 {
        self.metrics[name].as_f64().unwrap()
    }
}

/// Runs the forward and backward passes of one step, at the flat `parameters`.
pub fn differentiate<B: TransformerOps, O: Objective<Autodiff<B>>>(
    model: &Pretrained<B>,
    adapter: &TrainableAdapter<B>,
    parameters: &[f32],
    objective: &O,
    batch: StepBatch<O::Item>,
    options: PassOptions,
) -> LossAndGradient {
    differentiate_batch(model, adapter, parameters, &ObjectiveBatch { objective, batch }, options)
}

/// Does what [`differentiate`] does, and leaves the batch for a further update.
pub fn differentiate_batch<B: TransformerOps, O: Objective<Autodiff<B>>>(
    model: &Pretrained<B>,
    adapter: &TrainableAdapter<B>,
    parameters: &[f32],
    batch: &ObjectiveBatch<O, O::Item>,
    options: PassOptions,
) -> LossAndGradient {
    let parameters = adapter.upload(parameters);
    let active = adapter.activate_for_training(&parameters, options.dropout);
    let PassOptions { labels, gradient_checkpointing, .. } = options;
    let model = TrainedModel {
        decoder: &model.decoder,
        adapters: &active,
        labels,
        teacher: model.teacher.as_ref(),
        gradient_checkpointing,
    };
    let micro_batching = MicroBatching { max_tokens: options.micro_batch_tokens, balance_weight: 0.0 };
    let metrics = accumulate_gradients(&model, batch, micro_batching, None, &()).unwrap();
    LossAndGradient { metrics, gradient: adapter.gradients(&parameters, active).to_flat() }
}

/// Reads each tensor of a safetensors file as a flat vector.
pub fn read_tensors(path: &Path) -> HashMap<String, Vec<f32>> {
    let bytes = std::fs::read(path).unwrap();
    let mut expected = HashMap::new();
    for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
        let values = match view.dtype() {
            Dtype::I32 => bytemuck::pod_collect_to_vec::<_, i32>(view.data()).into_iter().map(|id| id as f32).collect(),
            _ => bytemuck::pod_collect_to_vec(view.data()),
        };
        expected.insert(name, values);
    }
    expected
}

impl<B: TransformerOps> Fixture<B> {
    pub fn new(name: &str, precision: Precision) -> Self {
        let mut files = ModelFiles::open(model_dir(name).to_str().unwrap(), None, &()).unwrap();
        let (weights, dtype) = files.open_weights(precision, &()).unwrap();
        let mut model = files.load::<B>(weights, dtype, Default::default(), &()).unwrap();
        let svd_cache = TempDir::new().unwrap();
        model.svd_cache.set_cache_dir(svd_cache.path());

        let modules: Vec<TargetModule> = model.decoder.config.target_modules().collect();
        let implementation = AdapterImpl::Svf(model.svf(&modules, &()).unwrap());
        let svf = TrainableAdapter::new(modules.clone(), implementation, &model.decoder.device);
        let expected = read_tensors(&model_dir(name).join("expected.safetensors"));
        let fixture = Self { model, modules, svf, logits: Vec::new(), expected, _svd_cache: svd_cache };
        Self { logits: fixture.expected_by_module("z"), ..fixture }
    }

    /// Returns the expected tensors `{prefix}.{module}` of all modules, as a flat vector.
    pub fn expected_by_module(&self, prefix: &str) -> Vec<f32> {
        self.modules.iter().flat_map(|module| self.expected[&format!("{prefix}.{}", module.name)].clone()).collect()
    }

    pub fn ids(&self, name: &str) -> Vec<u32> {
        self.expected[name].iter().map(|&id| id as u32).collect()
    }

    pub fn active_svf(&self) -> ActiveAdapters<B> {
        activate(&self.svf, &self.logits)
    }

    /// Returns an adapter on all matrices.
    pub fn adapter(&self, implementation: AdapterImpl<B>) -> TrainableAdapter<B> {
        TrainableAdapter::new(self.modules.clone(), implementation, &self.model.decoder.device)
    }

    /// Generates with the SVF adapter.
    pub fn complete(
        &self,
        prompts: &[KeyedPrompt],
        config: &DecodeConfig,
        scheduler: SchedulerConfig,
    ) -> Vec<Vec<u32>> {
        let requests = prompts.iter().map(|prompt| Request {
            prompt: &prompt.tokens,
            max_new_tokens: prompt.max_new_tokens(),
            rng: stream(0, "test", &[prompt.key]),
            adapter_id: 0,
        });
        let requests: Vec<Request> = requests.collect();
        let completions =
            generate_tokens(&self.model.decoder, &self.active_svf(), config, &|_| false, scheduler, &requests, &());
        completions.unwrap().into_iter().map(|completion| completion.token_ids).collect()
    }

    /// Returns prompts that share a long prefix, repeat each other, and are prefixes of each other.
    pub fn prompts(&self) -> Vec<KeyedPrompt> {
        let tokens = self.ids("tokens");
        let head_and_tail = [(40, 0), (19, 7), (19, 7), (19, 0), (1, 0), (0, 5), (33, 2), (19, 7), (16, 0), (17, 9)];
        let prompts = head_and_tail.map(|(head, tail)| [&tokens[..head], &tokens[40 - tail..]].concat());
        (0..).step_by(5).zip(prompts).map(|(key, tokens)| KeyedPrompt { key, tokens }).collect()
    }

    /// Differentiates the REINFORCE loss of replies to [`Self::prompts`], with a KL penalty.
    pub fn reinforce(&self, replies: &[Vec<u32>], micro_batch_tokens: usize) -> LossAndGradient {
        let mut episodes = Vec::new();
        for (prompt, reply) in self.prompts().iter().zip(replies) {
            episodes.push(episode(&prompt.tokens, reply, prompt.key as f64 / 20.0 - 1.0, None));
        }
        let config = ReinforceConfig { kl: 0.1, ..reinforce_config() };
        self.differentiate_svf(
            config,
            StepBatch::per_item(episodes),
            PassOptions::with_micro_batch_tokens(micro_batch_tokens),
        )
    }

    pub fn differentiate_svf(
        &self,
        config: ReinforceConfig,
        batch: StepBatch<Episode>,
        options: PassOptions,
    ) -> LossAndGradient {
        differentiate(&self.model, &self.svf, &self.logits, &Reinforce { config }, batch, options)
    }
}
