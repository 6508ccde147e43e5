//! Matrix products in true f32, which read a packed weight directly and need no tensor cores.
//!
//! There are two kernels: a tiled one for any shape, and a matrix-vector one for the few rows of a decoding step.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{NUM_UNITS, at, dims, empty, flat, grid, linear_cube, strided};
use super::weight::{PackedMatrix, weight_at};
use crate::backend::WeightDtype;

/// One cube computes a square of the output with this many rows and columns.
const TILE: usize = 64;
/// The cube goes through the inner dimension this many elements at a time.
const TILE_DEPTH: usize = 16;
/// One unit computes a square of this many rows and columns, which lie [`UNITS_PER_SIDE`] apart.
const UNIT_TILE: usize = 4;
const UNITS_PER_SIDE: usize = TILE / UNIT_TILE;
/// The rows of a tile in shared memory are padded, so that the units that write a column use different banks.
const TILE_STRIDE: usize = TILE + 1;
const LOADS_PER_UNIT: usize = TILE * TILE_DEPTH / NUM_UNITS;

/// The matrix-vector kernel reads the whole weight for each row of the input, so it takes at most this many.
pub const MAX_MATVEC_ROWS: usize = 8;
/// This many units share the dot product of one output.
const UNITS_PER_OUTPUT: usize = 32;
const OUTPUTS_PER_CUBE: usize = NUM_UNITS / UNITS_PER_OUTPUT;

/// How a product uses its right operand `W`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Orientation {
    /// `x W`
    Plain,
    /// `x Wᵀ`
    Transposed,
}

/// Computes `addend + x W` or `addend + x Wᵀ`.
pub fn matmul<R: CubeRuntime>(
    addend: Option<&CubeTensor<R>>,
    x: &CubeTensor<R>,
    weight: &PackedMatrix<R>,
    orientation: Orientation,
) -> CubeTensor<R> {
    let [num_rows, _] = dims(x);
    let num_columns = match orientation {
        Orientation::Plain => weight.num_columns,
        Orientation::Transposed => weight.num_rows(),
    };
    let output = empty(x, [num_rows, num_columns]);
    if orientation == Orientation::Transposed && num_rows <= MAX_MATVEC_ROWS && addend.is_none() {
        let grid = grid((num_rows * num_columns).div_ceil(OUTPUTS_PER_CUBE));
        let words = strided(&weight.words);
        matvec_kernel::launch(&x.client, grid, linear_cube(), strided(x), words, flat(&output), weight.dtype);
    } else {
        tiled_matmul_kernel::launch(
            &x.client,
            grid(num_rows.div_ceil(TILE) * num_columns.div_ceil(TILE)),
            linear_cube(),
            strided(x),
            strided(&weight.words),
            // Without an addend, this binding is not read.
            strided(addend.unwrap_or(x)),
            flat(&output),
            num_columns,
            u32::from(addend.is_some()),
            weight.dtype,
            orientation,
        );
    }
    output
}

#[cube(launch)]
pub fn matvec_kernel(x: &Tensor<f32>, words: &Tensor<u32>, output: &mut Array<f32>, #[comptime] dtype: WeightDtype) {
    let unit = UNIT_POS as usize;
    let lane = unit % UNITS_PER_OUTPUT;
    // Neighbouring outputs are the rows of `x` for one row of the weight, which is then fetched only once.
    let index = CUBE_POS * OUTPUTS_PER_CUBE + unit / UNITS_PER_OUTPUT;
    let row = index % x.shape(0);
    let weight_row = index / x.shape(0);
    let is_real = weight_row < words.shape(0);

    let mut dot = 0.0f32;
    if is_real {
        for inner in range_stepped(lane, x.shape(1), UNITS_PER_OUTPUT) {
            dot += at(x, row, inner) * weight_at(words, weight_row, inner, dtype);
        }
    }
    let mut partial = SharedMemory::<f32>::new(NUM_UNITS);
    partial[unit] = dot;
    sync_cube();
    if is_real && lane == 0 {
        let mut total = 0.0f32;
        for other in 0..UNITS_PER_OUTPUT {
            total += partial[unit + other];
        }
        output[row * words.shape(0) + weight_row] = total;
    }
}

