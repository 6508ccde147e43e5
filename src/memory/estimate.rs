//! The memory that each part of a language model's work takes.

use super::budget::{MemoryBudget, Setting};
use crate::adapter::value_heads::StoredValueHeads;
use crate::adapter::{TargetModule, svd_workspace_bytes};
use crate::backend::lm_head::CHUNK_ROWS;
use crate::backend::{DeviceMemory, TransformerOps, WeightDtype};
use crate::config::Config;
use crate::distributed::ParallelGroups;
use crate::generate::{SCORE_BATCH_TOKENS, SchedulerConfig};
use crate::model::ModelConfig;
use crate::task::SplitEvaluator;
use crate::util::error::Result;

const F32_BYTES: f64 = 4.0;
const BF16_BYTES: f64 = 2.0;
/// A GPU's KV cache may be this many times as large as its sequences need.
const GPU_KV_CACHE_GROWTH: f64 = 1.25;
/// The program, a tokenizer and the allocator's slack.
const OVERHEAD_BYTES: f64 = 0.15e9;
/// The bookkeeping of one request for generation, without its tokens.
const BYTES_PER_REQUEST: f64 = 1e3;
/// The bookkeeping of one token of a request.
const BYTES_PER_REQUEST_TOKEN: f64 = 12.0;

/// What a forward pass saves for its backward pass.
pub struct SavedActivations {
    /// Whether each trained matrix's input is saved, which the gradients of LoRA and of dense tuning need. SVF saves
    /// that input's coordinates in the singular vectors instead.
    pub saves_inputs: bool,
    /// Whether only each layer's input is saved, and one layer at a time is recomputed.
    pub gradient_checkpointing: bool,
}

/// A builder for the peak memory of some work on a model. Each `with_` method adds one part of that work.
pub struct MemoryEstimate<'a> {
    model: &'a ModelConfig,
    /// The bytes that one element of a frozen weight takes.
    bytes_per_weight: f64,
    device_memory: DeviceMemory,
    /// The needs of the device's tensors. If the device shares the host's memory, it has all needs.
    budget: MemoryBudget,
    /// The needs on the host, if the device has a memory of its own.
    separate_host_budget: MemoryBudget,
}

impl<'a> MemoryEstimate<'a> {
    pub fn new<B: TransformerOps>(model: &'a ModelConfig, dtype: WeightDtype, device: &B::Device) -> Self {
        Self {
            model,
            bytes_per_weight: B::bytes_per_weight(dtype) as f64,
            device_memory: B::memory(device),
            budget: MemoryBudget::default(),
            separate_host_budget: MemoryBudget::default(),
        }
    }

    fn is_on_host(&self) -> bool {
        matches!(self.device_memory, DeviceMemory::Host)
    }

    fn host_budget(&mut self) -> &mut MemoryBudget {
        if self.is_on_host() { &mut self.budget } else { &mut self.separate_host_budget }
    }

    /// Returns the limits that generation will have, once what has been added so far is on the device.
    fn scheduler_config(&self) -> SchedulerConfig {
        let memory_left = match self.device_memory {
            DeviceMemory::Free { bytes } => DeviceMemory::Free { bytes: bytes - self.budget.resident_bytes() },
            other => other,
        };
        SchedulerConfig::new(self.model, memory_left)
    }

    /// Attributes what is added from here on to the key or flag at `location`. Until then it is due to the model.
    pub fn attributed_to(mut self, location: String, help: &'static str) -> Self {
        self.budget.current_setting = Some(Setting { location, help });
        self.separate_host_budget.current_setting = self.budget.current_setting.clone();
        self
    }

