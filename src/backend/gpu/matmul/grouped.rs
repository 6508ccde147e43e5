//! The grouped product, or grouped GEMM: one launch in which each run of rows meets the weight of its own expert.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::matvec::{compute_pair, matvec_grid, own_output};
use super::orientation::Orientation;
use super::tiled::{TILE_SIZE, Tile, multiply_tile, store_tile};
use crate::backend::RowGroup;
use crate::backend::gpu::hadamard::rotate;
use crate::backend::gpu::launch::{empty_activations, flat, grid, linear_cube, upload};
use crate::backend::gpu::matrix::{Matrix, is_quantized, matrix};
use crate::backend::gpu::weight::{GpuWeight, StackedAt};

/// Up to this many rows for an expert on average, as in decoding, a tile would be almost empty.
const MAX_MEAN_ROWS_FOR_MATVEC: usize = 4;

/// The columns of the table that has a row for each tile of rows.
mod tile_column {
    pub const FIRST_ROW: usize = 0;
    pub const END_ROW: usize = 1;
    pub const FIRST_WEIGHT_ROW: usize = 2;
    pub const COUNT: usize = 3;
}

/// Computes `x W` or `x Wᵀ` for each group's rows of `x`. The groups' weights must belong to one stack.
pub fn grouped_product<R: CubeRuntime>(
    x: &CubeTensor<R>,
    groups: &[RowGroup<GpuWeight<R>>],
    orientation: Orientation,
) -> CubeTensor<R> {
    if !is_quantized(&groups[0].weight.blocks[0]) {
        return product_as_stored(x, groups, orientation);
    }
    match orientation {
        Orientation::Transposed => product_as_stored(&rotate(None, x, x.dtype), groups, orientation),
        Orientation::Plain => rotate(None, &product_as_stored(x, groups, orientation), x.dtype),
    }
}

/// Computes [`grouped_product`] with the values that the weights store, which are rotated if they are quantized.
fn product_as_stored<R: CubeRuntime>(
    x: &CubeTensor<R>,
    groups: &[RowGroup<GpuWeight<R>>],
    orientation: Orientation,
) -> CubeTensor<R> {
    let stack = &stacked_at(&groups[0]).stack;
    let shape @ [num_rows, num_columns] = orientation.output_shape(x, &groups[0].weight.blocks[0]);
    let output = empty_activations(x, shape, x.dtype);

    if orientation == Orientation::Transposed && num_rows <= MAX_MEAN_ROWS_FOR_MATVEC * groups.len() {
        let mut first_weight_rows = Vec::with_capacity(num_rows);
        for group in groups {
            first_weight_rows.extend(std::iter::repeat_n(stacked_at(group).first_row as u32, group.num_rows));
        }
        grouped_matvec_kernel::launch(
            &x.client,
            matvec_grid(&output),
            linear_cube(),
            matrix(x),
            matrix(stack),
            flat(&upload::<R>(&first_weight_rows, 1, &x.device)),
            matrix(&output),
        );
        return output;
    }

    let mut row_tiles = Vec::new();
    let mut start = 0;
    for group in groups {
        let end = start + group.num_rows;
        for first_row in (start..end).step_by(TILE_SIZE) {
            row_tiles.extend([first_row, end, stacked_at(group).first_row].map(|value| value as u32));
        }
        start = end;
    }
    grouped_tiled_kernel::launch(
        &x.client,
        grid(row_tiles.len() / tile_column::COUNT * num_columns.div_ceil(TILE_SIZE)),
        linear_cube(),
        matrix(x),
        matrix(stack),
        flat(&upload::<R>(&row_tiles, tile_column::COUNT, &x.device)),
        matrix(&output),
        orientation,
    );
    output
}

fn stacked_at<R: CubeRuntime>(group: &RowGroup<GpuWeight<R>>) -> &StackedAt<R> {
    group.weight.stacked.as_ref().expect("only stacked weights are grouped")
}

#[cube(launch)]
fn grouped_matvec_kernel(x: &Matrix, stack: &Matrix, first_weight_rows: &Array<u32>, output: &mut Matrix) {
    let own = own_output(x.num_rows);
    compute_pair(x, stack, first_weight_rows[own.row] as usize, own, output);
}

#[cube(launch)]
fn grouped_tiled_kernel(
    x: &Matrix,
    stack: &Matrix,
    row_tiles: &Array<u32>,
    output: &mut Matrix,
    #[comptime] orientation: Orientation,
) {
    let num_row_tiles = row_tiles.len() / tile_column::COUNT;
    let entry = CUBE_POS % num_row_tiles * tile_column::COUNT;
    let tile = Tile {
        first_row: row_tiles[entry + tile_column::FIRST_ROW] as usize,
        end_row: row_tiles[entry + tile_column::END_ROW] as usize,
        first_column: CUBE_POS / num_row_tiles * TILE_SIZE,
        end_column: output.num_columns,
        first_weight_row: row_tiles[entry + tile_column::FIRST_WEIGHT_ROW] as usize,
    };
    if tile.first_column >= tile.end_column {
        terminate!();
    }
    store_tile(&multiply_tile(x, stack, tile, orientation), tile, output);
}
