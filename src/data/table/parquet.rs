//! Parquet, with its lists and groups as JSON has them.

use std::path::Path;
use std::sync::Arc;

use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row as Record};
use serde_json::{Map, Value};

use super::{Allowance, Row, RowLocation, Size};
use crate::util::error::{Error, Result};
use crate::util::limits;
use crate::util::panics::catch_panic;

pub fn read(path: &Path, content: Vec<u8>, allowance: &Allowance) -> Result<Vec<Row>> {
    let file = Arc::<Path>::from(path);
    let packed = content.len() as u64;
    let read = || -> std::result::Result<Result<Vec<Row>>, ParquetError> {
        let reader = SerializedFileReader::new(bytes::Bytes::from(content))?;
        let sizes = reader
            .metadata()
            .row_groups()
            .iter()
            .map(|group| group.total_byte_size().max(group.num_rows()).unsigned_abs());
        if let Err(refusal) = limits::check_decompressed(path.display(), sizes.fold(0, u64::saturating_add), packed) {
            return Ok(Err(refusal));
        }
        let declared = size(reader.metadata());
        if let Err(refusal) = allowance.check(declared) {
            return Ok(Err(refusal));
        }
        let records = RowIter::from_file_into(Box::new(reader)).enumerate();
        let place = |index| RowLocation { file: Arc::clone(&file), line: None, index: Some(index) };
        // A dictionary can stand for far more text than the sizes above tell.
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for (index, record) in records {
            let row = Row { location: place(index), fields: fields(&record?) };
            bytes += row.bytes();
            let found = Size { text_bytes: declared.text_bytes.max(bytes), ..declared };
            if let Err(refusal) = limits::check_decompressed(path.display(), bytes, packed).and(allowance.check(found))
            {
                return Ok(Err(refusal));
            }
            rows.push(row);
        }
        Ok(Ok(rows))
    };
    let cause = match catch_panic(read) {
        Some(Ok(rows)) => return rows,
        Some(Err(cause)) => cause.to_string(),
        None => "it is damaged, or has a column of a rare type".into(),
    };
    let remedy = "fetch or copy it again, or save the columns that you need as JSONL";
    Err(Error::input(path.display(), format!("it cannot be read as Parquet: {cause}"), remedy))
}

/// As the file's footer declares it.
fn size(metadata: &ParquetMetaData) -> Size {
    let add = |sum: &mut u64, term: u64| *sum = sum.saturating_add(term);
    let mut size = Size::default();
    for group in metadata.row_groups() {
        add(&mut size.rows, group.num_rows().unsigned_abs());
        for column in group.columns() {
            let values = column.num_values().unsigned_abs();
            let path = column.column_path().parts();
            // A list takes three parts of a path, and a longer path is that of a field of the objects in one.
            if path.len() > 3 {
                add(&mut size.containers, values / 2);
            }
            let name_bytes = path.last().map_or(0, String::len) as u64;
            let own_bytes = column.unencoded_byte_array_data_bytes().unwrap_or(column.uncompressed_size());
            add(&mut size.values, values);
            add(&mut size.text_bytes, values.saturating_mul(name_bytes));
            add(&mut size.text_bytes, own_bytes.unsigned_abs());
        }
    }
    size
}

fn fields(record: &Record) -> Map<String, Value> {
    record.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
}

fn value(field: &Field) -> Value {
    let key = |field: &Field| value(field).as_str().map_or_else(|| field.to_string(), str::to_owned);
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => (*flag).into(),
        Field::Str(text) => text.clone().into(),
        Field::Bytes(bytes) => bytes.as_utf8().ok().into(),
        // Through its text, or 0.1 would become 0.10000000149.
        Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
        Field::Double(number) => (*number).into(),
        // Every group of a column has all the keys that any has, with null for those that it lacked.
        Field::Group(record) => fields(record).into_iter().filter(|(_, value)| !value.is_null()).collect(),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => map.entries().iter().map(|(name, field)| (key(name), value(field))).collect(),
        // Whole numbers, decimals, dates and times.
        other => other.to_string().parse().map_or_else(|_| other.to_string().into(), Value::Number),
    }
}
