//! The seccomp filters, which say what system calls a confined program may make.

use std::collections::BTreeMap;
use std::io;

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::filesystem::landlock_guards_truncate;

/// Stands for the program's own process id in its filter, until that id is known. No real process has this one.
const PID_PLACEHOLDER: c_int = 0x7e3f_5a11;
/// The bits of a socket's type that are not flags.
const SOCKET_TYPE_MASK: u64 = 0xf;

/// The calls that are allowed with any arguments. They touch only the process itself, or files that Landlock guards.
///
/// Making or connecting a socket, starting a process, signalling another one, and changing a file's owner, mode or
/// times are not among them.
#[rustfmt::skip]
const ALLOWED_SYSCALLS: &[c_long] = &[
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

/// The older forms of the allowed calls, which only x86-64 has.
#[rustfmt::skip]
const LEGACY_SYSCALLS: &[c_long] = cfg_select! {
    target_arch = "x86_64" => &[
        SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_rmdir, SYS_unlink, SYS_rename, SYS_renameat, SYS_dup2, SYS_pipe,
        SYS_poll, SYS_select, SYS_arch_prctl, SYS_time, SYS_alarm, SYS_pause, SYS_epoll_wait, SYS_symlink, SYS_link, SYS_mknod,
        SYS_getpgrp,
    ],
    _ => &[],
};

/// The calls for extended attributes. They fail as on a file system without such attributes, which is the one error
/// that Python's `shutil` ignores.
#[rustfmt::skip]
const XATTR_SYSCALLS: &[c_long] = &[
    SYS_listxattr, SYS_llistxattr, SYS_flistxattr, SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr,
];

/// The compiled filters of one program.
pub struct SyscallFilters {
    xattr: BpfProgram,
    allowlist: BpfProgram,
}

impl SyscallFilters {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            allowlist: allowlist_filter().map_err(io::Error::other)?,
            xattr: xattr_filter().map_err(io::Error::other)?,
        })
    }

    /// Installs the filters in the calling process.
    ///
    /// This runs between `fork` and `exec`, so it must take no lock and allocate nothing.
    pub fn install(&mut self) -> io::Result<()> {
        for instruction in &mut self.allowlist {
            if instruction.k == PID_PLACEHOLDER as u32 {
                instruction.k = std::process::id();
            }
        }
        // The allowlist comes last, because it forbids installing another filter.
        seccompiler::apply_filter(&self.xattr).map_err(|_| io::Error::last_os_error())?;
        seccompiler::apply_filter(&self.allowlist).map_err(|_| io::Error::last_os_error())
    }
}

/// A test of one 32-bit argument of a system call: `argument & mask == value`.
#[derive(Clone, Copy)]
struct ArgumentPattern {
    mask: c_int,
    value: c_int,
}

impl ArgumentPattern {
    fn equal_to(value: c_int) -> Self {
        Self { mask: -1, value }
    }

    fn all_bits_set(bits: c_int) -> Self {
        Self { mask: bits, value: bits }
    }
}

/// Returns rules that allow a call if its argument at `argument_index` matches any of `patterns`.
fn any_of(argument_index: u8, patterns: &[ArgumentPattern]) -> Result<Vec<SeccompRule>, BackendError> {
    let mut rules = Vec::new();
    for &ArgumentPattern { mask, value } in patterns {
        let comparison = SeccompCmpOp::MaskedEq((mask as u32).into());
        let condition =
            SeccompCondition::new(argument_index, SeccompCmpArgLen::Dword, comparison, (value as u32).into())?;
        rules.push(SeccompRule::new(vec![condition])?);
    }
    Ok(rules)
}

/// Builds the filter that fails [`XATTR_SYSCALLS`] with `ENOTSUP`.
///
/// The stricter of two filters decides, so the allowlist lets these calls through.
fn xattr_filter() -> Result<BpfProgram, BackendError> {
    let rules = XATTR_SYSCALLS.iter().map(|&syscall| (syscall, Vec::new())).collect();
    let on_match = SeccompAction::Errno(ENOTSUP as u32);
    SeccompFilter::new(rules, SeccompAction::Allow, on_match, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// Builds the filter that allows the listed calls.
///
/// Any other call fails as if the kernel lacked it, so that libraries fall back on older ones.
fn allowlist_filter() -> Result<BpfProgram, BackendError> {
    // An empty list of rules allows a call with any arguments.
    let unconditional = [ALLOWED_SYSCALLS, LEGACY_SYSCALLS, XATTR_SYSCALLS].concat();
    let mut rules: BTreeMap<_, _> = unconditional.into_iter().map(|syscall| (syscall, Vec::new())).collect();
    if landlock_guards_truncate() {
        rules.insert(SYS_truncate, Vec::new());
    }

    // Before Linux 6.2, Landlock lets a file be truncated by opening it with `O_TRUNC` but without write access.
    let open_flags = [
        ArgumentPattern { mask: O_TRUNC, value: 0 },
        ArgumentPattern { mask: O_ACCMODE, value: O_WRONLY },
        ArgumentPattern { mask: O_ACCMODE, value: O_RDWR },
    ];
    rules.insert(SYS_openat, any_of(2, &open_flags)?);
    #[cfg(target_arch = "x86_64")]
    rules.insert(SYS_open, any_of(1, &open_flags)?);

    // A folder that its owner cannot list could be neither measured nor removed.
    let listable_mode = [ArgumentPattern::all_bits_set(0o700)];
    rules.insert(SYS_mkdirat, any_of(2, &listable_mode)?);
    #[cfg(target_arch = "x86_64")]
    rules.insert(SYS_mkdir, any_of(1, &listable_mode)?);

    // The program may start threads but not processes, and may limit and signal only itself.
    rules.insert(SYS_clone, any_of(0, &[ArgumentPattern::all_bits_set(CLONE_THREAD)])?);
    rules.insert(SYS_prlimit64, any_of(0, &[ArgumentPattern::equal_to(0)])?);
    rules.insert(SYS_kill, any_of(0, &[ArgumentPattern::equal_to(PID_PLACEHOLDER)])?);
    rules.insert(SYS_tgkill, any_of(0, &[ArgumentPattern::equal_to(PID_PLACEHOLDER)])?);

    // `asyncio` wakes itself through a connected pair of stream sockets. A datagram could be sent to any address.
    let unix_stream_pair = SeccompRule::new(vec![
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, AF_UNIX as u64)?,
        SeccompCondition::new(
            1,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(SOCKET_TYPE_MASK),
            SOCK_STREAM as u64,
        )?,
    ])?;
    rules.insert(SYS_socketpair, vec![unix_stream_pair]);

    let fcntl_commands = [F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_SETLKW];
    rules.insert(SYS_fcntl, any_of(1, &fcntl_commands.map(ArgumentPattern::equal_to))?);
    let ioctl_requests = [FIOCLEX, FIONCLEX, FIONBIO, FIONREAD, TCGETS, TIOCGWINSZ];
    rules.insert(SYS_ioctl, any_of(1, &ioctl_requests.map(|request| ArgumentPattern::equal_to(request as c_int)))?);

    let on_mismatch = SeccompAction::Errno(ENOSYS as u32);
    SeccompFilter::new(rules, on_mismatch, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?.try_into()
}
