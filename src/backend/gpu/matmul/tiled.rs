//! A product of any shape, through tiles in shared memory.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::orientation::Orientation;
use crate::backend::gpu::launch::{NUM_UNITS, empty_activations, grid, linear_cube};
use crate::backend::gpu::matrix::{Matrix, Pair, at, matrix, set_pair};

/// One cube computes a square of the output with this many rows and columns.
pub const TILE_SIZE: usize = 64;
/// The cube goes through the inner dimension this many elements at a time.
const TILE_DEPTH: usize = 16;
const UNROLLED_DEPTH: usize = 4;
/// One unit computes this many rows times this many columns of the tile.
const UNIT_TILE: usize = 4;
const UNITS_PER_SIDE: usize = TILE_SIZE / UNIT_TILE;
/// The rows of a tile in shared memory are padded, so that the units that write a column use different banks.
const TILE_STRIDE: usize = TILE_SIZE + 1;
const LOADS_PER_UNIT: usize = TILE_SIZE * TILE_DEPTH / NUM_UNITS;

/// Computes `addend + x W` or `addend + x Wᵀ`.
pub fn tiled_matmul<R: CubeRuntime>(
    addend: Option<&CubeTensor<R>>,
    x: &CubeTensor<R>,
    weight: &CubeTensor<R>,
    orientation: Orientation,
    output_dtype: DType,
) -> CubeTensor<R> {
    let shape @ [num_rows, num_columns] = orientation.output_shape(x, weight);
    let output = empty_activations(x, shape, output_dtype);
    tiled_matmul_kernel::launch(
        &x.client,
        grid(num_rows.div_ceil(TILE_SIZE) * num_columns.div_ceil(TILE_SIZE)),
        linear_cube(),
        matrix(x),
        matrix(weight),
        // Without an addend, this binding is not read.
        matrix(addend.unwrap_or(x)),
        matrix(&output),
        u32::from(addend.is_some()),
        orientation,
    );
    output
}

/// The part of the output that one cube computes.
#[derive(CubeType, Clone, Copy)]
pub struct Tile {
    pub first_row: usize,
    /// The tile has no row from this one on.
    pub end_row: usize,
    pub first_column: usize,
    /// The width of the whole output.
    pub end_column: usize,
    /// Where the weight begins within a stack of weights.
    pub first_weight_row: usize,
}

#[cube(launch)]
fn tiled_matmul_kernel(
    x: &Matrix,
    weight: &Matrix,
    addend: &Matrix,
    output: &mut Matrix,
    has_addend: u32,
    #[comptime] orientation: Orientation,
) {
    let num_row_tiles = x.num_rows.div_ceil(TILE_SIZE);
    let tile = Tile {
        first_row: CUBE_POS % num_row_tiles * TILE_SIZE,
        end_row: x.num_rows,
        first_column: CUBE_POS / num_row_tiles * TILE_SIZE,
        end_column: output.num_columns,
        first_weight_row: 0usize,
    };
    if tile.first_column >= tile.end_column {
        terminate!();
    }
    let mut sums = multiply_tile(x, weight, tile, orientation);
    if has_addend != 0 {
        #[unroll]
        for i in 0..UNIT_TILE {
            #[unroll]
            for j in 0..UNIT_TILE {
                let row = tile.first_row + own_row(i);
                let column = tile.first_column + own_column(j);
                if row < tile.end_row && column < tile.end_column {
                    sums[comptime!(i * UNIT_TILE + j)] += at(addend, row, column);
                }
            }
        }
    }
    store_tile(&sums, tile, output);
}

/// Returns row number `i` of this unit, within the tile.
#[cube]
fn own_row(#[comptime] i: usize) -> usize {
    UNIT_POS as usize / UNITS_PER_SIDE + comptime!(i * UNITS_PER_SIDE)
}

/// Returns column number `j` of this unit, within the tile. A unit's columns come in pairs.
#[cube]
fn own_column(#[comptime] j: usize) -> usize {
    2 * (UNIT_POS as usize % UNITS_PER_SIDE) + comptime!(j / 2 * 2 * UNITS_PER_SIDE + j % 2)
}

