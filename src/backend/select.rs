//! The backend of this build.

use burn_tensor::Device;

use super::cpu::Isa;
use crate::error::{Error, Result, contained};

cfg_select! {
    feature = "cuda" => {
        pub type Selected = burn_cuda::Cuda;
        const PORTABLE: Option<&str> = Some("cuda");
    }
    feature = "wgpu" => {
        pub type Selected = burn_wgpu::Wgpu;
        const PORTABLE: Option<&str> = Some("wgpu");
    }
    feature = "ndarray" => {
        pub type Selected = burn_ndarray::NdArray;
        const PORTABLE: Option<&str> = Some("ndarray");
    }
    _ => {
        pub type Selected = burn_flex::Flex;
        const PORTABLE: Option<&str> = None;
    }
}

/// The backend in a few words, such as `cpu (avx2)`.
pub fn describe() -> String {
    PORTABLE.map_or_else(|| format!("cpu ({})", Isa::chosen().name()), str::to_owned)
}

/// The default device, once it has shown that it works.
pub fn open_device() -> Result<Device<Selected>> {
    Isa::requested()?;
    // Burn's GPU backends report a missing driver by panicking at first use.
    contained(|| {
        let device = Device::<Selected>::default();
        super::to_host(super::from_host::<Selected>(vec![1.0], 1, &device) + 1.0);
        device
    })
    .ok_or_else(|| {
        Error::failure(
            format!("the {} backend", describe()),
            "no working device was found",
            "install the GPU's driver, or build without `--features` to run on the CPU",
        )
    })
}
