//! Top-k and top-p without a sort: a bisection finds the candidate at which a count or a probability is reached.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::request::{
    Cutoff, Request, RequestTables, candidate_logit, candidate_weight, has_request, is_within, largest_logit,
    own_request,
};
use crate::backend::gpu::launch::{NUM_UNITS, dims, flat, grid, linear_cube};
use crate::backend::gpu::matrix::{Matrix, matrix};
use crate::backend::gpu::reduce::{LOWEST, cube_max, cube_min, cube_sum};

/// Halving reaches neighbouring floats in fewer steps than this. The limit only ends a search among invalid logits.
const MAX_BISECTIONS: usize = 300;

/// Writes one candidate to `ranked` for each request. With `top_p` it is the sampled one. With only `top_k` it is the
/// last that may be sampled. With neither it means nothing.
pub fn rank<R: CubeRuntime>(logits: &CubeTensor<R>, tables: &RequestTables<R>, ranked: &CubeTensor<R>) {
    let [num_requests, _] = dims(&tables.requests);
    ranking_kernel::launch(
        &logits.client,
        grid(num_requests),
        linear_cube(),
        matrix(logits),
        flat(&tables.requests),
        flat(&tables.lists),
        flat(ranked),
    );
}

/// What a pass over all candidates finds. Those without any weight are left out.
#[derive(CubeType, Clone, Copy)]
struct Scan {
    /// The number of the candidates up to the cutoff.
    count: f32,
    /// Their total weight.
    weight: f32,
    /// The lowest of their logits.
    lowest_within: f32,
    /// The highest logit of the others.
    highest_beyond: f32,
}

#[cube]
fn scan(logits: &Matrix, lists: &Array<u32>, request: &Request, max_logit: f32, cutoff: Cutoff) -> Scan {
    let mut count = 0.0f32;
    let mut total_weight = 0.0f32;
    let mut lowest_within = max_logit;
    let mut highest_beyond = f32::new(LOWEST);
    for candidate in range_stepped(UNIT_POS as usize, request.num_candidates, NUM_UNITS) {
        let logit = candidate_logit(logits, lists, request, candidate);
        let weight = candidate_weight(logit, max_logit, request.temperature);
        if weight > 0.0f32 {
            if is_within(logit, candidate, cutoff) {
                count += 1.0f32;
                total_weight += weight;
                lowest_within = min(lowest_within, logit);
            } else {
                highest_beyond = max(highest_beyond, logit);
            }
        }
    }
    Scan {
        count: cube_sum(count),
        weight: cube_sum(total_weight),
        lowest_within: cube_min(lowest_within),
        highest_beyond: cube_max(highest_beyond),
    }
}

/// What a search adds up, from the likeliest candidate on, and the sum at which it stops.
#[derive(CubeType, Clone, Copy)]
struct Goal {
    is_count: bool,
    sum: f32,
}

#[cube]
fn is_reached(goal: Goal, scanned: Scan) -> bool {
    select(goal.is_count, scanned.count, scanned.weight) >= goal.sum
}

/// Returns the logit at which `goal` is reached, or `lowest_logit` if it never is.
#[cube]
fn find_logit(
    logits: &Matrix,
    lists: &Array<u32>,
    request: &Request,
    lowest_logit: f32,
    max_logit: f32,
    goal: Goal,
) -> f32 {
    // Both bounds are always logits of candidates, so they meet long before the precision of f32 is used up.
    let mut low = lowest_logit;
    let mut high = max_logit;
    for _bisection in 0..MAX_BISECTIONS {
        if low >= high {
            break;
        }
        let middle = low + 0.5f32 * (high - low);
        let cutoff = Cutoff { logit: select(middle > low, middle, high), candidate: request.num_candidates };
        let scanned = scan(logits, lists, request, max_logit, cutoff);
        if is_reached(goal, scanned) {
            low = scanned.lowest_within;
        } else {
            high = scanned.highest_beyond;
        }
    }
    low
}

/// Returns the one among the candidates with this `logit` at which `goal` is reached, or else the last of them.
#[cube]
fn find_candidate(
    logits: &Matrix,
    lists: &Array<u32>,
    request: &Request,
    logit: f32,
    max_logit: f32,
    goal: Goal,
) -> usize {
    let mut own_first = request.num_candidates;
    let mut own_last = 0usize;
    for candidate in range_stepped(UNIT_POS as usize, request.num_candidates, NUM_UNITS) {
        if candidate_logit(logits, lists, request, candidate) == logit {
            own_first = min(own_first, candidate);
            own_last = candidate;
        }
    }
    let mut first = cube_min(own_first as f32) as usize;
    let mut last = cube_max(own_last as f32) as usize;
    while first < last {
        let middle = first + (last - first) / 2;
        if is_reached(goal, scan(logits, lists, request, max_logit, Cutoff { logit, candidate: middle })) {
            last = middle;
        } else {
            first = middle + 1;
        }
    }
    last
}

/// There are up to three searches, each within what the one before has left: for `top_k`, for `top_p`, and for the
/// request's uniform number. They are turns of a loop so that they share their code and their shared memory.
#[cube(launch)]
fn ranking_kernel(logits: &Matrix, requests: &Array<u32>, lists: &Array<u32>, ranked: &mut Array<u32>) {
    if !has_request(requests) {
        terminate!();
    }
    let request = own_request(requests, logits);
    let max_logit = largest_logit(logits, lists, &request);
    let first_search = select(request.top_k > 0, 0usize, 1usize);
    let end_search = select(request.top_p < 1.0f32, 3usize, 1usize);

    let mut cutoff_logit = f32::new(LOWEST);
    let mut cutoff_candidate = 0usize;
    for search in first_search..end_search {
        let cutoff = Cutoff { logit: cutoff_logit, candidate: cutoff_candidate };
        let left = scan(logits, lists, &request, max_logit, cutoff);
        let share = select(search == 1, request.top_p, request.uniform);
        let goal = Goal { is_count: search == 0, sum: select(search == 0, request.top_k as f32, share * left.weight) };
        cutoff_logit = find_logit(logits, lists, &request, left.lowest_within, max_logit, goal);
        cutoff_candidate = find_candidate(logits, lists, &request, cutoff_logit, max_logit, goal);
    }
    if UNIT_POS == 0 {
        ranked[CUBE_POS] = cutoff_candidate as u32;
    }
}
