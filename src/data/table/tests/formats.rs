//! The variations of each format, and its errors.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::types::{Int8Type, Int64Type};
use arrow_array::{ArrayRef, Date32Array, DictionaryArray, Float32Array, Int64Array, ListArray, RecordBatch};
use serde_json::{Value, json};

use super::{fixture, read_unknown, writers};
use crate::data::read_rows;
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
    for row in read_rows(&path, &["text", "label"], &())? {
        examples.push(Example { text: row.non_blank_text("text")?, label: row.non_blank_text("label")? });
    }
    Ok(examples)
}

/// Returns the rows that the files of every format hold.
fn expected_rows() -> [Example; 2] {
    [example("a, \"b\"\nc", "1"), example("é", "2")]
}

fn cells(rows: &[&[&str]]) -> Vec<Vec<String>> {
    rows.iter().map(|row| row.iter().map(|&cell| cell.to_owned()).collect()).collect()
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
    let prose = "It holds images, text, and video.\nIt is old, slow, and small.\n";
    assert_eq!(read_unknown("a.txt", prose).unwrap(), [json!({ "text": prose.trim() })]);
    assert_eq!(read_unknown("a.txt", "\tOne line.\n\tAnother.").unwrap().len(), 1);
    assert!(
        read("a.csv", "said,intent\nwho,label\na,b\n").unwrap_err().to_string().contains("line 2: `text` is missing")
    );
}

#[test]
fn plain_text_is_read_by_paragraph() {
    let rows = read_unknown("a.txt", "[1] One\r\ntwo\r\n \r\n\r\nThree\n").unwrap();
    assert_eq!(rows, [json!({ "text": "[1] One\ntwo" }), json!({ "text": "Three" })]);
}

#[test]
fn a_header_is_told_from_data_by_its_values() {
    const ROWS: &str = "Where is my new red bicycle now?,late\nThe box came with a hole in it,broken\nIt is a week over the date,late\n\
        One of the two cups has a crack,broken\n";
    let names_of = |start: &str| {
        let rows = read_unknown("a.csv", format!("{start}{ROWS}")).unwrap();
        (rows[0].as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" "), rows.len())
    };
    for title in ["", "Our export\n", "Export, May\n\n", "Made by:,desk\n", "Tickets,\n"] {
        assert_eq!(names_of(&format!("{title}Mail,Desk\n")), ("Mail Desk".to_owned(), 4), "{title}");
    }
    assert_eq!(names_of("0,1\n"), ("0 1".to_owned(), 4));
    assert_eq!(names_of(""), ("1 2".to_owned(), 4));
    assert_eq!(names_of("Our export\n\n"), ("1 2".to_owned(), 4));
    // A label may be the name of a usual column.
    let error = read("a.csv", ROWS.replace("late", "label")).unwrap_err().to_string();
    assert!(error.contains("line 1: `text` is missing"), "{error}");
}

#[test]
fn punctuation_that_every_line_has_is_no_delimiter() {
    let first_row = |name: &str, header: &str, line: &dyn Fn(usize) -> String| {
        read_unknown(name, format!("{header}{}", (0..8).map(line).collect::<String>())).unwrap().remove(0)
    };
    assert_eq!(
        first_row("a.csv", "Review\n", &|i| format!("Good cup {i}; would buy again\n")),
        json!({ "Review": "Good cup 0; would buy again" })
    );
    assert_eq!(
        first_row("a.csv", "", &|i| format!("It is cup {i},a|b|c\n")),
        json!({ "1": "It is cup 0", "2": "a|b|c" })
    );
    assert_eq!(
        first_row("a.csv", "", &|i| format!("Hi, cup {i}, thanks;a\n")),
        json!({ "1": "Hi, cup 0, thanks", "2": "a" })
    );
    assert_eq!(
        first_row("a.txt", "", &|i| format!("ANN:\tGo {i}.\nBO:\tNo.\n\n")),
        json!({ "text": "ANN:\tGo 0.\nBO:\tNo." })
    );
    assert!(first_row("a.txt", "", &|i| format!("{i},000 people came.\n")).get("text").is_some());
}

#[test]
fn pythons_nan_is_a_missing_value() {
    let rows = read_unknown("a.jsonl", "{\"a\": NaN, \"b\": \"\\\" NaN\"}\n{\"a\": [-Infinity], \"b\": 1}").unwrap();
    assert_eq!(rows, [json!({ "a": null, "b": "\" NaN" }), json!({ "a": [null], "b": 1 })]);
}

#[test]
fn a_lone_object_with_lists_is_a_row_and_several_lists_need_a_name() {
    let row = json!({ "messages": [{ "role": "user", "content": "Hi" }], "tools": [{ "name": "f" }] });
    assert_eq!(read_unknown("a.json", row.to_string()).unwrap(), [row]);

    let lists = json!({ "old": [{ "a": 1 }], "new": [{ "a": 2 }] }).to_string();
    assert!(read_unknown("a.json", &lists).unwrap_err().to_string().contains("several tables: `old`, `new`"));
    assert_eq!(read_unknown("a.json#New", &lists).unwrap(), [json!({ "a": 2 })]);
    assert!(read_unknown("a.json#neww", &lists).unwrap_err().to_string().contains("did you mean `new`?"));
    assert!(read_unknown("a.csv#new", "a,b\n1,2").unwrap_err().to_string().contains("`#new` means nothing"));
}

