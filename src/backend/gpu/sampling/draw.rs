//! The draw of a token, by inverting the cumulative distribution in the order of the columns.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::ranking::rank;
use super::request::{
    Cutoff, Request, RequestTables, candidate_column, candidate_logit, candidate_weight, has_request, is_within,
    largest_logit, own_request,
};
use crate::backend::SampleRequest;
use crate::backend::gpu::launch::{NUM_UNITS, empty, empty_of, flat, grid, linear_cube};
use crate::backend::gpu::matrix::{Matrix, matrix};
use crate::backend::gpu::reduce::{LOWEST, cube_sum};

/// Returns `[requests, 2]`: each request's chosen column, and its log-probability. The column is -1 if the logits are
/// not finite.
pub fn sample<R: CubeRuntime>(logits: &CubeTensor<R>, requests: &[SampleRequest]) -> CubeTensor<R> {
    let tables = RequestTables::<R>::upload(requests, &logits.device);
    let ranked = empty_of(logits, [requests.len(), 1], DType::U32);
    if requests.iter().any(|request| request.params.needs_ranking()) {
        rank(logits, &tables, &ranked);
    }
    let output = empty(logits, [requests.len(), 2]);
    sample_kernel::launch(
        &logits.client,
        grid(requests.len()),
        linear_cube(),
        matrix(logits),
        flat(&tables.requests),
        flat(&tables.lists),
        flat(&ranked),
        flat(&output),
    );
    output
}

/// Returns whether a value is NaN or plus infinity. It tests the bits, since a shader may assume that there are none.
#[cube]
fn is_nan_or_plus_infinity(value: f32) -> bool {
    let bits = u32::reinterpret(value);
    bits == 0x7f80_0000 || (bits & 0x7fff_ffff) > 0x7f80_0000
}

/// Returns a candidate's weight in the draw. `cutoff` is the result of [`rank`].
#[cube]
fn weight_in_draw(request: &Request, logit: f32, candidate: usize, max_logit: f32, cutoff: Cutoff) -> f32 {
    let mut weight = 0.0f32;
    if request.top_p < 1.0f32 {
        weight = f32::cast_from(candidate == cutoff.candidate);
    } else if is_within(logit, candidate, cutoff) {
        weight = candidate_weight(logit, max_logit, request.temperature);
    }
    weight
}

/// Each unit adds up a run of consecutive candidates, and the first unit then finds the run and the candidate in which
/// the request's uniform number falls.
#[cube(launch)]
fn sample_kernel(
    logits: &Matrix,
    requests: &Array<u32>,
    lists: &Array<u32>,
    ranked: &Array<u32>,
    output: &mut Array<f32>,
) {
    if !has_request(requests) {
        terminate!();
    }
    let request = own_request(requests, logits);
    let max_logit = largest_logit(logits, lists, &request);
    let mut cutoff_logit = f32::new(LOWEST);
    let mut cutoff_candidate = 0usize;
    if request.top_k > 0 || request.top_p < 1.0f32 {
        cutoff_candidate = ranked[CUBE_POS] as usize;
        cutoff_logit = candidate_logit(logits, lists, &request, cutoff_candidate);
    }
    let cutoff = Cutoff { logit: cutoff_logit, candidate: cutoff_candidate };

    let run_len = request.num_candidates.div_ceil(NUM_UNITS);
    let run_start = UNIT_POS as usize * run_len;
    let mut run_weight = 0.0f32;
    let mut run_sum_exp = 0.0f32;
    let mut run_invalid = 0.0f32;
    for candidate in run_start..min(run_start + run_len, request.num_candidates) {
        let logit = candidate_logit(logits, lists, &request, candidate);
        run_weight += weight_in_draw(&request, logit, candidate, max_logit, cutoff);
        run_sum_exp += candidate_weight(logit, max_logit, 1.0f32);
        run_invalid += f32::cast_from(is_nan_or_plus_infinity(logit));
    }
    let mut run_weights = SharedMemory::<f32>::new(NUM_UNITS);
    run_weights[UNIT_POS as usize] = run_weight;
    let total_weight = cube_sum(run_weight);
    let sum_exp = cube_sum(run_sum_exp);
    let num_invalid = cube_sum(run_invalid);
    if UNIT_POS != 0 {
        terminate!();
    }

    // Both searches end at the last entry that has any weight, if rounding lets them get that far.
    let mut remaining = request.uniform * total_weight;
    let mut remaining_in_run = remaining;
    let mut chosen_run = 0usize;
    for run in 0..NUM_UNITS {
        if run_weights[run] > 0.0f32 {
            chosen_run = run;
            remaining_in_run = remaining;
            remaining -= run_weights[run];
            if remaining <= 0.0f32 {
                break;
            }
        }
    }
    let mut chosen = 0usize;
    for candidate in chosen_run * run_len..min((chosen_run + 1) * run_len, request.num_candidates) {
        let logit = candidate_logit(logits, lists, &request, candidate);
        let weight = weight_in_draw(&request, logit, candidate, max_logit, cutoff);
        if weight > 0.0f32 {
            chosen = candidate;
            remaining_in_run -= weight;
            if remaining_in_run <= 0.0f32 {
                break;
            }
        }
    }

    let is_valid = num_invalid == 0.0f32 && max_logit > LOWEST;
    output[2 * CUBE_POS] = select(is_valid, candidate_column(lists, &request, chosen) as f32, -1.0f32);
    output[2 * CUBE_POS + 1] = candidate_logit(logits, lists, &request, chosen) - max_logit - f32::ln(sum_exp);
}
