//! The memory that each part of a language model's work takes.

use burn::tensor::DType;

use super::activations::{ActivationSizes, TrainingPass};
use super::budget::{LowerPrecision, MemoryBudget, Setting};
use crate::adapter::value_heads::StoredValueHeads;
use crate::adapter::{TargetModule, svd_workspace_bytes};
use crate::backend::{DeviceMemory, DeviceProfile, GPU_KV_CACHE_GROWTH, TransformerOps, WeightDtype};
use crate::config::Config;
use crate::distributed::ParallelGroups;
use crate::generate::{SCORE_BATCH_TOKENS, SchedulerConfig};
use crate::model::{MemoryLimits, ModelConfig, ParameterCounts};
use crate::task::SplitEvaluator;
use crate::util::error::Result;

const F32_BYTES: f64 = 4.0;
const BF16_BYTES: f64 = 2.0;
/// Where Temper chooses a size for a GPU, it allows for activations that exceed their estimate by this share.
const GPU_MARGIN: f64 = 0.2;
/// The program, a tokenizer and the allocator's slack.
const OVERHEAD_BYTES: f64 = 0.15e9;
/// The bookkeeping of one request for generation, without its tokens.
const BYTES_PER_REQUEST: f64 = 1e3;
/// The bookkeeping of one token of a request.
const BYTES_PER_REQUEST_TOKEN: f64 = 12.0;

/// A builder for the peak memory of some work on a model. Each `with_` method adds one part of that work.
pub struct MemoryEstimate<'a> {
    model: &'a ModelConfig,
    weight_dtype: WeightDtype,
    /// The backend's [`TransformerOps::bytes_per_weight`].
    bytes_per_weight: fn(WeightDtype) -> f64,
    /// The weights that are yet to be loaded, if there are any. SVF's singular vectors count as outside the layers.
    frozen_weights: Option<ParameterCounts>,
    /// Whether the weights themselves are trained, which rules out quantizing them.
    trains_weights: bool,
    activation_dtype: DType,
    limits: MemoryLimits,
    profile: DeviceProfile,
    /// The needs of the device's tensors. If the device shares the host's memory, it has all needs.
    budget: MemoryBudget,
    /// The needs on the host, if the device has a memory of its own.
    separate_host_budget: MemoryBudget,
}

impl<'a> MemoryEstimate<'a> {
    pub fn new<B: TransformerOps>(
        model: &'a ModelConfig,
        dtype: WeightDtype,
        limits: MemoryLimits,
        profile: DeviceProfile,
    ) -> Self {
        Self {
            model,
            weight_dtype: dtype,
            bytes_per_weight: B::bytes_per_weight,
            frozen_weights: None,
            trains_weights: false,
            activation_dtype: B::activation_dtype(dtype),
            limits,
            profile,
            budget: MemoryBudget::default(),
            separate_host_budget: MemoryBudget::default(),
        }
    }

    fn is_on_host(&self) -> bool {
        matches!(self.profile.memory, DeviceMemory::Host)
    }

    fn bytes_per_weight_outside_layers(&self) -> f64 {
        (self.bytes_per_weight)(self.weight_dtype.at_least_8_bits())
    }

    /// Returns the precisions that would take less memory than the present one, the most exact first.
    fn lower_precisions(&self) -> Vec<LowerPrecision> {
        let Some(counts) = self.frozen_weights else { return Vec::new() };
        let present_bytes = counts.bytes(self.weight_dtype, self.bytes_per_weight);
        let mut precisions = Vec::new();
        for dtype in [WeightDtype::Bf16, WeightDtype::Int8, WeightDtype::Int4] {
            let saved_bytes = present_bytes - counts.bytes(dtype, self.bytes_per_weight);
            if saved_bytes > 0.0 && !(self.trains_weights && dtype.is_quantized()) {
                precisions.push(LowerPrecision { name: dtype.name(), saved_bytes });
            }
        }
        precisions
    }

