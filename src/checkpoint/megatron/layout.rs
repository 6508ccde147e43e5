//! Which file belongs to which rank, and which of several checkpoints is the latest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use super::archive;
use crate::checkpoint::is_nemo_file;
use crate::checkpoint::weights::WEIGHT_FILES;
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, parent_dir};
use crate::util::monitor::Monitor;

/// A pipeline stage, and a tensor-parallel rank within it.
pub type Rank = (usize, usize);

pub struct Layout {
    /// The folder that holds the ranks, or the archive, for messages.
    pub given: PathBuf,
    /// The archive's content.
    pub unpacked: Option<Arc<TempDir>>,
    /// The name of each rank's folder, which is empty if there is only one.
    pub ranks: BTreeMap<Rank, String>,
    /// That of the file in each.
    pub name: String,
}

fn rank_of(name: &str) -> Option<Rank> {
    match name.strip_prefix("mp_rank_") {
        Some(tensor) => Some((0, tensor.parse().ok()?)),
        None => {
            let (tensor, stage) = name.strip_prefix("tp_rank_")?.split_once("_pp_rank_")?;
            Some((stage.parse().ok()?, tensor.parse().ok()?))
        }
    }
}

/// From `…step=200…`, or from `NAME-LOSS-STEP-SAMPLES` as it stands before Lightning adds the keys.
fn step_in(name: &str) -> Option<u64> {
    let digits = |text: &str| text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    match name.split_once("step=") {
        Some((_, rest)) => digits(rest),
        None => name.trim_end_matches(".ckpt").trim_end_matches("-last").rsplit('-').nth(1)?.parse().ok(),
    }
}

fn ending_in(folder: &Path, end: &str) -> Vec<String> {
    list_dir(folder).into_iter().filter(|name| name.ends_with(end) && folder.join(name).is_file()).collect()
}

impl Layout {
    /// `path` is a folder of ranks or the one above it, an archive, or one rank's folder or file.
    pub fn find(path: &Path, monitor: &dyn Monitor) -> Result<Option<Self>> {
        if is_nemo_file(path) && path.extension().is_some_and(|extension| extension == "nemo") {
            let layout = Self::within(path, Some(archive::unpack(path, monitor)?.into()), None, monitor)?;
            let remedy = "give an archive of a Megatron GPT, as NeMo 1 saves it";
            return layout
                .map(Some)
                .ok_or_else(|| Error::input(path.display(), "it holds no model_weights.ckpt", remedy));
        }
        let (Ok(whole), is_file) = (std::path::absolute(path), is_nemo_file(path)) else { return Ok(None) };
        let (name, folder) = if is_file { (path.file_name(), parent_dir(&whole)) } else { (None, &*whole) };
        let is_of_rank = folder.is_dir() && folder.file_name().and_then(|name| rank_of(name.to_str()?)).is_some();
        if is_file || is_of_rank {
            let folder = if is_of_rank { parent_dir(folder) } else { folder };
            return Self::within(folder, None, name.and_then(|name| name.to_str()), monitor);
        }
        if !path.is_dir() || WEIGHT_FILES.iter().any(|name| path.join(name).exists()) {
            return Ok(None);
        }
        for folder in [path, &path.join("checkpoints")] {
            if let Some(layout) = Self::within(folder, None, None, monitor)? {
                return Ok(Some(layout));
            }
            let archives = ending_in(folder, ".nemo");
            if let Some(name) = latest(&Vec::from_iter(archives.iter().map(|name| folder.join(name))), monitor) {
                return Self::find(&folder.join(name), monitor);
            }
        }
        Ok(None)
    }

