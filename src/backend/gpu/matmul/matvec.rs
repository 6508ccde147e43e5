//! `x Wᵀ` for the few rows of a decoding step, as one dot product for each output.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::orientation::Orientation;
use crate::backend::gpu::launch::{NUM_UNITS, dims, empty_activations, grid, linear_cube};
use crate::backend::gpu::matrix::{Matrix, Pair, PairPosition, matrix, pair_at, set_pair};

/// This many units share the two dot products of one pair of outputs.
const UNITS_PER_PAIR: usize = 32;
const PAIRS_PER_CUBE: usize = NUM_UNITS / UNITS_PER_PAIR;

/// Computes `x Wᵀ` in the dtype of `x`.
pub fn matvec<R: CubeRuntime>(x: &CubeTensor<R>, weight: &CubeTensor<R>) -> CubeTensor<R> {
    let output = empty_activations(x, Orientation::Transposed.output_shape(x, weight), x.dtype);
    matvec_kernel::launch(&x.client, matvec_grid(&output), linear_cube(), matrix(x), matrix(weight), matrix(&output));
    output
}

/// Returns a grid with [`UNITS_PER_PAIR`] units for each pair of `output`.
pub fn matvec_grid<R: CubeRuntime>(output: &CubeTensor<R>) -> CubeCount {
    let [num_rows, num_columns] = dims(output);
    grid((num_rows * num_columns.div_ceil(2)).div_ceil(PAIRS_PER_CUBE))
}

#[cube(launch)]
fn matvec_kernel(x: &Matrix, weight: &Matrix, output: &mut Matrix) {
    compute_pair(x, weight, 0usize, own_output(x.num_rows), output);
}

/// Returns the pair of outputs that this unit works on. A spare unit's column is beyond the last.
#[cube]
pub fn own_output(num_rows: usize) -> PairPosition {
    // Neighbouring pairs are the rows of `x` for the same rows of the weight, which are then fetched only once.
    let index = CUBE_POS * PAIRS_PER_CUBE + UNIT_POS as usize / UNITS_PER_PAIR;
    PairPosition { row: index % num_rows, column: 2 * (index / num_rows) }
}

/// Computes and writes one pair of outputs, for the weight that begins at `first_weight_row`. Every unit must call it.
#[cube]
pub fn compute_pair(x: &Matrix, weight: &Matrix, first_weight_row: usize, own: PairPosition, output: &mut Matrix) {
    let unit = UNIT_POS as usize;
    let lane = unit % UNITS_PER_PAIR;
    let is_real = own.column < output.num_columns;

    let mut first = 0.0f32;
    let mut second = 0.0f32;
    if is_real {
        let first_row = first_weight_row + own.column;
        let second_row = first_weight_row + min(own.column + 1, output.num_columns - 1);
        for inner in range_stepped(2 * lane, x.num_columns, comptime!(2 * UNITS_PER_PAIR)) {
            let inputs = pair_at(x, own.row, inner);
            let first_weights = pair_at(weight, first_row, inner);
            let second_weights = pair_at(weight, second_row, inner);
            first += inputs.first * first_weights.first + inputs.second * first_weights.second;
            second += inputs.first * second_weights.first + inputs.second * second_weights.second;
        }
    }

    let mut first_sums = SharedMemory::<f32>::new(NUM_UNITS);
    let mut second_sums = SharedMemory::<f32>::new(NUM_UNITS);
    first_sums[unit] = first;
    second_sums[unit] = second;
    sync_cube();
    if is_real && lane == 0 {
        for other in 1..UNITS_PER_PAIR {
            first += first_sums[unit + other];
            second += second_sums[unit + other];
        }
        set_pair(output, own.row, own.column, Pair { first, second });
    }
}
