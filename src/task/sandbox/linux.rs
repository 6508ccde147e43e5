//! Confinement by the kernel: Landlock for files, a list of allowed system calls for all else, and resource limits.
#![allow(unsafe_code, reason = "system calls between fork and exec")]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    make_bitflags, path_beneath_rules,
};
use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

pub use super::broker::Broker;
use super::{SCRATCH_BYTES, Sandbox};

const SYSTEM_FILES: &[&str] = &[
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/share/zoneinfo",
    "/etc/ld.so.cache",
    "/etc/mime.types",
    "/dev/random",
    "/dev/urandom",
    "/dev/zero",
];
const OPEN_FILES: u64 = 64;
/// Stands for the program's own process id in its filter, until that is known. No process has this one.
const OWN_ID: c_int = 0x7e3f_5a11;

/// Calls that touch only the process itself, or files that Landlock guards. Making or connecting a socket, new
/// processes, signals to others and changes to a file's owner, mode or times are not among them.
#[rustfmt::skip]
const HARMLESS: &[c_long] = &[
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_close, SYS_lseek, SYS_dup, SYS_dup3, SYS_pipe2,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_readlinkat, SYS_faccessat, SYS_faccessat2, SYS_getcwd, SYS_chdir,
    SYS_unlinkat, SYS_renameat2, SYS_ftruncate, SYS_fsync, SYS_ppoll, SYS_pselect6,
    SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_brk, SYS_futex, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall, SYS_setitimer,
    SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday, SYS_getrusage, SYS_times,
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getrandom, SYS_uname, SYS_sysinfo,
    SYS_sched_yield, SYS_sched_getaffinity, SYS_execve, SYS_exit, SYS_exit_group,
    SYS_preadv, SYS_pwritev, SYS_preadv2, SYS_pwritev2, SYS_sendfile, SYS_copy_file_range, SYS_fdatasync, SYS_msync, SYS_flock,
    SYS_fchdir, SYS_umask, SYS_symlinkat, SYS_linkat, SYS_mknodat, SYS_statfs, SYS_fstatfs, SYS_close_range,
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2,
    SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg, SYS_shutdown, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
    SYS_getitimer, SYS_rt_sigpending, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_getgroups, SYS_getresuid, SYS_getresgid,
];

/// These fail as on a file system without extended attributes, which is the one error that `shutil` forgives.
#[rustfmt::skip]
const EXTENDED_ATTRIBUTES: &[c_long] = &[
    SYS_listxattr, SYS_llistxattr, SYS_flistxattr, SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr,
];

/// Their older forms, which only x86-64 has.
#[rustfmt::skip]
const OLDER: &[c_long] = cfg_select! {
    target_arch = "x86_64" => &[
        SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_rmdir, SYS_unlink, SYS_rename, SYS_renameat, SYS_dup2, SYS_pipe,
        SYS_poll, SYS_select, SYS_arch_prctl, SYS_time, SYS_alarm, SYS_pause, SYS_epoll_wait, SYS_symlink, SYS_link, SYS_mknod,
        SYS_getpgrp,
    ],
    _ => &[],
};

/// Whether this kernel can confine a program.
pub fn check() -> io::Result<()> {
    files(&[], Path::new("/dev/null")).map(drop)
}

/// Has `command` confine itself before it starts. Its `TEMPER_BROKER` is the file descriptor that leads to the broker.
pub fn confine(command: &mut Command, sandbox: &Sandbox, readable: &[PathBuf], scratch: &Path) -> io::Result<Broker> {
    let files = files(readable, scratch)?;
    let mut calls = calls().map_err(io::Error::other)?;
    let no_attributes = no_attributes().map_err(io::Error::other)?;
    let (broker, channel) = Broker::new(scratch)?;
    command.env("TEMPER_BROKER", channel.as_raw_fd().to_string());
    let temper = std::process::id();
    let limits = [
        (RLIMIT_AS, sandbox.memory_bytes),
        (RLIMIT_FSIZE, SCRATCH_BYTES),
        (RLIMIT_NOFILE, OPEN_FILES),
        (RLIMIT_CORE, 0),
    ];
    let enter = move || {
        let done = |status: c_long| if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };
        // Version 3 of the header, for this process, and then no capability in any set. Root could raise its limits.
        let (header, no_capabilities) = ([0x2008_0522_u32, 0], [0_u32; 6]);
        // SAFETY: each call takes plain numbers, or pointers to live values of the size that it reads.
        unsafe {
            for (resource, most) in limits {
                let mut old = rlimit { rlim_cur: 0, rlim_max: 0 };
                done(getrlimit(resource, &raw mut old).into())?;
                let most = most.min(old.rlim_max);
                done(setrlimit(resource, &rlimit { rlim_cur: most, rlim_max: most }).into())?;
            }
            done(syscall(SYS_close_range, 3, c_uint::MAX, CLOSE_RANGE_CLOEXEC))?;
            done(fcntl(channel.as_raw_fd(), F_SETFD, 0).into())?;
            done(syscall(SYS_capset, header.as_ptr(), no_capabilities.as_ptr()))?;
            done(prctl(PR_SET_NO_NEW_PRIVS, 1 as c_ulong, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong).into())?;
            done(prctl(PR_SET_PDEATHSIG, SIGKILL as c_ulong).into())?;
            done(syscall(SYS_landlock_restrict_self, files.as_raw_fd(), 0))?;
        }
        // The signal does not come for a parent that has died already.
        if std::os::unix::process::parent_id() != temper {
            return Err(io::Error::from_raw_os_error(ESRCH));
        }
        for instruction in calls.iter_mut().filter(|instruction| instruction.k == OWN_ID as u32) {
            instruction.k = std::process::id();
        }
        seccompiler::apply_filter(&no_attributes).map_err(|_| io::Error::last_os_error())?;
        seccompiler::apply_filter(&calls).map_err(|_| io::Error::last_os_error())
    };
    // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing, as code after a fork must not.
    unsafe { command.pre_exec(enter) };
    Ok(broker)
}

