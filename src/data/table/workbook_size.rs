//! Measures what a zipped workbook unpacks to, before `calamine` builds any of it.

use std::io::{BufReader, Cursor, Read};

use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

use super::builder::{FEWER_ROWS_HELP, TableBuilder};
use crate::util::available;
use crate::util::error::Result;

/// The memory that `calamine` takes for a cell, beside its text.
const BYTES_PER_CELL: u64 = 32;

/// Refuses a workbook that unpacks to more than the limit, or than the memory holds.
pub fn check_archive(content: &[u8], builder: &TableBuilder) -> Result<()> {
    let unreadable = |cause: &dyn std::fmt::Display| builder.unreadable_error("a workbook", cause);
    let mut archive = ZipArchive::new(Cursor::new(content)).map_err(|cause| unreadable(&cause))?;
    let declared_bytes = archive.decompressed_size().unwrap_or(0);
    builder.check_unpacked_bytes(u64::try_from(declared_bytes).unwrap_or(u64::MAX))?;

    // The declared sizes may be false, so each member is unpacked once, up to one byte more than it declares.
    let mut total_bytes: u64 = 0;
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(|cause| unreadable(&cause))?;
        let declared = member.size();
        total_bytes = total_bytes.saturating_add(declared);
        builder.check_unpacked_bytes(total_bytes)?;
        let unpacked = std::io::copy(&mut member.take(declared + 1), &mut std::io::sink());
        if unpacked.map_err(|cause| unreadable(&cause))? > declared {
            return Err(unreadable(&"a part of it is larger than it declares"));
        }
    }
    let mut needed_bytes = total_bytes;
    if let Ok(sheets) = archive.by_name("content.xml") {
        needed_bytes = expanded_ods_bytes(sheets).map_err(|cause| unreadable(&cause))?;
        builder.check_unpacked_bytes(needed_bytes)?;
    }
    available::check(&builder.file.location, "unpacking it", 2.0 * needed_bytes as f64, FEWER_ROWS_HELP)
}

/// Returns the memory for the cells of an OpenDocument spreadsheet, in which one element may repeat a row or a cell a
/// million times, and in which a sheet is held as a rectangle up to its farthest value.
fn expanded_ods_bytes(content: impl Read) -> quick_xml::Result<u64> {
    let mut reader = quick_xml::Reader::from_reader(BufReader::new(content));
    let mut buffer = Vec::new();
    let mut total: u64 = 0;
    let mut sheet = SheetExtent::default();
    loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Start(element) | Event::Empty(element) => match element.name().as_ref() {
                "table:table" => total = total.saturating_add(std::mem::take(&mut sheet).num_bytes()),
                "table:table-row" => sheet.start_row(count(&element, "table:number-rows-repeated")),
                "table:table-cell" | "table:covered-table-cell" => {
                    sheet.start_cell(count(&element, "table:number-columns-repeated"));
                    if element.attributes().flatten().any(|attribute| attribute.key.as_ref().starts_with("office:")) {
                        sheet.add_content(element.len() as u64);
                    }
                }
                "text:s" => sheet.add_content(count(&element, "text:c")),
                _ => {}
            },
            Event::Text(text) if !text.trim().is_empty() => sheet.add_content(text.len() as u64),
            Event::GeneralRef(_) => sheet.add_content(1),
            Event::Eof => return Ok(total.saturating_add(sheet.num_bytes())),
            _ => {}
        }
    }
}

/// Returns the number in an attribute, or 1 if there is none.
fn count(element: &BytesStart, attribute: &str) -> u64 {
    let found = element.try_get_attribute(attribute).ok().flatten();
    found.and_then(|attribute| attribute.value.parse().ok()).unwrap_or(1)
}

#[derive(Default)]
struct SheetExtent {
    /// The rows up to and including the current one, and likewise the columns of that row.
    rows: u64,
    columns: u64,
    row_repeats: u64,
    cell_repeats: u64,
    /// The rows and columns up to the farthest value.
    used_rows: u64,
    used_columns: u64,
    content_bytes: u64,
}

impl SheetExtent {
    fn start_row(&mut self, repeats: u64) {
        self.rows = self.rows.saturating_add(repeats);
        self.row_repeats = repeats;
        self.columns = 0;
    }

    fn start_cell(&mut self, repeats: u64) {
        self.columns = self.columns.saturating_add(repeats);
        self.cell_repeats = repeats;
    }

    /// Counts bytes of the current cell, once for each time that it is repeated.
    fn add_content(&mut self, num_bytes: u64) {
        self.used_rows = self.rows;
        self.used_columns = self.used_columns.max(self.columns);
        let repeats = self.row_repeats.saturating_mul(self.cell_repeats);
        self.content_bytes = self.content_bytes.saturating_add(num_bytes.saturating_mul(repeats));
    }

    fn num_bytes(&self) -> u64 {
        let num_cells = self.used_rows.saturating_mul(self.used_columns);
        num_cells.saturating_mul(BYTES_PER_CELL).saturating_add(self.content_bytes)
    }
}
