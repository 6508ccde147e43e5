//! Every fast path against its slow twin.

use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::*;
use crate::adapter::Overlay;
use crate::backend::to_host;
use crate::generate::{Sampling, log_probs};
use crate::model::Batch;

pub const ROOMY: Limits = Limits { rows: 1024, sequences: 256, slots: 1 << 20 };
pub const CRAMPED: Limits = Limits { rows: 7, sequences: 3, slots: 200 };

pub fn warm() -> Rules {
    Rules { sampling: Sampling { temperature: 1.0, ..Sampling::default() }, ..Rules::default() }
}

/// Generation with no cache, no sharing and no company.
fn slowly<B: Kernels>(fixture: &Fixture<B>, (key, prompt): &(u64, Vec<u32>), rules: &Rules) -> Vec<u32> {
    let (decoder, overlay) = (&fixture.model.decoder, fixture.svf.overlay(&fixture.logits));
    let (mut tokens, mut stream) = (prompt.clone(), stream(0, "test", &[*key]));
    for _ in 0..3 + key % 17 {
        let (batch, _) = Batch::forest([&tokens[..]], usize::MAX);
        let logits = to_host(B::project(
            decoder.forward(&batch, &[tokens.len() as u32 - 1], &overlay),
            &decoder.head(None, &overlay).value,
        ));
        tokens.push(rules.sampling.pick(&logits, &mut stream).unwrap() as u32);
        if decoder.architecture.end_tokens.contains(&tokens[tokens.len() - 1]) {
            break;
        }
    }
    tokens.split_off(prompt.len())
}

fn check_generation<B: Kernels>(name: &str, precision: Precision) {
    let fixture = Fixture::<B>::new(name, precision);
    let expected: Vec<_> = fixture.prompts().iter().map(|prompt| slowly(&fixture, prompt, &warm())).collect();
    for limits in [ROOMY, CRAMPED, Limits { rows: 1, sequences: 1, slots: 1 }] {
        assert_eq!(fixture.complete(&fixture.prompts(), &warm(), limits), expected, "{name} {limits:?}");
    }
}

#[test]
fn cached_batched_generation_equals_the_slow_kind() {
    for name in MODELS.into_iter().chain(SPARSE) {
        check_generation::<Flex>(name, Precision::F32);
        check_generation::<Flex>(name, Precision::Bf16);
        check_generation::<Flex>(name, Precision::Int8);
    }
    check_generation::<NdArray>("qwen2", Precision::F32);
}

#[test]
fn a_score_has_the_same_bits_alone_and_in_company() {
    for name in MODELS.into_iter().chain(SPARSE) {
        let fixture = Fixture::<Flex>::new(name, Precision::Bf16);
        let overlay = fixture.svf.overlay(&fixture.logits);
        let score = |sequences: &[Vec<u32>]| log_probs(&fixture.model.decoder, &overlay, sequences, &()).unwrap();
        let sequences: Vec<_> = fixture.prompts().into_iter().map(|(_, tokens)| tokens).collect();
        assert_eq!(score(&sequences), sequences.chunks(1).flat_map(score).collect::<Vec<_>>(), "{name}");
    }
}

#[test]
fn zero_logits_are_the_base_model_to_the_bit() {
    let fixture = Fixture::<Flex>::new("llama", Precision::Bf16);
    let score = |overlay| log_probs(&fixture.model.decoder, &overlay, &[fixture.ids("tokens")], &()).unwrap();
    assert_eq!(score(fixture.svf.overlay(&vec![0.0; fixture.logits.len()])), score(Overlay::default()));
}

#[test]
fn accumulated_gradients_equal_whole_ones_on_both_paths() {
    let (tuned, portable) =
        (Fixture::<Flex>::new("qwen3", Precision::F32), Fixture::<NdArray>::new("qwen3", Precision::F32));
    let replies = tuned.complete(&tuned.prompts(), &warm(), ROOMY);
    let (whole, expected) = tuned.reinforce(&replies, usize::MAX);
    for (other, gradient) in
        [tuned.reinforce(&replies, 1), tuned.reinforce(&replies, 70), portable.reinforce(&replies, usize::MAX)]
    {
        assert_close_in_scale(&gradient, &expected, 2e-5, "gradient");
        assert!((other.loss - whole.loss).abs() < 1e-4 && (other.divergence / whole.divergence - 1.0).abs() < 1e-4);
    }
}

#[test]
fn choices_are_trained_under_the_distribution_that_draws_them() {
    const DRAWS: u64 = 4000;
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    let (model, prompt) = (&fixture.model, fixture.ids("chat"));
    let labels = ["card", "card lost", "cart", "zebra"].map(str::to_owned);
    let choices =
        Choices::new(&labels, Some(""), &model.tokenizer, &model.decoder.architecture.end_tokens, "test").unwrap();
    let rules = Rules {
        sampling: Sampling { temperature: 2.0, ..Sampling::default() },
        choices: Some(choices),
        ..Rules::default()
    };
    let replies = fixture.complete(&(0..DRAWS).map(|key| (key, prompt.clone())).collect::<Vec<_>>(), &rules, ROOMY);

    let (method, choices) =
        (MethodSettings { temperature: Some(2.0), ..MethodSettings::default() }, rules.choices.as_ref());
    let mut total = 0.0;
    for label in &labels {
        let reply = choices.unwrap().reply(label).unwrap();
        assert_eq!(model.tokenizer.decode_with_special(reply), format!("{label}<|end|>"));
        let episodes = [Episode::new(&prompt, reply, 1.0, choices)];
        let probability = (-fixture.differentiate(&method, 1, choices, &episodes, 99).0.loss).exp();
        let frequency = replies.iter().filter(|drawn| *drawn == reply).count() as f64 / DRAWS as f64;
        assert!(
            (frequency - probability).abs() < 4.0 * (probability * (1.0 - probability) / DRAWS as f64).sqrt(),
            "{label}"
        );
        total += probability;
    }
    assert!((total - 1.0).abs() < 1e-5);
}