    fn within(
        given: &Path,
        unpacked: Option<Arc<TempDir>>,
        name: Option<&str>,
        monitor: &dyn Monitor,
    ) -> Result<Option<Self>> {
        let mut layout = Self { given: given.to_owned(), unpacked, ranks: BTreeMap::new(), name: String::new() };
        let folder = layout.folder().to_owned();
        if [&folder, &folder.join("model_weights"), &folder.join("weights")]
            .iter()
            .any(|at| at.join("common.pt").exists())
        {
            let remedy =
                "save it with `mcore_gpt: false`, or convert it to the Hugging Face layout with NeMo's own script";
            return Err(Error::input(
                given.display(),
                "Megatron Core's distributed checkpoints are not supported",
                remedy,
            ));
        }
        layout.ranks = list_dir(&folder).into_iter().filter_map(|name| Some((rank_of(&name)?, name))).collect();
        if layout.ranks.is_empty() || name.is_some_and(|name| folder.join(name).is_file()) {
            layout.ranks = BTreeMap::from([((0, 0), String::new())]);
        }
        let in_rank = |rank: &String| {
            ending_in(&folder.join(rank), ".ckpt").into_iter().map(|name| (name, rank.clone())).collect::<Vec<_>>()
        };
        let saved = BTreeMap::from_iter(layout.ranks.values().flat_map(in_rank));
        let files = Vec::from_iter(saved.iter().map(|(name, rank)| folder.join(rank).join(name)));
        match name.map(str::to_owned).or_else(|| latest(&files, monitor)) {
            Some(name) => Ok(Some(Self { name, ..layout })),
            None if layout.ranks.values().any(String::is_empty) => Ok(None),
            None => {
                let remedy =
                    "give a checkpoint of NeMo; those of Megatron-LM itself (model_optim_rng.pt) are not supported";
                Err(Error::input(given.display(), "the folders of its ranks hold no .ckpt file", remedy))
            }
        }
    }

    pub fn folder(&self) -> &Path {
        self.unpacked.as_ref().map_or(&self.given, |folder| folder.path())
    }

    /// Where its small files may be, each with its name for messages. A training run leaves them above its `checkpoints`.
    pub fn surroundings(&self) -> Vec<[PathBuf; 2]> {
        let is_of_run = self.given.canonicalize().is_ok_and(|folder| folder.ends_with("checkpoints"));
        let above = is_of_run.then(|| [self.given.join(".."), self.given.join("..")]);
        [[self.folder().to_owned(), self.given.clone()]].into_iter().chain(above).collect()
    }

    /// The file of a rank that must be there, as one of so many stages and ranks if that is known.
    pub fn file(&self, rank @ (stage, tensor): Rank, sizes: Option<Rank>) -> Result<PathBuf> {
        let Some(folder) = self.ranks.get(&rank) else {
            let has_stages = stage > 0 || self.ranks.values().any(|name| name.starts_with("tp_"));
            let name = if has_stages {
                format!("tp_rank_{tensor:02}_pp_rank_{stage:03}")
            } else {
                format!("mp_rank_{tensor:02}")
            };
            let reason =
                sizes.map(|(stages, ranks)| format!("; the first shard's sizes call for TP {ranks} and PP {stages}"));
            let problem = format!("the rank {name} is missing{}", reason.unwrap_or_default());
            return Err(Error::input(self.given.display(), problem, "copy the folders of all ranks"));
        };
        let path = self.folder().join(folder).join(&self.name);
        if path.is_file() {
            return Ok(path);
        }
        let others = ending_in(parent_dir(&path), ".ckpt").join(", ");
        let problem = match &others[..] {
            "" => format!("this rank's {} is missing", self.name),
            _ => format!("the ranks hold different steps: this one lacks {}, and has {others}", self.name),
        };
        let remedy = "copy that file too, or give the path of a .ckpt file whose name every rank has";
        Err(Error::input(self.given.join(folder).display(), problem, remedy))
    }
}

/// The name of the file with the highest step in its name, or else of the newest. The user is told of a choice.
fn latest(files: &[PathBuf], monitor: &dyn Monitor) -> Option<String> {
    let name = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let age = |path: &PathBuf| path.metadata().and_then(|metadata| metadata.modified()).ok();
    // A `-last` file is a copy of the one of its step.
    let order = |path: &&PathBuf| {
        let step = step_in(&name(path));
        (step, step.is_some() && !name(path).contains("-last"), age(path))
    };
    let chosen = name(files.iter().max_by_key(order)?);
    let count = BTreeSet::from_iter(files.iter().map(|path| name(path).replace("-last", ""))).len();
    if count > 1 {
        monitor.note(&format!("Of {count} checkpoints, the latest is used: {chosen}"));
    }
    Some(chosen)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_step_is_found_in_both_spellings_of_a_name() {
        for (name, step) in [
            ("megatron_gpt--reduced_train_loss=3.10-step=200-consumed_samples=12800.0-last.ckpt", Some(200)),
            ("megatron_gpt-3.10-1000-64000.0.ckpt", Some(1000)),
            ("megatron_gpt-3.10-1000-64000-last.ckpt", Some(1000)),
            ("model_weights.ckpt", None),
        ] {
            assert_eq!(super::step_in(name), step, "{name}");
        }
    }
}
