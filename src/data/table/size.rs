//! What a table will cost in memory, told from counts that are taken before any row is built.

use std::path::Path;

use crate::util::available::{Headroom, headroom};
use crate::util::error::Result;

// The peak memory of `temper train` from its start to its first step was measured on tables of several shapes, and
// these bytes lie a little above the costliest kind of task for each shape.
const PER_ROW: f64 = 1550.0;
const PER_CONTAINER: f64 = 1250.0;
const PER_VALUE: f64 = 230.0;
const PER_TEXT_BYTE: f64 = 10.0;

pub const FEWER_ROWS: &str = "use a sample of the rows, or leave out columns that are not needed";

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Size {
    pub rows: u64,
    /// The objects and lists within the rows.
    pub containers: u64,
    /// The entries of the rows and of those containers.
    pub values: u64,
    /// Of the values, and of their names, which each row has a copy of.
    pub text_bytes: u64,
}

impl Size {
    /// The rows themselves, and the examples and tokens that are made of them.
    fn memory(&self) -> f64 {
        self.rows as f64 * PER_ROW
            + self.containers as f64 * PER_CONTAINER
            + self.values as f64 * PER_VALUE
            + self.text_bytes as f64 * PER_TEXT_BYTE
    }
}

/// The memory that was left when the reading of a table began.
pub struct Allowance {
    place: String,
    headroom: Option<Headroom>,
}

impl Allowance {
    /// `key` is the setting that names the file.
    pub fn new(path: &Path, key: Option<&str>) -> Result<Self> {
        let place = match key {
            Some(key) => format!("{}, named by `{key}`", path.display()),
            None => path.display().to_string(),
        };
        Ok(Self { place, headroom: headroom()? })
    }

    pub fn check(&self, size: Size) -> Result<()> {
        match &self.headroom {
            Some(headroom) if size.memory() > headroom.bytes => {
                let work = format!("loading its {} rows with {} values", size.rows, size.values);
                Err(headroom.out_of_memory_error(&self.place, work, size.memory(), FEWER_ROWS))
            }
            _ => Ok(()),
        }
    }
}
