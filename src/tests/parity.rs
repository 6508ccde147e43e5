//! Every family against `transformers` and PyTorch, with the CPU kernels and on ndarray.

use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::*;
use crate::adapter::{ActiveAdapters, AdapterImpl, Lora, TrainableAdapter};
use crate::backend::lm_head::KlDirection;
use crate::backend::tests::assert_close;
use crate::backend::to_host;
use crate::config::ReinforceConfig;
use crate::data::Message;
use crate::generate::{DecodeConfig, Request, SchedulerConfig, generate_tokens, log_probs};
use crate::method::{Episode, Reinforce, StepBatch};
use crate::model::{Batch, PackedBatch};

pub fn logits<B: TransformerOps>(fixture: &Fixture<B>) -> Vec<f32> {
    let decoder = &fixture.model.decoder;
    let PackedBatch { batch, rows } =
        Batch::with_shared_prefixes(decoder.config.cache_spec(), [&fixture.ids("tokens")[..]], usize::MAX);
    let no_adapters = ActiveAdapters::default();
    to_host(decoder.lm_head(None, &no_adapters).logits(decoder.forward(&batch, &rows[0], &no_adapters)))
}

fn check_forward<B: TransformerOps>(name: &str) {
    let fixture = Fixture::<B>::new(name, Precision::F32);
    let decoder = &fixture.model.decoder;
    let tokens = fixture.ids("tokens");
    assert_close(&logits(&fixture), &fixture.expected["logits"], 1e-5, name);

    let adapted = log_probs(decoder, &fixture.active_svf(), std::slice::from_ref(&tokens), &()).unwrap();
    assert_close(&adapted[0], &fixture.expected["adapted_logprobs"], 1e-5, name);

    let request = Request { prompt: &tokens[..12], max_new_tokens: 24, rng: stream(0, "test", &[]), adapter_id: 0 };
    let limits = SchedulerConfig::for_decoder(decoder);
    let greedy = generate_tokens(
        decoder,
        &ActiveAdapters::default(),
        &DecodeConfig::default(),
        &|_| false,
        limits,
        &[request],
        &(),
    )
    .unwrap();
    assert_eq!(greedy[0].token_ids, fixture.ids("greedy"), "{name}");
}

/// The reference weighs each token on its own, so each is a reply to all that comes before it.
fn reference_episodes<B: TransformerOps>(fixture: &Fixture<B>) -> Vec<Episode> {
    let tokens = fixture.ids("tokens");
    let weights = &fixture.expected["weights"];
    (1..tokens.len()).map(|t| episode(&tokens[..t], &tokens[t..=t], weights[t - 1].into(), None)).collect()
}

/// The loss that `models/README.md` states.
fn reference_loss<B: TransformerOps>(fixture: &Fixture<B>, kl_direction: KlDirection) -> LossAndGradient {
    let episodes = reference_episodes(fixture);
    let config = ReinforceConfig { temperature: 0.7, kl: 0.3, kl_direction, ..reinforce_config() };
    fixture.differentiate_svf(config, StepBatch::new(episodes, 1), PassOptions::with_micro_batch_tokens(1024))
}

fn check_gradients<B: TransformerOps>(name: &str) {
    let fixture = Fixture::<B>::new(name, Precision::F32);
    for (kl_direction, direction) in
        [(KlDirection::PolicyBase, "policy_base"), (KlDirection::BasePolicy, "base_policy")]
    {
        let found = reference_loss(&fixture, kl_direction);
        assert!(
            (found.metric("loss") - f64::from(fixture.expected[&format!("loss.{direction}")][0])).abs() < 5e-4,
            "{name} {direction}"
        );
        let mut gradient = &found.gradient[..];
        for module in &fixture.modules {
            let module_gradient = gradient.split_off(..module.num_singular_values()).unwrap();
            let key = format!("grad.{direction}.{}", module.name);
            assert_close(module_gradient, &fixture.expected[&key], 1e-4, &format!("{name} {key}"));
        }
    }
}

#[test]
fn the_cpu_matches_logits_and_greedy_tokens() {
    for name in all_models() {
        check_forward::<Flex>(name);
    }
}

