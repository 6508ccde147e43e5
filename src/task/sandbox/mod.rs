//! Runs a program that nobody trusts. `docs/reference/sandbox.md` says what the sandbox stops, and what it does not.

mod limits;
mod process_tree;
mod run;
mod scratch;

// Both platforms offer `Broker`, `check_supported` and `confine`.
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[path = "linux/mod.rs"]
mod platform;
#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
#[path = "unsupported.rs"]
mod platform;

pub use limits::StopReason;
pub use platform::check_supported;
pub use process_tree::ProcessTree;
pub use run::{Sandbox, SandboxResult};