    fn host_budget(&mut self) -> &mut MemoryBudget {
        if self.is_on_host() { &mut self.budget } else { &mut self.separate_host_budget }
    }

    /// Returns the device's profile once what has been added so far is on it.
    fn profile_left(&self) -> DeviceProfile {
        self.profile.after_allocating(self.budget.resident_bytes())
    }

    fn scheduler_config(&self) -> SchedulerConfig {
        SchedulerConfig::new(self.model, self.activation_dtype, self.limits, self.profile_left())
    }

    /// Returns the tokens in a chunk of the loss, beside what has been added so far.
    pub fn loss_chunk_tokens(&self) -> usize {
        self.limits.loss_chunk_tokens.unwrap_or_else(|| self.model.loss_chunk_tokens_on(self.profile_left()))
    }

    /// Returns the sizes of a pass over `num_tokens`, and records its largest activation.
    fn activation_sizes(&mut self, num_tokens: f64) -> ActivationSizes<'a> {
        let widest_bytes = num_tokens * self.model.max_activation_size() as f64 * F32_BYTES;
        self.budget.add_tensor("one activation", widest_bytes);
        ActivationSizes {
            model: self.model,
            dtype: self.activation_dtype,
            gpu: self.profile.gpu,
            num_tokens,
            chunk_tokens: num_tokens.min(self.loss_chunk_tokens() as f64),
        }
    }

    /// Attributes what is added from here on to the key or flag at `location`. Until then it is due to the model.
    pub fn attributed_to(mut self, location: String, help: &'static str) -> Self {
        self.budget.current_setting = Some(Setting { location, help });
        self.separate_host_budget.current_setting = self.budget.current_setting.clone();
        self
    }

    /// Adds this rank's shard of the weights, and the embedding in f32 while it is being loaded.
    pub fn with_model_weights(mut self, groups: &ParallelGroups) -> Self {
        let counts = self.model.local_parameter_counts(groups);
        self.frozen_weights = Some(counts);
        self.budget.add_resident("weights", counts.bytes(self.weight_dtype, self.bytes_per_weight));
        self.host_budget().add_resident("weights", OVERHEAD_BYTES);
        if let Some(gpu) = self.profile.gpu
            && gpu.has_tensor_cores
            && self.weight_dtype.is_quantized()
        {
            // Tensor cores get a copy in bf16 of one block of a matrix at a time, and the LM head is the largest.
            let lm_head_bytes = self.model.vocab_size as f64 * self.model.hidden_size as f64 * BF16_BYTES;
            let block_bytes = lm_head_bytes.min(gpu.large_tensor_bytes());
            self.budget.add_resident("weights", block_bytes);
            self.budget.add_tensor("one block of weights", block_bytes);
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
        self.budget.add_resident("singular vectors", num_values * self.bytes_per_weight_outside_layers());
        if let Some(counts) = &mut self.frozen_weights {
            counts.outside_layers += num_values;
        }
        self.host_budget().add_phase("decomposing", svd_workspace_bytes(modules));
        self
    }

    /// Adds this many f32 values of adapters: parameters, and any gradients and optimiser state.
    pub fn with_adapter_params(mut self, num_values: f64) -> Self {
        self.budget.add_resident("adapters", num_values * F32_BYTES);
        self
    }

    /// Records whether the model's own weights are trained.
    pub fn with_trained_weights(mut self, trains_weights: bool) -> Self {
        self.trains_weights = trains_weights;
        self
    }

    /// Records the number of f32 values in the largest tensor that is trained.
    pub fn with_largest_trained_tensor(mut self, num_values: f64) -> Self {
        self.budget.add_tensor("one trained matrix", num_values * F32_BYTES);
        self
    }

    /// Records the logits of a chunk of the loss, whose size the user may have set.
    pub fn with_loss_chunk(mut self, num_tokens: f64) -> Self {
        let chunk_tokens = num_tokens.min(self.loss_chunk_tokens() as f64);
        self.budget.add_tensor("the logits of one chunk", chunk_tokens * self.model.logit_bytes_per_token());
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
        let bytes_per_parameter = if belong_to_adapter { F32_BYTES } else { self.bytes_per_weight_outside_layers() };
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
        let growth = if self.profile.gpu.is_some() { GPU_KV_CACHE_GROWTH } else { 1.0 };
        let num_slots = growth * (running_slots + slots_per_sequence);
        let num_states = (2.0 * num_running).min(scheduler.max_recurrent_states() as f64);
        let state_bytes = num_states * self.model.recurrent_state_bytes();
        let kv_cache_bytes = num_slots * self.model.kv_cache_bytes_per_token(self.activation_dtype) + state_bytes;
        self.budget.add_tensor("one layer's keys", num_slots * self.model.key_bytes(self.activation_dtype));

        let batch_tokens = (num_sequences * max_length as f64).min(scheduler.max_batch_tokens as f64);
        let activation_bytes = self.activation_sizes(batch_tokens).layer_forward_bytes();
        let logit_bytes = num_running * self.model.logit_bytes_per_token();
        self.budget.add_tensor("the logits of one step", logit_bytes);
        let request_bytes = num_sequences * (BYTES_PER_REQUEST + max_length as f64 * BYTES_PER_REQUEST_TOKEN);
        self.budget.add_phase("generating", kv_cache_bytes + activation_bytes + logit_bytes + request_bytes);
        self
    }

    /// Adds a phase that computes log-probabilities, `num_tokens` tokens at a time.
    pub fn with_scoring(mut self, num_tokens: usize) -> Self {
        let bytes = self.activation_sizes(num_tokens as f64).scoring_bytes();
        self.budget.add_phase("scoring", bytes);
        self.with_loss_chunk(num_tokens as f64)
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

    /// Adds a phase with a forward and a backward pass over `num_tokens` tokens.
    pub fn with_training(mut self, num_tokens: f64, pass: TrainingPass) -> Self {
        let bytes = self.activation_sizes(num_tokens).training_bytes(pass);
        self.budget.add_phase("training", bytes);
        self
    }

    /// Returns the peak of the device's tensors. If the device shares the host's memory, it includes the host's needs.
    pub fn peak_bytes(&self) -> f64 {
        self.budget.peak_bytes()
    }

    /// Returns whether the work fits, on a GPU with a margin for the error of the estimate.
    pub fn fits_safely(&self) -> bool {
        let has_margin = match (self.profile.gpu, self.profile.free_bytes()) {
            (Some(gpu), Some(free_bytes)) => {
                let growing_bytes = self.peak_bytes() - self.budget.resident_bytes();
                let needed_bytes = self.peak_bytes() + self.budget.allocator_slack_bytes(gpu);
                needed_bytes + GPU_MARGIN * growing_bytes <= free_bytes
            }
            _ => true,
        };
        has_margin && self.check("").is_ok()
    }

    /// Returns a phrase that states the estimate, or an error if that much memory is not available.
    ///
    /// The error names the key or flag behind the largest need, or `model_location` if the model alone is too large. It
    /// also names a lower precision in which the work would fit.
    pub fn check(&self, model_location: &str) -> Result<String> {
        let precisions = self.lower_precisions();
        let Some(gpu) = self.profile.gpu else { return self.budget.check_on_host(model_location, &precisions) };
        let summary = if self.is_on_host() {
            self.budget.check_on_host(model_location, &precisions)?
        } else {
            self.separate_host_budget.check_on_host(model_location, &[])?;
            self.budget.check_on_device(gpu, self.profile.free_bytes(), model_location, &precisions)?
        };
        self.budget.check_largest_tensor(gpu, model_location)?;
        Ok(summary)
    }
}
