//! Systems on which Temper cannot confine a program.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Sandbox;

/// There is none where no program is confined.
pub enum Broker {}

impl Broker {
    pub fn serve(&mut self, _process: u32) -> bool {
        match *self {}
    }
}

pub fn check() -> io::Result<()> {
    Err(io::Error::other("the sandbox needs Linux on x86-64 or 64-bit Arm"))
}

pub fn confine(_: &mut Command, sandbox: &Sandbox, _: &[PathBuf], _: &Path) -> io::Result<Broker> {
    Err(io::Error::other(format!(
        "a limit of {} bytes of memory cannot be enforced on this system",
        sandbox.memory_bytes
    )))
}
