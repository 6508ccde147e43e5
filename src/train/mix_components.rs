//! The adapters that a config's mix is made of.

use std::path::Path;

use crate::adapter::{Adapter, NamedAdapter};
use crate::config::{AdapterConfig, Config, MixConfig};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Loads the adapters that a mix is made of, by name. The run's own folder may lie among them, and is left out.
pub fn load_mix_components(config: &Config, run_dir: &Path, monitor: &dyn Monitor) -> Result<Vec<NamedAdapter>> {
    let AdapterConfig::Mix(mix) = config.settings.adapter_config() else { return Ok(Vec::new()) };
    let mut folders = Vec::new();
    for folder in mix.experts {
        if folder.is_dir() && Adapter::find(&folder).is_none() {
            folders.extend(Adapter::list(&folder, monitor)?);
        } else {
            folders.push(folder);
        }
    }
    if let Ok(run_dir) = run_dir.canonicalize() {
        folders.retain(|folder| folder.canonicalize().ok().as_ref() != Some(&run_dir));
    }
    if folders.is_empty() {
        let help = "list the folders of other experts";
        return Err(config.error("adapter.experts", "the run is its own only expert", help));
    }
    Adapter::load_named(folders.iter().map(Path::new))
}

pub fn check_mix_weights(config: &Config, mix: &MixConfig, components: &[NamedAdapter]) -> Result<()> {
    match &mix.weights {
        Some(weights) if weights.len() != components.len() => {
            let help = format!("give one for each of {}, in this order", names_of(components));
            Err(config.error("adapter.weights", format!("there are {} weights", weights.len()), help))
        }
        _ => Ok(()),
    }
}

pub fn names_of(components: &[NamedAdapter]) -> String {
    components.iter().map(|component| component.name.as_str()).collect::<Vec<_>>().join(", ")
}