#[cube(launch)]
pub fn tiled_matmul_kernel(
    x: &Tensor<f32>,
    words: &Tensor<u32>,
    addend: &Tensor<f32>,
    output: &mut Array<f32>,
    num_columns: usize,
    has_addend: u32,
    #[comptime] dtype: WeightDtype,
    #[comptime] orientation: Orientation,
) {
    let num_rows = x.shape(0);
    let num_row_tiles = num_rows.div_ceil(TILE);
    let first_row = CUBE_POS % num_row_tiles * TILE;
    let first_column = CUBE_POS / num_row_tiles * TILE;
    if first_column >= num_columns {
        terminate!();
    }
    let unit_row = UNIT_POS as usize / UNITS_PER_SIDE;
    let unit_column = UNIT_POS as usize % UNITS_PER_SIDE;

    // Both tiles are `[TILE_DEPTH, TILE_STRIDE]`.
    let mut x_tile = SharedMemory::<f32>::new(comptime!(TILE_DEPTH * TILE_STRIDE));
    let mut weight_tile = SharedMemory::<f32>::new(comptime!(TILE_DEPTH * TILE_STRIDE));
    let mut sums = Array::<f32>::new(comptime!(UNIT_TILE * UNIT_TILE));
    #[unroll]
    for index in 0..comptime!(UNIT_TILE * UNIT_TILE) {
        sums[index] = 0.0f32;
    }

    for first_inner in range_stepped(0, x.shape(1), TILE_DEPTH) {
        load_x_tile(x, &mut x_tile, first_row, first_inner);
        load_weight_tile(
            words,
            &mut weight_tile,
            first_column,
            num_columns,
            first_inner,
            x.shape(1),
            dtype,
            orientation,
        );
        sync_cube();
        #[unroll]
        for depth in 0..TILE_DEPTH {
            let mut weight_values = Array::<f32>::new(UNIT_TILE);
            #[unroll]
            for j in 0..UNIT_TILE {
                weight_values[j] = weight_tile[unit_column + comptime!(depth * TILE_STRIDE + j * UNITS_PER_SIDE)];
            }
            #[unroll]
            for i in 0..UNIT_TILE {
                let x_value = x_tile[unit_row + comptime!(depth * TILE_STRIDE + i * UNITS_PER_SIDE)];
                #[unroll]
                for j in 0..UNIT_TILE {
                    sums[comptime!(i * UNIT_TILE + j)] += x_value * weight_values[j];
                }
            }
        }
        sync_cube();
    }

    #[unroll]
    for i in 0..UNIT_TILE {
        #[unroll]
        for j in 0..UNIT_TILE {
            let row = first_row + unit_row + i * UNITS_PER_SIDE;
            let column = first_column + unit_column + j * UNITS_PER_SIDE;
            if row < num_rows && column < num_columns {
                let mut value = sums[comptime!(i * UNIT_TILE + j)];
                if has_addend != 0 {
                    value += at(addend, row, column);
                }
                output[row * num_columns + column] = value;
            }
        }
    }
}

/// Copies a tile of `x` to shared memory, with zeros beyond its edges.
#[cube]
fn load_x_tile(x: &Tensor<f32>, tile: &mut SharedMemory<f32>, first_row: usize, first_inner: usize) {
    #[unroll]
    for load in 0..LOADS_PER_UNIT {
        let index = UNIT_POS as usize + load * NUM_UNITS;
        let depth = index % TILE_DEPTH;
        let tile_row = index / TILE_DEPTH;
        let mut value = 0.0f32;
        if first_row + tile_row < x.shape(0) && first_inner + depth < x.shape(1) {
            value = at(x, first_row + tile_row, first_inner + depth);
        }
        tile[depth * TILE_STRIDE + tile_row] = value;
    }
}

/// Unpacks a tile of the weight to shared memory, with zeros beyond its edges. In either orientation, neighbouring
/// units read neighbouring elements of a row of the weight.
#[cube]
#[expect(clippy::too_many_arguments, reason = "a kernel's helper takes its indices one by one")]
fn load_weight_tile(
    words: &Tensor<u32>,
    tile: &mut SharedMemory<f32>,
    first_column: usize,
    num_columns: usize,
    first_inner: usize,
    inner_len: usize,
    #[comptime] dtype: WeightDtype,
    #[comptime] orientation: Orientation,
) {
    let is_transposed = comptime!(orientation == Orientation::Transposed);
    #[unroll]
    for load in 0..LOADS_PER_UNIT {
        let index = UNIT_POS as usize + load * NUM_UNITS;
        let depth = if is_transposed { index % TILE_DEPTH } else { index / TILE };
        let tile_column = if is_transposed { index / TILE_DEPTH } else { index % TILE };
        let inner = first_inner + depth;
        let column = first_column + tile_column;
        let mut value = 0.0f32;
        if column < num_columns && inner < inner_len {
            if is_transposed {
                value = weight_at(words, column, inner, dtype);
            } else {
                value = weight_at(words, inner, column, dtype);
            }
        }
        tile[depth * TILE_STRIDE + tile_column] = value;
    }
}
