//! Confinement by the Linux kernel: Landlock for files, seccomp for all other system calls, and resource limits.

mod broker;
mod confine;
mod filesystem;
mod seccomp;

pub use broker::Broker;
pub use confine::confine;
pub use filesystem::check_supported;
