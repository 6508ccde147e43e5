//! Expert-specialised fine-tuning (Wang et al., 2024): which experts of a sparse model are trained, and ESFT's folders.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Adapter, AdapterKind, BaseModel, ModuleKind, TargetModule};
use crate::checkpoint::Weights;
use crate::util::error::{Error, Result};
use crate::util::files::{list_dir, read_json};

pub const CONFIG_FILE: &str = "expert_cfg.json";
pub const TENSORS_FILE: &str = "experts.safetensors";

/// ESFT's expert config.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExpertSelection {
    /// For each sparse layer, best first.
    pub experts: BTreeMap<usize, Vec<usize>>,
    #[serde(default)]
    pub shared_experts: bool,
    /// Embeddings, attention, norms, routers, dense MLPs and the head.
    #[serde(default)]
    pub non_expert_modules: bool,
}

impl ExpertSelection {
    /// A file, or the folder that holds it as [`CONFIG`].
    pub fn read(path: &Path) -> Result<Self> {
        read_json(
            &if path.is_dir() { path.join(CONFIG_FILE) } else { path.to_owned() },
            "write it as in {\"experts\": {\"0\": [3, 5], \"1\": []}}, or have `temper routing select` do so",
        )
    }

    /// Whether `site` is a matrix of a selected expert.
    pub fn contains(&self, site: &TargetModule) -> bool {
        match site.kind {
            ModuleKind::Expert(id) => self.experts.get(&site.layer).is_some_and(|ids| ids.contains(&id)),
            role => role == ModuleKind::SharedExpert && self.shared_experts,
        }
    }

    /// Such as "7 experts in 2 layers, 3 to 4 in each".
    pub fn describe(&self) -> String {
        let counts = self.experts.values().map(Vec::len);
        let (all, fewest, most) =
            (counts.clone().sum::<usize>(), counts.clone().min().unwrap_or(0), counts.max().unwrap_or(0));
        format!("{all} experts in {} layers, {fewest} to {most} in each", self.experts.len())
    }
}

/// A folder with [`CONFIG`] and any number of safetensors files. It does not say which model it is for.
pub(super) fn read(folder: &Path) -> Result<Adapter> {
    const REMEDY: &str = "keep the tensor files of one run in the folder";
    let (selection, mut tensors) = (ExpertSelection::read(&folder.join(CONFIG_FILE))?, BTreeMap::new());
    for file in list_dir(folder)
        .into_iter()
        .filter(|name| name.ends_with(".safetensors") && name != super::value_heads::TENSORS_FILE)
    {
        let weights = Weights::open_file(folder.join(file))?;
        for name in weights.names() {
            let shape = Some(weights.shape(name)).filter(|shape| !shape.is_empty() && !shape.contains(&0));
            let values =
                weights.read(name, shape.ok_or_else(|| weights.tensor_error(name, "it is empty", REMEDY))?)?.to_f32();
            // Older files leave out the first part of the names.
            let whole = if name.starts_with("model.") || name.starts_with("lm_head") {
                name.to_owned()
            } else {
                format!("model.{name}")
            };
            if tensors.get(&whole).is_some_and(|other| *other != values) {
                return Err(weights.tensor_error(name, "another file has other values for it", REMEDY));
            }
            tensors.insert(whole, values);
        }
    }
    if tensors.is_empty() {
        return Err(Error::input(
            folder.display(),
            format!("there is an {CONFIG_FILE}, but no safetensors file"),
            REMEDY,
        ));
    }
    let mut adapter = Adapter::from_tensors(&BaseModel::default(), AdapterKind::Experts, None, tensors);
    adapter.manifest.selection = Some(selection);
    super::peft::with_companions(adapter, folder)
}
