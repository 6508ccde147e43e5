//! The backend of this build, and its device.

use std::sync::OnceLock;

use burn_tensor::Device;

use super::cpu::Isa;
use crate::distributed::neighbours;
use crate::error::{Error, Result, contained_everywhere};

/// The tuned CPU path, which every build has.
pub type Cpu = burn_flex::Flex;

cfg_select! {
    feature = "cuda" => {
        pub type Selected = burn_cuda::Cuda;
        const PORTABLE: Option<&str> = Some("cuda");

        fn find() -> Vec<(String, Device<Selected>)> {
            let count = <Selected as burn_tensor::backend::Backend>::device_count(0);
            (0..count).map(|index| (format!("CUDA device {index}"), burn_cuda::CudaDevice::new(index))).collect()
        }
    }
    feature = "wgpu" => {
        pub type Selected = burn_wgpu::Wgpu;
        const PORTABLE: Option<&str> = Some("wgpu");

        fn find() -> Vec<(String, Device<Selected>)> {
            use burn_wgpu::WgpuDevice::{self, Cpu, DiscreteGpu, IntegratedGpu, VirtualGpu};
            let kinds: [(&str, fn(usize) -> WgpuDevice); 4] =
                [("discrete GPU", DiscreteGpu), ("integrated GPU", IntegratedGpu), ("virtual GPU", VirtualGpu), ("software renderer", |_| Cpu)];
            let count = <Selected as burn_tensor::backend::Backend>::device_count;
            let of_kind = |(kind, (name, device)): (u16, (&'static str, fn(usize) -> WgpuDevice))| {
                (0..count(kind)).map(move |index| (name.to_owned(), device(index)))
            };
            (0..).zip(kinds).flat_map(of_kind).collect()
        }
    }
    feature = "ndarray" => {
        pub type Selected = burn_ndarray::NdArray;
        const PORTABLE: Option<&str> = Some("ndarray");
    }
    _ => {
        pub type Selected = Cpu;
        const PORTABLE: Option<&str> = None;
    }
}

#[cfg(not(any(feature = "cuda", feature = "wgpu")))]
fn find() -> Vec<(String, Device<Selected>)> {
    vec![("processor".to_owned(), Default::default())]
}

static CHOSEN: OnceLock<usize> = OnceLock::new();

/// The backend in a few words, such as `cpu (avx2)`.
pub fn describe() -> String {
    let fusion = if cfg!(all(feature = "fusion", any(feature = "cuda", feature = "wgpu"))) { " (fusion)" } else { "" };
    PORTABLE.map_or_else(|| format!("cpu ({})", Isa::chosen().name()), |name| format!("{name}{fusion}"))
}

fn no_device() -> Error {
    let remedy = "install the GPU's driver, and for cuda the toolkit; or build without `--features` to run on the CPU";
    Error::failure(format!("the {} backend", describe()), "no working device was found", remedy)
}

/// The best first, each with what it is.
pub fn devices() -> Result<Vec<(String, Device<Selected>)>> {
    // Burn's GPU backends report a missing driver by panicking at first use, on a thread of their own.
    contained_everywhere(find).filter(|found| !found.is_empty()).ok_or_else(no_device)
}

/// Has [`open_device`] take this one of the [`devices`].
pub fn choose_device(index: usize) {
    CHOSEN.get_or_init(|| index);
}

/// The chosen device, once it has shown that it works. Unless one was chosen, the ranks of a machine take the best kind in turn.
pub fn open_device() -> Result<Device<Selected>> {
    Isa::requested()?;
    let all = devices()?;
    let kind = |name: &str| name.trim_end_matches(char::is_numeric).to_owned();
    let best = all.iter().take_while(|(name, _)| kind(name) == kind(&all[0].0)).count();
    let index = CHOSEN.get().copied().unwrap_or(neighbours().rank % best);
    let (_, device) = all.get(index).ok_or_else(|| {
        let names = Vec::from_iter(all.iter().enumerate().map(|(index, (name, _))| format!("{index} ({name})")));
        Error::input("--device", format!("there is no device {index}"), format!("use {}", names.join(" or ")))
    })?;
    contained_everywhere(|| super::to_host(super::from_host::<Selected>(vec![1.0], 1, device) + 1.0))
        .ok_or_else(no_device)?;
    Ok(Clone::clone(device))
}
