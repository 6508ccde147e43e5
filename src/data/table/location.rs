//! Where a row is in its file.

use std::fmt::{self, Display};
use std::num::NonZeroU32;
use std::sync::Arc;

/// The location of a row, which is displayed as in `train.csv, line 3`. Every row has one, so it is kept small.
#[derive(Debug, Clone)]
pub struct RowLocation {
    file: Arc<String>,
    /// The line on which the row begins. It is `None` in a file that is not text.
    line: Option<NonZeroU32>,
    /// The row's number, in a format in which rows need not have lines of their own.
    row: Option<NonZeroU32>,
}

impl RowLocation {
    /// Returns the location of a whole file.
    pub(super) fn new(file: impl Display) -> Self {
        Self { file: Arc::new(file.to_string()), line: None, row: None }
    }

    /// Returns this location with the row at `index`, which counts from 0.
    pub(super) fn with_row(&self, index: usize) -> Self {
        Self { row: to_number(index), ..self.clone() }
    }

    /// Returns whether a blank line or row lies between `earlier` and this.
    pub(super) fn leaves_gap_after(&self, earlier: &Self) -> bool {
        match (self.row.or(self.line), earlier.row.or(earlier.line)) {
            (Some(number), Some(earlier_number)) => number.get().saturating_sub(earlier_number.get()) > 1,
            _ => false,
        }
    }
}

/// Turns an index from 0 into a number from 1.
fn to_number(index: usize) -> Option<NonZeroU32> {
    NonZeroU32::new(u32::try_from(index + 1).ok()?)
}

impl Display for RowLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = &self.file;
        match (self.line, self.row) {
            (Some(line), Some(row)) => write!(f, "{file}, line {line} (row {row})"),
            (Some(line), None) => write!(f, "{file}, line {line}"),
            (None, Some(row)) => write!(f, "{file}, row {row}"),
            (None, None) => write!(f, "{file}"),
        }
    }
}

/// Turns byte offsets in a file's text into locations, in one pass. The offsets must not decrease.
pub struct LineCounter<'a> {
    file: RowLocation,
    text: &'a str,
    offset: usize,
    /// The index of the line that `offset` is on.
    line_index: usize,
}

impl<'a> LineCounter<'a> {
    pub fn new(file: &RowLocation, text: &'a str) -> Self {
        Self { file: file.clone(), text, offset: 0, line_index: 0 }
    }

    /// Says that this many lines of the file come before the text.
    pub fn after_lines(self, line_index: usize) -> Self {
        Self { line_index, ..self }
    }

    pub fn location_at(&mut self, offset: usize) -> RowLocation {
        self.line_index += self.text.as_bytes()[self.offset..offset].iter().filter(|&&byte| byte == b'\n').count();
        self.offset = offset;
        RowLocation { line: to_number(self.line_index), ..self.file.clone() }
    }

    /// Returns the location at which `slice` begins. It must be borrowed from the text.
    pub fn location_of(&mut self, slice: &str) -> RowLocation {
        self.location_at(slice.as_ptr().addr() - self.text.as_ptr().addr())
    }
}
