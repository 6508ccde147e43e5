//! The layout of `src/`: imports run one way between its folders, and in no circle between its files.

mod import_graph;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use import_graph::{Import, imports};

/// The folders of `src/`, lowest layer first. A folder may import from its own layer and from those before it.
const LAYERS: &[&[&str]] = &[
    &["util", "distributed"],
    &["report", "linear"],
    &["backend"],
    &["optim"],
    &["checkpoint"],
    &["data"],
    &["adapter"],
    &["model"],
    &["config"],
    &["generate"],
    &["pretrained"],
    &["routing"],
    &["export"],
    &["task"],
    &["memory"],
    &["method"],
    &["train"],
    &["physics"],
    &["init"],
    &["bench"],
    &["api"],
    &["serve"],
    &["cli"],
];

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Returns the index in [`LAYERS`] of a file that is relative to `src/`. `lib.rs` is above every folder.
fn layer_of(file: &Path) -> usize {
    let folder = file.iter().next().unwrap().to_str().unwrap();
    if folder == "lib.rs" {
        return LAYERS.len();
    }
    let layer = LAYERS.iter().position(|layer| layer.contains(&folder));
    layer.unwrap_or_else(|| panic!("src/{folder} is in no layer; add it to `LAYERS`"))
}

fn describe(import: &Import) -> String {
    format!("{} imports `{}` from {}", import.importer.display(), import.item, import.definer.display())
}

/// Describes each import from a higher layer.
fn upward_imports(imports: &BTreeSet<Import>) -> Vec<String> {
    imports.iter().filter(|import| layer_of(&import.definer) > layer_of(&import.importer)).map(describe).collect()
}

/// Describes the shortest circle through each file that is in one. A re-export is no link of a circle.
fn circles(imports: &BTreeSet<Import>) -> BTreeSet<String> {
    let mut imports_by_file = BTreeMap::<&Path, Vec<&Import>>::new();
    for import in imports.iter().filter(|import| !import.is_reexport) {
        imports_by_file.entry(&import.importer).or_default().push(import);
    }
    let mut circles = BTreeSet::new();
    for start in imports_by_file.keys() {
        if let Some(mut circle) = shortest_circle(start, &imports_by_file) {
            // Each of its files finds the same circle, so it is written from the first of them by name.
            let first = (0..circle.len()).min_by_key(|&index| &circle[index].importer).unwrap();
            circle.rotate_left(first);
            circles.insert(circle.into_iter().map(describe).collect::<Vec<_>>().join("; "));
        }
    }
    circles
}

/// Searches breadth first for a chain of imports that leads from `start` back to it.
fn shortest_circle<'a>(start: &Path, imports_by_file: &BTreeMap<&Path, Vec<&'a Import>>) -> Option<Vec<&'a Import>> {
    let mut visited = BTreeSet::new();
    let mut chains: VecDeque<Vec<&Import>> = imports_by_file[start].iter().map(|&import| vec![import]).collect();
    while let Some(chain) = chains.pop_front() {
        let end = chain[chain.len() - 1].definer.as_path();
        if end == start {
            return Some(chain);
        }
        if visited.insert(end) {
            for &next in imports_by_file.get(end).into_iter().flatten() {
                chains.push_back([&chain[..], &[next]].concat());
            }
        }
    }
    None
}

#[test]
fn only_the_crate_roots_are_loose_files() {
    let entries = fs::read_dir(src()).unwrap().map(Result::unwrap);
    let files = entries.filter(|entry| entry.path().is_file()).map(|entry| entry.file_name().into_string().unwrap());
    let mut files: Vec<String> = files.filter(|name| !name.starts_with('.')).collect();
    files.sort();
    assert_eq!(files, ["lib.rs", "main.rs"], "every other file belongs in a folder of src/");
}

#[test]
fn no_folder_imports_from_a_higher_layer() {
    let upward = upward_imports(&imports(&src()));
    assert!(upward.is_empty(), "these imports run against the order of `LAYERS`:\n{}", upward.join("\n"));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles: Vec<String> = circles(&imports(&src())).into_iter().collect();
    assert!(circles.is_empty(), "each line is a circle of imports:\n{}", circles.join("\n"));
}

/// Returns the imports of a small crate in which `data/table.rs` has this text, and `model/decoder.rs` imports from it.
fn imports_with_table_file(text: &str) -> BTreeSet<Import> {
    let src = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("lib.rs", "mod data; mod model; pub use model::Decoder;"),
        ("data/mod.rs", "mod table; pub use table::*;"),
        ("data/table.rs", &format!("pub struct Table;\n{text}")),
        ("model/mod.rs", "mod decoder; pub use decoder::Decoder;"),
        ("model/decoder.rs", "pub struct Decoder(crate::data::Table);"),
    ] {
        let path = src.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    imports(src.path())
}

#[test]
fn the_checks_see_every_way_to_write_an_import() {
    let upward = "data/table.rs imports `Decoder` from model/decoder.rs";
    let circle = format!("{upward}; model/decoder.rs imports `Table` from data/table.rs");
    for text in [
        "use crate::model::Decoder;",
        "use crate::{\n    data::Table as Rows,\n    model::{Decoder as Model},\n};",
        "use crate::Decoder;",
        "use super::super::model::Decoder;",
        "use crate::model::*; fn run(_: Decoder) {}",
        "use crate::model::{self}; fn run(_: Vec<model::Decoder>) {}",
        "fn run() { crate::model::Decoder::new(); }",
        "fn run() { use crate::model::Decoder; }",
        "fn run() { vec![crate::model::Decoder::new()]; }",
    ] {
        let imports = imports_with_table_file(text);
        assert_eq!(upward_imports(&imports), [upward], "{text}");
        assert_eq!(circles(&imports), BTreeSet::from([circle.clone()]), "{text}");
    }
}

#[test]
fn the_checks_ignore_tests_and_doc_comments() {
    for text in [
        "#[cfg(test)] mod tests { use crate::model::Decoder; }",
        "#[cfg(test)] use crate::model::Decoder;",
        "impl Table { #[cfg(test)] fn run(_: crate::model::Decoder) {} }",
        "/// See [`crate::model::Decoder`].\nfn run() {}",
    ] {
        let imports = imports_with_table_file(text);
        assert!(upward_imports(&imports).is_empty() && circles(&imports).is_empty(), "{text}");
    }
}
