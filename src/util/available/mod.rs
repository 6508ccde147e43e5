//! How much more memory this process may take, and the error for work that needs more. Sizes are bytes in f64.

mod cgroup;
mod headroom;
mod proc_file;
mod system;

pub use headroom::{Headroom, format_bytes};
pub use system::{bytes_from_env, check, headroom, spare_bytes};
