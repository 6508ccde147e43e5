//! Changes the mode and the times of files on behalf of a confined program.
//!
//! Landlock cannot restrict `chmod` and `utime` to one folder, so the program may not make those system calls. It asks
//! the broker instead, which changes only files in the scratch folder.
//!
//! A request is a line, `chmod FD MODE` or `utime FD ACCESSED_NS MODIFIED_NS`, in which `FD` is a file that the program
//! has open. The response is a line with an `errno`, or 0. The client is in `graders/code/stdlib_shims.py`.

use std::fs::{self, File, FileTimes, Metadata, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use libc::{EINVAL, EPERM, O_PATH, S_IRUSR, S_ISGID, S_ISUID, S_IXUSR};

const MAX_REQUEST_BYTES: u64 = 128;

pub struct Broker {
    socket: BufReader<UnixStream>,
    /// The scratch folder's path without symbolic links, which is how the kernel names open files.
    scratch_dir: PathBuf,
}

impl Broker {
    /// Returns the broker, and the end of its socket that the program inherits.
    pub fn new(scratch_dir: &Path) -> io::Result<(Self, UnixStream)> {
        let (broker_end, program_end) = UnixStream::pair()?;
        broker_end.set_nonblocking(true)?;
        let broker = Self { socket: BufReader::new(broker_end), scratch_dir: scratch_dir.canonicalize()? };
        Ok((broker, program_end))
    }

    /// Responds to one request of the process `pid` if one is waiting, and returns whether it did. It never blocks.
    pub fn serve(&mut self, pid: u32) -> bool {
        let mut request = String::new();
        let bytes_read = (&mut self.socket).take(MAX_REQUEST_BYTES).read_line(&mut request).unwrap_or(0);
        if bytes_read == 0 {
            return false;
        }
        let errno = match self.execute(pid, &request) {
            Ok(()) => 0,
            Err(error) => error.raw_os_error().unwrap_or(EINVAL),
        };
        self.socket.get_mut().write_all(format!("{errno}\n").as_bytes()).is_ok()
    }

    fn execute(&self, pid: u32, request: &str) -> io::Result<()> {
        let (action, arguments) = request.trim_end().split_once(' ').ok_or_else(invalid_request)?;
        let arguments: Vec<i64> =
            arguments.split(' ').map(str::parse).collect::<Result<_, _>>().map_err(|_| invalid_request())?;
        let (fd, values) = arguments.split_first().ok_or_else(invalid_request)?;

        // The handle stays with one file, whatever the program renames between the check and the change.
        let handle = File::options().read(true).custom_flags(O_PATH).open(format!("/proc/{pid}/fd/{fd}"))?;
        let handle_path = format!("/proc/self/fd/{}", handle.as_raw_fd());
        if !fs::read_link(&handle_path)?.starts_with(&self.scratch_dir) {
            return Err(not_permitted());
        }
        let metadata = handle.metadata()?;
        if !metadata.is_file() && !metadata.is_dir() {
            // A link or a pipe keeps its mode and times. Opening a link would follow it, and opening a pipe would
            // block.
            return Ok(());
        }
        match (action, values) {
            ("chmod", &[mode]) => {
                let mode = u32::try_from(mode).map_err(|_| invalid_request())?;
                if !is_allowed_mode(&metadata, mode) {
                    return Err(not_permitted());
                }
                fs::set_permissions(&handle_path, Permissions::from_mode(mode))
            }
            ("utime", &[accessed, modified]) => {
                let times = FileTimes::new().set_accessed(unix_time(accessed)).set_modified(unix_time(modified));
                File::open(&handle_path)?.set_times(times)
            }
            _ => Err(invalid_request()),
        }
    }
}

/// Returns whether a regular file or a folder may get the permissions `mode`.
fn is_allowed_mode(metadata: &Metadata, mode: u32) -> bool {
    if metadata.is_dir() {
        // A folder that its owner cannot list could not be measured.
        let listable = S_IRUSR | S_IXUSR;
        mode & listable == listable
    } else {
        // A setuid or setgid file would lend the user's rights to whoever runs it.
        mode & (S_ISUID | S_ISGID) == 0
    }
}

fn invalid_request() -> io::Error {
    io::Error::from_raw_os_error(EINVAL)
}

fn not_permitted() -> io::Error {
    io::Error::from_raw_os_error(EPERM)
}

/// Returns the time that lies `nanoseconds` after the Unix epoch, or before it if that is negative.
fn unix_time(nanoseconds: i64) -> SystemTime {
    let offset = Duration::from_nanos(nanoseconds.unsigned_abs());
    if nanoseconds < 0 { SystemTime::UNIX_EPOCH - offset } else { SystemTime::UNIX_EPOCH + offset }
}
