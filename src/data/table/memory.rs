//! Estimates the memory that a table will need, from counts that are taken before any row is built.

use std::path::Path;

use crate::util::available::{Headroom, headroom};
use crate::util::error::Result;

// The peak memory of `temper train` from its start to its first step was measured on tables of several shapes. These
// costs lie a little above those of the costliest kind of task for each shape.
const BYTES_PER_ROW: f64 = 1550.0;
const BYTES_PER_CONTAINER: f64 = 1250.0;
const BYTES_PER_VALUE: f64 = 230.0;
const BYTES_PER_TEXT_BYTE: f64 = 10.0;

/// The help for a table that does not fit in memory.
pub const FEWER_ROWS_HELP: &str = "use a sample of the rows, or leave out columns that are not needed";

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct TableSize {
    pub rows: u64,
    /// The number of objects and lists within the rows.
    pub containers: u64,
    /// The number of entries of the rows and of those containers.
    pub values: u64,
    /// The bytes of the values and of their names, of which each row has its own copy.
    pub text_bytes: u64,
}

impl TableSize {
    /// Returns the bytes for the rows themselves, and for the examples and tokens that are made of them.
    fn estimated_memory(&self) -> f64 {
        self.rows as f64 * BYTES_PER_ROW
            + self.containers as f64 * BYTES_PER_CONTAINER
            + self.values as f64 * BYTES_PER_VALUE
            + self.text_bytes as f64 * BYTES_PER_TEXT_BYTE
    }
}

/// The memory that was available when the reading of a table began.
pub struct MemoryBudget {
    /// How the error names the file.
    location: String,
    /// It is `None` if the available memory is not known, and nothing is then refused.
    headroom: Option<Headroom>,
}

impl MemoryBudget {
    /// Measures the available memory for the file at `path`, which the `setting` gave.
    pub fn new(path: &Path, setting: Option<&str>) -> Result<Self> {
        let location = match setting {
            Some(setting) => format!("{}, named by `{setting}`", path.display()),
            None => path.display().to_string(),
        };
        Ok(Self { location, headroom: headroom()? })
    }

    /// Checks that a table of this size would fit.
    pub fn check(&self, size: TableSize) -> Result<()> {
        let needed_bytes = size.estimated_memory();
        if let Some(headroom) = &self.headroom
            && needed_bytes > headroom.bytes
        {
            let work = format!("loading its {} rows with {} values", size.rows, size.values);
            return Err(headroom.out_of_memory_error(&self.location, work, needed_bytes, FEWER_ROWS_HELP));
        }
        Ok(())
    }
}
