//! The half-split rotary position embedding.

use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, cubecl};
use cubecl::prelude::*;

use super::launch::{at, dims, elementwise_grid, empty, flat, linear_cube, strided};

/// The cosines and sines of a batch's rows. Each is `[num_tokens, rotary_dim / 2]`.
pub struct Rotation<R: CubeRuntime> {
    pub cos: CubeTensor<R>,
    pub sin: CubeTensor<R>,
}

pub fn rope<R: CubeRuntime>(x: &CubeTensor<R>, head_dim: usize, rotation: &Rotation<R>) -> CubeTensor<R> {
    let output = empty(x, dims(x));
    rope_kernel::launch(
        &x.client,
        elementwise_grid(x),
        linear_cube(),
        strided(x),
        strided(&rotation.cos),
        strided(&rotation.sin),
        flat(&output),
        head_dim,
    );
    output
}

/// Returns `x[row, column]` after the rotation.
#[cube]
pub fn rotated(
    x: &Tensor<f32>,
    cos: &Tensor<f32>,
    sin: &Tensor<f32>,
    row: usize,
    column: usize,
    head_dim: usize,
) -> f32 {
    let half = cos.shape(1);
    let component = column % head_dim;
    let mut value = at(x, row, column);
    if component < half {
        value = value * at(cos, row, component) - at(x, row, column + half) * at(sin, row, component);
    } else if component < 2 * half {
        let pair = component - half;
        value = value * at(cos, row, pair) + at(x, row, column - half) * at(sin, row, pair);
    }
    value
}

#[cube(launch)]
pub fn rope_kernel(x: &Tensor<f32>, cos: &Tensor<f32>, sin: &Tensor<f32>, output: &mut Array<f32>, head_dim: usize) {
    let index = ABSOLUTE_POS;
    if index < output.len() {
        let width = x.shape(1);
        output[index] = rotated(x, cos, sin, index / width, index % width, head_dim);
    }
}
