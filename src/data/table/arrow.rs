//! Reads the Arrow files that `datasets` saves to disk, with their lists and structs as JSON lists and objects.

use std::io::Cursor;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float16Type, Float32Type, Float64Type};
use arrow_array::{
    Array, RecordBatchReader, downcast_dictionary_array, downcast_integer_array, downcast_temporal_array,
};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::DataType;
use serde_json::{Map, Value};

use super::builder::TableBuilder;
use super::class_labels::{ClassLabels, METADATA_KEY};
use super::parquet::f32_to_json;
use crate::util::error::Result;

const FILE_MAGIC: &[u8] = b"ARROW1";
const STREAM_MAGIC: &[u8] = &[0xff; 4];

pub fn has_magic(bytes: &[u8]) -> bool {
    bytes.starts_with(FILE_MAGIC) || bytes.starts_with(STREAM_MAGIC)
}

pub fn read_rows(content: Vec<u8>, builder: &mut TableBuilder) -> Result<()> {
    let opened: std::result::Result<Box<dyn RecordBatchReader>, _> = if content.starts_with(FILE_MAGIC) {
        FileReader::try_new(Cursor::new(content), None).map(|reader| Box::new(reader) as _)
    } else {
        StreamReader::try_new(Cursor::new(content), None).map(|reader| Box::new(reader) as _)
    };
    let batches = opened.map_err(|cause| builder.unreadable_error("Arrow", cause))?;
    let schema = batches.schema();
    let labels = match schema.metadata().get(METADATA_KEY) {
        Some(metadata) if !builder.options.keeps_label_ids => ClassLabels::new(metadata),
        _ => ClassLabels::default(),
    };

    let mut num_rows = 0;
    for batch in batches {
        let batch = batch.map_err(|cause| builder.unreadable_error("Arrow", cause))?;
        builder.check_declared_size(batch.num_rows() as u64, 0)?;
        for index in 0..batch.num_rows() {
            let mut fields = Map::new();
            for (field, column) in schema.fields().iter().zip(batch.columns()) {
                let Some(value) = to_json(column, index) else {
                    let cause = format!("the column `{}` has the rare type {}", field.name(), field.data_type());
                    return Err(builder.unreadable_error("Arrow", cause));
                };
                fields.insert(field.name().clone(), value);
            }
            labels.apply(&mut fields);
            builder.push(builder.file.location.with_row(num_rows), fields)?;
            num_rows += 1;
        }
    }
    Ok(())
}

/// Returns one value of an array, or `None` if its type has no form in JSON.
fn to_json(array: &dyn Array, index: usize) -> Option<Value> {
    if array.is_null(index) {
        return Some(Value::Null);
    }
    Some(match array.data_type() {
        DataType::Null => Value::Null,
        DataType::Boolean => array.as_boolean().value(index).into(),
        DataType::Utf8 => array.as_string::<i32>().value(index).into(),
        DataType::LargeUtf8 => array.as_string::<i64>().value(index).into(),
        DataType::Utf8View => array.as_string_view().value(index).into(),
        DataType::Binary => str::from_utf8(array.as_binary::<i32>().value(index)).ok().into(),
        DataType::LargeBinary => str::from_utf8(array.as_binary::<i64>().value(index)).ok().into(),
        DataType::Float16 => f32_to_json(array.as_primitive::<Float16Type>().value(index).to_f32()),
        DataType::Float32 => f32_to_json(array.as_primitive::<Float32Type>().value(index)),
        DataType::Float64 => array.as_primitive::<Float64Type>().value(index).into(),
        DataType::Decimal128(..) => array.as_primitive::<Decimal128Type>().value_as_string(index).into(),
        DataType::List(_) => list_to_json(&array.as_list::<i32>().value(index))?,
        DataType::LargeList(_) => list_to_json(&array.as_list::<i64>().value(index))?,
        DataType::FixedSizeList(..) => list_to_json(&array.as_fixed_size_list().value(index))?,
        DataType::Struct(fields) => {
            let mut object = Map::new();
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                // Every struct of a column has all the keys that any has, with null for those that it lacked.
                let value = to_json(column, index)?;
                if !value.is_null() {
                    object.insert(field.name().clone(), value);
                }
            }
            Value::Object(object)
        }
        DataType::Dictionary(..) => {
            downcast_dictionary_array!(array => to_json(array.values(), array.key(index)?)?, _ => return None)
        }
        data_type if data_type.is_integer() => {
            downcast_integer_array!(array => array.value(index).into(), _ => return None)
        }
        _ => downcast_temporal_array!(
            array => {
                let date_and_time = array.value_as_datetime(index).map(|value| value.to_string());
                date_and_time.or_else(|| Some(array.value_as_time(index)?.to_string())).into()
            }
            _ => return None
        ),
    })
}

fn list_to_json(items: &dyn Array) -> Option<Value> {
    (0..items.len()).map(|index| to_json(items, index)).collect()
}
