//! Writes tables of text in the binary formats.

use std::io::{Cursor, Write};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_ipc::writer::{FileWriter, StreamWriter};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use quick_xml::escape::escape;
use zip::write::{SimpleFileOptions, ZipWriter};

/// Rows of cells. The first is the header.
pub type Cells = [Vec<String>];

pub fn zip(members: &[(&str, &str)]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in members {
        writer.start_file(*name, SimpleFileOptions::default()).unwrap();
        writer.write_all(content.as_bytes()).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// Returns the XML of the rows of a sheet, in which a cell that is a number is stored as one.
pub fn xlsx_rows(cells: &Cells) -> String {
    let cell = |text: &String| match text.parse::<i32>() {
        _ if text.is_empty() => "<c/>".to_owned(),
        Ok(number) if number.to_string() == *text => format!("<c><v>{number}</v></c>"),
        _ => format!("<c t=\"inlineStr\"><is><t xml:space=\"preserve\">{}</t></is></c>", escape(text)),
    };
    cells.iter().map(|row| format!("<row>{}</row>", row.iter().map(cell).collect::<String>())).collect()
}

/// Returns a workbook whose sheets have these names and rows.
pub fn xlsx(sheets: &[(&str, &str)]) -> Vec<u8> {
    const RELATIONSHIPS: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let relationships = |inner: &str| format!("<Relationships>{inner}</Relationships>");
    let mut list = String::new();
    let mut targets = String::new();
    let mut members = Vec::new();
    for (index, (name, rows)) in sheets.iter().enumerate() {
        list += &format!("<sheet name=\"{name}\" sheetId=\"{index}\" r:id=\"r{index}\"/>");
        targets += &format!(
            "<Relationship Id=\"r{index}\" Type=\"{RELATIONSHIPS}/worksheet\" Target=\"worksheets/{index}.xml\"/>"
        );
        members.push((
            format!("xl/worksheets/{index}.xml"),
            format!("<worksheet><sheetData>{rows}</sheetData></worksheet>"),
        ));
    }
    let root = format!("<Relationship Id=\"r\" Type=\"{RELATIONSHIPS}/officeDocument\" Target=\"xl/workbook.xml\"/>");
    members.push(("_rels/.rels".into(), relationships(&root)));
    members.push(("xl/_rels/workbook.xml.rels".into(), relationships(&targets)));
    members.push((
        "xl/workbook.xml".into(),
        format!("<workbook xmlns:r=\"{RELATIONSHIPS}\"><sheets>{list}</sheets></workbook>"),
    ));
    zip(&members.iter().map(|(name, content)| (name.as_str(), content.as_str())).collect::<Vec<_>>())
}

pub fn ods_rows(cells: &Cells) -> String {
    let cell = |text: &String| {
        let paragraphs: String = text.split('\n').map(|line| format!("<text:p>{}</text:p>", escape(line))).collect();
        format!("<table:table-cell office:value-type=\"string\">{paragraphs}</table:table-cell>")
    };
    let row =
        |row: &Vec<String>| format!("<table:table-row>{}</table:table-row>", row.iter().map(cell).collect::<String>());
    cells.iter().map(row).collect()
}

pub fn ods(rows: &str) -> Vec<u8> {
    let content =
        format!("<office:spreadsheet><table:table table:name=\"Sheet\">{rows}</table:table></office:spreadsheet>");
    zip(&[
        ("mimetype", "application/vnd.oasis.opendocument.spreadsheet"),
        ("META-INF/manifest.xml", "<manifest:manifest/>"),
        ("content.xml", &content),
    ])
}

fn column(cells: &Cells, index: usize) -> impl Iterator<Item = &str> {
    cells[1..].iter().map(move |row| row[index].as_str())
}

pub fn parquet(cells: &Cells) -> Vec<u8> {
    let fields: String = cells[0].iter().map(|name| format!("required binary {name} (utf8);")).collect();
    let schema = parquet::schema::parser::parse_message_type(&format!("message rows {{ {fields} }}")).unwrap();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema.into(), Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for index in 0..cells[0].len() {
        let mut column_writer = group.next_column().unwrap().unwrap();
        let values: Vec<ByteArray> = column(cells, index).map(ByteArray::from).collect();
        column_writer.typed::<ByteArrayType>().write_batch(&values, None, None).unwrap();
        column_writer.close().unwrap();
    }
    group.close().unwrap();
    writer.into_inner().unwrap()
}

pub fn arrow_batch(cells: &Cells) -> RecordBatch {
    let array = |index: usize| Arc::new(StringArray::from_iter_values(column(cells, index))) as ArrayRef;
    RecordBatch::try_from_iter(cells[0].iter().enumerate().map(|(index, name)| (name, array(index)))).unwrap()
}

pub fn arrow_stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

pub fn arrow_file(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = FileWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}
