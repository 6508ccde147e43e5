//! The memory that is left under a limit, and the wording of the error for exceeding it.

use std::fmt::Display;

use crate::util::error::Error;

/// The environment variable that gives the available memory in gigabytes, in place of what the system reports.
pub const MEMORY_LIMIT_ENV: &str = "TEMPER_MEMORY_GB";

/// The memory that is left under one limit.
#[derive(Debug, Clone, PartialEq)]
pub struct Headroom {
    pub bytes: f64,
    /// A phrase that names the limit, such as "under `ulimit -v`".
    pub limit: String,
}

impl Headroom {
    /// Returns the error for `work`, such as "reading 10 rows", which needs more `bytes` than are left.
    pub fn out_of_memory_error(
        &self,
        location: impl Display,
        work: impl Display,
        bytes: f64,
        help: impl Display,
    ) -> Error {
        self.error_for_need(location, work, format!("about {} of memory", format_bytes(bytes)), help)
    }

    /// Returns the error for `work` whose need is already in words, such as "about 2.0 GB of memory (weights 1.50)".
    pub fn error_for_need(
        &self,
        location: impl Display,
        work: impl Display,
        need: impl Display,
        help: impl Display,
    ) -> Error {
        Error::input(
            location,
            format!("{work} needs {need}, but only {} is available {}", format_bytes(self.bytes), self.limit),
            format!("{help}; {MEMORY_LIMIT_ENV} overrides the amount available"),
        )
    }
}

/// Returns a size in words, such as "1.5 GB".
pub fn format_bytes(bytes: f64) -> String {
    if bytes < 1e9 { format!("{:.0} MB", bytes / 1e6) } else { format!("{:.1} GB", bytes / 1e9) }
}
