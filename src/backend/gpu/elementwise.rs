//! Conversion, addition and multiplication. Burn has these too, but for bf16 only on devices with that type.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{dims, empty_activations, empty_of, grid_of_units, linear_cube, num_words, pairwise_grid, words};
use super::matrix::{Matrix, Pair, matrix, own_pair, pair_at, set_pair};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Multiply,
}

/// Returns `x` in f32 or bf16. It is not copied if it has that dtype already.
pub fn convert<R: CubeRuntime>(x: &CubeTensor<R>, dtype: DType) -> CubeTensor<R> {
    if x.dtype == dtype {
        return x.clone();
    }
    let output = empty_of(x, dims(x), dtype);
    convert_kernel::launch(&x.client, pairwise_grid(x), linear_cube(), matrix(x), matrix(&output));
    output
}

/// Computes `a + b` or `a ⊙ b` in the dtype of `a`. A `b` of one row applies to every row.
pub fn binary<R: CubeRuntime>(op: BinaryOp, a: &CubeTensor<R>, b: &CubeTensor<R>) -> CubeTensor<R> {
    let output = empty_activations(a, dims(a), a.dtype);
    binary_kernel::launch(&a.client, pairwise_grid(a), linear_cube(), matrix(a), matrix(b), matrix(&output), op);
    output
}

/// Copies the whole buffer of `source` to the start of that of `destination`.
pub fn copy_buffer<R: CubeRuntime>(source: &CubeTensor<R>, destination: &CubeTensor<R>) {
    let grid = grid_of_units(num_words(source));
    copy_kernel::launch(&source.client, grid, linear_cube(), words(source), words(destination));
}

#[cube(launch)]
fn convert_kernel(x: &Matrix, output: &mut Matrix) {
    let own = own_pair(x.num_columns);
    if own.row < x.num_rows {
        set_pair(output, own.row, own.column, pair_at(x, own.row, own.column));
    }
}

#[cube(launch)]
fn binary_kernel(a: &Matrix, b: &Matrix, output: &mut Matrix, #[comptime] op: BinaryOp) {
    let own = own_pair(a.num_columns);
    if own.row < a.num_rows {
        let left = pair_at(a, own.row, own.column);
        let right = pair_at(b, own.row, own.column);
        let result = Pair { first: apply(left.first, right.first, op), second: apply(left.second, right.second, op) };
        set_pair(output, own.row, own.column, result);
    }
}

#[cube]
fn apply(left: f32, right: f32, #[comptime] op: BinaryOp) -> f32 {
    match op {
        BinaryOp::Add => left + right,
        BinaryOp::Multiply => left * right,
    }
}

#[cube(launch)]
fn copy_kernel(source: &Array<u32>, destination: &mut Array<u32>) {
    let index = ABSOLUTE_POS;
    if index < source.len() {
        destination[index] = source[index];
    }
}
