//! Sums and maxima over the units of a cube.
//!
//! They go through shared memory, since not every device has warp operations, and their order is fixed. Every unit of
//! a [`linear_cube`](super::launch::linear_cube) must make the call, and each gets the result.

use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::launch::NUM_UNITS;

/// The values are combined in two rounds, each of which takes this many at a time.
const FAN_IN: usize = NUM_UNITS.isqrt();

/// A finite stand-in for minus infinity, which WGSL cannot spell.
pub const LOWEST: f32 = -3.0e38;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Reduction {
    Sum,
    Max,
}

#[cube]
pub fn cube_sum(value: f32) -> f32 {
    reduce(value, Reduction::Sum)
}

#[cube]
pub fn cube_max(value: f32) -> f32 {
    reduce(value, Reduction::Max)
}

#[cube]
pub fn cube_min(value: f32) -> f32 {
    -cube_max(-value)
}

/// It may stand in a loop: no unit writes an array again before all have passed a barrier after reading it.
#[cube]
fn reduce(value: f32, #[comptime] reduction: Reduction) -> f32 {
    let unit = UNIT_POS as usize;
    let mut values = SharedMemory::<f32>::new(NUM_UNITS);
    let mut partial = SharedMemory::<f32>::new(FAN_IN);
    values[unit] = value;
    sync_cube();
    if unit < FAN_IN {
        partial[unit] = reduce_strided(&values, unit, FAN_IN, reduction);
    }
    sync_cube();
    reduce_strided(&partial, 0usize, 1usize, reduction)
}

/// Combines [`FAN_IN`] values that lie `stride` apart.
#[cube]
fn reduce_strided(
    values: &SharedMemory<f32>,
    first: usize,
    #[comptime] stride: usize,
    #[comptime] reduction: Reduction,
) -> f32 {
    let mut result = values[first];
    #[unroll]
    for index in 1..FAN_IN {
        let value = values[first + comptime!(index * stride)];
        if comptime!(reduction == Reduction::Sum) {
            result += value;
        } else {
            result = max(result, value);
        }
    }
    result
}
