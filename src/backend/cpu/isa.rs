//! Run-time dispatch on the processor's instruction set (ISA).

use std::cell::Cell;
use std::sync::OnceLock;

use super::simd::{self, IntegerSimd};
use crate::util::error::{Error, Result, did_you_mean};

/// The environment variable that forces an instruction set.
const ISA_ENV: &str = "TEMPER_ISA";

thread_local! {
    /// Whether this thread belongs to the pool of [`with_portable_isa`].
    static IS_PORTABLE_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// An instruction set that this processor has. Each variant holds the token that proves it.
#[derive(Debug, Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16 {
        float: simd::Avx512Bf16,
        integer: simd::Avx512Vnni,
    },
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(simd::Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512Madd),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(simd::AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2Madd),
    #[cfg(target_arch = "aarch64")]
    NeonDot(simd::NeonSdot),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::NeonMull),
    Portable(simd::Portable),
}

impl Isa {
    /// Returns the instruction sets of this processor, the fastest first. The last is always the portable one.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512Bf16::detect()
                .zip(simd::Avx512Vnni::detect())
                .map(|(float, integer)| Self::Avx512Bf16 { float, integer }),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512Vnni::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512Madd::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::AvxVnni::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2Madd::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::NeonSdot::detect().map(Self::NeonDot),
            #[cfg(target_arch = "aarch64")]
            simd::NeonMull::detect().map(Self::Neon),
            Some(Self::Portable(simd::Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    /// Returns the name by which `TEMPER_ISA` selects this instruction set.
    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 { .. } => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) => "avx512vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot(_) => "neondot",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }

    /// Returns the instruction set that `TEMPER_ISA` names, or the fastest if it is unset or empty.
    pub fn from_env() -> Result<Self> {
        let available = Self::available();
        let requested = std::env::var(ISA_ENV).unwrap_or_default();
        if requested.is_empty() {
            return Ok(available[0]);
        }
        if let Some(&isa) = available.iter().find(|isa| isa.name().eq_ignore_ascii_case(&requested)) {
            return Ok(isa);
        }
        let names: Vec<&str> = available.iter().map(|isa| isa.name()).collect();
        let problem = format!("this processor has no instruction set `{requested}`");
        Err(Error::input(ISA_ENV, problem, did_you_mean(&requested, &names)))
    }

    /// Returns the instruction set that the kernels use on this thread.
    ///
    /// It cannot fail, since opening the device has refused a wrong `TEMPER_ISA` before any model is loaded.
    pub fn current() -> Self {
        static PROCESS_ISA: OnceLock<Isa> = OnceLock::new();
        let portable = Self::Portable(simd::Portable);
        if IS_PORTABLE_THREAD.get() {
            return portable;
        }
        *PROCESS_ISA.get_or_init(|| Self::from_env().unwrap_or(portable))
    }

    /// Returns the part of this instruction set that the float kernels use.
    #[inline]
    pub(super) fn float(self) -> FloatIsa {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 { float, .. } => FloatIsa::Avx512Bf16(float),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(integer) => FloatIsa::Avx512(integer.base()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(integer) => FloatIsa::Avx512(integer.base()),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(integer) => FloatIsa::Avx2(integer.base()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(integer) => FloatIsa::Avx2(integer.base()),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot(integer) => FloatIsa::Neon(integer.base()),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(integer) => FloatIsa::Neon(integer.base()),
            Self::Portable(integer) => FloatIsa::Portable(integer.base()),
        }
    }
}

/// The instruction sets for which the float kernels are compiled. Several of [`Isa`] share one.
pub(super) enum FloatIsa {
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

/// Runs `work` with CPU kernels that use no SIMD intrinsics, as a reference for those that do.
///
/// The work gets a `rayon` pool of its own with a single thread, so the rest of the process is not affected.
pub fn with_portable_isa<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).start_handler(|_| IS_PORTABLE_THREAD.set(true)).build();
    match pool {
        Ok(pool) => Ok(pool.install(work)),
        Err(error) => Err(Error::failure("starting a thread", error, "raise `ulimit -u`, or lower --threads")),
    }
}

/// Compiles `$body` once for each [`FloatIsa`], with `$simd` bound to its `Simd` token, and runs the one for `$isa`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::backend::cpu::isa::FloatIsa;
        match $isa.float() {
            #[cfg(target_arch = "x86_64")]
            FloatIsa::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            FloatIsa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            FloatIsa::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            FloatIsa::Neon($simd) => $body,
            FloatIsa::Portable($simd) => $body,
        }
    }};
}
pub(super) use with_simd;

/// Does as [`with_simd`] does, with the `IntegerSimd` token.
macro_rules! with_integer_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 { integer: $simd, .. } | Isa::Avx512Vnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => $body,
            Isa::Portable($simd) => $body,
        }
    };
}
pub(super) use with_integer_simd;

#[cfg(test)]
mod tests {
    use rayon::prelude::*;

    use super::*;

    #[test]
    fn the_portable_isa_holds_for_nested_tasks_and_for_no_other_thread() {
        let outside = Isa::current().name();
        let inside: Vec<&str> =
            with_portable_isa(|| (0..64).into_par_iter().map(|_| Isa::current().name()).collect()).unwrap();
        assert_eq!(inside, ["portable"; 64]);
        assert_eq!(Isa::current().name(), outside);
    }
}
