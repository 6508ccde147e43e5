//! Sums and maxima over the units of a cube.
//!
//! They go through shared memory, since not every device has warp operations, and their order is fixed. Every unit of
//! a [`linear_cube`](super::launch::linear_cube) must make the call, and each gets the result. Each call has shared
//! memory of its own and no closing barrier, so none may stand in a loop.

use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::launch::NUM_UNITS;

const NUM_HALVINGS: usize = NUM_UNITS.ilog2() as usize;

/// A finite stand-in for minus infinity, which WGSL cannot spell.
pub const LOWEST: f32 = -3.0e38;

#[cube]
pub fn cube_sum(value: f32) -> f32 {
    let unit = UNIT_POS as usize;
    let mut partial = SharedMemory::<f32>::new(NUM_UNITS);
    partial[unit] = value;
    sync_cube();
    #[unroll]
    for halving in 0..NUM_HALVINGS {
        let half = comptime!(NUM_UNITS >> (halving + 1));
        if unit < half {
            partial[unit] = partial[unit] + partial[unit + half];
        }
        sync_cube();
    }
    partial[0]
}

#[cube]
pub fn cube_max(value: f32) -> f32 {
    let unit = UNIT_POS as usize;
    let mut partial = SharedMemory::<f32>::new(NUM_UNITS);
    partial[unit] = value;
    sync_cube();
    #[unroll]
    for halving in 0..NUM_HALVINGS {
        let half = comptime!(NUM_UNITS >> (halving + 1));
        if unit < half {
            partial[unit] = max(partial[unit], partial[unit + half]);
        }
        sync_cube();
    }
    partial[0]
}
