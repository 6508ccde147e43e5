//! Commands that another program starts, and runs that a test interrupts.

use std::fs;
use std::process::{Child, Command};
use std::time::Duration;

use super::test_dir::TestDir;

impl TestDir {
    /// Returns the command `<launcher> temper <args>`, in the directory and the environment of [`Self::command`].
    #[cfg(any(unix, feature = "mpi"))]
    pub fn launched_by(&self, mut launcher: Command, args: &str) -> Command {
        let temper = self.command(args);
        for (name, value) in temper.get_envs() {
            match value {
                Some(value) => launcher.env(name, value),
                None => launcher.env_remove(name),
            };
        }
        launcher.current_dir(self.path("")).arg(temper.get_program()).args(temper.get_args());
        launcher
    }

    /// Returns a shell that runs `prelude`, such as a `ulimit`, and then becomes `temper <args>`.
    #[cfg(unix)]
    pub fn command_after(&self, prelude: &str, args: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{prelude}; exec \"$0\" \"$@\"")]);
        self.launched_by(shell, args)
    }

    /// Waits until the `child` that trains in the folder `run` has logged `num_lines` lines of metrics.
    #[track_caller]
    pub fn wait_for_metrics(&self, child: &mut Child, run: &str, num_lines: usize) {
        let metrics = self.path(run).join("metrics.jsonl");
        while fs::read_to_string(&metrics).unwrap_or_default().lines().count() < num_lines {
            assert!(child.try_wait().unwrap().is_none(), "the run ended early");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Sends a `signal`, such as `TERM`, to `child`.
#[cfg(unix)]
#[track_caller]
pub fn send_signal(signal: &str, child: &Child) {
    let status = Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap();
    assert!(status.success());
}