#[test]
fn ndarray_matches_logits_and_greedy_tokens() {
    for name in all_models() {
        check_forward::<NdArray>(name);
    }
}

#[test]
fn the_cpu_matches_the_gradient_of_every_matrix() {
    for name in all_models() {
        check_gradients::<Flex>(name);
    }
}

#[test]
fn ndarray_matches_the_gradient_of_every_matrix() {
    for name in all_models() {
        check_gradients::<NdArray>(name);
    }
}

#[test]
fn the_gradient_of_a_lora_matches_alone_and_with_shared_prefixes() {
    const RANK: usize = 2;
    for name in WITH_LORA {
        let fixture = Fixture::<Flex>::new(name, Precision::F32);
        let mut modules = fixture.modules.clone();
        modules.sort_by(|a, b| a.name.cmp(&b.name));
        let lora = Lora { rank: RANK, alpha: RANK as f64 };
        let adapter = TrainableAdapter::new(modules, AdapterImpl::Lora(lora), &fixture.model.decoder.device);
        let objective = Reinforce { config: ReinforceConfig { temperature: 1.0, kl: 0.0, ..reinforce_config() } };
        for micro_batch_tokens in [1, 1024] {
            let batch = StepBatch::new(reference_episodes(&fixture), 1);
            let options = PassOptions::with_micro_batch_tokens(micro_batch_tokens);
            let found = differentiate(&fixture.model, &adapter, &fixture.expected["lora"], &objective, batch, options);
            assert_close(&found.gradient, &fixture.expected["lora_grad"], 1e-4, name);
        }
    }
}

#[test]
fn bf16_is_at_least_as_close_as_that_of_transformers() {
    let norm = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let errors = |found: &[f32], exact: &[f32]| found.iter().zip(exact).map(|(a, b)| (a - b).abs()).collect::<Vec<_>>();
    for name in MODELS.into_iter().chain(WITH_LORA) {
        let fixture = Fixture::<Flex>::new(name, Precision::Bf16);
        let logit_errors = errors(&logits(&fixture), &fixture.expected["logits"]);
        let exact = fixture.expected_by_module("grad.policy_base");
        let gradient_errors = errors(&reference_loss(&fixture, KlDirection::PolicyBase).gradient, &exact);
        for (what, error) in [
            ("logits", logit_errors.iter().sum::<f32>() / logit_errors.len() as f32),
            ("grad", norm(&gradient_errors) / norm(&exact)),
        ] {
            let allowed = fixture.expected[&format!("bf16_error.{what}")][0];
            assert!(error <= allowed, "{name} {what}: {error} against {allowed}");
        }
    }
}

#[test]
fn int8_keeps_the_logits_and_the_direction_of_the_gradient() {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let cosine = |a: &[f32], b: &[f32]| dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
    for name in MODELS {
        let fixture = Fixture::<Flex>::new(name, Precision::Int8);
        let gradient = reference_loss(&fixture, KlDirection::PolicyBase).gradient;
        let ndarray = logits(&Fixture::<NdArray>::new(name, Precision::Int8));
        for found in [logits(&fixture), ndarray] {
            assert!(cosine(&found, &fixture.expected["logits"]) > 0.99, "{name}");
        }
        assert!(cosine(&gradient, &fixture.expected_by_module("grad.policy_base")) > 0.95, "{name}");
    }
}

#[test]
fn the_fingerprint_does_not_depend_on_the_precision() {
    let fingerprint = |precision| Fixture::<Flex>::new("llama", precision).model.identity.fingerprint;
    assert_eq!(fingerprint(Precision::Bf16), fingerprint(Precision::F32));
}

#[test]
fn chat_templates_match_with_exactly_one_bos_token() {
    for name in MODELS {
        let fixture = Fixture::<Flex>::new(name, Precision::Auto);
        let messages = [Message::new("system", "Be brief."), Message::new("user", "Héllo, wörld 12!")];
        let tokens = fixture.model.tokenizer.encode_chat(&messages.to_vec().into(), "", &name).unwrap();
        assert_eq!(tokens, fixture.ids("chat"), "{name}");
        assert_eq!(tokens.iter().filter(|&&token| token == 0).count(), 1, "{name}");
    }
}
