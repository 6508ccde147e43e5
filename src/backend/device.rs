//! The backend of this build, and its device.

use std::sync::OnceLock;

use burn::tensor::backend::Backend;

use super::cpu::Isa;
use crate::distributed::local_group;
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic_with_threads;

/// The tuned CPU path, which every build has.
pub type Cpu = burn_flex::Flex;

#[cfg(feature = "cuda")]
pub type Cuda = burn_cuda::Cuda;
#[cfg(feature = "wgpu")]
pub type Wgpu = burn_wgpu::Wgpu;
#[cfg(any(test, feature = "ndarray"))]
pub type NdArray = burn_ndarray::NdArray;

cfg_select! {
    feature = "cuda" => { pub type DefaultBackend = Cuda; }
    feature = "wgpu" => { pub type DefaultBackend = Wgpu; }
    feature = "ndarray" => { pub type DefaultBackend = NdArray; }
    _ => { pub type DefaultBackend = Cpu; }
}

/// What a backend runs on.
pub trait DeviceInfo: Backend {
    /// In a few words, such as `cpu (avx2)`.
    fn describe() -> String;

    /// The best first, each with what it is. It may panic without a driver.
    fn find() -> Vec<(String, Self::Device)> {
        vec![("processor".to_owned(), Default::default())]
    }
}

impl DeviceInfo for Cpu {
    fn describe() -> String {
        format!("cpu ({})", Isa::chosen().name())
    }
}

#[cfg(any(test, feature = "ndarray"))]
impl DeviceInfo for NdArray {
    fn describe() -> String {
        "ndarray".to_owned()
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
const FUSION: &str = if cfg!(feature = "fusion") { " (fusion)" } else { "" };

#[cfg(feature = "cuda")]
impl DeviceInfo for Cuda {
    fn describe() -> String {
        format!("cuda{FUSION}")
    }

    fn find() -> Vec<(String, Self::Device)> {
        (0..Self::device_count(0)).map(|index| ("NVIDIA GPU".to_owned(), burn_cuda::CudaDevice::new(index))).collect()
    }
}

#[cfg(feature = "wgpu")]
impl DeviceInfo for Wgpu {
    fn describe() -> String {
        format!("wgpu{FUSION}")
    }

    fn find() -> Vec<(String, Self::Device)> {
        use burn::tensor::backend::{Device, DeviceId};
        let kinds = (0..).zip(["discrete GPU", "integrated GPU", "virtual GPU", "software renderer"]);
        let of_kind = |(kind, name): (u16, &'static str)| {
            (0..Self::device_count(kind) as u16)
                .map(move |index| (name.to_owned(), Device::from_id(DeviceId::new(kind, index))))
        };
        kinds.flat_map(of_kind).collect()
    }
}

static CHOSEN: OnceLock<usize> = OnceLock::new();

fn no_device<B: DeviceInfo>() -> Error {
    let remedy = "install the GPU's driver, and for cuda the toolkit; or build without `--features` to run on the CPU";
    Error::failure(format!("the {} backend", B::describe()), "no working device was found", remedy)
}

/// The best first, each with what it is.
pub fn list_devices<B: DeviceInfo>() -> Result<Vec<(String, B::Device)>> {
    // Burn's GPU backends report a missing driver by panicking at first use, on a thread of their own.
    catch_panic_with_threads(B::find).filter(|found| !found.is_empty()).ok_or_else(no_device::<B>)
}

/// Has [`open_device`] take this one of the [`devices`].
pub fn choose_device(index: usize) {
    CHOSEN.get_or_init(|| index);
}

/// The chosen device, once it has shown that it works. Unless one was chosen, the ranks of a machine take the best kind in turn.
pub fn open_device<B: DeviceInfo>() -> Result<B::Device> {
    Isa::requested()?;
    let all = list_devices::<B>()?;
    let best = all.iter().take_while(|(name, _)| *name == all[0].0).count();
    let index = CHOSEN.get().copied().unwrap_or(local_group().rank % best);
    let (_, device) = all.get(index).ok_or_else(|| {
        let names = Vec::from_iter(all.iter().enumerate().map(|(index, (name, _))| format!("{index} ({name})")));
        Error::input("--device", format!("there is no device {index}"), format!("use {}", names.join(" or ")))
    })?;
    catch_panic_with_threads(|| super::to_host(super::from_host::<B>(vec![1.0], 1, device) + 1.0))
        .ok_or_else(no_device::<B>)?;
    Ok(device.clone())
}
