//! Reads plain text as one row for each paragraph.

use std::path::Path;

use serde_json::Map;

use super::location::LineCounter;
use super::memory::{MemoryBudget, TableSize};
use super::row::Row;
use crate::util::error::Result;

/// Returns each run of lines that are not blank as a row with the column `text`.
pub fn read_paragraphs(path: &Path, text: &str, budget: &MemoryBudget) -> Result<Vec<Row>> {
    let count = count_paragraphs(text);
    budget.check(TableSize { rows: count, containers: 0, values: count, text_bytes: text.len() as u64 })?;

    let mut line_counter = LineCounter::new(path, text);
    let mut lines = text.lines();
    let mut rows = Vec::new();
    while let Some(first_line) = lines.find(|line| !is_blank(line)) {
        let mut paragraph = first_line.to_owned();
        for line in lines.by_ref().take_while(|line| !is_blank(line)) {
            paragraph.push('\n');
            paragraph.push_str(line);
        }
        let mut fields = Map::with_capacity(1);
        fields.insert("text".to_owned(), paragraph.into());
        rows.push(Row { location: line_counter.location_of(first_line), fields });
    }
    Ok(rows)
}

fn count_paragraphs(text: &str) -> u64 {
    let mut count = 0;
    let mut follows_blank_line = true;
    for line in text.lines() {
        if follows_blank_line && !is_blank(line) {
            count += 1;
        }
        follows_blank_line = is_blank(line);
    }
    count
}

fn is_blank(line: &str) -> bool {
    line.trim().is_empty()
}
