//! Tests that every format gives the same rows, and that a bad row is reported with its location.

use std::path::Path;

use super::memory::{MemoryBudget, TableSize};
use super::{Table, csv_header, json, plain_text};
use crate::util::error::Result;

#[derive(Debug, PartialEq)]
struct Example {
    text: String,
    label: String,
}

fn example(text: &str, label: &str) -> Example {
    Example { text: text.to_owned(), label: label.to_owned() }
}

/// Writes a file of this name and content, and reads its columns `text` and `label`.
fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Example>> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(name);
    std::fs::write(&path, content).unwrap();
    let mut examples = Vec::new();
    for row in Table::read(&path, &["text", "label"], &())?.rows {
        examples.push(Example { text: row.non_blank_text("text")?, label: row.non_blank_text("label")? });
    }
    Ok(examples)
}

/// Returns the rows that the files of every format hold.
fn expected_rows() -> [Example; 2] {
    [example("a, \"b\"\nc", "1"), example("é", "2")]
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(name)).unwrap()
}

#[test]
fn every_text_format_gives_the_same_rows() {
    const VALUE: &str = "\"a, \"\"b\"\"\nc\"";
    const OBJECT: &str = r#""text": "a, \"b\"\nc", "label": 1"#;
    for (name, content) in [
        ("a.jsonl", format!("{{{OBJECT}}}\r\n\r\n\u{feff}{{\"label\": 2.0, \"text\": \"é\"}}")),
        ("a.jsonl", format!("[{{{OBJECT}}}, {{\"text\": \"é\", \"label\": 2}}]")),
        ("a.json", format!("\u{feff} [{{{OBJECT}}},\n{{\"Text \": \"é\", \"label\": \"2\"}}]")),
        ("a.json", format!("{{\n{OBJECT}\n}}\n{{\n\"text\": \"é\",\n\"label\": 2\n}}")),
        ("a.csv", "text,label\r\n\"a, \"\"b\"\"\r\nc\",1\r\n,\r\né,2\r\n".into()),
        ("a.csv", format!("text,label\r{VALUE},1\ré,2\r")),
        ("a.CSV", format!("\u{feff}Label ; Text\n1;{VALUE}\n\n2;é")),
        ("a.csv", format!("label, text\n1, {VALUE} \n 2 , é")),
        ("a.csv", format!("sep=|\ntext|label|\n{VALUE}|1|\né|2")),
        ("a.csv", format!("Reviews, \"May\n;\nExported by;me\ntext;label\n{VALUE};1\n\u{feff}text;label\né;2;;\n")),
        ("a.csv", format!(",text,label\n0,{VALUE},1\n1,é,2\n")),
        ("a.tsv", format!("text\tlabel\n{VALUE}\t1\né\t2\n")),
        ("a.txt", format!("text\tlabel\n{VALUE}\t1\né\t2\n")),
    ] {
        assert_eq!(read(name, &content).unwrap(), expected_rows(), "{content}");
    }
}

#[test]
fn parquet_gives_the_same_rows_and_damage_is_an_error() {
    let content = fixture("rows.parquet");
    assert_eq!(read("a.parquet", &content).unwrap(), expected_rows());
    assert!(read("a.parquet", &content[..content.len() - 9]).unwrap_err().to_string().contains("as Parquet"));
    let refused = (4..content.len()).step_by(7).filter(|&index| {
        let mut damaged = content.clone();
        damaged[index] ^= 0x55;
        read("a.parquet", damaged).is_err()
    });
    assert!(refused.count() > 10);
}

#[test]
fn quotes_in_an_unquoted_tsv_are_text() {
    let rows = read("a.tsv", "text\tlabel\n\"Great\" film\t1\n\"so\t2\n").unwrap();
    assert_eq!(rows, [example("\"Great\" film", "1"), example("\"so", "2")]);
}

