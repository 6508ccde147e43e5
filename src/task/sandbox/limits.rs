//! The sandbox's fixed limits, and the reasons for which it stops a program.

use std::fmt;

/// The most bytes that a program may write to its standard output and standard error together.
pub const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// The most bytes that a program may keep in its scratch folder.
pub const MAX_SCRATCH_BYTES: u64 = 16 << 20;
pub const MAX_THREADS: usize = 256;

/// Why the sandbox stopped a program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    OutputLimit,
    ScratchLimit,
    ThreadLimit,
    Timeout,
    /// The program exceeded no limit, but the monitor asked to stop.
    Interrupted,
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutputLimit => "it printed too much",
            Self::ScratchLimit => "it filled its scratch folder",
            Self::ThreadLimit => "it started too many threads",
            Self::Timeout => "it ran out of time",
            Self::Interrupted => "stopped on request",
        })
    }
}