    /// Adds this rank's shard of the weights, and the embedding in f32 while it is being loaded.
    pub fn with_model_weights(mut self, groups: &ParallelGroups) -> Self {
        let weight_bytes = self.model.num_local_parameters(groups) * self.bytes_per_weight;
        self.budget.add_resident("weights", weight_bytes + OVERHEAD_BYTES);
        if !self.is_on_host() && self.bytes_per_weight < BF16_BYTES {
            // Tensor cores get a copy in bf16 of one matrix at a time, and the LM head is the largest.
            let lm_head_bytes = self.model.vocab_size as f64 * self.model.hidden_size as f64 * BF16_BYTES;
            self.budget.add_resident("weights", lm_head_bytes);
        }
        let embedding_bytes = self.model.vocab_size as f64 * self.model.hidden_size as f64 * F32_BYTES;
        self.host_budget().add_phase("loading", embedding_bytes);
        self
    }

    /// Adds the singular vectors that SVF keeps for these matrices, and the workspace of their decomposition.
    pub fn with_svd(mut self, modules: &[TargetModule]) -> Self {
        if modules.is_empty() {
            return self;
        }
        let num_values: f64 = modules.iter().map(|module| (module.num_singular_values() as f64).powi(2)).sum();
        self.budget.add_resident("singular vectors", num_values * self.bytes_per_weight);
        self.host_budget().add_phase("decomposing", svd_workspace_bytes(modules));
        self
    }

    /// Adds this many f32 values of adapters: parameters, and any gradients and optimiser state.
    pub fn with_adapter_params(mut self, num_values: f64) -> Self {
        self.budget.add_resident("adapters", num_values * F32_BYTES);
        self
    }

    /// Adds this many f32 values of adapters that stay on the host, such as the best parameters so far.
    pub fn with_host_adapter_params(mut self, num_values: f64) -> Self {
        self.host_budget().add_resident("adapters", num_values * F32_BYTES);
        self
    }

    /// Adds the ILQL value heads that steer generation, if there are any, and their outputs for every running sequence.
    ///
    /// Heads that belong to an adapter are kept in f32, and those of the model in the dtype of its weights.
    pub fn with_value_heads(mut self, value_heads: Option<&StoredValueHeads>, belong_to_adapter: bool) -> Self {
        let Some(value_heads) = value_heads else { return self };
        let bytes_per_parameter = if belong_to_adapter { F32_BYTES } else { self.bytes_per_weight };
        let parameter_bytes = value_heads.config.num_target_parameters() as f64 * bytes_per_parameter;
        let max_sequences = self.scheduler_config().max_sequences as f64;
        let output_bytes = 3.0 * max_sequences * self.model.vocab_size as f64 * F32_BYTES;
        self.budget.add_resident("value heads", parameter_bytes + output_bytes);
        self
    }

    /// Adds a phase that generates `num_sequences` sequences of up to `max_length` tokens, prompt included.
    pub fn with_generation(mut self, num_sequences: f64, max_length: usize) -> Self {
        let scheduler = self.scheduler_config();
        let num_running = num_sequences.min(scheduler.max_sequences as f64);

        // One sequence is always admitted, even beyond the limit on slots, and there is room for one more.
        let slots_per_sequence = SchedulerConfig::slots_for(max_length) as f64;
        let running_slots =
            (num_running * slots_per_sequence).min(scheduler.max_kv_slots as f64).max(slots_per_sequence);
        let mut kv_cache_bytes = (running_slots + slots_per_sequence) * self.model.kv_cache_bytes_per_token();
        if !self.is_on_host() {
            kv_cache_bytes *= GPU_KV_CACHE_GROWTH;
        }

        let batch_tokens = (num_sequences * max_length as f64).min(scheduler.max_batch_tokens as f64);
        let activation_bytes = self.layer_activation_bytes(batch_tokens);
        let logit_bytes = num_running * self.model.vocab_size as f64 * F32_BYTES;
        let request_bytes = num_sequences * (BYTES_PER_REQUEST + max_length as f64 * BYTES_PER_REQUEST_TOKEN);
        self.budget.add_phase("generating", kv_cache_bytes + activation_bytes + logit_bytes + request_bytes);
        self
    }