fn files(readable: &[PathBuf], scratch: &Path) -> io::Result<OwnedFd> {
    let writing = make_bitflags!(AccessFs::{ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | MakeSym | MakeFifo | RemoveFile | RemoveDir | Refer});
    let build = || -> Result<Option<OwnedFd>, RulesetError> {
        let readable = SYSTEM_FILES.iter().map(Path::new).chain(readable.iter().map(PathBuf::as_path));
        let ruleset = Ruleset::default().handle_access(AccessFs::from_all(ABI::V3))?.create()?;
        let ruleset = ruleset.add_rules(path_beneath_rules(readable, AccessFs::from_read(ABI::V3)))?;
        Ok(ruleset.add_rules(path_beneath_rules([scratch, Path::new("/dev/null")], writing))?.into())
    };
    build().map_err(io::Error::other)?.ok_or_else(|| io::Error::other("the kernel has no Landlock"))
}

/// Before Linux 6.2, Landlock does not guard `truncate`.
fn guards_truncation() -> bool {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Truncate).is_ok()
}

/// Of two filters the stricter one decides, so [`calls`] lets these through.
fn no_attributes() -> Result<BpfProgram, BackendError> {
    let rules = EXTENDED_ATTRIBUTES.iter().map(|&call| (call, Vec::new())).collect();
    let unsupported = SeccompAction::Errno(ENOTSUP as u32);
    SeccompFilter::new(rules, SeccompAction::Allow, unsupported, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// Any other call fails as if the kernel lacked it, so that libraries fall back on older ones.
fn calls() -> Result<BpfProgram, BackendError> {
    let any_of = |argument: u8, patterns: &[(c_int, c_int)]| -> Result<Vec<SeccompRule>, BackendError> {
        let rule = |&(mask, value): &(c_int, c_int)| {
            let test = SeccompCmpOp::MaskedEq((mask as u32).into());
            SeccompRule::new(vec![SeccompCondition::new(
                argument,
                SeccompCmpArgLen::Dword,
                test,
                (value as u32).into(),
            )?])
        };
        patterns.iter().map(rule).collect()
    };
    // Before Linux 6.2, Landlock lets a file be truncated by opening it without asking to write.
    let openings = [(O_TRUNC, 0), (O_ACCMODE, O_WRONLY), (O_ACCMODE, O_RDWR)];
    // A folder that its owner cannot list could be neither measured nor removed.
    let listable = [(0o700, 0o700)];
    let mut rules: BTreeMap<_, _> =
        [HARMLESS, OLDER, EXTENDED_ATTRIBUTES].concat().into_iter().map(|call| (call, Vec::new())).collect();
    if guards_truncation() {
        rules.insert(SYS_truncate, Vec::new());
    }
    // A connected pair of streams, such as `asyncio` wakes itself with. A datagram could be sent to any address.
    let stream_pair = SeccompRule::new(vec![
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, AF_UNIX as u64)?,
        SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(0xf), SOCK_STREAM as u64)?,
    ])?;
    let file_controls = [F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_SETLKW];
    let device_controls = [FIOCLEX, FIONCLEX, FIONBIO, FIONREAD, TCGETS, TIOCGWINSZ];
    rules.extend([
        (SYS_openat, any_of(2, &openings)?),
        (SYS_mkdirat, any_of(2, &listable)?),
        (SYS_clone, any_of(0, &[(CLONE_THREAD, CLONE_THREAD)])?),
        (SYS_prlimit64, any_of(0, &[(-1, 0)])?),
        (SYS_kill, any_of(0, &[(-1, OWN_ID)])?),
        (SYS_tgkill, any_of(0, &[(-1, OWN_ID)])?),
        (SYS_socketpair, vec![stream_pair]),
        (SYS_fcntl, any_of(1, &file_controls.map(|action| (-1, action)))?),
        (SYS_ioctl, any_of(1, &device_controls.map(|action| (-1, action as c_int)))?),
    ]);
    #[cfg(target_arch = "x86_64")]
    rules.extend([(SYS_open, any_of(1, &openings)?), (SYS_mkdir, any_of(1, &listable)?)]);
    SeccompFilter::new(
        rules,
        SeccompAction::Errno(ENOSYS as u32),
        SeccompAction::Allow,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}
