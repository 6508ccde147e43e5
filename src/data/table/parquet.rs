//! Reads Parquet, with its lists and groups as JSON lists and objects.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row as Record};
use serde_json::{Map, Value};

use super::location::RowLocation;
use super::memory::{MemoryBudget, TableSize};
use super::row::Row;
use crate::util::error::{Error, Result};
use crate::util::limits;
use crate::util::panics::catch_panic;

/// The parts of the column path of a list's elements, as in `name.list.element`.
const LIST_PATH_LEN: usize = 3;

pub fn read_rows(path: &Path, content: Vec<u8>, budget: &MemoryBudget) -> Result<Vec<Row>> {
    // The `parquet` crate panics on some input.
    catch_panic(|| decode_rows(path, content, budget))
        .unwrap_or_else(|| Err(unreadable_error(path, "it is damaged, or has a column of a rare type")))
}

fn decode_rows(path: &Path, content: Vec<u8>, budget: &MemoryBudget) -> Result<Vec<Row>> {
    let file_bytes = content.len() as u64;
    let reader =
        SerializedFileReader::new(bytes::Bytes::from(content)).map_err(|cause| unreadable_error(path, cause))?;
    limits::check_decompressed(path.display(), declared_decompressed_bytes(reader.metadata()), file_bytes)?;
    let declared_size = declared_size(reader.metadata());
    budget.check(declared_size)?;

    let file = Arc::<Path>::from(path);
    let mut rows = Vec::new();
    let mut text_bytes = 0;
    for (index, record) in RowIter::from_file_into(Box::new(reader)).enumerate() {
        let record = record.map_err(|cause| unreadable_error(path, cause))?;
        let location = RowLocation { file: Arc::clone(&file), line: None, index: Some(index) };
        let row = Row { location, fields: record_to_json(&record) };
        // A dictionary-encoded column can stand for far more text than the footer declares, so the checks are repeated.
        text_bytes += row.text_bytes();
        limits::check_decompressed(path.display(), text_bytes, file_bytes)?;
        budget.check(TableSize { text_bytes: declared_size.text_bytes.max(text_bytes), ..declared_size })?;
        rows.push(row);
    }
    Ok(rows)
}

fn unreadable_error(path: &Path, cause: impl Display) -> Error {
    let help = "fetch or copy it again, or save the columns that you need as JSONL";
    Error::input(path.display(), format!("it cannot be read as Parquet: {cause}"), help)
}

/// Returns the size of the decompressed data according to the footer, counting at least one byte for each row.
fn declared_decompressed_bytes(metadata: &ParquetMetaData) -> u64 {
    let mut total: u64 = 0;
    for group in metadata.row_groups() {
        total = total.saturating_add(group.total_byte_size().max(group.num_rows()).unsigned_abs());
    }
    total
}

/// Returns the size of the table according to the footer.
fn declared_size(metadata: &ParquetMetaData) -> TableSize {
    let mut size = TableSize::default();
    for group in metadata.row_groups() {
        size.rows = size.rows.saturating_add(group.num_rows().unsigned_abs());
        for column in group.columns() {
            let num_values = column.num_values().unsigned_abs();
            size.values = size.values.saturating_add(num_values);

            // A longer path is that of a field of the objects in a list. Each object is taken to have two fields.
            let column_path = column.column_path().parts();
            if column_path.len() > LIST_PATH_LEN {
                size.containers = size.containers.saturating_add(num_values / 2);
            }

            let name_bytes = num_values.saturating_mul(column_path.last().map_or(0, String::len) as u64);
            let value_bytes = column.unencoded_byte_array_data_bytes().unwrap_or(column.uncompressed_size());
            size.text_bytes = size.text_bytes.saturating_add(name_bytes).saturating_add(value_bytes.unsigned_abs());
        }
    }
    size
}

fn record_to_json(record: &Record) -> Map<String, Value> {
    record.get_column_iter().map(|(name, field)| (name.clone(), field_to_json(field))).collect()
}

fn field_to_json(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => (*flag).into(),
        Field::Str(text) => text.clone().into(),
        Field::Bytes(bytes) => bytes.as_utf8().ok().into(),
        // An f32 goes through its text, or 0.1 would become 0.10000000149.
        Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
        Field::Double(number) => (*number).into(),
        // Every group of a column has all the keys that any has, with null for those that it lacked.
        Field::Group(record) => record_to_json(record).into_iter().filter(|(_, value)| !value.is_null()).collect(),
        Field::ListInternal(list) => list.elements().iter().map(field_to_json).collect(),
        Field::MapInternal(map) => {
            map.entries().iter().map(|(key, value)| (map_key(key), field_to_json(value))).collect()
        }
        // Integers and decimals become numbers, and dates and times become text.
        other => {
            let text = other.to_string();
            match text.parse() {
                Ok(number) => Value::Number(number),
                Err(_) => Value::String(text),
            }
        }
    }
}

fn map_key(key: &Field) -> String {
    match field_to_json(key) {
        Value::String(text) => text,
        _ => key.to_string(),
    }
}
