//! The half-split rotary position embedding.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{dims, empty_activations, linear_cube, pairwise_grid};
use super::matrix::{Matrix, Pair, at, matrix, own_pair, set_pair};

/// The cosines and sines of a batch's rows. Each is `[num_tokens, rotary_dim / 2]`.
pub struct Rotation<R: CubeRuntime> {
    pub cos: CubeTensor<R>,
    pub sin: CubeTensor<R>,
}

pub fn rope<R: CubeRuntime>(x: &CubeTensor<R>, head_dim: usize, rotation: &Rotation<R>) -> CubeTensor<R> {
    let output = empty_activations(x, dims(x), x.dtype);
    rope_kernel::launch(
        &x.client,
        pairwise_grid(x),
        linear_cube(),
        matrix(x),
        matrix(&rotation.cos),
        matrix(&rotation.sin),
        matrix(&output),
        head_dim,
    );
    output
}

/// Returns `x[row, column]` after the rotation.
#[cube]
pub fn rotated(x: &Matrix, cos: &Matrix, sin: &Matrix, row: usize, column: usize, head_dim: usize) -> f32 {
    let half = cos.num_columns;
    let component = column % head_dim;
    let mut value = at(x, row, column);
    if component < half {
        value = value * at(cos, row, component) - at(x, row, column + half) * at(sin, row, component);
    } else if component < 2 * half {
        let angle = component - half;
        value = value * at(cos, row, angle) + at(x, row, column - half) * at(sin, row, angle);
    }
    value
}

#[cube(launch)]
fn rope_kernel(x: &Matrix, cos: &Matrix, sin: &Matrix, output: &mut Matrix, head_dim: usize) {
    let own = own_pair(x.num_columns);
    if own.row < x.num_rows {
        let first = rotated(x, cos, sin, own.row, own.column, head_dim);
        let second = rotated(x, cos, sin, own.row, min(own.column + 1, x.num_columns - 1), head_dim);
        set_pair(output, own.row, own.column, Pair { first, second });
    }
}
