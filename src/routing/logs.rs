//! Reads the routing logs that ESFT's model code writes: a file for each layer and rank, with a line for each text.

use std::collections::BTreeMap;
use std::path::Path;

use super::scores::ExpertScores;
use crate::backend::ExpertChoice;
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_text};

impl ExpertScores {
    /// Scores the experts from the logs in `folder` and in its `rank_*` folders. The model that wrote them sends each
    /// token to `top_k` of `num_experts`.
    pub fn from_logs(folder: &Path, num_experts: usize, top_k: usize) -> Result<Self> {
        let mut folders = vec![folder.to_owned()];
        for name in list_dir(folder) {
            if name.starts_with("rank_") {
                folders.push(folder.join(name));
            }
        }

        let mut choices_by_layer = BTreeMap::<usize, Vec<ExpertChoice>>::new();
        for folder in folders {
            for name in list_dir(&folder) {
                if let Some(layer) = layer_of_log(&name) {
                    let choices = read_log(&folder.join(name), num_experts, top_k)?;
                    choices_by_layer.entry(layer).or_default().extend(choices);
                }
            }
        }
        if choices_by_layer.is_empty() {
            let help = "give the folder of ESFT's routing logs";
            return Err(Error::input(folder.display(), "there is no expert_weights_LAYER.txt here", help));
        }
        Ok(Self::from_choices(&choices_by_layer, num_experts, top_k))
    }
}

/// Returns the layer in a name such as `expert_weights_3.txt`, or `None` for any other file.
fn layer_of_log(file_name: &str) -> Option<usize> {
    file_name.strip_prefix("expert_weights_")?.strip_suffix(".txt")?.parse().ok()
}

fn read_log(path: &Path, num_experts: usize, top_k: usize) -> Result<Vec<ExpertChoice>> {
    let mut choices = Vec::new();
    for (index, line) in read_text(path)?.lines().enumerate() {
        if !line.trim().is_empty() {
            let location = format!("{}, line {}", path.display(), index + 1);
            choices.extend(parse_line(line, num_experts, top_k, &location)?);
        }
    }
    if choices.is_empty() {
        return Err(Error::input(path.display(), "no routing was recorded", "record it again, or remove the file"));
    }
    Ok(choices)
}

/// Returns the `top_k` choices of each token of one text.
fn parse_line(line: &str, num_experts: usize, top_k: usize, location: &str) -> Result<Vec<ExpertChoice>> {
    const FORMAT_HELP: &str = "a line has ids between tabs, then two tabs, and then as many weights";
    let Some((ids, weights)) = line.split_once("\t\t") else {
        return Err(Error::input(location, "it has no weights", FORMAT_HELP));
    };
    let Some(choices) = parse_choices(ids, weights) else {
        return Err(Error::input(location, "it is damaged or cut off", FORMAT_HELP));
    };

    if let Some(choice) = choices.iter().find(|choice| choice.expert as usize >= num_experts) {
        let problem = format!("it names expert {}, and there are {num_experts}", choice.expert);
        return Err(Error::input(location, problem, "give the model's number of experts as --experts"));
    }
    if choices.chunks(top_k).any(|token| token.len() != top_k || repeats_an_expert(token)) {
        let problem = format!("it does not have {top_k} different experts for each token");
        return Err(Error::input(location, problem, "give the model's number as --per-token"));
    }
    Ok(choices)
}

/// Returns `None` unless there are as many weights as ids, and each weight is finite and not below 0.
fn parse_choices(ids: &str, weights: &str) -> Option<Vec<ExpertChoice>> {
    let mut weights = weights.split_whitespace();
    let mut choices = Vec::new();
    for id in ids.split_whitespace() {
        let weight: f32 = weights.next()?.parse().ok()?;
        if !weight.is_finite() || weight < 0.0 {
            return None;
        }
        choices.push(ExpertChoice { expert: id.parse().ok()?, weight });
    }
    weights.next().is_none().then_some(choices)
}

fn repeats_an_expert(choices: &[ExpertChoice]) -> bool {
    (1..choices.len()).any(|index| choices[..index].iter().any(|earlier| earlier.expert == choices[index].expert))
}