#[test]
fn what_only_looks_like_structure_is_text() {
    assert_eq!(read("a.tsv", "text\tlabel\n\"so\t1\nsize 5\"\t2\n").unwrap().len(), 2);
    assert_eq!(read("a.csv", "label,text\n1,    return x\n").unwrap()[0].text, "    return x");
    let listed = read("a.csv", "said,intent\n\"a, text, label, b\",c\n").unwrap_err().to_string();
    assert!(listed.contains("line 2: `text` is missing"), "{listed}");
    assert!(!csv_header::starts_with_header("It holds images, text, and video.", &["text"]));
    assert!(
        read("a.csv", "said,intent\nwho,label\na,b\n").unwrap_err().to_string().contains("line 2: `text` is missing")
    );
}

#[test]
fn plain_text_is_read_by_paragraph() {
    let path = Path::new("a.txt");
    let budget = MemoryBudget::new(path, None).unwrap();
    let rows = plain_text::read_paragraphs(path, "[1] One\r\ntwo\r\n \r\n\r\nThree\n", &budget).unwrap();
    let found: Vec<String> =
        rows.iter().map(|row| format!("{}: {}", row.location, row.text("text").unwrap())).collect();
    assert_eq!(found, ["a.txt, line 1: [1] One\ntwo", "a.txt, line 5: Three"]);
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (name, content, expected) in [
        ("a.jsonl", "{\"text\": \"a\", \"label\": 1}\n\n{\"text\": ", "line 3: the row is not valid JSON"),
        ("a.jsonl", "{\"text\": \"a\", \"label\": 1}\n[1]", "line 2: the row is not a JSON object"),
        ("a.jsonl", "```json\n{}\n```", "line 1: the row is not valid JSON: the line is a Markdown code fence"),
        ("a.jsonl", "{“text”: 1}", "curly quotes"),
        ("a.json", "[\n{\"text\": \"a\", \"label\": 1},\n{\"text\": \"b\"}]", "line 3 (row 2): `label` is missing"),
        ("a.json", "[\n{\"text\": \"a\"},\n]", "line 3: it is not valid JSON"),
        ("a.csv", "Title\ntext,label\r\na,1\r\n\r\nb,c,2\r\n", "line 5: the row has 3 fields"),
        ("a.csv", "text,label,\nb,c,2\n", "line 2: the row has 3 fields"),
        ("a.csv", "label,text\n1,a\n2,\"b\n3,c\n", "line 3: a quote is opened and never closed"),
        ("a.csv", "label,text\n1,\"a\" b\n", "line 2: text follows the quote"),
        ("a.csv", "text,label\na, \n", "line 2: `label` is empty"),
        ("a.csv", "text,label\na,1\nb,2\nTotal,3", "line 4: this is a row of totals"),
        ("a.csv", "text,label,text\na,1,b\n", "line 1: the header names `text` twice"),
        ("a.csv", "text,label\n", "the file has no rows"),
        ("a.xlsx", "PK\x03\x04", "a workbook"),
        ("a.bin", "one two", "format is not recognised"),
    ] {
        let message = read(name, content).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains(expected), "{message}");
    }
}

#[test]
fn a_parquet_dictionary_cannot_stand_for_endless_text() {
    use ::parquet::data_type::{ByteArray, ByteArrayType};
    use ::parquet::file::writer::SerializedFileWriter;

    let schema =
        ::parquet::schema::parser::parse_message_type("message rows { required binary text (utf8); }").unwrap();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema.into(), Default::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let texts = vec![ByteArray::from(vec![b'a'; 500_000]); 600];
    column.typed::<ByteArrayType>().write_batch(&texts, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    assert!(read("a.parquet", writer.into_inner().unwrap()).unwrap_err().to_string().contains("over the limit"));
}

#[test]
fn json_is_measured_alike_as_lines_and_as_an_array() {
    let row = r#"{"text": "a, {b} \" [", "turns": [{"role": "user", "content": "c"}, 7]}"#;
    for text in [format!("{row}\n{row}\n"), format!(" [{row},\n{row}]")] {
        assert_eq!(
            json::measure(&text),
            TableSize { rows: 2, containers: 4, values: 12, text_bytes: text.len() as u64 }
        );
    }
}
