//! Tests that every format gives the same rows, and that a bad row is reported with its location.

mod formats;
mod round_trip;
mod sources;
mod writers;

use std::path::Path;

use serde_json::Value;

use super::{BadRows, ReadOptions, Source, Table};
use crate::util::error::Result;

/// Reads a source as a task does, and returns its rows as JSON objects.
fn read_source(source: &Source, options: ReadOptions) -> Result<Vec<Value>> {
    let mut bad_rows = BadRows::default();
    let table = Table::read(source, options, &mut bad_rows, &())?;
    bad_rows.refuse(None)?;
    Ok(table.rows.iter().map(|row| row.unpack().fields.into()).collect())
}

/// Writes a file of this name and content, and reads it without knowing any of its columns. The name may have a `#`.
fn read_unknown(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Value>> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join(name.split('#').next().unwrap()), content).unwrap();
    read_source(&Source::One(dir.path().join(name)), ReadOptions::default())
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(name)).unwrap()
}
