//! CubeCL's settings, and the memory that it has allocated.

use std::path::PathBuf;
use std::sync::Arc;

use burn_cubecl::cubecl::config::cache::CacheConfig;
use burn_cubecl::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use burn_cubecl::{CubeRuntime, cubecl::MemoryUsage};

/// Chooses CubeCL's settings, unless the program has already set them or used a device.
///
/// Compiled kernels and the autotuner's results are kept in `cache_dir`, unless a `cubecl.toml` sets
/// `compilation.cache`.
pub fn configure(cache_dir: Option<PathBuf>) {
    let mut settings = CubeClRuntimeConfig::storage().lock();
    if settings.is_some() {
        return;
    }
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    // By default each thread gets a stream with a memory pool of its own, and Temper's work moves between threads.
    config.streaming.max_streams = 1;
    if let Some(cache_dir) = cache_dir
        && config.compilation.cache.is_none()
    {
        config.compilation.cache = Some(CacheConfig::File(cache_dir.clone()));
        config.autotune.cache = CacheConfig::File(cache_dir);
    }
    *settings = Some(Arc::new(config));
}

/// Returns the bytes of this process's live tensors on a device.
pub fn bytes_in_use<R: CubeRuntime>(device: &R::Device) -> f64 {
    match R::client(device).memory_usage() {
        Ok(MemoryUsage { bytes_in_use, bytes_padding, .. }) => (bytes_in_use + bytes_padding) as f64,
        // The device has failed, which the next read from it reports.
        Err(_) => 0.0,
    }
}
