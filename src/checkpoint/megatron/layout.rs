//! Finds which file belongs to which rank, and which of several saved steps is the latest.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use super::archive;
use crate::checkpoint::file_names::{WEIGHT_FILES, has_extension, is_nemo_file};
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, parent_dir};
use crate::util::monitor::Monitor;

/// A pipeline stage, and a tensor-parallel rank within it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub pp_rank: usize,
    pub tp_rank: usize,
}

impl Rank {
    pub const FIRST: Self = Self { pp_rank: 0, tp_rank: 0 };

    /// Parses `mp_rank_<tp>` or `tp_rank_<tp>_pp_rank_<pp>`.
    fn from_dir_name(name: &str) -> Option<Self> {
        if let Some(tp_rank) = name.strip_prefix("mp_rank_") {
            return Some(Self { pp_rank: 0, tp_rank: tp_rank.parse().ok()? });
        }
        let (tp_rank, pp_rank) = name.strip_prefix("tp_rank_")?.split_once("_pp_rank_")?;
        Some(Self { pp_rank: pp_rank.parse().ok()?, tp_rank: tp_rank.parse().ok()? })
    }
}

/// The number of pipeline stages, and of tensor-parallel ranks in each.
#[derive(Clone, Copy)]
pub struct ParallelSizes {
    pub pp_size: usize,
    pub tp_size: usize,
}

impl fmt::Display for ParallelSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TP {} and PP {}", self.tp_size, self.pp_size)
    }
}

/// A folder in which the YAML and the tokenizer files may be.
pub struct ConfigDir {
    pub path: PathBuf,
    /// The path for messages, in which an unpacked folder goes by the name of its archive.
    pub display_path: PathBuf,
}

/// Where the shards of one saved step are.
pub struct ShardLayout {
    /// The folder that holds the ranks, or the archive. Messages name this path.
    pub path: PathBuf,
    /// The content of the archive, if there is one.
    pub unpacked_dir: Option<Arc<TempDir>>,
    /// The name of each rank's folder. A single shard that has no such folder has an empty name.
    pub rank_dirs: BTreeMap<Rank, String>,
    /// The name of the shard in each rank's folder.
    file_name: String,
}

impl ShardLayout {
    /// Finds the shards, or returns `None` if there are none.
    ///
    /// `path` may be a `.nemo` archive, one rank's folder or `.ckpt` file, the folder of all ranks, or the one above
    /// it.
    pub fn find(path: &Path, monitor: &dyn Monitor) -> Result<Option<Self>> {
        let is_file = is_nemo_file(path);
        if is_file && has_extension(path, "nemo") {
            return Self::from_archive(path, monitor).map(Some);
        }
        let Ok(absolute) = std::path::absolute(path) else { return Ok(None) };
        if is_file {
            let dir = parent_dir(&absolute);
            let root = if is_rank_dir(dir) { parent_dir(dir) } else { dir };
            return Self::scan(root, None, path.file_name().and_then(|name| name.to_str()), monitor);
        }
        if is_rank_dir(&absolute) {
            return Self::scan(parent_dir(&absolute), None, None, monitor);
        }

        let is_hugging_face_model = WEIGHT_FILES.iter().any(|name| path.join(name).exists());
        if !path.is_dir() || is_hugging_face_model {
            return Ok(None);
        }
        for dir in [path, &path.join("checkpoints")] {
            if let Some(layout) = Self::scan(dir, None, None, monitor)? {
                return Ok(Some(layout));
            }
            let archives: Vec<PathBuf> = files_ending_in(dir, ".nemo").iter().map(|name| dir.join(name)).collect();
            if let Some(name) = latest_file_name(&archives, monitor) {
                return Self::find(&dir.join(name), monitor);
            }
        }
        Ok(None)
    }

    fn from_archive(path: &Path, monitor: &dyn Monitor) -> Result<Self> {
        let unpacked_dir = Arc::new(archive::unpack(path, monitor)?);
        Self::scan(path, Some(unpacked_dir), None, monitor)?.ok_or_else(|| {
            let help = "give an archive of a Megatron GPT, as NeMo 1 saves it";
            Error::input(path.display(), "it holds no model_weights.ckpt", help)
        })
    }

    /// Lists the ranks in `unpacked_dir`, or else in `path`. Without a `file_name` the latest step is chosen.
    fn scan(
        path: &Path,
        unpacked_dir: Option<Arc<TempDir>>,
        file_name: Option<&str>,
        monitor: &dyn Monitor,
    ) -> Result<Option<Self>> {
        let root = unpacked_dir.as_ref().map_or(path, |dir| dir.path());
        if is_megatron_core_checkpoint(root) {
            let problem = "Megatron Core's distributed checkpoints are not supported";
            let help =
                "save it with `mcore_gpt: false`, or convert it to the Hugging Face layout with NeMo's own script";
            return Err(Error::input(path.display(), problem, help));
        }

        let mut rank_dirs: BTreeMap<Rank, String> =
            list_dir(root).into_iter().filter_map(|name| Some((Rank::from_dir_name(&name)?, name))).collect();
        let is_unsharded = rank_dirs.is_empty() || file_name.is_some_and(|name| root.join(name).is_file());
        if is_unsharded {
            rank_dirs = BTreeMap::from([(Rank::FIRST, String::new())]);
        }

        let file_name = match file_name {
            Some(name) => Some(name.to_owned()),
            None => latest_file_name(&one_shard_per_step(root, &rank_dirs), monitor),
        };
        match file_name {
            Some(file_name) => Ok(Some(Self { path: path.to_owned(), unpacked_dir, rank_dirs, file_name })),
            None if is_unsharded => Ok(None),
            None => {
                let help =
                    "give a checkpoint of NeMo; those of Megatron-LM itself (model_optim_rng.pt) are not supported";
                Err(Error::input(path.display(), "the folders of its ranks hold no .ckpt file", help))
            }
        }
    }

