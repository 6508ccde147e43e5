//! Reads a folder that ESFT's own code, or an export, saved.

use std::collections::BTreeMap;
use std::path::Path;

use super::selection::{CONFIG_FILE, ExpertSelection};
use crate::adapter::peft::read_sidecar_files;
use crate::adapter::{Adapter, AdapterKind, BaseModel, value_heads};
use crate::checkpoint::Weights;
use crate::util::error::{Error, Result};
use crate::util::files::list_dir;

/// Reads a folder with [`CONFIG_FILE`] and any number of safetensors files. These do not say which model they are for.
pub fn read(folder: &Path) -> Result<Adapter> {
    let selection = ExpertSelection::read(&folder.join(CONFIG_FILE))?;
    let mut adapter = Adapter::from_tensors(&BaseModel::default(), AdapterKind::Experts, None, read_tensors(folder)?);
    adapter.manifest.selection = Some(selection);
    read_sidecar_files(&mut adapter, folder)?;
    Ok(adapter)
}

/// Reads the tensors of every safetensors file in `folder`, flattened, under the model's names for them.
fn read_tensors(folder: &Path) -> Result<BTreeMap<String, Vec<f32>>> {
    const HELP: &str = "keep the tensor files of one run in the folder";
    let mut tensors = BTreeMap::new();
    for file in list_dir(folder) {
        if !file.ends_with(".safetensors") || file == value_heads::TENSORS_FILE {
            continue;
        }
        let weights = Weights::open_file(&folder.join(file))?;
        for name in weights.names() {
            let shape = weights.shape(name);
            if shape.is_empty() || shape.contains(&0) {
                return Err(weights.tensor_error(name, "it is empty", HELP));
            }
            let values = weights.read(name, shape)?.to_f32();
            let full_name = with_model_prefix(name);
            if tensors.get(&full_name).is_some_and(|earlier| *earlier != values) {
                return Err(weights.tensor_error(name, "another file has other values for it", HELP));
            }
            tensors.insert(full_name, values);
        }
    }
    if tensors.is_empty() {
        let problem = format!("there is an {CONFIG_FILE}, but no safetensors file");
        return Err(Error::input(folder.display(), problem, HELP));
    }
    Ok(tensors)
}

/// Adds the `model.` that older files of ESFT leave out of a tensor's name.
fn with_model_prefix(name: &str) -> String {
    if name.starts_with("model.") || name.starts_with("lm_head") { name.to_owned() } else { format!("model.{name}") }
}
