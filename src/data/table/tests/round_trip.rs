//! A generated table reads back as the same rows from every format and dialect, with no column known beforehand.

use std::io::Write;

use csv::{QuoteStyle, Terminator, WriterBuilder};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Map, Value, json};

use super::{read_unknown, writers};

/// Returns a header and rows, each with a number, a sentence with every awkward character, a label and an optional note.
fn tables() -> impl Strategy<Value = Vec<Vec<String>>> {
    let word = prop_oneof![4 => "[a-z]{1,7}", 1 => "[a-z,;|\t\n\"'<&{}=#é€]{1,4}[a-z]", 1 => Just("NaN".to_owned())];
    let sentence = prop::collection::vec(word, 5..10).prop_map(|words| format!("A {}", words.join(" ")));
    let row = (0..9999u32, sentence, "(red|green, blue)", "(|late|\"so\" so)");
    let names = Just(["Nr", "Message", "Team", "Remark"].map(str::to_owned).to_vec());
    let order = Just(vec![0, 1, 2, 3]).prop_shuffle();
    (names, prop::collection::vec(row, 8..30), order).prop_map(|(names, rows, order)| {
        let rows = rows.into_iter().map(|(number, text, label, note)| vec![number.to_string(), text, label, note]);
        std::iter::once(names)
            .chain(rows)
            .map(|row| order.iter().map(|&column| row[column].clone()).collect())
            .collect()
    })
}

fn to_objects(names: &[String], rows: &[Vec<String>]) -> Vec<Value> {
    rows.iter().map(|row| names.iter().cloned().zip(row.iter().cloned()).collect()).collect()
}

#[derive(Debug, Clone)]
struct Dialect {
    delimiter: u8,
    quotes_all: bool,
    uses_crlf: bool,
    has_header: bool,
    title: &'static str,
    name: &'static str,
    encoding: &'static str,
}

fn dialects() -> impl Strategy<Value = Dialect> {
    use prop::sample::select;
    let titles = select(&["", "", "Export of May\n\n", "# Source: desk\n# Rows: some\n"][..]);
    let names = select(&["rows.csv", "rows.TSV", "rows.csv.gz", "rows", "rows.dat"][..]);
    let encodings = select(&["utf-8", "utf-8 with mark", "utf-16 le", "utf-16 be", "windows-1252"][..]);
    (select(&b",;\t|"[..]), any::<[bool; 3]>(), titles, names, encodings).prop_map(
        |(delimiter, [quotes_all, uses_crlf, has_header], title, name, encoding)| Dialect {
            delimiter,
            quotes_all,
            uses_crlf,
            has_header,
            title,
            name,
            encoding,
        },
    )
}

fn write_delimited(cells: &[Vec<String>], dialect: &Dialect) -> Vec<u8> {
    let mut writer = WriterBuilder::new()
        .delimiter(dialect.delimiter)
        .quote_style(if dialect.quotes_all { QuoteStyle::Always } else { QuoteStyle::Necessary })
        .terminator(if dialect.uses_crlf { Terminator::CRLF } else { Terminator::Any(b'\n') })
        .from_writer(dialect.title.as_bytes().to_vec());
    for row in &cells[usize::from(!dialect.has_header)..] {
        writer.write_record(row).unwrap();
    }
    let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
    let with_mark = format!("\u{feff}{text}");
    let bytes: Vec<u8> = match dialect.encoding {
        "utf-8" => text.into_bytes(),
        "utf-8 with mark" => with_mark.into_bytes(),
        "utf-16 le" => with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        "utf-16 be" => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
    };
    if !dialect.name.ends_with(".gz") {
        return bytes;
    }
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&bytes).unwrap();
    encoder.finish().unwrap()
}

/// Returns the table in each layout of JSON: lines, a list, the orients of pandas, and the replies of services.
fn json_layouts(cells: &[Vec<String>]) -> Vec<String> {
    let (names, rows) = (&cells[0], &cells[1..]);
    let objects = to_objects(names, rows);
    let by_index = |values: Vec<Value>| {
        values.into_iter().enumerate().map(|(index, value)| (index.to_string(), value)).collect::<Value>()
    };
    let column = |index: usize| rows.iter().map(|row| json!(row[index])).collect::<Vec<_>>();
    let by_column = |wrap: &dyn Fn(Vec<Value>) -> Value| {
        Value::Object(
            names.iter().enumerate().map(|(index, name)| (name.clone(), wrap(column(index)))).collect::<Map<_, _>>(),
        )
    };
    vec![
        objects.iter().map(|object| format!("{object}\r\n")).collect(),
        objects.iter().map(|object| format!("{object:#}\n")).collect(),
        format!("{:#}", json!(objects)),
        json!(cells).to_string(),
        by_column(&by_index).to_string(),
        by_column(&Value::Array).to_string(),
        by_index(objects.clone()).to_string(),
        json!({ "meta": { "page": 1 }, "body": { "items": objects } }).to_string(),
        json!({ "columns": names, "index": Vec::from_iter(0..rows.len()), "data": rows }).to_string(),
        json!({ "schema": { "fields": [{ "name": "Nr" }], "pandas_version": "1.4.0" }, "data": objects }).to_string(),
        format!("{:#}", json!({ "ok": true, "errors": [], "response": { "total": 3, "tickets": objects } })),
    ]
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn delimited_text_reads_back(cells in tables(), dialect in dialects()) {
        let numbers = ["1", "2", "3", "4"].map(str::to_owned);
        let expected = to_objects(if dialect.has_header { &cells[0] } else { &numbers }, &cells[1..]);
        prop_assert_eq!(read_unknown(dialect.name, write_delimited(&cells, &dialect)).unwrap(), expected);
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn json_reads_back(cells in tables()) {
        for text in json_layouts(&cells) {
            prop_assert_eq!(read_unknown("rows.json", &text).unwrap(), to_objects(&cells[0], &cells[1..]), "{}", text);
        }
    }

    #[test]
    fn binary_formats_read_back(cells in tables()) {
        let batch = writers::arrow_batch(&cells);
        for (format, content) in [
            ("xlsx", writers::xlsx(&[("Empty", ""), ("Rows", &writers::xlsx_rows(&cells))])),
            ("ods", writers::ods(&writers::ods_rows(&cells))),
            ("parquet", writers::parquet(&cells)),
            ("arrow stream", writers::arrow_stream(&batch)),
            ("arrow file", writers::arrow_file(&batch)),
        ] {
            prop_assert_eq!(read_unknown("rows", content).unwrap(), to_objects(&cells[0], &cells[1..]), "{}", format);
        }
    }
}
