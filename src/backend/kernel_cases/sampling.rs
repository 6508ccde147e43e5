//! Sampling: the same uniform numbers must pick the same tokens.

use super::case::{F32_TOLERANCE, Inputs, KernelResult};
use crate::backend::{AllowedColumns, SampleRequest, SamplingParams, TransformerOps, from_host};

const VOCAB_SIZE: usize = 777;
const UNIFORMS: [f64; 6] = [0.0, 0.013, 0.31, 0.52, 0.87, 0.999];

pub fn cases<B: TransformerOps>(inputs: &Inputs<B>) -> Vec<KernelResult> {
    let plain = SamplingParams { temperature: 0.7, top_k: None, top_p: None };
    // A `top_k` of 2 cuts through the three equal logits, and one of 5,000 exceeds the vocabulary.
    let top_k = [2, 40, 5000].map(|top_k| SamplingParams { top_k: Some(top_k), ..plain });
    let top_p = [
        SamplingParams { top_p: Some(0.8), ..plain },
        SamplingParams { top_p: Some(0.01), ..plain },
        SamplingParams { top_p: Some(0.6), top_k: Some(30), ..plain },
    ];
    vec![
        sample(inputs, "greedy decoding", &[SamplingParams { temperature: 0.0, top_k: Some(3), top_p: Some(0.5) }]),
        sample(inputs, "sampling", &[plain]),
        sample(inputs, "top-k sampling", &top_k),
        sample(inputs, "top-p sampling", &top_p),
    ]
}

fn sample<B: TransformerOps>(inputs: &Inputs<B>, name: &str, all_params: &[SamplingParams]) -> KernelResult {
    let mut logits: Vec<f32> = inputs.values(2 * VOCAB_SIZE, "logits").into_iter().map(|logit| 4.0 * logit).collect();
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
        for &params in all_params {
            for (index, uniform) in UNIFORMS.into_iter().enumerate() {
                // Greedy decoding draws no number.
                let uniform = if params.temperature == 0.0 { 0.0 } else { uniform };
                let allowed = allowed.clone();
                requests.push(SampleRequest { row: index % 2, params, allowed, uniform, with_log_prob: true });
            }
        }
    }

    let mut columns = Vec::new();
    let mut log_probs = Vec::new();
    for sampled in B::sample(from_host(logits, VOCAB_SIZE, &inputs.device), &requests) {
        columns.push(sampled.map_or(f32::NAN, |sampled| sampled.column as f32));
        log_probs.push(sampled.map_or(f32::NAN, |sampled| sampled.log_prob as f32));
    }
    // Another column differs by at least 1 in 777, which is far beyond the tolerance.
    KernelResult {
        name: name.to_owned(),
        outputs: vec![columns, log_probs],
        tolerance: F32_TOLERANCE,
        activation_rounding: 0.0,
    }
}
