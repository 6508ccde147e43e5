//! A matrix whose slices share its memory, so that a record is held once however it is cut.

use std::ops::{Index, Range};
use std::slice::ChunksExact;
use std::sync::Arc;

/// Consecutive rows of a row-major matrix. Cloning and slicing copy no values.
#[derive(Debug, Clone)]
pub struct Rows {
    storage: Arc<Vec<f32>>,
    /// The entries of `storage` that these rows cover.
    entries: Range<usize>,
    width: usize,
}

impl Rows {
    /// Takes a row-major `[rows, width]` matrix.
    pub fn new(values: Vec<f32>, width: usize) -> Self {
        Self { entries: 0..values.len(), storage: Arc::new(values), width }
    }

    pub fn len(&self) -> usize {
        self.entries.len() / self.width
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Returns all values, row-major.
    pub fn values(&self) -> &[f32] {
        &self.storage[self.entries.clone()]
    }

    pub fn iter(&self) -> ChunksExact<'_, f32> {
        self.values().chunks_exact(self.width)
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.len(), "rows {rows:?} are not within {}", self.len());
        let first = self.entries.start;
        Self { entries: first + rows.start * self.width..first + rows.end * self.width, ..self.clone() }
    }
}

impl Index<usize> for Rows {
    type Output = [f32];

    fn index(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }
}

impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        self.width == other.width && self.values() == other.values()
    }
}
