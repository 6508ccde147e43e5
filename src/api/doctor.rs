//! Whether this build computes what it should on this machine, tried on tiny models with random weights.

use serde::Serialize;
use serde_json::{Value, json};

use crate::adapter::{ActiveAdapters, AdapterDefinition, AdapterImpl, Lora, TrainableAdapter};
use crate::backend::squared_norm_on_host;
use crate::backend::{Cpu, DefaultBackend, TransformerOps, WeightDtype, on_thread_pool, open_device, to_host};
use crate::distributed::{ParallelGroups, world};
use crate::method::{Sequence, StepBatch, Supervised};
use crate::model::{Batch, BlockTable, Decoder, ModelConfig, PageAllocator};
use crate::train::{MicroBatching, ObjectiveBatch, TrainedModel, accumulate_gradients};
use crate::util::error::{Error, Result};
use crate::util::files::write_json;

const TOKENS: usize = 40;
const PROMPT: usize = 33;
const LORA: Lora = Lora { rank: 2, alpha: 2.0 };

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    /// The largest difference, as a share of the largest expected value.
    pub error: f64,
    pub tolerance: f64,
    pub passed: bool,
}

impl Check {
    fn new(name: String, found: &[f32], expected: &[f32], tolerance: f64) -> Self {
        let largest =
            |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN);
        let gap = largest(&mut found.iter().zip(expected).map(|(found, expected)| found - expected));
        let error = f64::from(gap / largest(&mut expected.iter().copied()));
        Self { name, error, tolerance, passed: found.len() == expected.len() && error <= tolerance }
    }
}

pub fn run_checks() -> Result<Vec<Check>> {
    let (device, ranks, mut checks) = (open_device::<DefaultBackend>()?, world(), Vec::new());
    let sparse = json!({ "model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2 });
    for (name, config) in [("dense", json!({ "model_type": "llama" })), ("sparse", sparse)] {
        let architecture = tiny(config)?;
        checks.extend(on_thread_pool(|| -> Result<_> {
            let cpu = Patient::<Cpu>::new(&architecture, WeightDtype::F32, Default::default())?;
            let [own, half] = [WeightDtype::F32, WeightDtype::Bf16]
                .map(|storage| Patient::<DefaultBackend>::new(&architecture, storage, Clone::clone(&device)));
            let (own, expected, start) = (own?, cpu.logits(), cpu.start());
            let (gradient, slope) = (own.loss(&start)?.1, cpu.slope(&start)?);
            let check = |what: &str, found: &[f32], expected: &[f32], tolerance| {
                Check::new(format!("{name} model, {what}"), found, expected, tolerance)
            };
            let mut checks = vec![
                check("logits against the CPU", &own.logits(), &expected, 1e-3),
                check(
                    "decoding with the cache",
                    &own.decoded(),
                    &expected[expected.len() / TOKENS * (PROMPT - 1)..],
                    1e-3,
                ),
                check("gradient against the CPU", &gradient, &cpu.loss(&start)?.1, 1e-3),
            ];
            // Rounding or a small step can send a token of a sparse model to another expert.
            if architecture.moe.is_none() {
                checks.push(check(
                    "gradient against differences",
                    &[squared_norm_on_host(&gradient).sqrt() as f32],
                    &[slope],
                    1e-2,
                ));
                checks.push(check("logits in bf16", &half?.logits(), &expected, 5e-2));
            }
            Ok(checks)
        })?);
    }
    if ranks.size > 1 {
        let mut sum = [ranks.rank as f32 + 1.0];
        ranks.all_reduce(&mut sum);
        checks.push(Check::new(
            format!("a sum over {} ranks", ranks.size),
            &sum,
            &[(ranks.size * (ranks.size + 1) / 2) as f32],
            1e-6,
        ));
    }
    Ok(checks)
}

fn tiny(mut config: Value) -> Result<ModelConfig> {
    let sizes = [("vocab_size", 96), ("hidden_size", 64), ("intermediate_size", 80), ("num_hidden_layers", 2)];
    let heads = [("num_attention_heads", 4), ("num_key_value_heads", 2), ("max_position_embeddings", 64)];
    sizes.into_iter().chain(heads).for_each(|(key, size)| config[key] = size.into());
    config["initializer_range"] = 0.1.into();
    let folder = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), &cause))?;
    let path = folder.path().join("config.json");
    write_json(&path, &config).and_then(|()| ModelConfig::read(&path, None))
}

