//! The GPU backend of this build against ndarray, PyTorch and `transformers`.
//!
//! Without a device these tests fail. Mesa's software Vulkan will do for wgpu.
#![cfg(any(feature = "wgpu", feature = "cuda"))]

mod whole_runs;

use std::borrow::Cow;

use burn_ndarray::NdArray;

use super::equivalence::{LARGE_LIMITS, TINY_LIMITS, sampling_at};
use super::gradients::{DIFFERENT_MODELS, every_adapter_gradient};
use super::*;
use crate::adapter::InferenceWork;
use crate::backend::tests::assert_close;
use crate::backend::{DefaultBackend as Gpu, to_host};
use crate::model::{Batch, PackedBatch};

/// Between them, these have every kernel and every path of dtypes that the other dense models lack.
const WITH_OTHER_KERNELS: [&str; 5] = ["olmo2", "phi3", "gemma2", "lfm2", "qwen3.5"];

#[test]
fn cached_generation_and_an_svf_step_agree_with_ndarray() {
    for name in ["qwen3", "gemma2", "qwen3.5"] {
        check_generation_and_svf_step(name);
    }
}

fn check_generation_and_svf_step(name: &str) {
    let gpu = Fixture::<Gpu>::new(name, Precision::F32);
    let reference = Fixture::<NdArray>::new(name, Precision::F32);
    let replies = reference.complete(&reference.prompts(), &sampling_at(1.0), LARGE_LIMITS);
    for limits in [LARGE_LIMITS, TINY_LIMITS] {
        assert_eq!(gpu.complete(&gpu.prompts(), &sampling_at(1.0), limits), replies);
    }

    let found = gpu.reinforce(&replies, 1024);
    let expected = reference.reinforce(&replies, 1024);
    let found_loss = found.metric("loss");
    let expected_loss = expected.metric("loss");
    assert!((found_loss - expected_loss).abs() < 1e-4, "{found_loss} against {expected_loss}");
    assert_close(&found.gradient, &expected.gradient, 1e-4, "gradient");
}

#[test]
fn a_population_agrees_with_its_members_alone() {
    super::adapters::assert_populations_agree::<Gpu>();
}

#[test]
fn the_gradient_of_every_kind_of_adapter_agrees_with_ndarray() {
    assert_gradients_agree(&DIFFERENT_MODELS, Precision::F32, 1e-4);
}

/// Software Vulkan has no bf16, so this also fails if a bf16 activation reaches one of Burn's own operations.
#[test]
fn the_gradients_with_bf16_activations_agree_with_ndarray() {
    assert_gradients_agree(&["qwen3", "llama-bias"], Precision::Bf16, 5e-2);
}

fn assert_gradients_agree(models: &[&str], precision: Precision, tolerance: f32) {
    let found = every_adapter_gradient::<Gpu>(models, precision);
    let expected = every_adapter_gradient::<NdArray>(models, precision);
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        assert_close(found, expected, tolerance, &format!("gradient {index}"));
    }
}

#[test]
fn a_merged_svf_adapter_gives_what_its_residual_gives() {
    for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::Bf16, 5e-2)] {
        let fixture = Fixture::<Gpu>::new("qwen3", precision);
        let decoder = &fixture.model.decoder;
        let adapters = fixture.active_svf();
        let for_tokens = |num_tokens| {
            let work = InferenceWork { num_tokens, num_passes: 0 };
            adapters.for_inference(work, decoder.weight_dtype, decoder.device_profile())
        };
        assert!(matches!(for_tokens(1), Cow::Borrowed(_)));
        let merged = for_tokens(100_000);
        assert!(matches!(merged, Cow::Owned(_)));

        let PackedBatch { batch, rows } = Batch::with_shared_prefixes(
            fixture.model.decoder.config.cache_spec(),
            [&fixture.ids("tokens")[..]],
            usize::MAX,
        );
        let hidden = |adapters| to_host(decoder.forward(&batch, &rows[0], adapters));
        assert_close(&hidden(&merged), &hidden(&adapters), tolerance, "hidden states");
    }
}

#[test]
fn the_terms_of_ilql_match_pytorch() {
    super::ilql::check_terms::<Gpu>(1024);
}

#[test]
fn distillation_and_the_clipped_loss_match_pytorch() {
    super::losses::check_distillation::<Gpu>();
    super::losses::check_clipped_loss::<Gpu>();
}

#[test]
fn column_physics_matches_pytorch() {
    crate::physics::tests::check_against_pytorch::<Gpu>();
}

#[test]
fn the_logits_of_every_family_match_transformers() {
    for name in MODELS.into_iter().chain(SPARSE).chain(WITH_OTHER_KERNELS) {
        let fixture = Fixture::<Gpu>::new(name, Precision::F32);
        assert_close(&parity::logits(&fixture), &fixture.expected["logits"], 1e-4, name);
    }
}

#[test]
fn the_logits_in_bf16_are_at_least_as_close_as_those_of_transformers() {
    for name in MODELS.into_iter().chain(WITH_OTHER_KERNELS) {
        let fixture = Fixture::<Gpu>::new(name, Precision::Bf16);
        let found = parity::logits(&fixture);
        let exact = &fixture.expected["logits"];
        assert_eq!(found.len(), exact.len());
        let total_error: f32 = found.iter().zip(exact).map(|(found, exact)| (found - exact).abs()).sum();
        let mean_error = total_error / found.len() as f32;
        let allowed = fixture.expected["bf16_error.logits"][0];
        assert!(mean_error <= allowed, "{name}: {mean_error} against {allowed}");
    }
}

/// Rounding can send a token to another expert, which changes its logits altogether. So the median error is taken.
#[test]
fn every_sparse_family_runs_in_bf16() {
    for name in SPARSE {
        let found = parity::logits(&Fixture::<Gpu>::new(name, Precision::Bf16));
        let expected = parity::logits(&Fixture::<NdArray>::new(name, Precision::Bf16));
        let mut errors: Vec<f32> =
            found.iter().zip(&expected).map(|(found, expected)| (found - expected).abs()).collect();
        errors.sort_by(f32::total_cmp);
        let mean_magnitude = expected.iter().map(|logit| logit.abs()).sum::<f32>() / expected.len() as f32;
        assert!(errors[errors.len() / 2] <= 2e-2 * mean_magnitude, "{name}: {}", errors[errors.len() / 2]);
    }
}
