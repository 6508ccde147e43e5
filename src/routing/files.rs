//! Reads and writes the files of expert scores.

use std::path::{Path, PathBuf};

use super::heat_map;
use super::scores::{ExpertScores, FORMAT_VERSION, LayerScores};
use crate::adapter::esft::{self, ExpertSelection};
use crate::config::ExpertScore;
use crate::util::error::{Error, Result};
use crate::util::files::{check_version, read_json, write_atomically, write_json};

pub const SCORES_FILE: &str = "expert_scores.json";
pub const HEAT_MAP_FILE: &str = "experts.svg";
/// What ESFT's own code calls its file of scores.
const ESFT_SCORES_FILE: &str = "summary.json";

impl ExpertScores {
    /// Reads a file of scores, given its path or that of its folder.
    pub fn read(path: &Path) -> Result<Self> {
        const HELP: &str = "give what `temper routing score` wrote, or ESFT's summary.json";
        let path = find_scores_file(path);
        let scores: Self = read_json(&path, HELP)?;
        check_version(&path, scores.format_version.or(Some(FORMAT_VERSION)), FORMAT_VERSION)?;

        for (layer, layer_scores) in scores.token_scores.iter().chain(&scores.gate_scores) {
            if !is_valid(layer_scores) {
                let problem = format!("layer {layer} lacks an expert, or has a score below 0");
                return Err(Error::input(path.display(), problem, HELP));
            }
        }
        if scores.token_scores.is_empty() || scores.gate_scores.is_empty() {
            return Err(Error::input(path.display(), "it has no layers", HELP));
        }
        Ok(scores)
    }

    /// Writes the scores, the `selection` that was made by those of this `kind`, and a heat map of both.
    pub fn save(&self, folder: &Path, kind: ExpertScore, selection: &ExpertSelection) -> Result<()> {
        write_json(&folder.join(SCORES_FILE), self)?;
        write_json(&folder.join(esft::CONFIG_FILE), selection)?;
        write_atomically(&folder.join(HEAT_MAP_FILE), heat_map::draw(self.table(kind), kind, selection).as_bytes())
    }
}

/// Returns the file of scores within `path` if that is a folder which has one, and else `path` itself.
fn find_scores_file(path: &Path) -> PathBuf {
    let mut candidates = [SCORES_FILE, ESFT_SCORES_FILE].into_iter().map(|name| path.join(name));
    candidates.find(|candidate| candidate.exists()).unwrap_or_else(|| path.to_owned())
}

/// Returns whether a layer has experts, numbered from 0 without a gap, and no score below 0.
fn is_valid(scores: &LayerScores) -> bool {
    !scores.is_empty() && scores.keys().copied().eq(0..scores.len()) && scores.values().all(|&score| score >= 0.0)
}
