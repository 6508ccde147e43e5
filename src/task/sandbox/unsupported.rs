//! The platform layer for systems on which Temper cannot confine a program.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

/// This type has no values, since only a confined program has a broker.
pub enum Broker {}

impl Broker {
    pub fn serve(&mut self, _pid: u32) -> bool {
        match *self {}
    }
}

/// Returns the error that says what the sandbox needs.
pub fn check_supported() -> io::Result<()> {
    Err(io::Error::other("the sandbox needs Linux on x86-64 or 64-bit Arm"))
}

/// Always returns an error.
pub fn confine(
    _command: &mut Command,
    memory_bytes: u64,
    _readable_paths: &[PathBuf],
    _scratch_dir: &Path,
) -> io::Result<Broker> {
    Err(io::Error::other(format!("a limit of {memory_bytes} bytes of memory cannot be enforced on this system")))
}
