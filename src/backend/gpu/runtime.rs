//! CubeCL's settings, and what it knows of a device.

use std::path::PathBuf;
use std::sync::Arc;

use burn_cubecl::cubecl::config::cache::CacheConfig;
use burn_cubecl::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use burn_cubecl::{CubeRuntime, cubecl::MemoryUsage};

use super::matmul::tensor_cores;
use crate::backend::device_info::capacity_from_env;
use crate::backend::{DeviceMemory, DeviceProfile, GpuProfile};
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic;

/// Chooses CubeCL's settings, unless the program has already set them or used a device.
///
/// Compiled kernels and the autotuner's results are kept in `cache_dir`, unless a `cubecl.toml` sets
/// `compilation.cache`.
pub fn configure(cache_dir: Option<PathBuf>) -> Result<()> {
    let mut settings = CubeClRuntimeConfig::storage().lock();
    if settings.is_some() {
        return Ok(());
    }
    let Some(mut config) = catch_panic(|| CubeClRuntimeConfig::from_current_dir().override_from_env()) else {
        let help = "correct or remove it; it lies in the working directory or in one above it";
        return Err(Error::input("cubecl.toml", "CubeCL cannot read its settings", help));
    };
    // By default each thread gets a stream with a memory pool of its own, and Temper's work moves between threads.
    config.streaming.max_streams = 1;
    if let Some(cache_dir) = cache_dir
        && config.compilation.cache.is_none()
    {
        config.compilation.cache = Some(CacheConfig::File(cache_dir.clone()));
        config.autotune.cache = CacheConfig::File(cache_dir);
    }
    *settings = Some(Arc::new(config));
    Ok(())
}

/// Returns a device's profile. Its memory is what `TEMPER_DEVICE_MEMORY_GB` leaves, or else what `measure` finds.
pub fn device_profile<R: CubeRuntime>(device: &R::Device, measure: impl FnOnce() -> DeviceMemory) -> DeviceProfile {
    let gpu = Some(gpu_profile::<R>(device));
    let memory = match capacity_from_env() {
        Ok(Some(capacity)) => DeviceMemory::Free { bytes: capacity - bytes_in_use::<R>(device) },
        // Opening the device has refused a value that is no amount.
        Ok(None) | Err(_) => measure(),
    };
    DeviceProfile { memory, gpu }
}

pub fn gpu_profile<R: CubeRuntime>(device: &R::Device) -> GpuProfile {
    let client = R::client(device);
    let max_page_bytes = client.properties().memory.max_page_size as f64;
    GpuProfile { max_page_bytes, has_tensor_cores: tensor_cores::are_available(&client) }
}

/// Returns the bytes of this process's live tensors on a device.
pub fn bytes_in_use<R: CubeRuntime>(device: &R::Device) -> f64 {
    match R::client(device).memory_usage() {
        Ok(MemoryUsage { bytes_in_use, bytes_padding, .. }) => (bytes_in_use + bytes_padding) as f64,
        // The device has failed, which the next read from it reports.
        Err(_) => 0.0,
    }
}
