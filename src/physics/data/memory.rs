//! The memory that reading a record takes.

use crate::util::available;
use crate::util::error::Result;

/// Each value is read as an f64, and copied while it is brought into order.
const BYTES_PER_VALUE: f64 = 22.0;
/// Each row is an allocation of its own.
const BYTES_PER_ROW: f64 = 120.0;

/// Returns an error if a record of `num_values` values in about `num_rows` rows cannot fit in memory.
pub fn check_record_fits(location: &str, num_values: f64, num_rows: f64) -> Result<()> {
    let bytes = BYTES_PER_VALUE * num_values + BYTES_PER_ROW * num_rows;
    let work = format!("reading a record of {num_values:.0} values");
    available::check(location, work, bytes, "use a file with fewer times or columns")
}
