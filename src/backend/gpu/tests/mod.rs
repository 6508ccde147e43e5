//! Each GPU kernel against its plain Burn body on ndarray, in sizes that are not multiples of any tile.
//!
//! Without a device these tests fail. Mesa's software Vulkan will do for wgpu.

mod attention;
#[cfg(all(feature = "cuda", feature = "wgpu"))]
mod nvrtc;
mod products;
mod rowwise;
mod sampling;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use burn_ndarray::NdArray;

use crate::backend::tests::{assert_close, noise};
use crate::backend::{DefaultBackend as Gpu, TransformerOps, from_host, to_host};

/// Returns a `[rows, columns]` matrix of noise. It is a transposed view, so a kernel that ignores strides fails.
fn strided_noise<B: Backend>(rows: usize, columns: usize, name: &str) -> Tensor<B, 2> {
    from_host::<B>(noise(rows * columns, name), rows, &Default::default()).transpose()
}

/// Asserts that the GPU's tensors are those of ndarray, to within f32 rounding.
#[track_caller]
fn assert_agree(found: Vec<Tensor<Gpu, 2>>, expected: Vec<Tensor<NdArray, 2>>, what: &str) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.into_iter().zip(expected).enumerate() {
        assert_eq!(found.dims(), expected.dims(), "{what}, result {index}");
        assert_close(&to_host(found), &to_host(expected), 1e-5, &format!("{what}, result {index}"));
    }
}
