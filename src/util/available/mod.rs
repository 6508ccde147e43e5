//! How much more memory this process may take, and a refusal of work that needs more. Sizes are bytes in f64.

mod cgroup;

use std::fmt::Display;
use std::fs;

use sysinfo::System;

use crate::distributed::local_group;
use crate::util::error::{Error, Result};

pub const MEMORY_LIMIT_ENV: &str = "TEMPER_MEMORY_GB";

/// What is left under one limit.
#[derive(Debug, Clone, PartialEq)]
pub struct Headroom {
    pub bytes: f64,
    /// Where it is left, such as "under `ulimit -v`".
    pub limit: String,
}

/// Refuses `work`, such as "reading 10 rows", if it needs more memory than there is.
pub fn check(place: impl Display, work: impl Display, bytes: f64, remedy: impl Display) -> Result<()> {
    match headroom()? {
        Some(headroom) if bytes > headroom.bytes => Err(headroom.out_of_memory_error(place, work, bytes, remedy)),
        _ => Ok(()),
    }
}

impl Headroom {
    pub fn out_of_memory_error(
        &self,
        place: impl Display,
        work: impl Display,
        bytes: f64,
        remedy: impl Display,
    ) -> Error {
        let (needed, left) = (amount(bytes), amount(self.bytes));
        Error::input(
            place,
            format!("{work} needs about {needed} of memory, but only {left} is available {}", self.limit),
            format!("{remedy}; {MEMORY_LIMIT_ENV} overrides the amount available"),
        )
    }
}

fn amount(bytes: f64) -> String {
    if bytes < 1e9 { format!("{:.0} MB", bytes / 1e6) } else { format!("{:.1} GB", bytes / 1e9) }
}

/// Under the tightest of the limits. `None` where the system does not tell.
pub fn headroom() -> Result<Option<Headroom>> {
    if let Some(stated) = stated()? {
        return Ok(Some(stated));
    }
    // Only Linux has these files.
    let own = |name: &str| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    let mut all = cgroup::headrooms(&own("cgroup"), &own("mountinfo"));
    all.extend(of_machine());
    for shared in &mut all {
        shared.bytes /= local_group().size as f64;
    }
    all.extend(under_resource_limits(&own("limits"), &own("status")));
    Ok(all.into_iter().min_by(|a, b| a.bytes.total_cmp(&b.bytes)))
}

fn stated() -> Result<Option<Headroom>> {
    let Some(value) = std::env::var(MEMORY_LIMIT_ENV).ok().filter(|value| !value.is_empty()) else { return Ok(None) };
    match value.trim().parse::<f64>() {
        Ok(gigabytes) if gigabytes > 0.0 => {
            Ok(Some(Headroom { bytes: gigabytes * 1e9, limit: format!("according to {MEMORY_LIMIT_ENV}") }))
        }
        _ => {
            let problem = format!("{value:?} is not an amount");
            Err(Error::input(MEMORY_LIMIT_ENV, problem, "give gigabytes as a number, such as 7.5"))
        }
    }
}

fn of_machine() -> Option<Headroom> {
    let mut system = System::new();
    system.refresh_memory();
    let bytes = system.available_memory();
    (bytes > 0).then(|| Headroom { bytes: bytes as f64, limit: "on this machine".into() })
}

/// What `ulimit -v` and `ulimit -d` leave, from the texts of `/proc/self/limits` and `/proc/self/status`.
fn under_resource_limits(limits: &str, status: &str) -> Vec<Headroom> {
    let mut all = Vec::new();
    for (flag, limit_label, usage_label) in [("-v", "Max address space", "VmSize:"), ("-d", "Max data size", "VmData:")]
    {
        if let Some(limit) = number_after(limits, limit_label) {
            let used = 1024 * number_after(status, usage_label).unwrap_or(0);
            all.push(Headroom { bytes: limit.saturating_sub(used) as f64, limit: format!("under `ulimit {flag}`") });
        }
    }
    all
}

/// The number that follows `label` on the line that begins with it.
fn number_after(text: &str, label: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix([' ', '\t']))?;
    rest.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_soft_resource_limit_leaves_what_the_process_has_not_yet_mapped() {
        let limits = "Max data size      unlimited   unlimited   bytes\nMax address space  3000000  9000000  bytes\n";
        let left = under_resource_limits(limits, "VmSize:\t    1000 kB\nVmData:\t     500 kB\n");
        assert_eq!(left, [Headroom { bytes: 1_976_000.0, limit: "under `ulimit -v`".into() }]);
    }
}
