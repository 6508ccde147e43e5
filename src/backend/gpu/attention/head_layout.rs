//! How the attention kernels store a head: as [`Pair`](crate::backend::gpu::matrix::Pair)s of f32 or bf16. A head of
//! an odd size ends in a 0.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;

use crate::backend::HeadConfig;
use crate::backend::gpu::launch::empty_of;

/// What the attention kernels are compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HeadLayout {
    pub heads: HeadConfig,
    pub dtype: DType,
}

impl HeadLayout {
    pub fn pairs_per_head(&self) -> usize {
        self.heads.head_dim.div_ceil(2)
    }

    /// Allocates `[num_tokens * num_heads, head_dim]`, with each head padded to whole pairs.
    pub fn empty_heads<R: CubeRuntime>(&self, like: &CubeTensor<R>, num_tokens: usize) -> CubeTensor<R> {
        empty_of(like, [num_tokens * self.heads.num_heads, 2 * self.pairs_per_head()], self.dtype)
    }
}
