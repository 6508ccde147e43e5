//! The gradient of every kind of adapter: against finite differences, and however the work is divided.

use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::adapters::{LORA, batchable_adapters, episodes, num_parameters};
use super::*;
use crate::adapter::{AdapterImpl, AdapterKind, CustomAdapter, Dropout, Full, TrainableAdapter};
use crate::backend::tests::{assert_close, noise};
use crate::config::ReinforceConfig;
use crate::generate::ChoiceTrie;
use crate::method::{Episode, Reinforce, Sequence, StepBatch};
use crate::pretrained::Pretrained;

const FORMAT_WEIGHT: f64 = 0.2;

/// An adapter at some parameters, under a loss with every term and with dropout.
struct Case<'a, B: TransformerOps> {
    fixture: &'a Fixture<B>,
    adapter: TrainableAdapter<B>,
    parameters: Vec<f32>,
    /// The size of a direction along which differences stay small.
    direction_scale: f32,
}

#[derive(Clone, Copy, PartialEq)]
enum Replies {
    Free,
    /// Constrained to labels, with the format loss.
    Labels,
}

fn cases<B: TransformerOps>(fixture: &Fixture<B>) -> Vec<Case<'_, B>> {
    let decoder = &fixture.model.decoder;
    let mut adapters = batchable_adapters(fixture);
    adapters.push(fixture.adapter(AdapterImpl::Custom(CustomAdapter::new(LORA))));
    let mut cases = Vec::new();
    for adapter in adapters {
        // The values keep away from 0, where a normalised mix has a kink.
        let parameters =
            noise(num_parameters(&adapter), "x").iter().map(|value| 0.3 * value + 0.1 * value.signum()).collect();
        cases.push(Case { fixture, adapter, parameters, direction_scale: 1.0 });
    }

    let full = Full { kind: AdapterKind::Full, specs: decoder.config.param_specs(), dtype: decoder.weight_dtype };
    let adapter = fixture.adapter(AdapterImpl::Full(full));
    let base = adapter.base_parameters(&fixture.model.svd_cache.base_weights, 0).unwrap();
    let parameters = base.iter().zip(noise(base.len(), "x")).map(|(value, change)| value + 0.02 * change).collect();
    cases.push(Case { fixture, adapter, parameters, direction_scale: 0.1 });
    cases
}

impl<B: TransformerOps> Case<'_, B> {
    /// Returns the whole loss, with any format loss, and its gradient.
    fn at(&self, parameters: &[f32], options: PassOptions, replies: Replies) -> (f64, Vec<f32>) {
        let Pretrained { decoder, tokenizer, .. } = &self.fixture.model;
        let labels = ["card", "cart", "zebra"].map(str::to_owned);
        let labels = ChoiceTrie::new(&labels, Some(""), tokenizer, &decoder.config.eos_token_ids, "test").unwrap();
        let prompts = self.fixture.prompts();
        let mut items = Vec::new();
        match replies {
            Replies::Free => items = episodes(self.fixture),
            Replies::Labels => {
                let reply = labels.reply("cart").unwrap();
                for prompt in &prompts {
                    items.push(episode(&prompt.tokens, reply, 1.0, Some(&labels)));
                    items.push(Episode::Format {
                        sequence: Sequence::new(&prompt.tokens, reply),
                        weight: FORMAT_WEIGHT,
                    });
                }
            }
        }
        let objective =
            Reinforce { config: ReinforceConfig { kl: 0.2, entropy: 0.1, temperature: 0.9, ..reinforce_config() } };
        let options =
            PassOptions { dropout: Some(Dropout { p: 0.3, seed: 0, step: 1 }), labels: Some(&labels), ..options };
        let found = differentiate(
            &self.fixture.model,
            &self.adapter,
            parameters,
            &objective,
            StepBatch::new(items, 1),
            options,
        );
        let mut loss = found.metric("loss");
        if replies == Replies::Labels {
            loss += FORMAT_WEIGHT * prompts.len() as f64 * found.metric("loss_format");
        }
        (loss, found.gradient)
    }

    fn gradient(&self, options: PassOptions) -> Vec<f32> {
        let (_, gradient) = self.at(&self.parameters, options, Replies::Free);
        gradient
    }
}

fn checkpointed() -> PassOptions<'static> {
    PassOptions { gradient_checkpointing: true, ..PassOptions::with_micro_batch_tokens(1024) }
}

pub fn every_adapter_gradient<B: TransformerOps>(models: &[&str], precision: Precision) -> Vec<Vec<f32>> {
    let fixtures: Vec<Fixture<B>> = models.iter().map(|name| Fixture::new(name, precision)).collect();
    fixtures.iter().flat_map(cases).map(|case| case.gradient(checkpointed())).collect()
}

pub const DIFFERENT_MODELS: [&str; 4] = ["qwen3", "gpt2", "gpt-neox", "deepseek-v2"];

#[test]
fn every_adapter_has_the_gradient_of_finite_differences() {
    const STEP: f32 = 2e-3;
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    // Full fine-tuning also trains the convolutions, the decays and the norms that add 1 to their weight.
    let others = ["gemma2", "lfm2", "qwen3.5"].map(|name| Fixture::<Flex>::new(name, Precision::F32));
    let fully_tuned = others.iter().filter_map(|fixture| cases(fixture).pop());
    for (index, case) in cases(&fixture).into_iter().chain(fully_tuned).enumerate() {
        for replies in [Replies::Free, Replies::Labels] {
            let direction: Vec<f32> =
                noise(case.parameters.len(), "direction").iter().map(|value| case.direction_scale * value).collect();
            let at = |step: f32| {
                let moved: Vec<f32> =
                    case.parameters.iter().zip(&direction).map(|(value, along)| value + step * along).collect();
                case.at(&moved, PassOptions::with_micro_batch_tokens(1024), replies)
            };
            let (loss_ahead, _) = at(STEP);
            let (loss_behind, _) = at(-STEP);
            let (_, gradient) = at(0.0);
            let numeric = (loss_ahead - loss_behind) / f64::from(2.0 * STEP);
            let analytic: f64 = gradient.iter().zip(&direction).map(|(grad, along)| f64::from(grad * along)).sum();
            assert!(
                numeric.abs() > 0.1 && (analytic / numeric - 1.0).abs() < 1e-2,
                "adapter {index}: {analytic} against {numeric}"
            );
        }
    }
}

#[test]
fn gradient_checkpointing_changes_no_bit_and_smaller_micro_batches_only_the_last() {
    for case in ["qwen3", "qwen2-moe", "lfm2", "qwen3.5"]
        .map(|name| Fixture::<Flex>::new(name, Precision::F32))
        .iter()
        .flat_map(cases)
    {
        let whole = case.gradient(PassOptions::with_micro_batch_tokens(1024));
        assert_eq!(case.gradient(checkpointed()), whole);
        assert_close(&case.gradient(PassOptions::with_micro_batch_tokens(1)), &whole, 2e-5, "gradient");
    }
}

#[test]
fn the_cpu_and_ndarray_give_the_same_gradients() {
    for (cpu, ndarray) in every_adapter_gradient::<Flex>(&DIFFERENT_MODELS, Precision::F32)
        .iter()
        .zip(every_adapter_gradient::<NdArray>(&DIFFERENT_MODELS, Precision::F32))
    {
        assert_close(cpu, &ndarray, 2e-5, "gradient");
    }
}