    /// Adds a phase that computes log-probabilities, `num_tokens` tokens at a time.
    pub fn with_scoring(mut self, num_tokens: usize) -> Self {
        self.budget.add_phase("scoring", self.layer_activation_bytes(num_tokens as f64) + self.lm_head_bytes());
        self
    }

    /// Adds the scoring and the generation that `evaluator` does.
    pub fn with_evaluation(mut self, evaluator: &SplitEvaluator, config: &Config) -> Self {
        if let Some(max_length) = evaluator.max_target_length() {
            self = self
                .attributed_to(config.location("train.max_length"), "lower it")
                .with_scoring(max_length.max(SCORE_BATCH_TOKENS));
        }
        if let Some(prompt_set) = &evaluator.prompt_set {
            self = self
                .attributed_to(config.location("task.max_new_tokens"), "lower it, or use shorter rows")
                .with_generation(prompt_set.examples.len() as f64, prompt_set.max_sequence_length());
        }
        self
    }

    /// Adds a phase with a forward and a backward pass over `num_tokens` tokens, in which `modules` are trained.
    pub fn with_training(mut self, num_tokens: f64, modules: &[TargetModule], saved: SavedActivations) -> Self {
        let ModelConfig { hidden_size, heads, qk_norm, .. } = self.model;
        let intermediate_size = self.model.active_intermediate_size();
        // The layers before the first trained one save nothing.
        let first_trained_layer = modules.iter().map(|module| module.layer).min().unwrap_or(0);
        let num_layers = (self.model.num_layers() - first_trained_layer) as f64;

        // These count the f32 values that are saved for one token in one layer.
        let qkv_size = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim;
        let saved_by_attention = if qk_norm.is_some() { 2 * qkv_size } else { qkv_size };
        let saved_by_adapter = if saved.saves_inputs {
            (2 * hidden_size + heads.num_heads * heads.head_dim + intermediate_size) as f64
        } else {
            let num_coordinates: f64 = modules.iter().map(|module| module.num_singular_values() as f64).sum();
            (num_coordinates / num_layers).min(3.0 * (hidden_size + intermediate_size) as f64)
        };
        let saved_per_layer = (2 * hidden_size + saved_by_attention + 2 * intermediate_size) as f64 + saved_by_adapter;

        let saved_per_token = if saved.gradient_checkpointing {
            *hidden_size as f64 * num_layers + saved_per_layer
        } else {
            saved_per_layer * num_layers
        };
        let saved_bytes = num_tokens * saved_per_token * F32_BYTES;
        // The layer that is being differentiated has both activations and their gradients.
        let working_bytes = 2.0 * self.layer_activation_bytes(num_tokens);
        self.budget.add_phase("training", saved_bytes + working_bytes + self.lm_head_bytes());
        self
    }

    /// Returns a phrase that states the estimate, or an error if that much memory is not available.
    ///
    /// The error names the key or flag behind the largest need, or `model_location` if the model alone is too large.
    pub fn check(&self, model_location: &str) -> Result<String> {
        let free_bytes = match self.device_memory {
            DeviceMemory::Host => return self.budget.check_on_host(model_location),
            DeviceMemory::Free { bytes } => Some(bytes),
            DeviceMemory::Unknown => None,
        };
        self.separate_host_budget.check_on_host(model_location)?;
        self.budget.check_on_device(free_bytes, model_location)
    }

    /// Returns the temporary activations of one decoder layer's forward pass.
    fn layer_activation_bytes(&self, num_tokens: f64) -> f64 {
        let ModelConfig { hidden_size, heads, .. } = self.model;
        let values_per_token =
            4 * hidden_size + 6 * heads.num_heads * heads.head_dim + 4 * self.model.active_intermediate_size();
        num_tokens * values_per_token as f64 * F32_BYTES
    }

    /// Returns the `[CHUNK_ROWS, vocab_size]` tensors that the LM head holds at once, of which there are up to six.
    fn lm_head_bytes(&self) -> f64 {
        6.0 * CHUNK_ROWS as f64 * self.model.vocab_size as f64 * F32_BYTES
    }
}
