//! Finds the files that a file's name, a folder, a glob or a list of them stands for.

use std::collections::{BTreeSet, HashSet};
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use glob::{MatchOptions, Pattern};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::data::split::Split;
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, parent_dir};
use crate::util::monitor::Monitor;

const TABLE_EXTENSIONS: [&str; 11] =
    ["arrow", "csv", "json", "jsonl", "ndjson", "ods", "parquet", "tsv", "xls", "xlsm", "xlsx"];
const TEXT_EXTENSIONS: [&str; 2] = ["md", "txt"];
/// The names, without an extension, of the files that describe a data set.
const METADATA_NAMES: [&str; 7] =
    ["readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state"];
/// How the names begin of hidden files, and of those that `datasets` and Excel keep beside the data.
const TEMPORARY_PREFIXES: [&str; 3] = [".", "cache-", "~$"];
/// How many levels of folders are searched. A repository on the Hub has its files at most three deep.
const MAX_FOLDER_DEPTH: usize = 4;

/// Where the rows of a split are. Each path is a file, a folder or a glob.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a list of paths, or one path as a string")]
pub enum Source {
    /// If it names a shard, it stands for all the shards of that set.
    One(PathBuf),
    /// A shard in a list stands only for itself.
    List(Vec<PathBuf>),
}

pub(super) struct SourceFile {
    pub path: PathBuf,
    /// The sheet or list that follows a `#` in the name.
    pub part: Option<String>,
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths: Vec<String> = self.paths().iter().map(|path| path.display().to_string()).collect();
        f.write_str(&paths.join(", "))
    }
}

impl Source {
    pub fn paths(&self) -> &[PathBuf] {
        match self {
            Self::One(path) => std::slice::from_ref(path),
            Self::List(paths) => paths,
        }
    }

    /// Returns the files in the order in which they are read. Of a folder, they are those of `split`.
    pub(super) fn files(&self, split: Option<Split>, monitor: &dyn Monitor) -> Result<Vec<SourceFile>> {
        let mut files = Vec::new();
        for path in self.paths() {
            if !path.exists()
                && let Some(file) = file_with_part(path)
            {
                files.push(file);
                continue;
            }
            let paths = match self {
                _ if path.is_dir() => files_in_folder(path, split, monitor)?,
                _ if !path.exists() && path.to_string_lossy().contains(['*', '?', '[']) => matching_files(path)?,
                Self::One(_) if path.exists() => with_other_shards(path, monitor),
                _ => vec![path.clone()],
            };
            files.extend(paths.into_iter().map(|path| SourceFile { path, part: None }));
        }
        let mut seen = HashSet::new();
        files.retain(|file| seen.insert((file.path.clone(), file.part.clone())));
        if !matches!(self, Self::List(_)) {
            warn_of_missing_shards(&files, monitor);
        }
        Ok(files)
    }
}

/// Parses a name such as `book.xlsx#Tickets`, if the file before a `#` exists.
fn file_with_part(path: &Path) -> Option<SourceFile> {
    let name = path.file_name()?.to_str()?;
    let candidates = name.match_indices('#').map(|(offset, _)| SourceFile {
        path: path.with_file_name(&name[..offset]),
        part: Some(name[offset + 1..].to_owned()),
    });
    candidates.into_iter().find(|file| file.path.is_file())
}

/// Returns the files that a glob matches, in the order of their names.
fn matching_files(glob: &Path) -> Result<Vec<PathBuf>> {
    // The folders that exist are no pattern, whatever characters their names have.
    let folder = glob.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(Path::new(""));
    let escaped_folder = PathBuf::from(Pattern::escape(&folder.to_string_lossy()));
    let pattern = escaped_folder.join(glob.strip_prefix(folder).unwrap_or(glob));
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let matches = glob::glob_with(&pattern.to_string_lossy(), options).map_err(|cause| {
        Error::input(glob.display(), format!("there is no such file, and it is no glob: {}", cause.msg), "correct it")
    })?;
    let mut files = Vec::new();
    for found in matches {
        files.push(found.map_err(|cause| Error::reading(cause.path(), cause.error()))?);
    }
    files.retain(|path| path.is_file());
    if files.is_empty() {
        return Err(Error::input(glob.display(), "there is no such file, and none matches it", "check the path"));
    }
    Ok(files)
}

/// A data file within a folder.
struct FolderFile {
    path: PathBuf,
    /// The split that its name, or else that of a folder around it, tells.
    split: Option<Split>,
}

/// Returns the tables in a folder and below it, or its plain texts if it has no table.
fn list_data_files(folder: &Path) -> Vec<FolderFile> {
    let mut files = Vec::new();
    add_files(folder, None, MAX_FOLDER_DEPTH, &mut files);
    let has_extension = |file: &FolderFile, names: &[&str]| names.contains(&extension(&file.path).as_str());
    let has_tables = files.iter().any(|file| has_extension(file, &TABLE_EXTENSIONS));
    files.retain(|file| has_extension(file, if has_tables { &TABLE_EXTENSIONS } else { &TEXT_EXTENSIONS }));
    files
}