/// Returns this unit's sums, `[UNIT_TILE, UNIT_TILE]`. Every unit must call it.
#[cube]
pub fn multiply_tile(x: &Matrix, weight: &Matrix, tile: Tile, #[comptime] orientation: Orientation) -> Array<f32> {
    // Both are `[TILE_DEPTH, TILE_STRIDE]`.
    let mut x_tile = SharedMemory::<f32>::new(comptime!(TILE_DEPTH * TILE_STRIDE));
    let mut weight_tile = SharedMemory::<f32>::new(comptime!(TILE_DEPTH * TILE_STRIDE));
    let mut sums = Array::<f32>::new(comptime!(UNIT_TILE * UNIT_TILE));
    #[unroll]
    for index in 0..comptime!(UNIT_TILE * UNIT_TILE) {
        sums[index] = 0.0f32;
    }

    for first_inner in range_stepped(0, x.num_columns, TILE_DEPTH) {
        load_x_tile(x, &mut x_tile, tile, first_inner);
        load_weight_tile(weight, &mut weight_tile, tile, first_inner, x.num_columns, orientation);
        sync_cube();
        // Unrolling all of the depth would make the kernel several times as slow to compile.
        for first_depth in range_stepped(0, TILE_DEPTH, UNROLLED_DEPTH) {
            #[unroll]
            for offset in 0..UNROLLED_DEPTH {
                add_outer_product(&x_tile, &weight_tile, first_depth + offset, &mut sums);
            }
        }
        sync_cube();
    }
    sums
}

/// Adds the products at one `depth` of the two tiles to this unit's `sums`.
#[cube]
fn add_outer_product(x_tile: &SharedMemory<f32>, weight_tile: &SharedMemory<f32>, depth: usize, sums: &mut Array<f32>) {
    let mut weight_values = Array::<f32>::new(UNIT_TILE);
    #[unroll]
    for j in 0..UNIT_TILE {
        weight_values[j] = weight_tile[depth * TILE_STRIDE + own_column(j)];
    }
    #[unroll]
    for i in 0..UNIT_TILE {
        let x_value = x_tile[depth * TILE_STRIDE + own_row(i)];
        #[unroll]
        for j in 0..UNIT_TILE {
            sums[comptime!(i * UNIT_TILE + j)] += x_value * weight_values[j];
        }
    }
}

/// Writes the result of [`multiply_tile`].
#[cube]
pub fn store_tile(sums: &Array<f32>, tile: Tile, output: &mut Matrix) {
    #[unroll]
    for i in 0..UNIT_TILE {
        #[unroll]
        for pair in 0..comptime!(UNIT_TILE / 2) {
            let row = tile.first_row + own_row(i);
            let column = tile.first_column + own_column(comptime!(2 * pair));
            if row < tile.end_row && column < tile.end_column {
                let first = sums[comptime!(i * UNIT_TILE + 2 * pair)];
                let second = sums[comptime!(i * UNIT_TILE + 2 * pair + 1)];
                set_pair(output, row, column, Pair { first, second });
            }
        }
    }
}

/// Copies a tile of `x` to shared memory, with zeros beyond its edges.
#[cube]
fn load_x_tile(x: &Matrix, shared: &mut SharedMemory<f32>, tile: Tile, first_inner: usize) {
    #[unroll]
    for load in 0..LOADS_PER_UNIT {
        let index = UNIT_POS as usize + load * NUM_UNITS;
        let depth = index % TILE_DEPTH;
        let tile_row = index / TILE_DEPTH;
        let mut value = 0.0f32;
        if tile.first_row + tile_row < tile.end_row && first_inner + depth < x.num_columns {
            value = at(x, tile.first_row + tile_row, first_inner + depth);
        }
        shared[depth * TILE_STRIDE + tile_row] = value;
    }
}

/// Unpacks a tile of the weight to shared memory, with zeros beyond its edges. In either orientation, neighbouring
/// units read neighbouring elements of a row of the weight.
#[cube]
fn load_weight_tile(
    weight: &Matrix,
    shared: &mut SharedMemory<f32>,
    tile: Tile,
    first_inner: usize,
    end_inner: usize,
    #[comptime] orientation: Orientation,
) {
    let is_transposed = comptime!(orientation == Orientation::Transposed);
    #[unroll]
    for load in 0..LOADS_PER_UNIT {
        let index = UNIT_POS as usize + load * NUM_UNITS;
        let depth = if is_transposed { index % TILE_DEPTH } else { index / TILE_SIZE };
        let tile_column = if is_transposed { index / TILE_DEPTH } else { index % TILE_SIZE };
        let inner = first_inner + depth;
        let column = tile.first_column + tile_column;
        let mut value = 0.0f32;
        if column < tile.end_column && inner < end_inner {
            if is_transposed {
                value = at(weight, tile.first_weight_row + column, inner);
            } else {
                value = at(weight, tile.first_weight_row + inner, column);
            }
        }
        shared[depth * TILE_STRIDE + tile_column] = value;
    }
}
