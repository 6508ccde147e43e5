//! Writes rows as Parquet, one row group at a time.

use std::fs::File;
use std::io;
use std::sync::Arc;

use indexmap::IndexMap;
use parquet::basic::{Compression, LogicalType, Repetition, Type as PhysicalType};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use serde_json::Value;

use super::cell::{ColumnType, cell_text};

const ROWS_PER_GROUP: usize = 4096;

pub struct ParquetRows {
    writer: SerializedFileWriter<File>,
    /// The values of the row group that is being gathered, by column.
    pending: Vec<Vec<Value>>,
}

impl ParquetRows {
    /// There must be at least one column.
    pub fn new(file: File, columns: &IndexMap<String, ColumnType>) -> io::Result<Self> {
        let mut fields = Vec::new();
        for (name, column_type) in columns {
            let (physical_type, logical_type) = match column_type {
                ColumnType::Bool => (PhysicalType::BOOLEAN, None),
                ColumnType::Integer => (PhysicalType::INT64, None),
                ColumnType::Float => (PhysicalType::DOUBLE, None),
                ColumnType::Text | ColumnType::Empty => (PhysicalType::BYTE_ARRAY, Some(LogicalType::String)),
            };
            let field = Type::primitive_type_builder(name, physical_type).with_logical_type(logical_type);
            fields.push(Arc::new(field.with_repetition(Repetition::OPTIONAL).build()?));
        }
        let schema = Type::group_type_builder("schema").with_fields(fields).build()?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let writer = SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties))?;
        Ok(Self { writer, pending: vec![Vec::new(); columns.len()] })
    }

    pub fn push<'a>(&mut self, cells: impl Iterator<Item = &'a Value>) -> io::Result<()> {
        for (column, cell) in self.pending.iter_mut().zip(cells) {
            column.push(cell.clone());
        }
        if self.pending[0].len() == ROWS_PER_GROUP { self.write_row_group() } else { Ok(()) }
    }

    pub fn finish(mut self) -> io::Result<()> {
        if !self.pending[0].is_empty() {
            self.write_row_group()?;
        }
        self.writer.close()?;
        Ok(())
    }

    fn write_row_group(&mut self) -> io::Result<()> {
        let mut group = self.writer.next_row_group()?;
        for values in self.pending.iter_mut().map(std::mem::take) {
            let mut column = group.next_column()?.expect("the schema has every column");
            let is_present: Vec<i16> = values.iter().map(|value| i16::from(!value.is_null())).collect();
            let levels = Some(&is_present[..]);
            let present = values.iter().filter(|value| !value.is_null());
            match column.untyped() {
                ColumnWriter::BoolColumnWriter(writer) => {
                    writer.write_batch(&Vec::from_iter(present.filter_map(Value::as_bool)), levels, None)?
                }
                ColumnWriter::Int64ColumnWriter(writer) => {
                    writer.write_batch(&Vec::from_iter(present.filter_map(Value::as_i64)), levels, None)?
                }
                ColumnWriter::DoubleColumnWriter(writer) => {
                    writer.write_batch(&Vec::from_iter(present.filter_map(Value::as_f64)), levels, None)?
                }
                ColumnWriter::ByteArrayColumnWriter(writer) => {
                    let texts = present.map(|value| ByteArray::from(cell_text(value).as_ref()));
                    writer.write_batch(&Vec::from_iter(texts), levels, None)?
                }
                _ => unreachable!("the schema has no other type"),
            };
            column.close()?;
        }
        group.close()?;
        Ok(())
    }
}