fn add_files(folder: &Path, folder_split: Option<Split>, depth: usize, files: &mut Vec<FolderFile>) {
    for name in list_dir(folder) {
        let stem = name.split('.').next().unwrap_or_default().to_lowercase();
        let is_metadata = METADATA_NAMES.contains(&stem.as_str()) && (stem != "state" || name == "state.json");
        if is_metadata || TEMPORARY_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            continue;
        }
        let path = folder.join(&name);
        // The title of a document may have a word such as "test" in it.
        let is_title =
            TEXT_EXTENSIONS.contains(&extension(&path).as_str()) && stem.contains(|c: char| !c.is_alphabetic());
        let split = Split::named_in(&name).filter(|_| !is_title).or(folder_split);
        if !path.is_dir() {
            files.push(FolderFile { path, split });
        } else if depth > 1 {
            add_files(&path, split, depth - 1, files);
        }
    }
}

/// Returns the splits for which a folder has files by name.
pub fn splits_in_folder(folder: &Path) -> Vec<Split> {
    let files = list_data_files(folder);
    Split::ALL.into_iter().filter(|&split| files.iter().any(|file| file.split == Some(split))).collect()
}

/// Returns a folder's data files. If their names tell several splits apart, they are those of `split`.
fn files_in_folder(folder: &Path, split: Option<Split>, monitor: &dyn Monitor) -> Result<Vec<PathBuf>> {
    const NAME_THEM_HELP: &str = "name the files, or a glob for them such as \"data/train-*.parquet\"";
    let mut files = list_data_files(folder);
    let Some(first) = files.first() else {
        return Err(Error::input(folder.display(), "the folder has no data files", "check the path"));
    };
    if files.iter().any(|file| file.split != first.split) {
        // Beside files that are named for another split, those that are named for none are the training rows.
        let has_named_files = split.is_some() && files.iter().any(|file| file.split == split);
        let wanted = if has_named_files || split != Some(Split::Train) { split } else { None };
        let unnamed: Vec<&FolderFile> = files.iter().filter(|file| file.split.is_none()).collect();
        if has_named_files && split == Some(Split::Train) && !unnamed.is_empty() {
            monitor.note(&format!("{} named for no split, and not read", describe_files(&unnamed)));
        }
        files.retain(|file| split.is_some() && file.split == wanted);
    }
    if files.is_empty() {
        let problem = match split {
            Some(split) => format!("the folder has the files of several splits, but none for `{split}`"),
            None => "the folder has the files of several splits".to_owned(),
        };
        return Err(Error::input(folder.display(), problem, NAME_THEM_HELP));
    }
    // Two formats in one folder are usually the same rows twice, or one of them is no data at all.
    let extensions: BTreeSet<String> = files.iter().map(|file| extension(&file.path)).collect();
    if extensions.len() > 1 && !extensions.iter().all(|name| TEXT_EXTENSIONS.contains(&name.as_str())) {
        let problem = format!("the folder has files of several formats: {}", Vec::from_iter(extensions).join(", "));
        return Err(Error::input(folder.display(), problem, NAME_THEM_HELP));
    }
    Ok(files.into_iter().map(|file| file.path).collect())
}

/// Returns the start of a sentence about some files, such as "a.csv and 2 more files are".
fn describe_files(files: &[&FolderFile]) -> String {
    match files.len() {
        1 => format!("{} is", files[0].path.display()),
        count => format!("{} and {} more files are", files[0].path.display(), count - 1),
    }
}

/// The shards of one table, which are named as in `train-00000-of-00002.parquet`.
#[derive(PartialEq)]
pub struct ShardSet {
    /// The path up to a shard's number.
    prefix: PathBuf,
    extension: String,
    num_shards: usize,
}

/// Returns the set to which a file belongs, if its name is that of a shard.
pub fn shard_set_of(path: &Path) -> Option<ShardSet> {
    static SHARD_NAME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(.*?)[0-9]{3,}-of-([0-9]{3,})").expect("a valid pattern"));
    let captures = SHARD_NAME.captures(path.file_name()?.to_str()?)?;
    let prefix = parent_dir(path).join(&captures[1]);
    Some(ShardSet { prefix, extension: extension(path), num_shards: captures[2].parse().ok()? })
}

/// Returns all the shards of the set to which `path` belongs, or `path` alone if it is no shard.
fn with_other_shards(path: &Path, monitor: &dyn Monitor) -> Vec<PathBuf> {
    let Some(set) = shard_set_of(path) else { return vec![path.to_owned()] };
    let paths = list_dir(parent_dir(path)).into_iter().map(|name| path.with_file_name(name));
    let shards: Vec<PathBuf> = paths.filter(|other| shard_set_of(other).as_ref() == Some(&set)).collect();
    if shards.len() < 2 {
        return vec![path.to_owned()];
    }
    monitor.note(&format!(
        "{} is one of {} shards, and all of them are read; in a list, it would stand only for itself",
        path.display(),
        shards.len()
    ));
    shards
}

fn warn_of_missing_shards(files: &[SourceFile], monitor: &dyn Monitor) {
    let Some(set) = files.first().and_then(|file| shard_set_of(&file.path)) else { return };
    let num_found = files.iter().filter(|file| shard_set_of(&file.path).as_ref() == Some(&set)).count();
    if num_found < set.num_shards {
        monitor.warning(&format!(
            "{}: only {num_found} of the {} shards are read; fetch the others, or list the files if that is meant",
            files[0].path.display(),
            set.num_shards
        ));
    }
}

/// Returns a file's extension in lower case, ignoring a final `.gz`.
pub fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let extension = name.trim_end_matches(".gz").rsplit_once('.').map(|(_, extension)| extension);
    extension.unwrap_or_default().to_owned()
}
