//! The checks of `temper doctor`: whether this build computes what it should on this machine.
//!
//! Tiny models with random weights run on the build's backend, and again on the CPU without SIMD intrinsics. That
//! reference is other code than the backend's even where the backend is the CPU, so a wrong SIMD kernel fails a check.

use serde::Serialize;
use serde_json::{Value, json};

use crate::adapter::{ActiveAdapters, AdapterDefinition, AdapterImpl, Lora, TrainableAdapter};
use crate::backend::device::with_portable_isa;
use crate::backend::{
    Cpu, DefaultBackend, TransformerOps, WeightDtype, kernel_cases, on_thread_pool, open_device, squared_norm_on_host,
    to_host,
};
use crate::distributed::{ParallelGroups, ProcessGroup, world};
use crate::method::{Sequence, StepBatch, Supervised};
use crate::model::{Batch, BlockTable, Decoder, ModelConfig, PackedBatch, PageAllocator};
use crate::train::{MicroBatching, ObjectiveBatch, TrainedModel, accumulate_gradients};
use crate::util::error::{Error, Result};
use crate::util::files::write_json;

const VOCAB_SIZE: usize = 96;
/// The length of the one sequence on which the models run.
const NUM_TOKENS: usize = 40;
/// The tokens that the check of the KV cache prefills. It decodes the others one at a time.
const NUM_PROMPT_TOKENS: usize = 33;
const LORA: Lora = Lora { rank: 2, alpha: 2.0 };

/// The comparison of one result with its reference.
#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    /// The largest difference, divided by the largest magnitude in the reference.
    pub error: f64,
    /// The largest `error` that passes.
    pub tolerance: f64,
    pub passed: bool,
}

impl Check {
    fn new(name: String, found: &[f32], expected: &[f32], tolerance: f64) -> Self {
        let max_difference = max_magnitude(found.iter().zip(expected).map(|(found, expected)| found - expected));
        let error = f64::from(max_difference / max_magnitude(expected.iter().copied()));
        Self { name, error, tolerance, passed: found.len() == expected.len() && error <= tolerance }
    }
}

