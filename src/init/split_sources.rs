//! Finds the validation and test rows that go with the training rows, and names all three in a config.

use std::path::{Path, PathBuf};

use super::toml_writer::TomlWriter;
use crate::data::{Source, Split, Table, shard_set_of, splits_in_folder};
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, parent_dir};

/// Returns where the rows of `split` are, if something beside the `train` source is named for it.
///
/// That is another sheet or list of the same `table`, other files of the same folder, or a file, a glob or a folder
/// whose name has the split's word in place of "train".
pub fn find_split(train: &Source, table: Option<&Table>, split: Split) -> Option<Source> {
    if let Some(table) = table
        && let [file] = &table.files[..]
        && table.chosen_part.as_deref().and_then(Split::named_in) == Some(Split::Train)
    {
        let part = &table.parts[split.position_in(&table.parts)?];
        return Some(Source::One(with_part(file, part)));
    }
    let find = |path: &PathBuf| {
        let in_folder = if path.is_dir() { splits_in_folder(path) } else { Vec::new() };
        if in_folder.contains(&split) { Some(path.clone()) } else { find_sibling(path, split) }
    };
    let mut found: Vec<PathBuf> = train.paths().iter().filter_map(find).collect();
    found.dedup();
    match found.len() {
        0 => None,
        1 => found.pop().map(Source::One),
        _ => Some(Source::List(found)),
    }
}

pub fn with_part(file: &Path, part: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(format!("#{part}"));
    name.into()
}

fn find_sibling(train: &Path, split: Split) -> Option<PathBuf> {
    let name = train.file_name()?.to_str()?;
    if Split::named_in(name).is_none() {
        // The file may lie in a folder that is named for its split.
        let folder = train.parent()?;
        let is_named = Split::named_in(folder.file_name()?.to_str()?) == Some(Split::Train);
        let other = if is_named { find_sibling(folder, split)? } else { return None };
        let with_same_name = other.join(name);
        return Some(if with_same_name.exists() { with_same_name } else { other });
    }
    let start = name.to_ascii_lowercase().rfind("train").filter(|_| Split::named_in(name) == Some(Split::Train))?;
    let after = &name[start + "train".len()..];
    let after = after.strip_prefix("ing").unwrap_or(after);
    let names = list_dir(parent_dir(train));
    split.words().iter().find_map(|word| {
        let wanted = format!("{}{word}{after}", &name[..start]);
        if !train.exists() {
            let pattern = glob::Pattern::new(&wanted).ok()?;
            return names.iter().any(|other| pattern.matches(other)).then(|| train.with_file_name(wanted));
        }
        // Another split may have another number of shards.
        let is_shard = shard_set_of(train).is_some();
        let without_digits = |name: &str| name.replace(|c: char| is_shard && c.is_ascii_digit(), "").to_lowercase();
        names
            .iter()
            .find(|other| without_digits(other) == without_digits(&wanted))
            .map(|other| train.with_file_name(other))
    })
}

/// Writes the key of a split, or a comment in its place if it has no source.
pub fn write_split(toml: &mut TomlWriter, split: Split, source: Option<&Source>, config_dir: &Path) -> Result<()> {
    let key = split.to_string();
    let purpose = match split {
        Split::Train => None,
        Split::Validation => Some("picks the best step"),
        Split::Test => Some("gives the final figure"),
    };
    let Some(source) = source else {
        toml.placeholder_key(&key, "FILE", purpose.unwrap_or_default());
        return Ok(());
    };
    let mut paths = Vec::new();
    for path in source.paths() {
        paths.push(toml::Value::from(path_in_config(path, config_dir)?));
    }
    let value = if matches!(source, Source::One(_)) { paths.remove(0) } else { paths.into() };
    match purpose {
        Some(purpose) => toml.key_with_comment(&key, value, purpose),
        None => toml.key(&key, value),
    }
    Ok(())
}

/// Returns how a config in `config_dir` names `file`: by a relative path if it is below that folder.
fn path_in_config(file: &Path, config_dir: &Path) -> Result<String> {
    let file = std::path::absolute(file).map_err(|cause| Error::reading(file, &cause))?;
    let config_dir = std::path::absolute(config_dir).unwrap_or_default();
    let Some(path) = file.strip_prefix(config_dir).unwrap_or(&file).to_str() else {
        let problem = "a config cannot hold this name, which is not UTF-8";
        return Err(Error::input(file.display(), problem, "rename the file"));
    };
    // In a config, these would mean the home folder, generated data and no file.
    let has_special_meaning = path.starts_with('~') || path == "synthetic" || path.is_empty();
    Ok(if has_special_meaning { format!("./{path}") } else { path.to_owned() })
}
