//! The Landlock rules, which say what files a confined program may read and write.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    make_bitflags, path_beneath_rules,
};

/// The paths that every confined program may read.
const SYSTEM_PATHS: &[&str] = &[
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

/// Returns an error if this kernel cannot confine a program.
pub fn check_supported() -> io::Result<()> {
    landlock_ruleset(&[], Path::new("/dev/null"))?;
    Ok(())
}

/// Returns a ruleset that allows reading the system's libraries and `readable_paths`, and writing in `scratch_dir`.
pub fn landlock_ruleset(readable_paths: &[PathBuf], scratch_dir: &Path) -> io::Result<OwnedFd> {
    let ruleset = build_ruleset(readable_paths, scratch_dir).map_err(io::Error::other)?;
    ruleset.ok_or_else(|| io::Error::other("the kernel has no Landlock"))
}

fn build_ruleset(readable_paths: &[PathBuf], scratch_dir: &Path) -> Result<Option<OwnedFd>, RulesetError> {
    let write_access = make_bitflags!(AccessFs::{
        ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | MakeSym | MakeFifo | RemoveFile | RemoveDir | Refer
    });
    let readable = SYSTEM_PATHS.iter().map(Path::new).chain(readable_paths.iter().map(PathBuf::as_path));
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V3))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::from_read(ABI::V3)))?
        .add_rules(path_beneath_rules([scratch_dir, Path::new("/dev/null")], write_access))?;
    Ok(ruleset.into())
}

/// Returns whether Landlock guards `truncate`, which it does from Linux 6.2 on.
pub fn landlock_guards_truncate() -> bool {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Truncate).is_ok()
}
