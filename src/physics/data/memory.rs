//! The memory that reading a record takes.

use crate::util::available;
use crate::util::error::Result;

const F32_BYTES: f64 = 4.0;
/// A series beside its values, with the tables by which windows are joined.
const BYTES_PER_SERIES: f64 = 600.0;

/// Returns an error if reading cannot hold `num_values` values in `num_series` series in memory at once.
pub fn check_record_fits(location: &str, num_values: f64, num_series: f64) -> Result<()> {
    let bytes = F32_BYTES * num_values + BYTES_PER_SERIES * num_series;
    let work = format!("reading a record, which holds {num_values:.0} values at once,");
    available::check(location, work, bytes, "use a file with fewer times or columns")
}
