//! The backends that this build has, for code that is generic over them. The crate's features add to the list.

pub(crate) mod sealed {
    pub trait Sealed: 'static {
        #[doc(hidden)]
        type Kernels: crate::backend::Kernels;
    }
}

/// Where the arithmetic runs. It cannot be implemented outside Temper.
pub trait Backend: sealed::Sealed {
    /// In a few words, such as `cpu (avx2)`.
    fn name() -> String {
        <Self::Kernels as crate::backend::Hardware>::describe()
    }
}

macro_rules! backend {
    ($(#[$attribute:meta])* $name:ident = $kernels:ty) => {
        $(#[$attribute])*
        #[derive(Debug)]
        pub enum $name {}

        impl sealed::Sealed for $name {
            type Kernels = $kernels;
        }

        impl Backend for $name {}
    };
}

backend! {
    /// The first that is built of cuda, wgpu and ndarray, or else [`Cpu`].
    Preferred = crate::backend::Selected
}

backend! {
    /// The processor, with Temper's own kernels.
    Cpu = crate::backend::Cpu
}

#[cfg(feature = "ndarray")]
backend! {
    /// The processor, slowly and plainly.
    NdArray = crate::backend::select::NdArray
}

#[cfg(feature = "wgpu")]
backend! {
    /// Any GPU with Vulkan, Metal or DirectX 12.
    Wgpu = crate::backend::select::Wgpu
}

#[cfg(feature = "cuda")]
backend! {
    /// An NVIDIA GPU.
    Cuda = crate::backend::select::Cuda
}
