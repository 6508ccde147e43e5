//! Which files a source stands for.

use std::path::Path;

use super::read_source;
use crate::data::{ReadOptions, Source, Split};

/// Returns a folder in which each of these files has one row, with its own name.
fn folder_with(names: &[&str]) -> tempfile::TempDir {
    let dir = tempfile::Builder::new().prefix("data [1]").tempdir().unwrap();
    for name in names {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{{\"text\": \"{name}\"}}")).unwrap();
    }
    dir
}

/// Returns the names of the files that were read, or the error.
fn files_read(source: Source, split: Option<Split>) -> String {
    match read_source(&source, ReadOptions { split, ..ReadOptions::default() }) {
        Ok(rows) => rows.iter().map(|row| row["text"].as_str().unwrap()).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

fn one(dir: &Path, name: &str) -> Source {
    Source::One(dir.join(name))
}

#[test]
fn a_folder_a_glob_a_list_and_one_shard_give_the_whole_set() {
    const SHARDS: [&str; 2] = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"];
    let dir = folder_with(&[SHARDS[1], SHARDS[0], "data/test-00000-of-00001.jsonl", "README.md", ".git/a.jsonl"]);
    let dir = dir.path();
    let list = |names: &[&str]| Source::List(names.iter().map(|name| dir.join(name)).collect());
    for source in
        [one(dir, ""), one(dir, "data"), one(dir, "d*/train-*"), one(dir, SHARDS[1]), list(&[SHARDS[0], "data/train*"])]
    {
        assert_eq!(files_read(source, Some(Split::Train)), SHARDS.join(" "));
    }
    assert_eq!(files_read(list(&SHARDS[1..]), Some(Split::Train)), SHARDS[1]);
    assert_eq!(files_read(one(dir, ""), Some(Split::Test)), "data/test-00000-of-00001.jsonl");
    assert!(files_read(one(dir, ""), Some(Split::Validation)).contains("none for `validation`"));
    assert!(files_read(one(dir, ""), None).contains("several splits"));
    assert!(files_read(one(dir, "*.csv"), None).contains("none matches it"));
}

#[test]
fn held_out_files_never_join_the_training_rows_of_their_folder() {
    let dir = folder_with(&["a.jsonl", "b.jsonl", "dev/a.jsonl", "my_test.jsonl", "dataset_info.json", "state.json"]);
    assert_eq!(files_read(one(dir.path(), ""), Some(Split::Train)), "a.jsonl b.jsonl");
    assert_eq!(files_read(one(dir.path(), ""), Some(Split::Validation)), "dev/a.jsonl");

    let dir = folder_with(&["rows.jsonl", "rows.json"]);
    assert!(files_read(one(dir.path(), ""), None).contains("several formats: json, jsonl"));
}
