//! Whether a product takes its right operand as it is stored, or transposed.

use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;

use crate::backend::gpu::launch::dims;

/// How a product uses its right operand `W`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Orientation {
    /// `x W`
    Plain,
    /// `x Wᵀ`
    Transposed,
}

impl Orientation {
    pub(super) fn output_shape<R: CubeRuntime>(self, x: &CubeTensor<R>, weight: &CubeTensor<R>) -> [usize; 2] {
        let [num_rows, _] = dims(x);
        let [weight_rows, weight_columns] = dims(weight);
        match self {
            Self::Plain => [num_rows, weight_columns],
            Self::Transposed => [num_rows, weight_rows],
        }
    }
}
