//! The Hadamard rotation that goes with quantized weights, which `backend::quantization` describes.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{dims, empty_activations, linear_cube, pairwise_grid};
use super::matrix::{Matrix, Pair, matrix, own_pair, pair_at, set_pair};
use crate::backend::quantization::{GROUP_SIZE, HADAMARD_NORM};

/// Computes `addend + x H` in `dtype`, where `H` rotates each whole group of a row.
pub fn rotate<R: CubeRuntime>(addend: Option<&CubeTensor<R>>, x: &CubeTensor<R>, dtype: DType) -> CubeTensor<R> {
    let output = empty_activations(x, dims(x), dtype);
    rotate_kernel::launch(
        &x.client,
        pairwise_grid(x),
        linear_cube(),
        matrix(x),
        // Without an addend, this binding is not read.
        matrix(addend.unwrap_or(x)),
        matrix(&output),
        u32::from(addend.is_some()),
    );
    output
}

#[cube(launch)]
fn rotate_kernel(x: &Matrix, addend: &Matrix, output: &mut Matrix, has_addend: u32) {
    let own = own_pair(x.num_columns);
    if own.row >= x.num_rows {
        terminate!();
    }
    let unrotated = pair_at(x, own.row, own.column);
    let mut first = unrotated.first;
    let mut second = unrotated.second;
    let group_start = own.column / GROUP_SIZE * GROUP_SIZE;
    if group_start + GROUP_SIZE <= x.num_columns {
        first = 0.0f32;
        second = 0.0f32;
        for offset in range_stepped(0, GROUP_SIZE, 2usize) {
            // The element `(i, j)` of the Hadamard matrix is negative where `i & j` has an odd number of bits.
            let is_negative = u32::count_ones((own.column & offset) as u32) % 2 == 1;
            let factor = select(is_negative, -1.0f32, 1.0f32) * f32::new(HADAMARD_NORM);
            let inputs = pair_at(x, own.row, group_start + offset);
            first += factor * (inputs.first + inputs.second);
            second += factor * (inputs.first - inputs.second);
        }
    }
    if has_addend != 0 {
        let added = pair_at(addend, own.row, own.column);
        first += added.first;
        second += added.second;
    }
    set_pair(output, own.row, own.column, Pair { first, second });
}
