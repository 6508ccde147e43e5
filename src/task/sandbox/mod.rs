//! Runs a program that nobody trusts. `docs/reference/sandbox.md` says what the sandbox stops, and what it does not.

mod limits;
mod process_tree;
mod run;
mod scratch;

// Both platforms offer `Broker`, `check_supported` and `confine`.
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod linux;
#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod unsupported;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
use linux as platform;
#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
use unsupported as platform;

pub use limits::StopReason;
pub use platform::check_supported;
pub use process_tree::ProcessTree;
pub use run::{Sandbox, SandboxResult};
