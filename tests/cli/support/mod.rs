//! What the tests share: a working directory to run `temper` in, and assertions on what it printed.

mod command_output;
mod json;
mod process;
mod repo;
mod test_dir;

pub use command_output::CommandOutput;
pub use json::{column, json_lines, max_abs_diff, number, numbers};
#[cfg(unix)]
pub use process::send_signal;
pub use repo::{quoted_repo_path, repo_path, tuning_reference};
pub use test_dir::TestDir;
