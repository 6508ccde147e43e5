//! The backend that this build's Cargo features select, and the choice of its device.

use std::sync::OnceLock;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::cpu::Isa;
pub use super::cpu::with_portable_isa;
use crate::distributed::local_group;
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic_with_threads;

/// Burn's Flex backend with Temper's SIMD kernels. Every build has it.
pub type Cpu = burn_flex::Flex;

#[cfg(feature = "cuda")]
pub type Cuda = burn_cuda::Cuda;
#[cfg(feature = "wgpu")]
pub type Wgpu = burn_wgpu::Wgpu;
#[cfg(any(test, feature = "ndarray"))]
pub type NdArray = burn_ndarray::NdArray;

// The backend on which the command line and the easy layer of the library run.
cfg_select! {
    feature = "cuda" => { pub type DefaultBackend = Cuda; }
    feature = "wgpu" => { pub type DefaultBackend = Wgpu; }
    feature = "ndarray" => { pub type DefaultBackend = NdArray; }
    _ => { pub type DefaultBackend = Cpu; }
}

/// What a backend is called, and which devices it can run on.
pub trait DeviceInfo: Backend {
    /// Returns the backend's name in a few words, such as `cpu (avx2)`.
    fn describe() -> String;

    /// Returns the devices, the best first, each with its kind, such as `discrete GPU`. It may panic without a driver.
    fn detect_devices() -> Vec<(String, Self::Device)> {
        vec![("processor".to_owned(), Default::default())]
    }
}

impl DeviceInfo for Cpu {
    fn describe() -> String {
        format!("cpu ({})", Isa::current().name())
    }
}

#[cfg(any(test, feature = "ndarray"))]
impl DeviceInfo for NdArray {
    fn describe() -> String {
        "ndarray".to_owned()
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
const FUSION_SUFFIX: &str = if cfg!(feature = "fusion") { " (fusion)" } else { "" };

#[cfg(feature = "cuda")]
impl DeviceInfo for Cuda {
    fn describe() -> String {
        format!("cuda{FUSION_SUFFIX}")
    }

    fn detect_devices() -> Vec<(String, Self::Device)> {
        (0..Self::device_count(0)).map(|index| ("NVIDIA GPU".to_owned(), burn_cuda::CudaDevice::new(index))).collect()
    }
}

#[cfg(feature = "wgpu")]
impl DeviceInfo for Wgpu {
    fn describe() -> String {
        format!("wgpu{FUSION_SUFFIX}")
    }

    fn detect_devices() -> Vec<(String, Self::Device)> {
        use burn::tensor::backend::{Device, DeviceId};
        // The kinds are in the order of Burn's type ids.
        const KINDS: [&str; 4] = ["discrete GPU", "integrated GPU", "virtual GPU", "software renderer"];
        let mut devices: Vec<(String, Self::Device)> = Vec::new();
        for (type_id, kind) in (0u16..).zip(KINDS) {
            for index in 0..Self::device_count(type_id) as u16 {
                devices.push((kind.to_owned(), Device::from_id(DeviceId::new(type_id, index))));
            }
        }
        devices
    }
}

/// The index that [`choose_device`] was given.
static CHOSEN_INDEX: OnceLock<usize> = OnceLock::new();

/// Returns the backend's devices, the best first, each with its kind. It is an error if there is none.
pub fn list_devices<B: DeviceInfo>() -> Result<Vec<(String, B::Device)>> {
    // Burn's GPU backends report a missing driver by panicking at first use, on a thread of their own.
    match catch_panic_with_threads(B::detect_devices) {
        Some(devices) if !devices.is_empty() => Ok(devices),
        _ => Err(no_device_error::<B>()),
    }
}

/// Makes [`open_device`] use the device with this index in [`list_devices`]. Only the first call has an effect.
pub fn choose_device(index: usize) {
    CHOSEN_INDEX.get_or_init(|| index);
}

/// Returns the chosen device, once a small computation has shown that it works.
///
/// If none was chosen, the ranks of a machine take the devices of the best kind in turn.
pub fn open_device<B: DeviceInfo>() -> Result<B::Device> {
    // The kernels cannot report a wrong `TEMPER_ISA`, so it is refused here.
    Isa::from_env()?;
    let (kinds, devices): (Vec<String>, Vec<B::Device>) = list_devices::<B>()?.into_iter().unzip();
    let num_best = kinds.iter().take_while(|kind| **kind == kinds[0]).count();
    let index = CHOSEN_INDEX.get().copied().unwrap_or(local_group().rank % num_best);
    let Some(device) = devices.get(index) else {
        let choices: Vec<String> = kinds.iter().enumerate().map(|(index, kind)| format!("{index} ({kind})")).collect();
        let help = format!("use {}", choices.join(" or "));
        return Err(Error::input("--device", format!("there is no device {index}"), help));
    };
    let probe = || (Tensor::<B, 2>::from_floats([[1.0]], device) + 1.0).into_data();
    if catch_panic_with_threads(probe).is_none() {
        return Err(no_device_error::<B>());
    }
    Ok(device.clone())
}

fn no_device_error<B: DeviceInfo>() -> Error {
    let help = "install the GPU's driver, and for cuda the toolkit; or build without `--features` to run on the CPU";
    Error::failure(format!("the {} backend", B::describe()), "no working device was found", help)
}
