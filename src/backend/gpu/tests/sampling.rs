//! Sampling on the device against sampling on the host.

use super::*;
use crate::backend::{AllowedColumns, SampleRequest, SamplingParams};

const VOCAB_SIZE: usize = 777;

fn request(row: usize, temperature: f32, allowed: AllowedColumns, uniform: f64) -> SampleRequest {
    let params = SamplingParams { temperature, ..SamplingParams::default() };
    SampleRequest { row, params, allowed, uniform, with_log_prob: true }
}

#[test]
fn the_same_draws_pick_the_same_tokens() {
    let mut logits: Vec<f32> = noise(2 * VOCAB_SIZE, "logits").into_iter().map(|logit| 4.0 * logit).collect();
    // The first row has three equal largest logits.
    for column in [300, 301, 700] {
        logits[column] = 5.0;
    }
    let mut requests = Vec::new();
    for allowed in [
        AllowedColumns::AllExcept(Vec::new()),
        AllowedColumns::AllExcept(vec![300, 2]),
        AllowedColumns::Only(vec![5, 700, 776]),
        AllowedColumns::Only((1..VOCAB_SIZE as u32).step_by(2).collect()),
    ] {
        requests.push(request(0, 0.0, allowed.clone(), 0.0));
        for (index, uniform) in [0.0, 0.013, 0.31, 0.5, 0.87, 0.999].into_iter().enumerate() {
            requests.push(request(index % 2, 0.7, allowed.clone(), uniform));
        }
    }
    let found = Gpu::sample(from_host(logits.clone(), VOCAB_SIZE, &Default::default()), &requests);
    let expected = NdArray::sample(from_host(logits, VOCAB_SIZE, &Default::default()), &requests);
    assert_eq!(found.len(), requests.len());
    for ((found, expected), request) in found.into_iter().zip(expected).zip(&requests) {
        let found = found.unwrap();
        let expected = expected.unwrap();
        assert_eq!(found.column, expected.column, "{request:?}");
        assert!((found.log_prob - expected.log_prob).abs() < 1e-5, "{found:?} against {expected:?}");
    }
}

#[test]
fn logits_that_are_not_finite_give_no_sample() {
    let logits = vec![1.0, f32::NAN, f32::INFINITY, 0.0, f32::NEG_INFINITY, f32::NEG_INFINITY, f32::NEG_INFINITY, 0.0];
    let mut requests: Vec<_> =
        (0..4).map(|row| request(row, 1.0, AllowedColumns::AllExcept(Vec::new()), 0.0)).collect();
    requests.push(request(0, 1.0, AllowedColumns::Only(vec![0]), 0.5));
    requests.push(request(3, 1.0, AllowedColumns::Only(Vec::new()), 0.5));
    let sampled = Gpu::sample(from_host(logits, 2, &Default::default()), &requests);
    let columns: Vec<Option<u32>> = sampled.into_iter().map(|sampled| sampled.map(|sampled| sampled.column)).collect();
    assert_eq!(columns, [None, None, None, Some(1), Some(0), None]);
}
