//! Changes the mode and the times of files for a confined program. Landlock cannot keep those system calls to one
//! folder, so the program may not make them. It asks here, and only files in its scratch folder are changed.
//!
//! A request is a line, `chmod FD MODE` or `utime FD ACCESSED_NS MODIFIED_NS`, in which `FD` is a file that the program
//! has open. The answer is a line with the error's number, or 0. `graders/stand_ins.py` is the other side.

use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use libc::{EINVAL, EPERM, O_PATH, S_IRUSR, S_ISGID, S_ISUID, S_IXUSR};

const LONGEST_REQUEST: u64 = 128;

pub struct Broker {
    channel: BufReader<UnixStream>,
    /// Without links, as the kernel names open files.
    scratch: PathBuf,
}

impl Broker {
    /// Also the program's end of the channel.
    pub fn new(scratch: &Path) -> io::Result<(Self, UnixStream)> {
        let (own_end, other_end) = UnixStream::pair()?;
        own_end.set_nonblocking(true)?;
        Ok((Self { channel: BufReader::new(own_end), scratch: scratch.canonicalize()? }, other_end))
    }

    /// Answers a request of `process` if one is waiting, and says whether one was.
    pub fn serve(&mut self, process: u32) -> bool {
        let mut request = String::new();
        if !matches!((&mut self.channel).take(LONGEST_REQUEST).read_line(&mut request), Ok(1..)) {
            return false;
        }
        let status = match self.obey(process, &request) {
            Ok(()) => 0,
            Err(cause) => cause.raw_os_error().unwrap_or(EINVAL),
        };
        self.channel.get_mut().write_all(format!("{status}\n").as_bytes()).is_ok()
    }

    fn obey(&self, process: u32, request: &str) -> io::Result<()> {
        let invalid = || io::Error::from_raw_os_error(EINVAL);
        let forbidden = || io::Error::from_raw_os_error(EPERM);
        let (action, arguments) = request.trim_end().split_once(' ').ok_or_else(invalid)?;
        let numbers = arguments.split(' ').map(str::parse).collect::<Result<Vec<i64>, _>>().map_err(|_| invalid())?;
        let (descriptor, values) = numbers.split_first().ok_or_else(invalid)?;

        // The handle stays with one file, whatever the program renames between the check and the change.
        let handle =
            File::options().read(true).custom_flags(O_PATH).open(format!("/proc/{process}/fd/{descriptor}"))?;
        let pinned = format!("/proc/self/fd/{}", handle.as_raw_fd());
        if !fs::read_link(&pinned)?.starts_with(&self.scratch) {
            return Err(forbidden());
        }
        let metadata = handle.metadata()?;
        if !metadata.is_file() && !metadata.is_dir() {
            // A link or a pipe keeps its mode and times. Opening the one would follow it, and the other would block.
            return Ok(());
        }
        match (action, values) {
            ("chmod", &[mode]) => {
                let mode = u32::try_from(mode).map_err(|_| invalid())?;
                // A folder that its owner cannot list could not be measured.
                let is_hidden = metadata.is_dir() && mode & (S_IRUSR | S_IXUSR) != S_IRUSR | S_IXUSR;
                let lends_rights = metadata.is_file() && mode & (S_ISUID | S_ISGID) != 0;
                if is_hidden || lends_rights {
                    return Err(forbidden());
                }
                fs::set_permissions(&pinned, Permissions::from_mode(mode))
            }
            ("utime", &[accessed, modified]) => File::open(&pinned)?
                .set_times(FileTimes::new().set_accessed(time(accessed)).set_modified(time(modified))),
            _ => Err(invalid()),
        }
    }
}

fn time(nanoseconds: i64) -> SystemTime {
    let span = Duration::from_nanos(nanoseconds.unsigned_abs());
    if nanoseconds < 0 { SystemTime::UNIX_EPOCH - span } else { SystemTime::UNIX_EPOCH + span }
}