#[test]
fn a_sheet_is_read_below_its_title_and_named_in_errors() {
    let table = cells(&[&["Export"], &[], &["text", "label"], &["a, \"b\"\nc", "1"], &["é", "2"]]);
    let rows = writers::xlsx_rows(&table);
    assert_eq!(
        read("a.xlsx", writers::xlsx(&[("Notes", "<row><c><v>1</v></c></row>"), ("May", &rows)])).unwrap(),
        expected_rows()
    );

    let with_error = format!("{rows}<row><c><v>7</v></c><c t=\"e\"><v>#N/A</v></c></row>");
    let error = read("a.xlsx", writers::xlsx(&[("May", &with_error)])).unwrap_err().to_string();
    assert!(error.contains("a.xlsx#May, row 6: `label` is null"), "{error}");

    let two_sheets = writers::xlsx(&[("May", &with_error), ("June", &rows)]);
    assert!(read_unknown("a.xlsx", &two_sheets).unwrap_err().to_string().contains("a.xlsx#May"));
    assert_eq!(read_unknown("a.xlsx#June", &two_sheets).unwrap().len(), 2);
}

#[test]
fn a_workbook_that_unpacks_past_the_limit_is_refused() {
    let repeated = "<table:table-row table:number-rows-repeated=\"1000000\">\
        <table:table-cell table:number-columns-repeated=\"90\" office:value-type=\"string\"><text:p>a</text:p></table:table-cell>\
        </table:table-row>";
    // The central directory of this archive declares a gigabyte for its first member.
    let mut declared = writers::xlsx(&[("A", "")]);
    let entry = declared.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    declared[entry + 24..entry + 28].copy_from_slice(&(1u32 << 30).to_le_bytes());
    for content in [writers::ods(repeated), declared.clone()] {
        assert!(read_unknown("a", content).unwrap_err().to_string().contains("over the limit"));
    }
    declared[entry + 24..entry + 28].copy_from_slice(&1u32.to_le_bytes());
    assert!(read_unknown("a", declared).unwrap_err().to_string().contains("cannot be read as a workbook"));
}

#[test]
fn arrow_has_its_types_as_json_and_its_labels_by_name() {
    let tags = ListArray::from_iter_primitive::<Int64Type, _, _>([Some(vec![Some(1), Some(0)]), None]);
    let columns: [(&str, ArrayRef); 5] = [
        ("label", Arc::new(Int64Array::from(vec![1, -1]))),
        ("tags", Arc::new(tags)),
        ("kind", Arc::new(DictionaryArray::<Int8Type>::from_iter(["x", "y"]))),
        ("score", Arc::new(Float32Array::from(vec![0.1, f32::NAN]))),
        ("day", Arc::new(Date32Array::from(vec![Some(1), None]))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let class_label = json!({ "names": ["no", "yes"], "_type": "ClassLabel" });
    let features = json!({ "label": class_label, "tags": { "feature": class_label, "_type": "List" } });
    let metadata = HashMap::from([("huggingface".to_owned(), json!({ "info": { "features": features } }).to_string())]);
    let schema = batch.schema().as_ref().clone().with_metadata(metadata);
    let rows = read_unknown("a.arrow", writers::arrow_stream(&batch.with_schema(schema.into()).unwrap())).unwrap();
    let expected: [Value; 2] = [
        json!({ "label": "yes", "tags": ["yes", "no"], "kind": "x", "score": 0.1, "day": "1970-01-02 00:00:00" }),
        json!({ "label": null, "tags": null, "kind": "y", "score": null, "day": null }),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn all_bad_rows_are_named_at_once() {
    let error = read("a.csv", "text,label\na,1\n\"b,2\nc,3,4\nd,5\ne\n").unwrap_err().to_string();
    for part in ["3 rows cannot be used", "line 3: a quote is opened", "line 4: the row has 3", "line 6: the row has 1"]
    {
        assert!(error.contains(part), "{error}");
    }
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
        ("a.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 1\n", "a Git LFS pointer"),
        ("a.jsonl", "<!DOCTYPE html>\n<html>", "a web page"),
        ("a.bin", "one two", "format is not recognised"),
    ] {
        let message = read(name, content).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains(expected), "{message}");
    }
}

#[test]
fn a_parquet_dictionary_cannot_stand_for_endless_text() {
    let mut table = vec![vec!["a".repeat(500_000)]; 600];
    table[0][0] = "text".to_owned();
    assert!(read("a.parquet", writers::parquet(&table)).unwrap_err().to_string().contains("over the limit"));
}
