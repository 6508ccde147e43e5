//! The gradient of every kind of adapter: against finite differences, and however the work is divided.

use burn_flex::Flex;
use burn_ndarray::NdArray;

use super::spaces::{episodes, spaces};
use super::*;
use crate::adapter::{AdapterKind, Dropout, Full};
use crate::backend::tests::noise;
use crate::data::Sample;

/// A point in a space, and a loss with every term and with dropout.
struct Case<'a, B: Kernels> {
    fixture: &'a Fixture<B>,
    space: Space<B>,
    parameters: Vec<f32>,
    /// How far a direction may reach, for its differences to stay small.
    reach: f32,
}

fn cases<B: Kernels>(fixture: &Fixture<B>) -> Vec<Case<'_, B>> {
    let (model, decoder) = (&fixture.model, &fixture.model.decoder);
    // Kept away from 0, where a normalised mix has a kink.
    let point = |length| noise(length, "x").iter().map(|value| 0.3 * value + 0.1 * value.signum()).collect();
    let small = spaces(fixture).into_iter().map(|(space, length)| Case {
        fixture,
        space,
        parameters: point(length),
        reach: 1.0,
    });

    let slots = decoder.architecture.tensors();
    let length = slots.iter().map(|slot| slot.len()).sum();
    let space = model.space(Vec::new(), Form::Full(Full { kind: AdapterKind::Full, slots, storage: decoder.storage }));
    let base = space.base(length, &model.factors.originals).unwrap();
    let parameters = base.iter().zip(noise(length, "x")).map(|(own, change)| own + 0.02 * change).collect();
    small.chain([Case { fixture, space, parameters, reach: 0.1 }]).collect()
}

const FORMAT_WEIGHT: f64 = 0.2;

impl<B: Kernels> Case<'_, B> {
    fn at(&self, parameters: &[f32], budget: usize, recompute: bool, is_choice: bool) -> (f64, Vec<f32>) {
        let Pretrained { decoder, tokenizer, .. } = &self.fixture.model;
        let labels = ["card", "cart", "zebra"].map(str::to_owned);
        let choices = Choices::new(&labels, Some(""), tokenizer, &decoder.architecture.end_tokens, "test").unwrap();
        let chosen = |(_, prompt): &(u64, Vec<u32>)| {
            let sample = Sample::of_reply(prompt, choices.reply("cart").unwrap());
            Episode::of_sample(&sample, 1.0, Some(&choices)).with_format_loss(&sample, FORMAT_WEIGHT)
        };
        let episodes =
            if is_choice { self.fixture.prompts().iter().map(chosen).collect() } else { episodes(self.fixture) };

        let method =
            &MethodSettings { kl: 0.2, entropy: Some(0.1), temperature: Some(0.9), ..MethodSettings::default() };
        let overlay = self.space.trainable(parameters, Some(Dropout { chance: 0.3, seed: 0, step: 1 }));
        let choices = is_choice.then_some(&choices);
        let objective = Objective { decoder, overlay: &overlay, method, count: 1, choices, recompute };
        let totals = objective.differentiate(&episodes, budget, &()).unwrap();
        (totals.loss + FORMAT_WEIGHT * totals.format, self.space.gradient(parameters, overlay))
    }

    fn gradient(&self, budget: usize, recompute: bool) -> Vec<f32> {
        self.at(&self.parameters, budget, recompute, false).1
    }
}

pub fn of_every_space<B: Kernels>() -> Vec<Vec<f32>> {
    let fixtures = ["qwen3", "gpt2", "gpt-neox", "deepseek-v2"].map(|name| Fixture::<B>::new(name, Precision::F32));
    fixtures.iter().flat_map(cases).map(|case| case.gradient(1024, true)).collect()
}

#[test]
fn every_space_has_the_gradient_of_finite_differences() {
    const STEP: f32 = 2e-3;
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    for (index, case) in cases(&fixture).iter().enumerate() {
        for is_choice in [false, true] {
            let direction =
                Vec::from_iter(noise(case.parameters.len(), "direction").iter().map(|along| case.reach * along));
            let at = |step: f32| {
                let moved = case.parameters.iter().zip(&direction).map(|(value, along)| value + step * along);
                case.at(&Vec::from_iter(moved), 1024, false, is_choice)
            };
            let numeric = (at(STEP).0 - at(-STEP).0) / f64::from(2.0 * STEP);
            let analytic: f64 = at(0.0).1.iter().zip(&direction).map(|(g, along)| f64::from(g * along)).sum();
            assert!(
                numeric.abs() > 0.1 && (analytic / numeric - 1.0).abs() < 1e-2,
                "space {index}: {analytic} against {numeric}"
            );
        }
    }
}

#[test]
fn recomputing_changes_no_bit_and_smaller_passes_only_the_last() {
    for case in ["qwen3", "qwen2-moe"].map(|name| Fixture::<Flex>::new(name, Precision::F32)).iter().flat_map(cases) {
        let whole = case.gradient(1024, false);
        assert_eq!(case.gradient(1024, true), whole);
        assert_close_in_scale(&case.gradient(1, false), &whole, 2e-5, "gradient");
    }
}

#[test]
fn both_bodies_of_the_kernels_give_the_same_gradients() {
    for (tuned, portable) in of_every_space::<Flex>().iter().zip(of_every_space::<NdArray>()) {
        assert_close_in_scale(tuned, &portable, 2e-5, "gradient");
    }
}
