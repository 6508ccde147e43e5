//! The devices of CUDA, and what is missing if there are none.

use std::path::PathBuf;

use burn::tensor::backend::Backend;
use burn_cubecl::CubeBackend;
use burn_cubecl::cubecl::Runtime;
use burn_cubecl::cubecl::cuda::{CudaRuntime, install};
use burn_cuda::CudaDevice;
use cudarc::driver::{CudaContext, DriverError, result};

use super::metered::Metered;
use super::runtime::{configure, device_profile};
use crate::backend::device_info::{DetectedDevice, no_device_error};
use crate::backend::{DeviceCounters, DeviceInfo, DeviceMemory, DeviceProfile};
use crate::distributed::local_group;
use crate::util::error::Result;
use crate::util::files::temper_cache_dir;
use crate::util::panics::catch_panic;

pub type Cuda = CubeBackend<Metered<CudaRuntime>, f32, i32, u8>;

impl DeviceInfo for Cuda {
    fn describe() -> String {
        "cuda".to_owned()
    }

    fn detect_devices() -> Result<Vec<DetectedDevice<Self>>> {
        // cudarc panics if it cannot load a library.
        let names = match catch_panic(card_names) {
            None => return Err(no_device_error::<Self>("libcuda cannot be loaded", "install NVIDIA's driver")),
            Some(Err(DriverError(status))) => {
                let help = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES";
                return Err(no_device_error::<Self>(format!("the driver reports {status:?}"), help));
            }
            Some(Ok(names)) => names,
        };
        if names.is_empty() {
            return Err(no_device_error::<Self>("the driver lists no card", "check `nvidia-smi`"));
        }
        check_toolkit()?;
        configure(kernel_cache_dir(&names))?;
        let detected = |index| DetectedDevice { kind: "NVIDIA GPU", device: CudaDevice::new(index) };
        Ok((0..names.len()).map(detected).collect())
    }

    fn profile(device: &CudaDevice) -> DeviceProfile {
        device_profile::<Metered<CudaRuntime>>(device, || free_memory(device))
    }

    fn counters(device: &CudaDevice) -> Option<DeviceCounters> {
        Some(Metered::<CudaRuntime>::counters(device))
    }

    fn track_peak_memory(device: &CudaDevice, is_on: bool) {
        Metered::<CudaRuntime>::track_peak_memory(device, is_on);
    }
}

/// Returns the card's free memory. CubeCL keeps its empty pages until it is told to return them, and the driver counts
/// those as used, so they are returned first if they matter.
fn free_memory(device: &CudaDevice) -> DeviceMemory {
    const NEGLIGIBLE_SHARE: f64 = 0.1;
    // CubeCL reports a failed launch only once. Going on would compute with what that kernel has not written.
    let usage = Metered::<CudaRuntime>::client(device).memory_usage().expect("the device has failed");
    let idle_bytes = (usage.bytes_reserved - usage.bytes_in_use) as f64;
    if free_bytes_for_each_rank(device).is_ok_and(|free_bytes| idle_bytes > NEGLIGIBLE_SHARE * free_bytes) {
        Cuda::memory_cleanup(device);
        Cuda::sync(device).expect("the device has failed");
    }
    match free_bytes_for_each_rank(device) {
        Ok(bytes) => DeviceMemory::Free { bytes },
        Err(_) => DeviceMemory::Unknown,
    }
}

/// Returns a card's free memory, divided among the ranks that share it. CubeCL must have opened the card, since its
/// context would otherwise be made and destroyed here.
fn free_bytes_for_each_rank(device: &CudaDevice) -> std::result::Result<f64, DriverError> {
    let (free_bytes, _total_bytes) = CudaContext::new(device.index)?.mem_get_info()?;
    let ranks_per_card = local_group().size.div_ceil(CudaContext::device_count()? as usize);
    Ok(free_bytes as f64 / ranks_per_card as f64)
}

/// Returns the name of each card. Unlike Burn's count of the devices, it opens none of them.
fn card_names() -> std::result::Result<Vec<String>, DriverError> {
    let mut names = Vec::new();
    for index in 0..CudaContext::device_count()? {
        names.push(result::device::get_name(result::device::get(index)?)?);
    }
    Ok(names)
}

/// Checks for NVRTC and the headers, with which the kernels are compiled when they first run.
fn check_toolkit() -> Result<()> {
    if catch_panic(|| cudarc::nvrtc::compile_ptx("")).is_none() {
        let help = "install the CUDA toolkit, and add its `lib` folder to LD_LIBRARY_PATH";
        return Err(no_device_error::<Cuda>("libnvrtc cannot be loaded", help));
    }
    if !install::cuda_path().is_some_and(|toolkit| toolkit.join("include/cuda_runtime.h").is_file()) {
        let help = "set CUDA_PATH to the folder of the CUDA toolkit that holds `include`";
        return Err(no_device_error::<Cuda>("the header cuda_runtime.h is missing", help));
    }
    Ok(())
}

/// Returns the folder for compiled kernels, or `None` if it cannot be written, which CubeCL would answer with a panic.
///
/// CubeCL knows a cached kernel by its name alone, so each build and each set of cards gets a folder of its own.
fn kernel_cache_dir(card_names: &[String]) -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?.metadata().ok()?;
    let identity = format!("{} {:?} {card_names:?}", program.len(), program.modified().ok()?);
    let folder = temper_cache_dir().join("kernels").join(&blake3::hash(identity.as_bytes()).to_hex()[..16]);
    std::fs::create_dir_all(&folder).ok()?;
    tempfile::tempfile_in(&folder).ok()?;
    Some(folder)
}
