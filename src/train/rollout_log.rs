//! `outputs/rollouts.jsonl`: some of the groups of replies that each step has sampled, with their grades.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::generate::FinishReason;
use crate::task::Grade;
use crate::util::error::{Error, Result};
use crate::util::files::parent_dir;

/// The file's path within the run's folder.
pub const ROLLOUTS_FILE: &str = "outputs/rollouts.jsonl";
const FORMAT_VERSION: u64 = 1;
/// The most replies that are saved of one group: half of them its best, and half its worst.
const MAX_SAVED_REPLIES: usize = 16;

/// The replies that were sampled for one prompt. It is one line of the file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedGroup {
    format_version: u64,
    pub step: usize,
    pub input: String,
    pub target: String,
    /// In the order of their rewards, the highest first. There is at least one.
    pub replies: Vec<SavedReply>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedReply {
    pub text: String,
    /// What training took the reply to be worth.
    pub reward: f64,
    pub finish_reason: FinishReason,
    #[serde(flatten)]
    pub grade: Grade,
}

impl SavedGroup {
    pub fn new(step: usize, input: &str, target: &str, mut replies: Vec<SavedReply>) -> Self {
        replies.sort_by(|a, b| b.reward.total_cmp(&a.reward));
        if replies.len() > MAX_SAVED_REPLIES {
            replies.drain(MAX_SAVED_REPLIES / 2..replies.len() - MAX_SAVED_REPLIES / 2);
        }
        Self { format_version: FORMAT_VERSION, step, input: input.to_owned(), target: target.to_owned(), replies }
    }

    pub fn best(&self) -> &SavedReply {
        &self.replies[0]
    }

    pub fn worst(&self) -> &SavedReply {
        &self.replies[self.replies.len() - 1]
    }
}

/// The indices of the first of the highest rewards, and of the first of the lowest.
pub struct Extremes {
    pub highest: usize,
    pub lowest: usize,
}

impl Extremes {
    pub fn of(rewards: &[f64]) -> Self {
        let mut extremes = Self { highest: 0, lowest: 0 };
        for (index, &reward) in rewards.iter().enumerate() {
            if reward > rewards[extremes.highest] {
                extremes.highest = index;
            }
            if reward < rewards[extremes.lowest] {
                extremes.lowest = index;
            }
        }
        extremes
    }
}

/// Returns the indices of the groups that are saved of a step with these `rewards`, in order: the first, which is as good
/// as a random one, and those with the highest and the lowest reward.
pub fn groups_to_save(rewards: &[f64], group_size: usize) -> Vec<usize> {
    let Extremes { highest, lowest } = Extremes::of(rewards);
    let mut groups = vec![0, highest / group_size, lowest / group_size];
    groups.sort_unstable();
    groups.dedup();
    groups
}

pub fn append(path: &Path, groups: &[SavedGroup]) -> Result<()> {
    if groups.is_empty() {
        return Ok(());
    }
    let lines: String = groups.iter().map(|group| format!("{}\n", json!(group))).collect();
    fs::create_dir_all(parent_dir(path))
        .and_then(|()| File::options().append(true).create(true).open(path))
        .and_then(|mut file| file.write_all(lines.as_bytes()))
        .map_err(|error| Error::writing(path, &error))
}

/// Drops the groups of the steps after `step`, and any line that a killed run left unfinished.
pub fn rewind(path: &Path, step: usize) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    let kept_bytes = visit_groups(path, |group| group.step <= step)?;
    let file = File::options().write(true).open(path);
    file.and_then(|file| file.set_len(kept_bytes)).map_err(|error| Error::writing(path, &error))
}

/// The saved groups of a run's first step and of its last.
#[derive(Default)]
pub struct FirstAndLastGroups {
    pub first: Vec<SavedGroup>,
    /// It is empty if only one step has saved any.
    pub last: Vec<SavedGroup>,
}

impl FirstAndLastGroups {
    /// Both are empty if there is no such file.
    pub fn read(path: &Path) -> Result<Self> {
        let mut groups = Self::default();
        if path.exists() {
            visit_groups(path, |group| {
                if groups.first.first().is_none_or(|first| first.step == group.step) {
                    groups.first.push(group);
                } else {
                    groups.last.retain(|earlier| earlier.step == group.step);
                    groups.last.push(group);
                }
                true
            })?;
        }
        Ok(groups)
    }
}

/// Gives `visit` each group until it returns false, or a line is damaged. Returns the bytes of the lines before that.
fn visit_groups(path: &Path, mut visit: impl FnMut(SavedGroup) -> bool) -> Result<u64> {
    let read_error = |error: io::Error| Error::reading(path, &error);
    let mut reader = BufReader::new(File::open(path).map_err(read_error)?);
    let mut num_bytes = 0;
    loop {
        let mut line = Vec::new();
        reader.read_until(b'\n', &mut line).map_err(read_error)?;
        let group = line.strip_suffix(b"\n").and_then(|json| serde_json::from_slice::<SavedGroup>(json).ok());
        if !group.filter(|group| !group.replies.is_empty()).is_some_and(&mut visit) {
            return Ok(num_bytes);
        }
        num_bytes += line.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::groups_to_save;

    #[test]
    fn the_first_group_is_saved_with_those_of_the_best_and_the_worst_reply() {
        assert_eq!(groups_to_save(&[0.0, 0.0, 0.5, 0.5, -1.0, 0.0, 0.0, 2.0], 2), [0, 2, 3]);
        assert_eq!(groups_to_save(&[1.0; 8], 2), [0]);
    }
}
