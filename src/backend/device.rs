//! The backend that this build's Cargo features select, and the choice of its device.

use std::sync::OnceLock;

use burn::tensor::Tensor;

use super::cpu::Isa;
pub use super::cpu::with_portable_isa;
use super::device_info::{DetectedDevice, DeviceInfo, capacity_from_env, no_device_error};
use crate::distributed::local_group;
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic_with_threads;

/// Burn's Flex backend with Temper's SIMD kernels. Every build has it.
pub type Cpu = burn_flex::Flex;

#[cfg(feature = "cuda")]
pub use super::gpu::Cuda;
#[cfg(feature = "wgpu")]
pub use super::gpu::Wgpu;
#[cfg(any(test, feature = "ndarray"))]
pub type NdArray = burn_ndarray::NdArray;

// The backend on which the command line and the easy layer of the library run.
cfg_select! {
    feature = "cuda" => { pub type DefaultBackend = Cuda; }
    feature = "wgpu" => { pub type DefaultBackend = Wgpu; }
    feature = "ndarray" => { pub type DefaultBackend = NdArray; }
    _ => { pub type DefaultBackend = Cpu; }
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

/// The index that [`choose_device`] was given.
static CHOSEN_INDEX: OnceLock<usize> = OnceLock::new();

/// Makes [`open_device`] use the device with this index in [`DeviceInfo::detect_devices`]. Only the first call has an
/// effect.
pub fn choose_device(index: usize) {
    CHOSEN_INDEX.get_or_init(|| index);
}

/// Returns the chosen device, once a small computation has shown that it works.
///
/// If none was chosen, the ranks of a machine take the devices of the best kind in turn.
pub fn open_device<B: DeviceInfo>() -> Result<B::Device> {
    // The code that reads these two variables cannot report a wrong value, so one is refused here.
    Isa::from_env()?;
    capacity_from_env()?;

    let devices = B::detect_devices()?;
    let num_best = devices.iter().take_while(|detected| detected.kind == devices[0].kind).count();
    let index = CHOSEN_INDEX.get().copied().unwrap_or(local_group().rank % num_best);
    let Some(DetectedDevice { kind, device }) = devices.get(index) else {
        let choices: Vec<String> =
            devices.iter().enumerate().map(|(index, detected)| format!("{index} ({})", detected.kind)).collect();
        let help = format!("use {}", choices.join(" or "));
        return Err(Error::input("--device", format!("there is no device {index}"), help));
    };

    // Burn's GPU backends report a failure by panicking, some on a thread of their own.
    let probe = || (Tensor::<B, 2>::from_floats([[1.0]], device) + 1.0).into_data();
    if let Err(message) = catch_panic_with_threads(probe) {
        let cause = format!("device {index} ({kind}) failed its first computation: {message}");
        return Err(no_device_error::<B>(
            cause,
            "update the GPU's driver, which for cuda must be as new as the toolkit",
        ));
    }
    Ok(device.clone())
}
