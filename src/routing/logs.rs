//! The routing logs that ESFT's model code writes: a file for each layer and rank, and in it a line for each text.

use std::collections::BTreeMap;
use std::path::Path;

use super::ExpertScores;
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_text};

impl ExpertScores {
    /// From the logs in `folder` and in its `rank_*` folders, of a model that sends a token to `chosen` of its `experts`.
    pub fn from_logs(folder: &Path, experts: usize, chosen: usize) -> Result<Self> {
        let ranks = list_dir(folder).into_iter().filter(|name| name.starts_with("rank_")).map(|name| folder.join(name));
        let mut layers = BTreeMap::<usize, Vec<_>>::new();
        for folder in [folder.to_owned()].into_iter().chain(ranks) {
            for name in list_dir(&folder) {
                let layer =
                    name.strip_prefix("expert_weights_").and_then(|rest| rest.strip_suffix(".txt")?.parse().ok());
                if let Some(layer) = layer {
                    layers.entry(layer).or_default().extend(read(&folder.join(name), experts, chosen)?);
                }
            }
        }
        if layers.is_empty() {
            return Err(Error::input(
                folder.display(),
                "there is no expert_weights_LAYER.txt here",
                "give the folder of ESFT's routing logs",
            ));
        }
        Ok(Self::of_choices(layers.into_iter(), experts, chosen))
    }
}

fn read(path: &Path, experts: usize, chosen: usize) -> Result<Vec<(u32, f32)>> {
    const SHAPE: &str = "a line has ids between tabs, then two tabs, and then as many weights";
    let mut choices = Vec::new();
    for (number, line) in (1..).zip(read_text(path)?.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let fault = |problem: &str, remedy| Error::input(format!("{}, line {number}", path.display()), problem, remedy);
        let (ids, weights) = line.split_once("\t\t").ok_or_else(|| fault("it has no weights", SHAPE))?;
        let ids: Option<Vec<u32>> = ids.split_whitespace().map(|id| id.parse().ok()).collect();
        let weight = |text: &str| text.parse().ok().filter(|weight: &f32| weight.is_finite() && *weight >= 0.0);
        let weights: Option<Vec<f32>> = weights.split_whitespace().map(weight).collect();
        let (ids, weights) = ids
            .zip(weights)
            .filter(|(ids, weights)| ids.len() == weights.len())
            .ok_or_else(|| fault("it is damaged or cut off", SHAPE))?;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= experts) {
            return Err(fault(
                &format!("it names expert {id}, and there are {experts}"),
                "give the model's number of experts as --experts",
            ));
        }
        let is_token = |ids: &[u32]| ids.len() == chosen && (1..chosen).all(|at| !ids[..at].contains(&ids[at]));
        if !ids.chunks(chosen).all(is_token) {
            return Err(fault(
                &format!("it does not have {chosen} different experts for each token"),
                "give the model's number as --per-token",
            ));
        }
        choices.extend(ids.into_iter().zip(weights));
    }
    if choices.is_empty() {
        Err(Error::input(path.display(), "no routing was recorded", "record it again, or remove the file"))
    } else {
        Ok(choices)
    }
}
