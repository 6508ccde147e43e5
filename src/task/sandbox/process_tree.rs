//! A child process that is killed, together with its descendants, when Temper drops it or dies.

use std::io::{self, Write};
use std::process::{Child, Command, Stdio};

/// The shell script of the watchdog process.
///
/// It reads the child's process id, and then waits for its input to close, which happens however Temper ends. It then
/// kills the child's process group. Where `/proc` lists them, it also kills the descendants that have left that group,
/// with their own groups.
const WATCHDOG_SCRIPT: &str = r#"
trap '' HUP INT QUIT TERM
kill_tree() {
    kill -s STOP "$1"
    for list in /proc/"$1"/task/*/children; do
        children=
        read -r children < "$list"
        for child in $children; do kill_tree "$child"; done
    done
    kill -s KILL -- "-$1"
    kill -s KILL "$1"
}
read -r id || exit
read -r nothing
kill_tree "$id"
"#;

pub struct ProcessTree {
    pub child: Child,
    /// The shell that runs [`WATCHDOG_SCRIPT`].
    watchdog: Option<Child>,
}

impl ProcessTree {
    /// Starts `command` with a watchdog. A system that is not Unix has none, so only the child itself is killed there.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        if cfg!(not(unix)) {
            return Self::spawn_without_watchdog(command);
        }
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", WATCHDOG_SCRIPT]).env_clear();
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut watchdog = spawn_in_new_group(&mut shell)
            .map_err(|error| io::Error::other(format!("/bin/sh, which must watch over it, does not start: {error}")))?;
        let child = match spawn_in_new_group(command) {
            Ok(child) => child,
            Err(error) => {
                watchdog.wait()?;
                return Err(error);
            }
        };
        let watchdog_input = watchdog.stdin.as_mut().expect("the input is piped");
        let sent = watchdog_input.write_all(format!("{}\n", child.id()).as_bytes());
        // The tree is built before `sent` is checked, so that an error drops it and kills the child.
        let tree = Self { child, watchdog: Some(watchdog) };
        sent?;
        Ok(tree)
    }

    /// Starts a program that cannot start another, and that the kernel kills when Temper dies.
    pub fn spawn_without_watchdog(command: &mut Command) -> io::Result<Self> {
        Ok(Self { child: spawn_in_new_group(command)?, watchdog: None })
    }
}

/// Starts `command` in a process group of its own, so that Ctrl-C reaches only Temper, which then saves the run.
fn spawn_in_new_group(command: &mut Command) -> io::Result<Child> {
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(command, 0);
    command.spawn()
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        if let Some(watchdog) = &mut self.watchdog {
            // `wait` closes the watchdog's input first, which is its signal to kill the tree.
            let _ = watchdog.wait();
        }
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}
