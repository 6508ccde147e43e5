//! What a backend tells of its devices.

use std::fmt::Display;

use burn::tensor::backend::Backend;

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

    /// Returns how much more the device's tensors may take at this moment.
    fn memory(_device: &Self::Device) -> DeviceMemory {
        DeviceMemory::Host
    }
}

pub struct DetectedDevice<B: Backend> {
    /// What it is, such as `discrete GPU`.
    pub kind: &'static str,
    pub device: B::Device,
}

/// The memory in which a device keeps its tensors.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), allow(dead_code))]
pub enum DeviceMemory {
    /// It shares the host's.
    Host,
    /// It has its own, of which this much is free.
    Free { bytes: f64 },
    /// It has its own, of a size that cannot be asked for.
    Unknown,
}

/// Returns the bytes that [`DEVICE_MEMORY_ENV`] gives, if it is set.
pub fn capacity_from_env() -> Result<Option<f64>> {
    bytes_from_env(DEVICE_MEMORY_ENV)
}

pub fn no_device_error<B: DeviceInfo>(cause: impl Display, help: &str) -> Error {
    let help = format!("{help}; or build without `--features` to run on the CPU");
    Error::failure(format!("the {} backend", B::describe()), format!("no working device was found: {cause}"), help)
}
