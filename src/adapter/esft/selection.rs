//! Which experts of a mixture-of-experts model are trained.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::adapter::{ModuleKind, TargetModule};
use crate::util::error::Result;
use crate::util::files::read_json;

/// The file that holds an [`ExpertSelection`].
pub const CONFIG_FILE: &str = "expert_cfg.json";
/// The file that an export writes the trained tensors to.
pub const TENSORS_FILE: &str = "experts.safetensors";

/// The parts of a mixture-of-experts model that are trained, in the format of ESFT's expert config.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExpertSelection {
    /// For the index of each sparse layer, the ids of its selected experts, best first.
    pub experts: BTreeMap<usize, Vec<usize>>,
    /// Whether the shared experts are trained.
    #[serde(default)]
    pub shared_experts: bool,
    /// Whether the embeddings, attention, norms, routers, dense MLPs and the head are trained.
    #[serde(default)]
    pub non_expert_modules: bool,
}

impl ExpertSelection {
    /// Reads a selection from a file, or from a folder that holds it as [`CONFIG_FILE`].
    pub fn read(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { path.join(CONFIG_FILE) } else { path.to_owned() };
        read_json(
            &file,
            "write it as in {\"experts\": {\"0\": [3, 5], \"1\": []}}, or have `temper routing select` do so",
        )
    }

    /// Returns whether `module` is a matrix of a selected expert, routed or shared.
    pub fn contains(&self, module: &TargetModule) -> bool {
        match module.kind {
            ModuleKind::Expert(id) => self.experts.get(&module.layer).is_some_and(|ids| ids.contains(&id)),
            ModuleKind::SharedExpert => self.shared_experts,
            _ => false,
        }
    }

    /// Returns a phrase such as "7 experts in 2 layers, 3 to 4 in each".
    pub fn describe(&self) -> String {
        let counts: Vec<usize> = self.experts.values().map(Vec::len).collect();
        let total: usize = counts.iter().sum();
        let min = counts.iter().min().unwrap_or(&0);
        let max = counts.iter().max().unwrap_or(&0);
        let per_layer = if min == max { min.to_string() } else { format!("{min} to {max}") };
        format!("{total} experts in {} layers, {per_layer} in each", counts.len())
    }
}
