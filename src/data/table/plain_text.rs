//! Reads plain text as one row for each paragraph.

use serde_json::Map;

use super::builder::TableBuilder;
use super::location::LineCounter;
use crate::util::error::Result;

/// Adds each run of lines that are not blank as a row with the column `text`.
pub fn read_paragraphs(text: &str, builder: &mut TableBuilder) -> Result<()> {
    let mut line_counter = LineCounter::new(&builder.file.location, text);
    let mut lines = text.lines();
    while let Some(first_line) = lines.find(|line| !is_blank(line)) {
        let mut paragraph = first_line.to_owned();
        for line in lines.by_ref().take_while(|line| !is_blank(line)) {
            paragraph.push('\n');
            paragraph.push_str(line);
        }
        builder.push(line_counter.location_of(first_line), Map::from_iter([("text".to_owned(), paragraph.into())]))?;
    }
    Ok(())
}

fn is_blank(line: &str) -> bool {
    line.trim().is_empty()
}
