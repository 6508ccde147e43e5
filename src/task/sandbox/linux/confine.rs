//! The steps by which a child process confines itself between `fork` and `exec`.
#![allow(unsafe_code, reason = "system calls between fork and exec")]

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libc::*;

use super::broker::Broker;
use super::filesystem::landlock_ruleset;
use super::seccomp::SyscallFilters;
use crate::task::sandbox::limits::MAX_SCRATCH_BYTES;

const MAX_OPEN_FILES: u64 = 64;
/// The first file descriptor after standard input, output and error.
const FIRST_NON_STANDARD_FD: c_int = 3;
const LINUX_CAPABILITY_VERSION_3: u32 = 0x2008_0522;

/// The kernel's `__user_cap_header_struct`.
#[repr(C)]
struct CapabilityHeader {
    version: u32,
    /// The process to change, where 0 is the caller.
    pid: c_int,
}

/// Sets `command` up to confine itself before it starts, and returns the broker that must serve it.
///
/// The program finds the file descriptor that leads to the broker in its environment variable `TEMPER_BROKER`.
pub fn confine(
    command: &mut Command,
    memory_bytes: u64,
    readable_paths: &[PathBuf],
    scratch_dir: &Path,
) -> io::Result<Broker> {
    let ruleset = landlock_ruleset(readable_paths, scratch_dir)?;
    let mut syscall_filters = SyscallFilters::new()?;
    let (broker, broker_socket) = Broker::new(scratch_dir)?;
    command.env("TEMPER_BROKER", broker_socket.as_raw_fd().to_string());
    let parent_pid = std::process::id();

    let confine_self = move || {
        lower_resource_limits(memory_bytes)?;
        close_other_files_on_exec(broker_socket.as_raw_fd())?;
        drop_privileges()?;
        die_with_parent(parent_pid)?;
        // SAFETY: the call takes only integers.
        check_status(unsafe { syscall(SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })?;
        syscall_filters.install()
    };
    // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing, as code after a fork must
    // not.
    unsafe { command.pre_exec(confine_self) };
    Ok(broker)
}

/// Turns the negative result of a system call into the error that `errno` holds.
fn check_status(status: impl Into<c_long>) -> io::Result<()> {
    if status.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Sets the soft and the hard limits. A hard limit that is already lower is kept.
fn lower_resource_limits(memory_bytes: u64) -> io::Result<()> {
    let limits = [
        (RLIMIT_AS, memory_bytes),
        (RLIMIT_FSIZE, MAX_SCRATCH_BYTES),
        (RLIMIT_NOFILE, MAX_OPEN_FILES),
        (RLIMIT_CORE, 0),
    ];
    for (resource, limit) in limits {
        let mut current = rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live `rlimit`.
        check_status(unsafe { getrlimit(resource, &raw mut current) })?;
        let limit = limit.min(current.rlim_max);
        // SAFETY: the pointer is to a live `rlimit`.
        check_status(unsafe { setrlimit(resource, &rlimit { rlim_cur: limit, rlim_max: limit }) })?;
    }
    Ok(())
}

/// Has `exec` close every file descriptor except the three standard ones and `kept_fd`.
fn close_other_files_on_exec(kept_fd: RawFd) -> io::Result<()> {
    // SAFETY: both calls take only integers, and change only the flags of file descriptors.
    unsafe {
        check_status(syscall(SYS_close_range, FIRST_NON_STANDARD_FD, c_uint::MAX, CLOSE_RANGE_CLOEXEC))?;
        check_status(fcntl(kept_fd, F_SETFD, 0))
    }
}

/// Gives up all capabilities for good. With them, root could raise its resource limits again.
fn drop_privileges() -> io::Result<()> {
    let header = CapabilityHeader { version: LINUX_CAPABILITY_VERSION_3, pid: 0 };
    // The effective, permitted and inheritable sets take two 32-bit words each.
    let no_capabilities = [0_u32; 6];
    // SAFETY: each call takes integers, or pointers to live values of the size that it reads.
    unsafe {
        check_status(syscall(SYS_capset, &raw const header, no_capabilities.as_ptr()))?;
        check_status(prctl(PR_SET_NO_NEW_PRIVS, 1 as c_ulong, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong))
    }
}

/// Has the kernel kill this process when its parent dies.
fn die_with_parent(parent_pid: u32) -> io::Result<()> {
    // SAFETY: the call takes only integers.
    check_status(unsafe { prctl(PR_SET_PDEATHSIG, SIGKILL as c_ulong) })?;
    // The signal does not come for a parent that has died already.
    if std::os::unix::process::parent_id() != parent_pid {
        return Err(io::Error::from_raw_os_error(ESRCH));
    }
    Ok(())
}
