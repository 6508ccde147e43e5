//! A tensor whose shape and dtype are known, and whose values are read on demand.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;

use crate::backend::HostData;
use crate::util::error::Result;

/// A tensor's shape and dtype, with a function that loads its values.
///
/// The function may read a file, join Megatron shards or draw random numbers. Nothing is cached.
#[derive(Clone)]
pub struct LazyTensor {
    /// The file that error messages name.
    pub(super) file: PathBuf,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// Whether the loaded values are those of the transpose of a matrix of this shape.
    pub(super) is_transposed: bool,
    /// The byte at which the values begin, if they are in a safetensors file. A part of them can then be read alone.
    pub(super) file_offset: Option<u64>,
    loader: Arc<dyn Fn() -> Result<HostData> + Send + Sync>,
}

impl LazyTensor {
    pub(super) fn new(
        file: &Path,
        dtype: Dtype,
        shape: Vec<usize>,
        loader: impl Fn() -> Result<HostData> + Send + Sync + 'static,
    ) -> Self {
        Self { file: file.to_owned(), dtype, shape, is_transposed: false, file_offset: None, loader: Arc::new(loader) }
    }

    /// Creates an f32 tensor whose values `loader` computes. Error messages name `file`.
    pub fn from_fn(
        file: &Path,
        shape: Vec<usize>,
        loader: impl Fn() -> Result<HostData> + Send + Sync + 'static,
    ) -> Self {
        Self::new(file, Dtype::F32, shape, loader)
    }

    /// Returns whether the dtype is one that model weights may have: f32, f16 or bf16.
    pub(super) fn has_supported_dtype(&self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
    }

    /// Loads the values in their stored order. The caller must have checked [`Self::has_supported_dtype`].
    pub(super) fn load(&self) -> Result<HostData> {
        (self.loader)()
    }

    /// Swaps the axes of a matrix. The values are only moved when `Weights::read` reads them.
    pub(super) fn transpose(&mut self) {
        self.shape.reverse();
        self.is_transposed = !self.is_transposed;
    }
}

impl fmt::Debug for LazyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
