//! What a backend tells of its devices.

use std::fmt::Display;

use burn::tensor::backend::Backend;

use super::DeviceProfile;
use crate::util::available::bytes_from_env;
use crate::util::error::{Error, Result};

/// The environment variable that gives the gigabytes of a GPU's memory that Temper may use.
pub const DEVICE_MEMORY_ENV: &str = "TEMPER_DEVICE_MEMORY_GB";

/// What a backend is called, and which devices it can run on.
pub trait DeviceInfo: Backend {
    /// Returns the backend's name in a few words, such as `cpu (avx2)`.
    fn describe() -> String;

    /// Returns the devices, the best first. It is an error, which names what is missing, if there is none.
    fn detect_devices() -> Result<Vec<DetectedDevice<Self>>> {
        Ok(vec![DetectedDevice { kind: "processor", device: Default::default() }])
    }

    /// Returns what the device can hold at this moment. Under CUDA this may wait for the device.
    fn profile(_device: &Self::Device) -> DeviceProfile {
        DeviceProfile::CPU
    }

    /// Returns whether the device is a GPU that is emulated on the processor, such as Mesa's software Vulkan.
    fn is_software_renderer(_device: &Self::Device) -> bool {
        false
    }

    /// Returns what a GPU has been asked to do so far, or `None` for a processor.
    fn counters(_device: &Self::Device) -> Option<DeviceCounters> {
        None
    }

    /// Starts or stops following a GPU's peak memory, which slows each allocation. Starting resets the peak.
    fn track_peak_memory(_device: &Self::Device, _is_on: bool) {}
}

pub struct DetectedDevice<B: Backend> {
    /// What it is, such as `discrete GPU`.
    pub kind: &'static str,
    pub device: B::Device,
}

/// The work of a GPU since it was opened, whether Temper or Burn asked for it.
#[derive(Debug, Clone, Copy, Default)]
pub struct DeviceCounters {
    /// The kernels that were launched.
    pub launches: u64,
    /// The copies from the device to the host, each of which waits for all work before it.
    pub readbacks: u64,
    /// The most bytes that tensors took at once, like PyTorch's `max_memory_allocated`. See
    /// [`DeviceInfo::track_peak_memory`].
    pub peak_allocated_bytes: u64,
    /// The most bytes that the allocator held at once, like PyTorch's `max_memory_reserved`.
    pub peak_reserved_bytes: u64,
}

/// Returns the bytes that [`DEVICE_MEMORY_ENV`] gives, if it is set.
pub fn capacity_from_env() -> Result<Option<f64>> {
    bytes_from_env(DEVICE_MEMORY_ENV)
}

pub fn no_device_error<B: DeviceInfo>(cause: impl Display, help: &str) -> Error {
    let help = format!("{help}; or build without `--features` to run on the CPU");
    Error::failure(format!("the {} backend", B::describe()), format!("no working device was found: {cause}"), help)
}
