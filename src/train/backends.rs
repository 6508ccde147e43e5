//! The backends that this build has, for code that is generic over them. The crate's features add to the list.

use std::path::Path;

use super::{Extensions, Start, Summary};
use crate::backend::{DeviceInfo, TransformerOps, on_thread_pool, open_device};
use crate::config::Config;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

mod sealed {
    pub trait Sealed {}
}

/// Where the arithmetic runs: a Burn backend that has Temper's kernels. It cannot be implemented outside Temper.
///
/// This trait chooses the backend of a [`Model`](crate::Model) or a [`Trainer`](crate::Trainer). Tensor code of your
/// own, such as an [`Objective`](crate::Objective), is generic over Burn's own traits and never needs it.
pub trait Backend: sealed::Sealed + 'static {
    /// The Burn backend, as in `Tensor<B::Burn, 2>`.
    type Burn: TransformerOps;

    /// Describes it in a few words, such as `cpu (avx2)`.
    fn name() -> String {
        Self::Burn::describe()
    }

    /// Runs a trainer. Each backend has this function of its own, so that the trainer is compiled with Temper, and not
    /// again with every program that calls it.
    #[doc(hidden)]
    fn train(
        config: &Config,
        extensions: Extensions<Self::Burn>,
        out: &Path,
        start: Start,
        monitor: &dyn Monitor,
    ) -> Result<Summary>;
}

macro_rules! backend {
    ($(#[$attribute:meta])* $name:ident = $burn:ty) => {
        $(#[$attribute])*
        #[derive(Debug)]
        pub enum $name {}

        impl sealed::Sealed for $name {}

        impl Backend for $name {
            type Burn = $burn;

            #[inline(never)]
            fn train(
                config: &Config,
                extensions: Extensions<$burn>,
                out: &Path,
                start: Start,
                monitor: &dyn Monitor,
            ) -> Result<Summary> {
                let device = open_device::<$burn>()?;
                on_thread_pool(|| super::train(config, extensions, out, start, device, monitor))
            }
        }
    };
}

backend! {
    /// The first that is built of cuda, wgpu and ndarray, or else [`Cpu`].
    Preferred = crate::backend::DefaultBackend
}

backend! {
    /// The processor, with Temper's own SIMD kernels.
    Cpu = crate::backend::Cpu
}

#[cfg(feature = "ndarray")]
backend! {
    /// The processor, through `burn-ndarray`. It is slow, and serves as an independent reference.
    NdArray = crate::backend::device::NdArray
}

#[cfg(feature = "wgpu")]
backend! {
    /// Any GPU with Vulkan, Metal or DirectX 12.
    Wgpu = crate::backend::device::Wgpu
}

#[cfg(feature = "cuda")]
backend! {
    /// An NVIDIA GPU.
    Cuda = crate::backend::device::Cuda
}
