//! A child process that ends, together with those that it started, when Temper drops it or dies.

use std::io::{self, Write};
use std::process::{Child, Command, Stdio};

/// Reads the child's id, and waits for its input to close, which it does however Temper ends. It then kills the
/// child's process group and, where `/proc` lists them, the descendants that have left that group with theirs.
const KEEPER: &str = r#"
trap '' HUP INT QUIT TERM
end() {
    kill -s STOP "$1"
    for list in /proc/"$1"/task/*/children; do
        children=
        read -r children < "$list"
        for child in $children; do end "$child"; done
    done
    kill -s KILL -- "-$1"
    kill -s KILL "$1"
}
read -r id || exit
read -r nothing
end "$id"
"#;

pub struct Family {
    pub child: Child,
    /// A shell that runs [`KEEPER`].
    keeper: Option<Child>,
}

impl Family {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        if cfg!(not(unix)) {
            return Self::spawn_alone(command);
        }
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", KEEPER]).env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut keeper = spawn_group(&mut shell)
            .map_err(|cause| io::Error::other(format!("/bin/sh, which must watch over it, does not start: {cause}")))?;
        let child = match spawn_group(command) {
            Ok(child) => child,
            Err(cause) => return keeper.wait().and(Err(cause)),
        };
        let told = keeper.stdin.as_mut().expect("it was piped").write_all(format!("{}\n", child.id()).as_bytes());
        let family = Self { child, keeper: Some(keeper) };
        told.map(|()| family)
    }

    /// For a program that can start no other, and that the kernel kills when Temper dies.
    pub fn spawn_alone(command: &mut Command) -> io::Result<Self> {
        Ok(Self { child: spawn_group(command)?, keeper: None })
    }
}

/// In a process group of its own, so that Ctrl-C reaches Temper alone, which then saves the run.
fn spawn_group(command: &mut Command) -> io::Result<Child> {
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(command, 0);
    command.spawn()
}

impl Drop for Family {
    fn drop(&mut self) {
        if let Some(keeper) = &mut self.keeper {
            // Waiting closes its input first.
            let _ = keeper.wait();
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
