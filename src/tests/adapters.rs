//! Every kind of adapter: in a population and alone, and saved.

use burn_flex::Flex;
use burn_ndarray::NdArray;
use tempfile::TempDir;

use super::equivalence::{LARGE_LIMITS, TINY_LIMITS};
use super::*;
use crate::adapter::{
    ActiveAdapters, Adapter, AdapterImpl, CustomAdapter, Lora, MixWeighting, ModuleKind, NamedAdapter, RowAdapterIds,
    TargetModule, TrainableAdapter,
};
use crate::backend::tests::{assert_close, noise};
use crate::backend::{HostMatrix, Param, WeightDtype, from_host, to_host};
use crate::data::Sample;
use crate::generate::{
    Completion, DecodeConfig, Request, SchedulerConfig, generate_tokens, log_probs, teacher_forced_per_adapter,
};
use crate::method::{Episode, Reinforce, StepBatch};
use crate::optim::{ParameterInfo, UpdateRule};

pub const LORA: Lora = Lora { rank: 3, alpha: 0.6 };
const REPLY: [u32; 3] = [9, 8, 7];

/// Returns an adapter of each kind that can share a batch: SVF, LoRA, and two mixes.
pub fn batchable_adapters<B: TransformerOps>(fixture: &Fixture<B>) -> Vec<TrainableAdapter<B>> {
    let Fixture { model, modules, .. } = fixture;
    // The last component leaves the first layer alone.
    let components =
        [("a", &modules[..]), ("b", &modules[..]), ("c", &modules[modules.len() / 2..])].map(|(name, modules)| {
            let adapter = Adapter::from_flat(&model.identity, None, modules, &noise(fixture.logits.len(), name));
            NamedAdapter { name: name.to_owned(), adapter }
        });
    vec![
        fixture.adapter(AdapterImpl::Svf(model.svf(modules, &()).unwrap())),
        fixture.adapter(AdapterImpl::Lora(LORA)),
        model.mix(&components, MixWeighting { per_matrix: false, normalize: false }, &()).unwrap(),
        model.mix(&components, MixWeighting { per_matrix: true, normalize: true }, &()).unwrap(),
    ]
}

pub fn num_parameters<B: TransformerOps>(adapter: &TrainableAdapter<B>) -> usize {
    adapter.parameter_infos(UpdateRule::NoDecay).iter().map(ParameterInfo::num_elements).sum()
}

pub fn episodes<B: TransformerOps>(fixture: &Fixture<B>) -> Vec<Episode> {
    fixture.prompts().iter().take(4).map(|prompt| episode(&prompt.tokens, &REPLY, 1.0, None)).collect()
}

/// Each adapter's replies to all prompts, and its log-likelihoods of fixed replies.
#[derive(Debug, Default, PartialEq)]
pub struct Answers {
    replies: Vec<Completion>,
    log_likelihoods: Vec<f64>,
}

fn answers<B: TransformerOps>(
    fixture: &Fixture<B>,
    active: &ActiveAdapters<B>,
    num_adapters: u32,
    limits: SchedulerConfig,
) -> Answers {
    let decoder = &fixture.model.decoder;
    let prompts = fixture.prompts();
    let samples: Vec<Sample> =
        prompts.iter().take(4).map(|prompt| Sample::from_prompt_and_reply(&prompt.tokens, &REPLY)).collect();
    let mut requests = Vec::new();
    let mut samples_by_adapter = Vec::new();
    for adapter_id in 0..num_adapters {
        for prompt in &prompts {
            requests.push(Request {
                prompt: &prompt.tokens,
                max_new_tokens: 5,
                rng: stream(0, "test", &[]),
                adapter_id,
            });
        }
        samples_by_adapter.extend(samples.iter().map(|sample| (adapter_id, sample)));
    }
    let config = DecodeConfig { with_log_probs: true, ..DecodeConfig::default() };
    let scores =
        teacher_forced_per_adapter(decoder, active, &samples_by_adapter, None, limits.max_batch_tokens, &()).unwrap();
    Answers {
        replies: generate_tokens(decoder, active, &config, &|_| false, limits, &requests, &()).unwrap(),
        log_likelihoods: scores
            .iter()
            .map(|scores| scores.iter().map(|score| f64::from(score.log_prob)).sum())
            .collect(),
    }
}

/// For each kind of adapter, has `compare` look at the answers of three candidates together and of each alone.
fn compare_populations<B: TransformerOps>(
    precision: Precision,
    limits: SchedulerConfig,
    compare: impl Fn(Answers, Answers),
) {
    for name in ["qwen3", "granitemoe"] {
        let fixture = Fixture::<B>::new(name, precision);
        for adapter in batchable_adapters(&fixture) {
            let candidates = ["x", "y", "z"].map(|name| adapter.upload(&noise(num_parameters(&adapter), name)));
            let each =
                candidates.each_ref().map(|candidate| answers(&fixture, &adapter.activate(candidate), 1, LARGE_LIMITS));
            assert!(each[0] != each[1] && each[1] != each[2]);
            let mut alone = Answers::default();
            for answers in each {
                alone.replies.extend(answers.replies);
                alone.log_likelihoods.extend(answers.log_likelihoods);
            }
            compare(answers(&fixture, &adapter.activate_population(&candidates.each_ref()), 3, limits), alone);
        }
    }
}

