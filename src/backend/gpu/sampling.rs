//! Greedy decoding and sampling at a temperature, so that the logits never leave the device.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{NUM_UNITS, at, empty, flat, grid, linear_cube, strided, upload};
use super::reduce::{LOWEST, cube_max, cube_sum};
use crate::backend::{AllowedColumns, SampleRequest};

/// The columns of the table of requests.
mod request_column {
    pub const ROW: usize = 0;
    pub const TEMPERATURE: usize = 1;
    pub const UNIFORM: usize = 2;
    /// 1 if the listed columns are the only candidates, and 0 if they are excluded.
    pub const IS_ONLY_LISTED: usize = 3;
    pub const LIST_START: usize = 4;
    pub const LIST_END: usize = 5;
    pub const COUNT: usize = 6;
}

/// Returns `[requests, 2]`: each request's chosen column, and its log-probability. The column is -1 if the logits are
/// not finite. No request may have `top_k` or `top_p`.
pub fn sample<R: CubeRuntime>(logits: &CubeTensor<R>, requests: &[SampleRequest]) -> CubeTensor<R> {
    let mut table = Vec::with_capacity(requests.len() * request_column::COUNT);
    let mut lists = Vec::new();
    for request in requests {
        let list_start = lists.len() as u32;
        let (AllowedColumns::AllExcept(columns) | AllowedColumns::Only(columns)) = &request.allowed;
        lists.extend(columns);
        table.extend([
            request.row as u32,
            request.params.temperature.to_bits(),
            (request.uniform as f32).to_bits(),
            u32::from(matches!(request.allowed, AllowedColumns::Only(_))),
            list_start,
            lists.len() as u32,
        ]);
    }
    // A buffer cannot be empty, and the kernel reads the first entry even of an empty list.
    lists.push(0);
    let output = empty(logits, [requests.len(), 2]);
    sample_kernel::launch(
        &logits.client,
        grid(requests.len()),
        linear_cube(),
        strided(logits),
        flat(&upload::<R>(&table, request_column::COUNT, &logits.device)),
        flat(&upload::<R>(&lists, 1, &logits.device)),
        flat(&output),
    );
    output
}

/// What one request may choose from.
#[derive(CubeType, Clone, Copy)]
struct Candidates {
    row: usize,
    is_only_listed: bool,
    list_start: usize,
    list_end: usize,
}

#[cube]
fn candidate_column(lists: &Array<u32>, candidates: &Candidates, index: usize) -> usize {
    let mut column = index;
    if candidates.is_only_listed {
        column = lists[candidates.list_start + index] as usize;
    }
    column
}

/// Returns the logit of a candidate, or [`LOWEST`] if it is not allowed.
#[cube]
fn candidate_logit(logits: &Tensor<f32>, lists: &Array<u32>, candidates: &Candidates, index: usize) -> f32 {
    let mut logit = at(logits, candidates.row, candidate_column(lists, candidates, index));
    if !candidates.is_only_listed {
        for entry in candidates.list_start..candidates.list_end {
            if lists[entry] as usize == index {
                logit = f32::new(LOWEST);
            }
        }
    }
    logit
}

/// Returns a candidate's probability before it is normalised. At temperature 0 only the largest logits have any.
#[cube]
fn candidate_weight(logit: f32, max_logit: f32, temperature: f32) -> f32 {
    let mut weight = f32::cast_from(logit == max_logit);
    if temperature > 0.0f32 && logit > LOWEST {
        weight = f32::exp((logit - max_logit) / temperature);
    }
    weight
}

/// Returns whether a value is NaN or plus infinity. It tests the bits, since a shader may assume that there are none.
#[cube]
fn is_nan_or_plus_infinity(value: f32) -> bool {
    let bits = u32::reinterpret(value);
    bits == 0x7f80_0000 || (bits & 0x7fff_ffff) > 0x7f80_0000
}

/// One cube serves one request, by inverting the cumulative distribution. Each unit adds up a run of consecutive
/// candidates, and the first unit then finds the run and the candidate in which the request's uniform number falls.
#[cube(launch)]
pub fn sample_kernel(logits: &Tensor<f32>, requests: &Array<u32>, lists: &Array<u32>, output: &mut Array<f32>) {
    let request = CUBE_POS * request_column::COUNT;
    if request >= requests.len() {
        terminate!();
    }
    let temperature = f32::reinterpret(requests[request + request_column::TEMPERATURE]);
    let candidates = Candidates {
        row: requests[request + request_column::ROW] as usize,
        is_only_listed: requests[request + request_column::IS_ONLY_LISTED] != 0,
        list_start: requests[request + request_column::LIST_START] as usize,
        list_end: requests[request + request_column::LIST_END] as usize,
    };
    let num_candidates =
        select(candidates.is_only_listed, candidates.list_end - candidates.list_start, logits.shape(1));
    let run_len = num_candidates.div_ceil(NUM_UNITS);
    let run_start = UNIT_POS as usize * run_len;
    let run_end = min(run_start + run_len, num_candidates);

    let mut run_max = f32::new(LOWEST);
    let mut run_invalid = 0.0f32;
    for index in run_start..run_end {
        let logit = candidate_logit(logits, lists, &candidates, index);
        run_invalid += f32::cast_from(is_nan_or_plus_infinity(logit));
        run_max = max(run_max, logit);
    }
    let max_logit = cube_max(run_max);
    let num_invalid = cube_sum(run_invalid);

    let mut run_weight = 0.0f32;
    let mut run_sum_exp = 0.0f32;
    for index in run_start..run_end {
        let logit = candidate_logit(logits, lists, &candidates, index);
        run_weight += candidate_weight(logit, max_logit, temperature);
        run_sum_exp += candidate_weight(logit, max_logit, 1.0f32);
    }
    let mut run_weights = SharedMemory::<f32>::new(NUM_UNITS);
    run_weights[UNIT_POS as usize] = run_weight;
    let total_weight = cube_sum(run_weight);
    let sum_exp = cube_sum(run_sum_exp);
    if UNIT_POS != 0 {
        terminate!();
    }

    // Both searches end at the last entry that has any weight, if rounding lets them get that far.
    let mut remaining = f32::reinterpret(requests[request + request_column::UNIFORM]) * total_weight;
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
    for index in chosen_run * run_len..min((chosen_run + 1) * run_len, num_candidates) {
        let weight = candidate_weight(candidate_logit(logits, lists, &candidates, index), max_logit, temperature);
        if weight > 0.0f32 {
            chosen = index;
            remaining_in_run -= weight;
            if remaining_in_run <= 0.0f32 {
                break;
            }
        }
    }

    let is_valid = num_invalid == 0.0f32 && max_logit > LOWEST;
    output[2 * CUBE_POS] = select(is_valid, candidate_column(lists, &candidates, chosen) as f32, -1.0f32);
    output[2 * CUBE_POS + 1] = candidate_logit(logits, lists, &candidates, chosen) - max_logit - f32::ln(sum_exp);
}
