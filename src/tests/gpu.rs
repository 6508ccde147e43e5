//! The GPU backend of this build against ndarray, PyTorch and `transformers`.
//!
//! Without a device these tests fail. Mesa's software Vulkan will do for wgpu.
#![cfg(any(feature = "wgpu", feature = "cuda"))]

mod whole_runs;

use burn_ndarray::NdArray;

use super::equivalence::{LARGE_LIMITS, TINY_LIMITS, sampling_at};
use super::*;
use crate::backend::DefaultBackend as Gpu;
use crate::backend::tests::assert_close;

#[test]
fn cached_generation_and_an_svf_step_agree_with_ndarray() {
    let gpu = Fixture::<Gpu>::new("qwen3", Precision::F32);
    let reference = Fixture::<NdArray>::new("qwen3", Precision::F32);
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
    let found = super::gradients::every_adapter_gradient::<Gpu>();
    let expected = super::gradients::every_adapter_gradient::<NdArray>();
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(&expected) {
        assert_close(found, expected, 1e-4, "gradient");
    }
}

#[test]
fn the_terms_of_ilql_match_pytorch() {
    super::ilql::check_terms::<Gpu>(1024);
}

#[test]
fn column_physics_matches_pytorch() {
    crate::physics::tests::check_against_pytorch::<Gpu>();
}

#[test]
fn the_logits_of_every_family_match_transformers() {
    for name in MODELS.into_iter().chain(SPARSE) {
        let fixture = Fixture::<Gpu>::new(name, Precision::F32);
        assert_close(&parity::logits(&fixture), &fixture.expected["logits"], 1e-4, name);
    }
}

#[test]
fn the_logits_in_bf16_are_at_least_as_close_as_those_of_transformers() {
    for name in MODELS {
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
