//! The table of requests, and the candidates that each may choose from.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use crate::backend::gpu::launch::{NUM_UNITS, upload};
use crate::backend::gpu::matrix::{Matrix, at};
use crate::backend::gpu::reduce::{LOWEST, cube_max};
use crate::backend::{AllowedColumns, SampleRequest};

/// The columns of [`RequestTables::requests`].
mod request_column {
    pub const ROW: usize = 0;
    pub const TEMPERATURE: usize = 1;
    pub const UNIFORM: usize = 2;
    pub const TOP_K: usize = 3;
    pub const TOP_P: usize = 4;
    pub const IS_ONLY_LISTED: usize = 5;
    pub const LIST_START: usize = 6;
    pub const LIST_END: usize = 7;
    pub const COUNT: usize = 8;
}

pub struct RequestTables<R: CubeRuntime> {
    /// `[num_requests, request_column::COUNT]`.
    pub requests: CubeTensor<R>,
    /// The columns that the requests list, end to end.
    pub lists: CubeTensor<R>,
}

impl<R: CubeRuntime> RequestTables<R> {
    pub fn upload(requests: &[SampleRequest], device: &R::Device) -> Self {
        let mut table = Vec::with_capacity(requests.len() * request_column::COUNT);
        let mut lists = Vec::new();
        for request in requests {
            let list_start = lists.len() as u32;
            let (AllowedColumns::AllExcept(columns) | AllowedColumns::Only(columns)) = &request.allowed;
            lists.extend(columns);
            let params = request.params;
            let top_k = params.top_k.filter(|_| params.needs_ranking()).unwrap_or(0);
            let top_p = params.top_p.filter(|_| params.needs_ranking()).unwrap_or(1.0);
            table.extend([
                request.row as u32,
                params.temperature.to_bits(),
                (request.uniform as f32).to_bits(),
                u32::try_from(top_k).unwrap_or(u32::MAX),
                top_p.to_bits(),
                u32::from(matches!(request.allowed, AllowedColumns::Only(_))),
                list_start,
                lists.len() as u32,
            ]);
        }
        // A buffer cannot be empty, and the kernel reads the first entry even of an empty list.
        lists.push(0);
        Self { requests: upload::<R>(&table, request_column::COUNT, device), lists: upload::<R>(&lists, 1, device) }
    }
}

/// One row of the table. Its *candidates* are numbered from 0, in the order of their columns.
#[derive(CubeType, Clone, Copy)]
pub struct Request {
    pub row: usize,
    pub temperature: f32,
    pub uniform: f32,
    /// 0 if there is no limit.
    pub top_k: u32,
    /// 1 if there is no limit.
    pub top_p: f32,
    /// Whether the listed columns are the only candidates. Otherwise all columns are, and those listed are masked.
    pub is_only_listed: bool,
    pub list_start: usize,
    pub list_end: usize,
    pub num_candidates: usize,
}

/// Returns whether this cube has a request, since a grid may have spare cubes.
#[cube]
pub fn has_request(requests: &Array<u32>) -> bool {
    CUBE_POS * request_column::COUNT < requests.len()
}

#[cube]
pub fn own_request(requests: &Array<u32>, logits: &Matrix) -> Request {
    let entry = CUBE_POS * request_column::COUNT;
    let is_only_listed = requests[entry + request_column::IS_ONLY_LISTED] != 0;
    let list_start = requests[entry + request_column::LIST_START] as usize;
    let list_end = requests[entry + request_column::LIST_END] as usize;
    Request {
        row: requests[entry + request_column::ROW] as usize,
        temperature: f32::reinterpret(requests[entry + request_column::TEMPERATURE]),
        uniform: f32::reinterpret(requests[entry + request_column::UNIFORM]),
        top_k: requests[entry + request_column::TOP_K],
        top_p: f32::reinterpret(requests[entry + request_column::TOP_P]),
        is_only_listed,
        list_start,
        list_end,
        num_candidates: select(is_only_listed, list_end - list_start, logits.num_columns),
    }
}

#[cube]
pub fn candidate_column(lists: &Array<u32>, request: &Request, candidate: usize) -> usize {
    let mut column = candidate;
    if request.is_only_listed {
        column = lists[request.list_start + candidate] as usize;
    }
    column
}

/// Returns the logit of a candidate, or [`LOWEST`] if it is masked.
#[cube]
pub fn candidate_logit(logits: &Matrix, lists: &Array<u32>, request: &Request, candidate: usize) -> f32 {
    let mut logit = at(logits, request.row, candidate_column(lists, request, candidate));
    if !request.is_only_listed {
        for entry in request.list_start..request.list_end {
            if lists[entry] as usize == candidate {
                logit = f32::new(LOWEST);
            }
        }
    }
    logit
}

/// Returns the largest logit of any candidate. Every unit must call it.
#[cube]
pub fn largest_logit(logits: &Matrix, lists: &Array<u32>, request: &Request) -> f32 {
    let mut largest = f32::new(LOWEST);
    for candidate in range_stepped(UNIT_POS as usize, request.num_candidates, NUM_UNITS) {
        largest = max(largest, candidate_logit(logits, lists, request, candidate));
    }
    cube_max(largest)
}

/// Returns a candidate's probability before it is normalised. At temperature 0 only the largest logits have any.
#[cube]
pub fn candidate_weight(logit: f32, max_logit: f32, temperature: f32) -> f32 {
    let mut weight = f32::cast_from(logit == max_logit);
    if temperature > 0.0f32 && logit > LOWEST {
        weight = f32::exp((logit - max_logit) / temperature);
    }
    weight
}

/// A place in the ranking of the candidates, which is by descending logit and then by ascending number.
#[derive(CubeType, Clone, Copy)]
pub struct Cutoff {
    pub logit: f32,
    pub candidate: usize,
}

/// Returns whether a candidate ranks at or before `cutoff`.
#[cube]
pub fn is_within(logit: f32, candidate: usize, cutoff: Cutoff) -> bool {
    logit > cutoff.logit || (logit == cutoff.logit && candidate <= cutoff.candidate)
}
