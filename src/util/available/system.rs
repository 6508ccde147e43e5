//! Finding the tightest limit on memory: that of the machine, of a cgroup, or of `ulimit`.

use std::fmt::Display;
use std::fs;

use sysinfo::System;

use super::cgroup;
use super::headroom::{Headroom, MEMORY_LIMIT_ENV};
use super::proc_file::number_after;
use crate::distributed::local_group;
use crate::util::error::{Error, Result};

/// A limit that `ulimit` sets, with the labels of its lines in `/proc/self/limits` and `/proc/self/status`.
struct ResourceLimit {
    flag: &'static str,
    limit_label: &'static str,
    usage_label: &'static str,
}

const RESOURCE_LIMITS: [ResourceLimit; 2] = [
    ResourceLimit { flag: "-v", limit_label: "Max address space", usage_label: "VmSize:" },
    ResourceLimit { flag: "-d", limit_label: "Max data size", usage_label: "VmData:" },
];

/// Refuses `work`, such as "reading 10 rows", if it needs more `bytes` of memory than are available.
pub fn check(location: impl Display, work: impl Display, bytes: f64, help: impl Display) -> Result<()> {
    match headroom()? {
        Some(headroom) if bytes > headroom.bytes => Err(headroom.out_of_memory_error(location, work, bytes, help)),
        _ => Ok(()),
    }
}

/// Returns the memory that is left under the tightest limit, or `None` where the system does not tell.
pub fn headroom() -> Result<Option<Headroom>> {
    if let Some(bytes) = bytes_from_env(MEMORY_LIMIT_ENV)? {
        return Ok(Some(Headroom { bytes, limit: format!("according to {MEMORY_LIMIT_ENV}") }));
    }
    let mut headrooms = cgroup::headrooms(&read_proc_self("cgroup"), &read_proc_self("mountinfo"));
    if let Some(headroom) = machine_headroom() {
        headrooms.push(headroom);
    }
    // The ranks on a machine share the limits above, whereas each has resource limits of its own.
    for shared in &mut headrooms {
        shared.bytes /= local_group().size as f64;
    }
    headrooms.extend(ulimit_headrooms(&read_proc_self("limits"), &read_proc_self("status")));
    Ok(headrooms.into_iter().min_by(|a, b| a.bytes.total_cmp(&b.bytes)))
}

/// Returns the bytes that optional work may take beside what the process holds already. It is 0 if that is not known.
pub fn spare_bytes() -> f64 {
    if let Ok(Some(limit_bytes)) = bytes_from_env(MEMORY_LIMIT_ENV) {
        let Some(resident_kibibytes) = number_after(&read_proc_self("status"), "VmRSS:") else { return 0.0 };
        return (limit_bytes - 1024.0 * resident_kibibytes as f64).max(0.0);
    }
    match headroom() {
        Ok(Some(headroom)) => headroom.bytes,
        _ => 0.0,
    }
}

/// Returns the text of a file under `/proc/self`. It is empty on any system but Linux.
fn read_proc_self(name: &str) -> String {
    fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default()
}

/// Returns the bytes that the environment variable `name` gives in gigabytes, if it is set.
pub fn bytes_from_env(name: &str) -> Result<Option<f64>> {
    let value = std::env::var(name).unwrap_or_default();
    if value.is_empty() {
        return Ok(None);
    }
    match value.trim().parse::<f64>() {
        Ok(gigabytes) if gigabytes > 0.0 => Ok(Some(gigabytes * 1e9)),
        _ => Err(Error::input(name, format!("{value:?} is not an amount"), "give gigabytes as a number, such as 7.5")),
    }
}

fn machine_headroom() -> Option<Headroom> {
    let mut system = System::new();
    system.refresh_memory();
    match system.available_memory() {
        // `sysinfo` reports zero on a system that it does not know.
        0 => None,
        bytes => Some(Headroom { bytes: bytes as f64, limit: "on this machine".into() }),
    }
}

/// Returns what `ulimit -v` and `ulimit -d` leave, given the texts of `/proc/self/limits` and `/proc/self/status`.
fn ulimit_headrooms(limits: &str, status: &str) -> Vec<Headroom> {
    let mut headrooms = Vec::new();
    for ResourceLimit { flag, limit_label, usage_label } in RESOURCE_LIMITS {
        let Some(limit_bytes) = number_after(limits, limit_label) else { continue };
        let used_kibibytes = number_after(status, usage_label).unwrap_or(0);
        let bytes = limit_bytes.saturating_sub(1024 * used_kibibytes) as f64;
        headrooms.push(Headroom { bytes, limit: format!("under `ulimit {flag}`") });
    }
    headrooms
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_soft_resource_limit_leaves_what_the_process_has_not_yet_mapped() {
        let limits = "Max data size      unlimited   unlimited   bytes\nMax address space  3000000  9000000  bytes\n";
        let headrooms = ulimit_headrooms(limits, "VmSize:\t    1000 kB\nVmData:\t     500 kB\n");
        assert_eq!(headrooms, [Headroom { bytes: 1_976_000.0, limit: "under `ulimit -v`".into() }]);
    }
}