/// Returns the largest absolute value. It is NaN if any value is NaN, or if there is none.
fn max_magnitude(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

fn l2_norm(values: &[f32]) -> f32 {
    squared_norm_on_host(values).sqrt() as f32
}

/// Runs every check on the chosen device. A check that fails is reported in the list, and is not an error.
pub fn run_checks() -> Result<Vec<Check>> {
    let device = open_device::<DefaultBackend>()?;
    let dense = tiny_config(json!({ "model_type": "llama" }))?;
    let sparse = tiny_config(json!({ "model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2 }))?;

    let mut checks = check_model::<DefaultBackend>("dense model", &dense, &device)?;
    checks.extend(check_model::<DefaultBackend>("sparse model", &sparse, &device)?);
    let world = world();
    if world.size > 1 {
        checks.push(check_all_reduce(&world));
    }
    Ok(checks)
}

/// Compares each of the backend's kernels with the CPU's portable one, on sizes that are no multiple of any tile.
pub fn check_kernels() -> Result<Vec<Check>> {
    let device = open_device::<DefaultBackend>()?;
    let expected = with_portable_isa(|| kernel_cases::run_all::<Cpu>(&Default::default()))?;
    let found = on_thread_pool(|| kernel_cases::run_all::<DefaultBackend>(&device));
    let mut checks = Vec::new();
    for (found, expected) in found.into_iter().zip(expected) {
        let tolerance = f64::from(found.tolerance + found.activation_rounding);
        let outputs = found.outputs.iter().zip(&expected.outputs);
        let by_output = outputs.map(|(output, reference)| Check::new(found.name.clone(), output, reference, tolerance));
        checks.extend(by_output.max_by(|a, b| b.passed.cmp(&a.passed).then(a.error.total_cmp(&b.error))));
    }
    Ok(checks)
}

fn check_model<B: TransformerOps>(name: &str, config: &ModelConfig, device: &B::Device) -> Result<Vec<Check>> {
    let check = |what: &str, found: &[f32], expected: &[f32], tolerance| {
        Check::new(format!("{name}, {what}"), found, expected, tolerance)
    };
    let reference = with_portable_isa(|| Reference::compute(config))??;
    on_thread_pool(|| {
        let model = TestModel::<B>::new(config, WeightDtype::F32, device)?;
        let gradient = model.forward_backward(&model.initial_parameters())?.gradient;
        let logits_after_prompt = &reference.logits[(NUM_PROMPT_TOKENS - 1) * VOCAB_SIZE..];
        let mut checks = vec![
            check("logits against the CPU", &model.logits(), &reference.logits, 1e-3),
            check("decoding with the cache", &model.logits_with_kv_cache(), logits_after_prompt, 1e-3),
            check("gradient against the CPU", &gradient, &reference.gradient, 1e-3),
        ];
        // Rounding or a small step can send a token of an MoE model to another expert, which would fail these.
        if config.moe.is_none() {
            let grad_norm = l2_norm(&gradient);
            checks.push(check("gradient against differences", &[grad_norm], &[reference.numeric_grad_norm], 1e-2));
            let bf16_model = TestModel::<B>::new(config, WeightDtype::Bf16, device)?;
            checks.push(check("logits in bf16", &bf16_model.logits(), &reference.logits, 5e-2));
        }
        Ok(checks)
    })
}

/// Has the ranks add up the numbers from 1 to the size of the group.
fn check_all_reduce(group: &ProcessGroup) -> Check {
    let mut sum = [group.rank as f32 + 1.0];
    group.all_reduce(&mut sum);
    let expected = (group.size * (group.size + 1) / 2) as f32;
    Check::new(format!("a sum over {} ranks", group.size), &sum, &[expected], 1e-6)
}

/// Completes a family's `config.json` with tiny sizes, and reads it as that of a checkpoint is read.
fn tiny_config(mut config: Value) -> Result<ModelConfig> {
    config["vocab_size"] = VOCAB_SIZE.into();
    config["hidden_size"] = 64.into();
    config["intermediate_size"] = 80.into();
    config["num_hidden_layers"] = 2.into();
    config["num_attention_heads"] = 4.into();
    config["num_key_value_heads"] = 2.into();
    config["max_position_embeddings"] = 64.into();
    config["initializer_range"] = 0.1.into();
    let dir = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), &cause))?;
    let path = dir.path().join("config.json");
    write_json(&path, &config)?;
    ModelConfig::read(&path, None)
}

/// The expected results, from the CPU in f32.
struct Reference {
    /// `[NUM_TOKENS, VOCAB_SIZE]`.
    logits: Vec<f32>,
    gradient: Vec<f32>,
    /// The derivative of the loss along the gradient, from a central difference. It should be the gradient's norm.
    numeric_grad_norm: f32,
}

impl Reference {
    fn compute(config: &ModelConfig) -> Result<Self> {
        const STEP: f32 = 1e-2;
        let model = TestModel::<Cpu>::new(config, WeightDtype::F32, &Default::default())?;
        let parameters = model.initial_parameters();
        let gradient = model.forward_backward(&parameters)?.gradient;
        let grad_norm = l2_norm(&gradient);
        let loss_at = |step: f32| -> Result<f64> {
            let moved: Vec<f32> =
                parameters.iter().zip(&gradient).map(|(parameter, grad)| parameter + step / grad_norm * grad).collect();
            Ok(model.forward_backward(&moved)?.loss)
        };
        let numeric_grad_norm = (loss_at(STEP)? - loss_at(-STEP)?) as f32 / (2.0 * STEP);
        Ok(Self { logits: model.logits(), gradient, numeric_grad_norm })
    }
}

struct LossAndGradient {
    loss: f64,
    /// The gradient of the LoRA's parameters, as a flat vector.
    gradient: Vec<f32>,
}

/// A model with random weights and a LoRA on all its matrices, and one sequence of tokens.
struct TestModel<B: TransformerOps> {
    decoder: Decoder<B>,
    lora: TrainableAdapter<B>,
    tokens: Vec<u32>,
}

impl<B: TransformerOps> TestModel<B> {
    fn new(config: &ModelConfig, dtype: WeightDtype, device: &B::Device) -> Result<Self> {
        let weights = config.random_weights("a tiny model".as_ref(), 0);
        let (decoder, _) =
            Decoder::load(config.clone(), &weights, dtype, ParallelGroups::default(), device.clone(), &())?;
        let lora = TrainableAdapter::new(config.target_modules().collect(), AdapterImpl::Lora(LORA), device);
        let tokens = (0..NUM_TOKENS as u32).map(|index| index * index % 89).collect();
        Ok(Self { decoder, lora, tokens })
    }

    fn initial_parameters(&self) -> Vec<f32> {
        LORA.initial_values(&self.lora.modules, 0)
    }

    /// Returns the base model's logits, `[NUM_TOKENS, VOCAB_SIZE]`, from a single forward pass.
    fn logits(&self) -> Vec<f32> {
        let no_adapters = ActiveAdapters::default();
        let PackedBatch { batch, rows: rows_by_sequence } =
            Batch::with_shared_prefixes(self.decoder.config.cache_spec(), [&self.tokens[..]], NUM_TOKENS);
        let hidden = self.decoder.forward(&batch, &rows_by_sequence[0], &no_adapters);
        to_host(self.decoder.lm_head(None, &no_adapters).logits(hidden))
    }

    /// Returns the base model's logits at the end of the prompt, and then after each further token, as decoding does.
    fn logits_with_kv_cache(&self) -> Vec<f32> {
        let no_adapters = ActiveAdapters::default();
        let mut kv_cache = self.decoder.new_kv_cache();
        let mut page_allocator = PageAllocator::default();
        let mut block_table = BlockTable::default();
        let (prompt, reply) = self.tokens.split_at(NUM_PROMPT_TOKENS);
        let mut logits = Vec::new();
        for tokens in std::iter::once(prompt).chain(reply.chunks(1)) {
            let mut batch = Batch::default();
            batch.push(&mut page_allocator, &mut block_table, tokens);
            let last_row = tokens.len() as u32 - 1;
            let hidden = self.decoder.forward_cached(&batch, &[last_row], &no_adapters, &mut kv_cache);
            logits.extend(to_host(self.decoder.lm_head(None, &no_adapters).logits(hidden)));
        }
        logits
    }

    /// Returns the cross-entropy of the sequence and its gradient, with these `parameters` in the LoRA.
    fn forward_backward(&self, parameters: &[f32]) -> Result<LossAndGradient> {
        let parameters = self.lora.upload(parameters);
        let adapters = self.lora.activate_for_training(&parameters, None);
        let model = TrainedModel {
            decoder: &self.decoder,
            adapters: &adapters,
            labels: None,
            teacher: None,
            gradient_checkpointing: false,
        };
        let (first_token, targets) = self.tokens.split_at(1);
        let items = vec![Sequence::new(first_token, targets).into()];
        let batch =
            ObjectiveBatch { objective: &Supervised { format_weight: 0.0 }, batch: StepBatch::per_token(items) };
        let micro_batching = MicroBatching { max_tokens: NUM_TOKENS, balance_weight: 0.0 };
        let metrics = accumulate_gradients(&model, &batch, micro_batching, None, &())?;
        let loss = metrics["loss"].as_f64().unwrap_or(f64::NAN);
        Ok(LossAndGradient { loss, gradient: self.lora.gradients(&parameters, adapters).to_flat() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::DeviceInfo;

    #[test]
    fn a_check_fails_on_a_wrong_value_a_nan_or_a_missing_value() {
        let passes = |found: &[f32]| Check::new(String::new(), found, &[1e-4, -2e-4], 1e-3).passed;
        assert!(passes(&[1e-4, -2.001e-4]));
        assert!(!passes(&[1e-4, -2.01e-4]));
        assert!(!passes(&[f32::NAN, -2e-4]));
        assert!(!passes(&[1e-4]));
    }

    #[test]
    fn the_cpu_is_not_compared_with_itself() {
        let config = tiny_config(json!({ "model_type": "llama" })).unwrap();
        let checks = check_model::<Cpu>("dense model", &config, &Default::default()).unwrap();
        assert!(checks.iter().all(|check| check.passed), "{checks:?}");
        // SIMD kernels fuse each multiplication with its addition and the reference does not, so their rounding
        // differs.
        if !Cpu::describe().contains("portable") {
            assert!(checks.iter().all(|check| check.error > 0.0), "{checks:?}");
        }
    }
}
