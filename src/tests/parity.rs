//! Every family against `transformers` and PyTorch, on the tuned path and on ndarray.

use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::*;
use crate::adapter::Overlay;
use crate::backend::head::KlDirection;
use crate::backend::tests::assert_close;
use crate::backend::to_host;
use crate::data::Message;
use crate::generate::log_probs;
use crate::model::Batch;

pub fn logits<B: Kernels>(fixture: &Fixture<B>) -> Vec<f32> {
    let decoder = &fixture.model.decoder;
    let (batch, rows) = Batch::forest([&fixture.ids("tokens")[..]], usize::MAX);
    to_host(B::project(
        decoder.forward(&batch, &rows[0], &Overlay::default()),
        &decoder.head(None, &Overlay::default()).value,
    ))
}

fn check_forward<B: Kernels>(name: &str) {
    let fixture = Fixture::<B>::new(name, Precision::F32);
    let (decoder, tokens) = (&fixture.model.decoder, fixture.ids("tokens"));
    assert_close(&logits(&fixture), &fixture.expected["logits"], 1e-5, name);

    let adapted =
        log_probs(decoder, &fixture.svf.overlay(&fixture.logits), std::slice::from_ref(&tokens), &()).unwrap();
    assert_close(&adapted[0], &fixture.expected["adapted_logprobs"], 1e-5, name);

    let request = Request { prompt: &tokens[..12], max_new_tokens: 24, stream: stream(0, "test", &[]), member: 0 };
    let limits = Limits::for_model(&decoder.architecture);
    let greedy =
        complete(decoder, &Overlay::default(), &Rules::default(), &|_| false, limits, &[request], &()).unwrap();
    assert_eq!(greedy[0].token_ids, fixture.ids("greedy"), "{name}");
}

/// The loss that `models/README.md` states.
fn reference_loss<B: Kernels>(fixture: &Fixture<B>, kl_direction: KlDirection) -> (Totals, Vec<f32>) {
    let (tokens, weights) = (fixture.ids("tokens"), &fixture.expected["weights"]);
    // The reference weighs each token on its own, so each is a reply to all that comes before it.
    let episodes: Vec<_> =
        (1..tokens.len()).map(|t| Episode::new(&tokens[..t], &tokens[t..=t], weights[t - 1].into(), None)).collect();
    let method = MethodSettings { temperature: Some(0.7), kl: 0.3, kl_direction, ..MethodSettings::default() };
    fixture.differentiate(&method, 1, None, &episodes, 1024)
}

fn check_gradients<B: Kernels>(name: &str) {
    let fixture = Fixture::<B>::new(name, Precision::F32);
    for (kl_direction, direction) in
        [(KlDirection::PolicyBase, "policy_base"), (KlDirection::BasePolicy, "base_policy")]
    {
        let (totals, gradient) = reference_loss(&fixture, kl_direction);
        assert!(
            (totals.loss - f64::from(fixture.expected[&format!("loss.{direction}")][0])).abs() < 5e-4,
            "{name} {direction}"
        );
        let mut gradient = gradient.into_iter();
        for site in &fixture.sites {
            let (found, key) =
                (Vec::from_iter(gradient.by_ref().take(site.rank())), format!("grad.{direction}.{}", site.name));
            assert_close_in_scale(&found, &fixture.expected[&key], 1e-4, &format!("{name} {key}"));
        }
    }
}

#[test]
fn the_tuned_path_matches_logits_and_greedy_tokens() {
    MODELS.into_iter().chain(SPARSE).for_each(check_forward::<Flex>);
}

#[test]
fn ndarray_matches_logits_and_greedy_tokens() {
    MODELS.into_iter().chain(SPARSE).for_each(check_forward::<NdArray>);
}

#[test]
fn the_tuned_path_matches_the_gradient_of_every_matrix() {
    MODELS.into_iter().chain(SPARSE).for_each(check_gradients::<Flex>);
}

#[test]
fn ndarray_matches_the_gradient_of_every_matrix() {
    MODELS.into_iter().chain(SPARSE).for_each(check_gradients::<NdArray>);
}

#[test]
fn bf16_is_at_least_as_close_as_that_of_transformers() {
    let length = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let errors = |found: &[f32], exact: &[f32]| Vec::from_iter(found.iter().zip(exact).map(|(a, b)| (a - b).abs()));
    for name in MODELS {
        let fixture = Fixture::<Flex>::new(name, Precision::Bf16);
        let of_logits = errors(&logits(&fixture), &fixture.expected["logits"]);
        let exact = fixture.by_site("grad.policy_base");
        let of_gradient = errors(&reference_loss(&fixture, KlDirection::PolicyBase).1, &exact);
        for (what, error) in [
            ("logits", of_logits.iter().sum::<f32>() / of_logits.len() as f32),
            ("grad", length(&of_gradient) / length(&exact)),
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
        let gradient = reference_loss(&fixture, KlDirection::PolicyBase).1;
        let portable = logits(&Fixture::<NdArray>::new(name, Precision::Int8));
        for found in [logits(&fixture), portable] {
            assert!(cosine(&found, &fixture.expected["logits"]) > 0.99, "{name}");
        }
        assert!(cosine(&gradient, &fixture.by_site("grad.policy_base")) > 0.95, "{name}");
    }
}

#[test]
fn the_fingerprint_does_not_depend_on_the_precision() {
    let fingerprint = |precision| Fixture::<Flex>::new("llama", precision).model.identity.fingerprint;
    assert_eq!(fingerprint(Precision::Bf16), fingerprint(Precision::F32));
}

#[test]
fn chat_templates_match_with_exactly_one_start_token() {
    for name in MODELS {
        let fixture = Fixture::<Flex>::new(name, Precision::Auto);
        let messages = [Message::new("system", "Be brief."), Message::new("user", "Héllo, wörld 12!")];
        let tokens = fixture.model.tokenizer.encode_chat(&messages.to_vec().into(), "", &name).unwrap();
        assert_eq!(tokens, fixture.ids("chat"), "{name}");
        assert_eq!(tokens.iter().filter(|&&token| token == 0).count(), 1, "{name}");
    }
}
