//! What the trainer promises any objective.

use burn::tensor::backend::AutodiffBackend;
use burn_flex::Flex;

use super::*;
use crate::adapter::ActiveAdapters;
use crate::backend::tests::{assert_close, noise};
use crate::config::{DpoConfig, TooLong};
use crate::data::Sample;
use crate::generate::{ChoiceTrie, log_probs};
use crate::method::{Dpo, LossOutput, Objective, Policy, Sequence, StepBatch, StepContext};
use crate::util::error::Result;

const CHOSEN: [u32; 3] = [9, 8, 7];
const REJECTED: [u32; 2] = [9, 5];
const BETA: f32 = 0.5;

fn dpo_at(fixture: &Fixture<Flex>, logits: &[f32], micro_batch_tokens: usize) -> LossAndGradient {
    let pair =
        |prompt: &KeyedPrompt| [Sequence::new(&prompt.tokens, &CHOSEN), Sequence::new(&prompt.tokens, &REJECTED)];
    let batch = StepBatch::per_item(fixture.prompts().iter().map(pair).collect());
    differentiate(
        &fixture.model,
        &fixture.svf,
        logits,
        &Dpo { config: DpoConfig { beta: BETA.into(), too_long: TooLong::Refuse } },
        batch,
        PassOptions::with_micro_batch_tokens(micro_batch_tokens),
    )
}

#[test]
fn a_pairwise_loss_has_its_value_and_gradient_however_the_step_is_divided() {
    const STEP: f32 = 4e-3;
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    let whole = dpo_at(&fixture, &fixture.logits, usize::MAX);

    let score = |active: &ActiveAdapters<Flex>, prompt: &[u32], reply: &[u32]| -> f32 {
        log_probs(&fixture.model.decoder, active, &[[prompt, reply].concat()], &()).unwrap()[0][prompt.len() - 1..]
            .iter()
            .sum()
    };
    let log_ratio =
        |prompt, reply| score(&fixture.active_svf(), prompt, reply) - score(&ActiveAdapters::default(), prompt, reply);
    let prompts = fixture.prompts();
    let mut expected = 0.0;
    for KeyedPrompt { tokens, .. } in &prompts {
        let margin = BETA * (log_ratio(tokens, &CHOSEN[..]) - log_ratio(tokens, &REJECTED[..]));
        expected += f64::from((-margin).exp().ln_1p()) / prompts.len() as f64;
    }
    assert!((whole.metric("loss") - expected).abs() < 1e-5, "{} against {expected}", whole.metric("loss"));

    // These limits fall before, within and after the first pair.
    for micro_batch_tokens in [1, 42, 60] {
        assert_close(
            &dpo_at(&fixture, &fixture.logits, micro_batch_tokens).gradient,
            &whole.gradient,
            2e-5,
            "gradient",
        );
    }

    let direction = noise(fixture.logits.len(), "direction");
    let loss_at = |step: f32| {
        let moved: Vec<f32> =
            fixture.logits.iter().zip(&direction).map(|(value, along)| value + step * along).collect();
        dpo_at(&fixture, &moved, usize::MAX).metric("loss")
    };
    let numeric = (loss_at(STEP) - loss_at(-STEP)) / f64::from(2.0 * STEP);
    let analytic: f64 = whole.gradient.iter().zip(&direction).map(|(grad, along)| f64::from(grad * along)).sum();
    assert!((analytic / numeric - 1.0).abs() < 2e-2, "{analytic} against {numeric}");
}

/// The sum of the log-probabilities weighted by position, from all targets at once or from each kind on its own.
struct WeightedByPosition {
    splits_by_kind: bool,
}

impl<B: AutodiffBackend> Objective<B> for WeightedByPosition {
    type Item = Sequence;

    fn name(&self) -> String {
        "weighted".into()
    }

    fn batch(&self, _: &StepContext) -> Result<StepBatch<Sequence>> {
        unreachable!("the tests make the batches")
    }

    fn loss(&self, policy: &Policy<B>, _: &[&Sequence]) -> LossOutput<B> {
        let weighted =
            |policy: &Policy<B>| (policy.log_probs() * policy.per_target(|target| target.position as f32)).sum();
        if !self.splits_by_kind {
            return LossOutput::new(weighted(policy));
        }
        let constrained = policy.select(|target| target.is_constrained()).unwrap();
        let unconstrained = policy.select(|target| !target.is_constrained()).unwrap();
        LossOutput::new(weighted(&constrained) + weighted(&unconstrained))
    }
}

#[test]
fn constrained_and_unconstrained_targets_keep_their_order() {
    let fixture = Fixture::<Flex>::new("llama", Precision::F32);
    let model = &fixture.model;
    let labels = ["card", "cart", "zebra"].map(str::to_owned);
    let labels =
        ChoiceTrie::new(&labels, Some(""), &model.tokenizer, &model.decoder.config.eos_token_ids, "test").unwrap();
    let [together, apart] = [false, true].map(|splits_by_kind| {
        let sequence = |prompt: &KeyedPrompt| {
            let sample = Sample::from_prompt_and_reply(&prompt.tokens, labels.reply("cart").unwrap());
            Sequence::from_sample(sample, Some(&labels)).with_unconstrained_targets()
        };
        let batch = StepBatch::per_token(fixture.prompts().iter().map(sequence).collect());
        let options = PassOptions { labels: Some(&labels), ..PassOptions::with_micro_batch_tokens(1024) };
        differentiate(model, &fixture.svf, &fixture.logits, &WeightedByPosition { splits_by_kind }, batch, options)
    });
    assert!((together.metric("loss") / apart.metric("loss") - 1.0).abs() < 1e-5);
    assert_close(&together.gradient, &apart.gradient, 1e-5, "gradient");
}