    /// Returns the folder on disk that holds the ranks.
    pub fn root(&self) -> &Path {
        self.unpacked_dir.as_ref().map_or(&self.path, |dir| dir.path())
    }

    /// Returns whether the folders are named for pipeline stages too.
    pub fn has_pipeline_dirs(&self) -> bool {
        self.rank_dirs.values().any(|name| name.starts_with("tp_"))
    }

    /// Returns the folders to search for the YAML and the tokenizer. A training run leaves them above its
    /// `checkpoints`.
    pub fn config_dirs(&self) -> Vec<ConfigDir> {
        let mut dirs = vec![ConfigDir { path: self.root().to_owned(), display_path: self.path.clone() }];
        if self.path.canonicalize().is_ok_and(|dir| dir.ends_with("checkpoints")) {
            let run_dir = self.path.join("..");
            dirs.push(ConfigDir { path: run_dir.clone(), display_path: run_dir });
        }
        dirs
    }

    /// Returns the path of a shard that must exist. If the `sizes` are known, the error for a missing rank gives them.
    pub fn shard_path(&self, rank: Rank, sizes: Option<ParallelSizes>) -> Result<PathBuf> {
        let Some(rank_dir) = self.rank_dirs.get(&rank) else { return Err(self.missing_rank_error(rank, sizes)) };
        let path = self.root().join(rank_dir).join(&self.file_name);
        if path.is_file() {
            return Ok(path);
        }
        let other_files = files_ending_in(parent_dir(&path), ".ckpt").join(", ");
        let problem = if other_files.is_empty() {
            format!("this rank's {} is missing", self.file_name)
        } else {
            format!("the ranks hold different steps: this one lacks {}, and has {other_files}", self.file_name)
        };
        let help = "copy that file too, or give the path of a .ckpt file whose name every rank has";
        Err(Error::input(self.path.join(rank_dir).display(), problem, help))
    }

    fn missing_rank_error(&self, rank: Rank, sizes: Option<ParallelSizes>) -> Error {
        let Rank { pp_rank, tp_rank } = rank;
        let dir_name = if pp_rank > 0 || self.has_pipeline_dirs() {
            format!("tp_rank_{tp_rank:02}_pp_rank_{pp_rank:03}")
        } else {
            format!("mp_rank_{tp_rank:02}")
        };
        let problem = match sizes {
            Some(sizes) => format!("the rank {dir_name} is missing; the first shard's sizes call for {sizes}"),
            None => format!("the rank {dir_name} is missing"),
        };
        Error::input(self.path.display(), problem, "copy the folders of all ranks")
    }
}

fn is_rank_dir(dir: &Path) -> bool {
    let name = dir.file_name().and_then(|name| name.to_str());
    dir.is_dir() && name.and_then(Rank::from_dir_name).is_some()
}

fn is_megatron_core_checkpoint(root: &Path) -> bool {
    ["common.pt", "model_weights/common.pt", "weights/common.pt"].iter().any(|file| root.join(file).exists())
}

fn files_ending_in(dir: &Path, suffix: &str) -> Vec<String> {
    list_dir(dir).into_iter().filter(|name| name.ends_with(suffix) && dir.join(name).is_file()).collect()
}

/// Returns one path for each name of a `.ckpt` file that any rank has.
fn one_shard_per_step(root: &Path, rank_dirs: &BTreeMap<Rank, String>) -> Vec<PathBuf> {
    let mut path_by_name = BTreeMap::new();
    for rank_dir in rank_dirs.values() {
        let dir = root.join(rank_dir);
        for name in files_ending_in(&dir, ".ckpt") {
            let path = dir.join(&name);
            path_by_name.insert(name, path);
        }
    }
    path_by_name.into_values().collect()
}

/// Returns the name of the file with the highest step in its name, or else of the newest, and tells the user if there
/// was a choice.
fn latest_file_name(files: &[PathBuf], monitor: &dyn Monitor) -> Option<String> {
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let latest = files.iter().max_by_key(|path| {
        let name = name_of(path);
        let step = parse_step(&name);
        // A `-last` file is a copy of the other file of its step.
        let is_original = step.is_some() && !name.contains("-last");
        let modified = path.metadata().and_then(|metadata| metadata.modified()).ok();
        (step, is_original, modified)
    })?;
    let latest = name_of(latest);
    let distinct: BTreeSet<String> = files.iter().map(|path| name_of(path).replace("-last", "")).collect();
    if distinct.len() > 1 {
        monitor.note(&format!("Of {} checkpoints, the latest is used: {latest}", distinct.len()));
    }
    Some(latest)
}

/// Parses the step from `…step=200…`, or from `NAME-LOSS-STEP-SAMPLES`, which is the name before Lightning adds the
/// keys.
fn parse_step(file_name: &str) -> Option<u64> {
    let digits = match file_name.split_once("step=") {
        Some((_, rest)) => rest.split(|c: char| !c.is_ascii_digit()).next()?,
        None => file_name.trim_end_matches(".ckpt").trim_end_matches("-last").rsplit('-').nth(1)?,
    };
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::parse_step;

    #[test]
    fn the_step_is_parsed_from_both_forms_of_a_file_name() {
        for (name, step) in [
            ("megatron_gpt--reduced_train_loss=3.10-step=200-consumed_samples=12800.0-last.ckpt", Some(200)),
            ("megatron_gpt-3.10-1000-64000.0.ckpt", Some(1000)),
            ("megatron_gpt-3.10-1000-64000-last.ckpt", Some(1000)),
            ("model_weights.ckpt", None),
        ] {
            assert_eq!(parse_step(name), step, "{name}");
        }
    }
}
