//! The choice of instruction set, made at run time.

use std::sync::OnceLock;

use super::simd;
use crate::util::error::{Error, Result, did_you_mean};

const VARIABLE: &str = "TEMPER_ISA";

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(simd::Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable(simd::Portable),
}

impl Isa {
    /// The fastest first.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512Bf16::detect().map(Self::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Self::Neon),
            Some(Self::Portable(simd::Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }

    /// The set that `TEMPER_ISA` forces, or else the fastest.
    pub fn requested() -> Result<Self> {
        let available = Self::available();
        let Some(name) = std::env::var(VARIABLE).ok().filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        available.iter().copied().find(|isa| isa.name().eq_ignore_ascii_case(&name)).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
            Error::input(
                VARIABLE,
                format!("this processor has no instruction set `{name}`"),
                did_you_mean(&name, &names),
            )
        })
    }

    /// The set that this process uses. A bad request has been refused by the time a model is loaded.
    pub fn chosen() -> Self {
        static CHOSEN: OnceLock<Isa> = OnceLock::new();
        *CHOSEN.get_or_init(|| Self::requested().unwrap_or(Self::Portable(simd::Portable)))
    }
}

/// Compiles `$body` once for each instruction set, with `$simd` bound to its proof, and runs the one for `$isa`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => $body,
            Isa::Portable($simd) => $body,
        }
    };
}
pub(super) use with_simd;
