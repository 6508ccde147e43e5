//! Reads Parquet, with its lists and groups as JSON lists and objects.

use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row as Record};
use serde_json::{Map, Value};

use super::builder::TableBuilder;
use super::class_labels::{ClassLabels, METADATA_KEY};
use crate::util::error::Result;

pub const MAGIC: &[u8] = b"PAR1";

pub fn read_rows(content: Vec<u8>, builder: &mut TableBuilder) -> Result<()> {
    read_from(bytes::Bytes::from(content), builder)
}

/// Reads the rows of bytes or of an open file, one row group at a time.
pub fn read_from(content: impl ChunkReader + 'static, builder: &mut TableBuilder) -> Result<()> {
    let reader = SerializedFileReader::new(content).map_err(|cause| builder.unreadable_error("Parquet", cause))?;
    let declared_bytes = declared_decompressed_bytes(reader.metadata());
    builder.check_unpacked_bytes(declared_bytes)?;
    let file_metadata = reader.metadata().file_metadata();
    builder.check_declared_size(file_metadata.num_rows().unsigned_abs(), declared_bytes)?;

    let description = file_metadata.key_value_metadata().into_iter().flatten().find(|entry| entry.key == METADATA_KEY);
    let labels = match description.and_then(|entry| entry.value.as_deref()) {
        Some(metadata) if !builder.options.keeps_label_ids => ClassLabels::new(metadata),
        _ => ClassLabels::default(),
    };
    for (index, record) in RowIter::from_file_into(Box::new(reader)).enumerate() {
        let mut fields = record_to_json(&record.map_err(|cause| builder.unreadable_error("Parquet", cause))?);
        labels.apply(&mut fields);
        builder.push(builder.file.location.with_row(index), fields)?;
    }
    Ok(())
}

/// Returns the size of the decompressed data according to the footer, counting at least one byte for each row.
fn declared_decompressed_bytes(metadata: &ParquetMetaData) -> u64 {
    let mut total: u64 = 0;
    for group in metadata.row_groups() {
        total = total.saturating_add(group.total_byte_size().max(group.num_rows()).unsigned_abs());
    }
    total
}

/// Converts an f32 through its text, or 0.1 would become 0.10000000149.
pub fn f32_to_json(number: f32) -> Value {
    number.to_string().parse::<f64>().ok().into()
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
        Field::Float(number) => f32_to_json(*number),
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