/// A model with a LoRA on all its matrices, and one text.
struct Patient<B: TransformerOps> {
    decoder: Decoder<B>,
    space: TrainableAdapter<B>,
    tokens: Vec<u32>,
}

impl<B: TransformerOps> Patient<B> {
    fn new(architecture: &ModelConfig, storage: WeightDtype, device: B::Device) -> Result<Self> {
        let weights = architecture.random_weights("a tiny model".as_ref(), 0);
        let (decoder, _) =
            Decoder::load(architecture.clone(), &weights, storage, ParallelGroups::default(), device.clone(), &())?;
        let space = TrainableAdapter::new(architecture.target_modules().collect(), AdapterImpl::Lora(LORA), &device);
        Ok(Self { decoder, space, tokens: (0..TOKENS as u32).map(|index| index * index % 89).collect() })
    }

    fn start(&self) -> Vec<f32> {
        LORA.initial_values(&self.space.modules, 0)
    }

    fn logits(&self) -> Vec<f32> {
        let (overlay, (batch, rows)) =
            (ActiveAdapters::default(), Batch::with_shared_prefixes([&self.tokens[..]], TOKENS));
        to_host(self.decoder.lm_head_weight(None, &overlay).linear(self.decoder.forward(&batch, &rows[0], &overlay)))
    }

    /// The logits at the end of the prompt, and then after each further token.
    fn decoded(&self) -> Vec<f32> {
        let (overlay, mut cache) = (ActiveAdapters::default(), self.decoder.new_kv_cache());
        let (mut pages, mut context, (prompt, reply)) =
            (PageAllocator::default(), BlockTable::for_adapter(0), self.tokens.split_at(PROMPT));
        let step = |tokens: &[u32]| {
            let mut batch = Batch::default();
            batch.push(&mut pages, &mut context, tokens);
            let hidden = self.decoder.forward_cached(&batch, &[tokens.len() as u32 - 1], &overlay, &mut cache);
            to_host(self.decoder.lm_head_weight(None, &overlay).linear(hidden))
        };
        [prompt].into_iter().chain(reply.chunks(1)).flat_map(step).collect()
    }

    /// With its gradient.
    fn loss(&self, parameters: &[f32]) -> Result<(f64, Vec<f32>)> {
        let parameters = self.space.upload(parameters);
        let active = self.space.activate_for_training(&parameters, None);
        let model =
            TrainedModel { decoder: &self.decoder, adapters: &active, labels: None, gradient_checkpointing: false };
        let items = vec![Sequence::new(&self.tokens[..1], &self.tokens[1..]).into()];
        let batch =
            ObjectiveBatch { objective: &Supervised { format_weight: 0.0 }, batch: StepBatch::per_token(items) };
        let micro_batching = MicroBatching { max_tokens: TOKENS, balance_weight: 0.0 };
        let metrics = accumulate_gradients(&model, &batch, micro_batching, None, &())?;
        Ok((metrics["loss"].as_f64().unwrap_or(f64::NAN), self.space.gradients(&parameters, active).to_flat()))
    }

    /// Of the loss along its gradient, from two losses.
    fn slope(&self, parameters: &[f32]) -> Result<f32> {
        const STEP: f32 = 1e-2;
        let gradient = self.loss(parameters)?.1;
        let factor = STEP / squared_norm_on_host(&gradient).sqrt() as f32;
        let moved = |sign: f32| {
            self.loss(&Vec::from_iter(
                parameters.iter().zip(&gradient).map(|(value, slope)| value + sign * factor * slope),
            ))
        };
        Ok((moved(1.0)?.0 - moved(-1.0)?.0) as f32 / (2.0 * STEP))
    }
}
