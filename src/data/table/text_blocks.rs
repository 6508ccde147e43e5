//! Reads a large UTF-8 file a block of whole lines at a time.

use std::io::{BufRead, Read};
use std::path::Path;

use crate::util::error::{Error, Result};
use crate::util::limits;

/// How much is read at a time. The first block must be enough to tell a table's dialect.
pub const BLOCK_BYTES: u64 = 1 << 20;

pub struct TextBlocks<'a> {
    path: &'a Path,
    reader: Box<dyn BufRead + 'a>,
    /// What has been read and not yet consumed. It ends with a whole line.
    text: String,
    /// The number of lines before `text`.
    first_line: usize,
    is_last: bool,
}

impl<'a> TextBlocks<'a> {
    /// Reads the first block.
    pub fn new(path: &'a Path, reader: impl BufRead + 'a) -> Result<Self> {
        let mut blocks = Self { path, reader: Box::new(reader), text: String::new(), first_line: 0, is_last: false };
        blocks.advance(0)?;
        blocks.text = blocks.text.trim_start_matches('\u{feff}').to_owned();
        Ok(blocks)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn first_line(&self) -> usize {
        self.first_line
    }

    /// Returns whether the text reaches the end of the file.
    pub fn is_last(&self) -> bool {
        self.is_last
    }

    /// Drops the first `num_consumed` bytes of the text, and appends the next block.
    pub fn advance(&mut self, num_consumed: usize) -> Result<()> {
        self.first_line += self.text.drain(..num_consumed).filter(|&character| character == '\n').count();
        let read_error = |cause| Error::reading(self.path, &cause);
        let mut bytes = Vec::new();
        self.reader.by_ref().take(BLOCK_BYTES).read_to_end(&mut bytes).map_err(read_error)?;
        let rest_of_line = self.reader.by_ref().take(limits::MAX_ROW_BYTES + 1).read_until(b'\n', &mut bytes);
        let help = "put each row on a line of its own";
        limits::check(
            self.path.display(),
            "a line",
            rest_of_line.map_err(read_error)? as u64,
            limits::MAX_ROW_BYTES,
            help,
        )?;
        self.is_last = self.reader.fill_buf().map_err(read_error)?.is_empty();

        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        self.text += valid;
        if valid.len() < bytes.len() {
            let location =
                format!("{}, line {}", self.path.display(), self.first_line + 1 + self.text.matches('\n').count());
            return Err(Error::input(location, "the text is not valid UTF-8", "save the file as UTF-8"));
        }
        Ok(())
    }
}
