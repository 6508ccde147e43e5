//! How much memory this process may take.

use crate::distributed::neighbours;
use crate::error::{Error, Result};
use sysinfo::System;

pub const LIMIT_VARIABLE: &str = "TEMPER_MEMORY_GB";

/// `None` where the system does not tell.
pub fn available() -> Result<Option<f64>> {
    if let Some(value) = std::env::var(LIMIT_VARIABLE).ok().filter(|value| !value.is_empty()) {
        let gigabytes = value.trim().parse::<f64>().ok().filter(|gigabytes| *gigabytes > 0.0);
        let problem = || {
            Error::input(
                LIMIT_VARIABLE,
                format!("{value:?} is not an amount"),
                "give gigabytes as a number, such as 7.5",
            )
        };
        return Ok(Some(gigabytes.ok_or_else(problem)? * 1e9));
    }
    let mut system = System::new();
    system.refresh_memory();
    // A container's "free" memory leaves out its page cache, which it would give up.
    let container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let share = |bytes: u64| bytes / neighbours().size as u64;
    let limits = [Some(share(system.available_memory())), container.map(share), process_limit()];
    Ok(limits.into_iter().flatten().filter(|&bytes| bytes > 0).min().map(|bytes| bytes as f64))
}

/// What `ulimit -v` or `ulimit -d` allows, as clusters often set them. Only Linux has this file.
fn process_limit() -> Option<u64> {
    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    let lines =
        limits.lines().filter_map(|line| line.strip_prefix("Max address space").or(line.strip_prefix("Max data size")));
    lines.filter_map(|line| line.split_whitespace().next()?.parse().ok()).min()
}
