//! Where a row is in its file.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// The location of a row, which is displayed as in `train.csv, line 3`.
#[derive(Debug, Clone)]
pub struct RowLocation {
    pub(super) file: Arc<Path>,
    /// The line on which the row begins, from 1. It is `None` in a file that is not text.
    pub(super) line: Option<usize>,
    /// The row's index, from 0, in a format in which rows need not have lines of their own.
    pub(super) index: Option<usize>,
}

impl fmt::Display for RowLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.display();
        match (self.line, self.index) {
            (Some(line), Some(index)) => write!(f, "{file}, line {line} (row {})", index + 1),
            (Some(line), None) => write!(f, "{file}, line {line}"),
            (None, Some(index)) => write!(f, "{file}, row {}", index + 1),
            (None, None) => write!(f, "{file}"),
        }
    }
}

/// Turns byte offsets in a file's text into locations, in one pass. The offsets must not decrease.
pub struct LineCounter<'a> {
    file: Arc<Path>,
    text: &'a str,
    offset: usize,
    /// The line that `offset` is on.
    line: usize,
}

impl<'a> LineCounter<'a> {
    pub fn new(path: &Path, text: &'a str) -> Self {
        Self { file: path.into(), text, offset: 0, line: 1 }
    }

    pub fn location_at(&mut self, offset: usize) -> RowLocation {
        self.line += self.text.as_bytes()[self.offset..offset].iter().filter(|&&byte| byte == b'\n').count();
        self.offset = offset;
        RowLocation { file: Arc::clone(&self.file), line: Some(self.line), index: None }
    }

    /// Returns the location at which `slice` begins. It must be borrowed from the text.
    pub fn location_of(&mut self, slice: &str) -> RowLocation {
        self.location_at(offset_within(self.text, slice))
    }
}

/// Returns the byte of `text` at which `slice` begins. It must be borrowed from `text`.
pub fn offset_within(text: &str, slice: &str) -> usize {
    slice.as_ptr().addr() - text.as_ptr().addr()
}
