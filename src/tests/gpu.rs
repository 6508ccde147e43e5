//! The GPU backend of this build against ndarray. Without a device these fail; Mesa's software Vulkan will do for wgpu.
#![cfg(any(feature = "wgpu", feature = "cuda"))]

use burn_ndarray::NdArray;

use super::twins::{CRAMPED, ROOMY, warm};
use super::*;
use crate::backend::Selected;

#[test]
fn cached_generation_and_an_svf_step_agree_with_ndarray() {
    let (gpu, reference) =
        (Fixture::<Selected>::new("qwen3", Precision::F32), Fixture::<NdArray>::new("qwen3", Precision::F32));
    let replies = reference.complete(&reference.prompts(), &warm(), ROOMY);
    for limits in [ROOMY, CRAMPED] {
        assert_eq!(gpu.complete(&gpu.prompts(), &warm(), limits), replies);
    }

    let (found, expected) = (gpu.reinforce(&replies, 1024), reference.reinforce(&replies, 1024));
    assert!((found.0.loss - expected.0.loss).abs() < 1e-4, "{} against {}", found.0.loss, expected.0.loss);
    assert_close_in_scale(&found.1, &expected.1, 1e-4, "gradient");
}

#[test]
fn a_population_agrees_with_its_members_alone() {
    super::spaces::assert_populations_agree::<Selected>();
}

#[test]
fn the_gradient_of_every_kind_of_adapter_agrees_with_ndarray() {
    for (found, expected) in
        super::gradients::of_every_space::<Selected>().iter().zip(super::gradients::of_every_space::<NdArray>())
    {
        assert_close_in_scale(found, &expected, 1e-4, "gradient");
    }
}

#[test]
fn the_terms_of_ilql_match_pytorch() {
    super::ilql::check_terms::<Selected>(1024);
}

#[test]
fn column_physics_matches_pytorch() {
    crate::physics::tests::check_against_pytorch::<Selected>();
}
