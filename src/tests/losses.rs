//! The distillation loss and the clipped loss against what `scripts/make_objectives_reference.py` got from PyTorch.

use burn_flex::Flex;

use super::*;
use crate::adapter::ActiveAdapters;
use crate::backend::lm_head::KlDirection;
use crate::backend::tests::assert_close;
use crate::config::{DistillConfig, ReinforceConfig};
use crate::method::{Distill, Episode, Reinforce, Sequence, StepBatch};
use crate::pretrained::Teacher;
use crate::train::ObjectiveBatch;

/// All replies fit in a micro-batch of the first size, and each has one of its own in the second.
const MICRO_BATCH_TOKENS: [usize; 2] = [1024, 1];

fn with_reference<B: TransformerOps>() -> Fixture<B> {
    let mut fixture = Fixture::new("llama", Precision::F32);
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/objectives.safetensors");
    fixture.expected.extend(read_tensors(&path));
    fixture
}

/// Returns three replies to one prompt.
fn replies<B: TransformerOps>(fixture: &Fixture<B>) -> Vec<Sequence> {
    let tokens = fixture.ids("tokens");
    [10..24, 24..31, 31..40].map(|reply| Sequence::new(&tokens[..10], &tokens[reply])).into()
}

fn assert_matches<B: TransformerOps>(found: &LossAndGradient, fixture: &Fixture<B>, name: &str) {
    assert_close(&[found.metric("loss") as f32], &fixture.expected[&format!("{name}.loss")], 1e-5, name);
    assert_close(&found.gradient, &fixture.expected_by_module(&format!("{name}.grad")), 1e-4, name);
}

pub fn check_distillation<B: TransformerOps>() {
    let mut fixture = with_reference::<B>();
    let decoder = Fixture::<B>::new("gemma2", Precision::F32).model.decoder;
    fixture.model.teacher = Some(Teacher { decoder, adapters: ActiveAdapters::default(), digest: String::new() });
    for (kl_direction, name) in
        [(KlDirection::PolicyBase, "distill.policy_base"), (KlDirection::BasePolicy, "distill.base_policy")]
    {
        let config = DistillConfig { teacher: String::new(), samples: 3, temperature: 1.0, kl_direction };
        let distill = Distill { config };
        for micro_batch_tokens in MICRO_BATCH_TOKENS {
            let batch = StepBatch::per_token(replies(&fixture));
            let options = PassOptions::with_micro_batch_tokens(micro_batch_tokens);
            let found = differentiate(&fixture.model, &fixture.svf, &fixture.logits, &distill, batch, options);
            assert_matches(&found, &fixture, name);
        }
    }
}

pub fn check_clipped_loss<B: TransformerOps>() {
    let fixture = with_reference::<B>();
    let config = ReinforceConfig { updates: 2, clip_low: 0.1, clip_high: 0.15, ..reinforce_config() };
    let reinforce = Reinforce { config };
    let old_logits: Vec<f32> = fixture.logits.iter().map(|logit| 0.5 * logit).collect();
    for micro_batch_tokens in MICRO_BATCH_TOKENS {
        let with_advantages = replies(&fixture).into_iter().zip([1.0, -0.5, -1.5]);
        let episodes = with_advantages.map(|(sequence, advantage)| Episode::sampled(sequence, advantage)).collect();
        let batch = ObjectiveBatch { objective: &reinforce, batch: StepBatch::per_item(episodes) };
        let options = PassOptions::with_micro_batch_tokens(micro_batch_tokens);
        let update_at = |logits: &[f32]| differentiate_batch(&fixture.model, &fixture.svf, logits, &batch, options);

        let first = update_at(&old_logits);
        // Before the parameters move, the clipped loss has the gradient of the plain one.
        assert_close(&update_at(&old_logits).gradient, &first.gradient, 1e-5, "gradient");
        let found = update_at(&fixture.logits);
        assert_matches(&found, &fixture, "clipped");
        assert_close(&[found.metric("clipped_tokens") as f32], &fixture.expected["clipped.share"], 1e-6, "share");
    }
}

#[test]
fn distillation_matches_pytorch() {
    check_distillation::<Flex>();
}

#[test]
fn the_clipped_loss_matches_pytorch() {
    check_clipped_loss::<Flex>();
}