pub fn assert_populations_agree<B: TransformerOps>() {
    compare_populations::<B>(Precision::F32, LARGE_LIMITS, |together, alone| {
        for (together, alone) in together.replies.iter().zip(&alone.replies) {
            assert_eq!(together.token_ids, alone.token_ids);
            assert!((together.log_prob - alone.log_prob).abs() < 1e-3);
        }
        assert!(together.log_likelihoods.iter().zip(&alone.log_likelihoods).all(|(a, b)| (a - b).abs() < 1e-3));
    });
}

#[test]
fn a_candidate_scores_the_same_in_a_population_as_alone() {
    for (precision, limits) in [
        (Precision::F32, LARGE_LIMITS),
        (Precision::Bf16, LARGE_LIMITS),
        (Precision::Bf16, TINY_LIMITS),
        (Precision::Int8, TINY_LIMITS),
        (Precision::Int4, TINY_LIMITS),
    ] {
        compare_populations::<Flex>(precision, limits, |together, alone| assert_eq!(together, alone));
    }
    assert_populations_agree::<NdArray>();
}

#[test]
fn a_replys_own_log_probability_is_its_likelihood() {
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    let active = fixture.active_svf();
    for (prompt, reply) in fixture.prompts().iter().zip(answers(&fixture, &active, 1, LARGE_LIMITS).replies) {
        let tokens = [&prompt.tokens[..], &reply.token_ids].concat();
        let scored = log_probs(&fixture.model.decoder, &active, &[tokens], &()).unwrap();
        let expected = scored[0][prompt.tokens.len() - 1..].iter().sum();
        assert_close(&[reply.log_prob as f32], &[expected], 1e-5, "log-probability");
    }
}

#[test]
fn a_saved_adapter_is_its_candidate_and_zeros_are_the_base_model() {
    let mut fixture = Fixture::<Flex>::new("qwen3", Precision::Bf16);
    fixture.model.custom_adapters.push(CustomAdapter::new(LORA));
    let answers = |active| answers(&fixture, &active, 1, LARGE_LIMITS);
    let mut adapters = batchable_adapters(&fixture);
    adapters.push(fixture.adapter(AdapterImpl::Custom(CustomAdapter::new(LORA))));
    for adapter in adapters {
        let parameters = noise(num_parameters(&adapter), "x");
        let folder = TempDir::new().unwrap();
        adapter.to_stored(&fixture.model.identity, &parameters).save(folder.path()).unwrap();
        let loaded = fixture.model.activate(Some(&Adapter::load(folder.path()).unwrap()), &()).unwrap();
        assert_eq!(answers(loaded), answers(activate(&adapter, &parameters)));
        assert_eq!(answers(activate(&adapter, &vec![0.0; parameters.len()])), answers(ActiveAdapters::default()));
    }
}

#[test]
fn the_fused_lora_equals_its_definition_in_plain_tensors() {
    for name in ["llama-bias", "qwen2-moe"] {
        let fixture = Fixture::<Flex>::new(name, Precision::F32);
        let [fused, plain] =
            [AdapterImpl::Lora(LORA), AdapterImpl::Custom(CustomAdapter::new(LORA))].map(|implementation| {
                let adapter = fixture.adapter(implementation);
                let parameters: Vec<f32> =
                    noise(num_parameters(&adapter), "x").iter().map(|value| 0.3 * value).collect();
                // Several micro-batches, since each must add to the gradient.
                let options = PassOptions::with_micro_batch_tokens(30);
                let objective = Reinforce { config: reinforce_config() };
                differentiate(
                    &fixture.model,
                    &adapter,
                    &parameters,
                    &objective,
                    StepBatch::per_item(episodes(&fixture)),
                    options,
                )
            });
        assert!((fused.metric("loss") / plain.metric("loss") - 1.0).abs() < 1e-5, "{name}");
        assert_close(&plain.gradient, &fused.gradient, 2e-5, name);
    }
}

#[test]
fn a_lora_is_the_product_of_its_factors() {
    let device = Default::default();
    let module = TargetModule { name: "m".into(), layer: 0, kind: ModuleKind::Mlp, out_features: 2, in_features: 3 };
    let lora =
        TrainableAdapter::<Flex>::new(vec![module.clone()], AdapterImpl::Lora(Lora { rank: 2, alpha: 4.0 }), &device);
    let a = [1.0, 0.0, 2.0, 0.0, 1.0, -1.0];
    let b = [1.0, 2.0, 3.0, 4.0];
    let weight = Param::frozen(Flex::pack_weight(HostMatrix::from_f32(vec![1.0; 6], 3), WeightDtype::F32, &device));
    let x = from_host(vec![1.0, 2.0, 3.0], 3, &device);
    let rows = RowAdapterIds { adapter_ids: vec![0], dropout_keys: [0].into() };
    let (y, _) = activate(&lora, &[&a[..], &b].concat()).linear_with_backward(&module, &weight, x, &rows);
    // A x = (7, -1), and B A x = (5, 17).
    assert_eq!(to_host(y), [6.0 + 2.0 * 5.0, 6.0 + 2.0 * 17.0]);
}
