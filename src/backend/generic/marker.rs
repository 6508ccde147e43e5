//! Which backends use the generic kernels.

use crate::backend::DeviceInfo;

/// Marks a backend that uses the generic kernels.
pub trait GenericBackend: DeviceInfo {
    /// Whether the backend's tensors take up the host's memory.
    const IS_ON_HOST: bool = false;
}

#[cfg(any(test, feature = "ndarray"))]
impl GenericBackend for burn_ndarray::NdArray {
    const IS_ON_HOST: bool = true;
}
#[cfg(feature = "wgpu")]
impl GenericBackend for burn_wgpu::Wgpu {}
#[cfg(feature = "cuda")]
impl GenericBackend for burn_cuda::Cuda {}
