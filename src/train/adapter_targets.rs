//! The layers and modules that a config's adapter goes on.

use std::collections::BTreeSet;

use crate::adapter::{TargetModule, Targets};
use crate::config::Config;
use crate::util::error::{Result, did_you_mean};

/// Returns the layers that `adapter.layers` and `adapter.top_layers` choose, or `None` if neither is given.
pub fn chosen_layers(config: &Config, num_layers: usize) -> Result<Option<Vec<usize>>> {
    let settings = &config.settings.adapter;
    if let Some(layer) = settings.layers.iter().flatten().find(|&&layer| layer >= num_layers) {
        let help = format!("choose layers from 0 to {}", num_layers - 1);
        return Err(config.error("adapter.layers", format!("the model has no layer {layer}"), help));
    }
    let Some(top_layers) = settings.top_layers else { return Ok(settings.layers.clone()) };
    let mut layers = settings.layers.clone().unwrap_or_else(|| (0..num_layers).collect());
    layers.retain(|layer| num_layers - layer <= top_layers);
    if layers.is_empty() && top_layers > 0 {
        let problem = "none of `adapter.layers` is among them";
        return Err(config.error("adapter.top_layers", problem, "keep one of the two keys"));
    }
    Ok(Some(layers))
}

pub fn is_in_layers(layers: &Option<Vec<usize>>, layer: Option<usize>) -> bool {
    match (layers, layer) {
        (None, _) => true,
        (Some(layers), Some(layer)) => layers.contains(&layer),
        (Some(_), None) => false,
    }
}

/// Returns the modules that `adapter.targets` names. A name that finds nothing is an error, though PEFT would ignore
/// it.
pub fn select_targets(config: &Config, modules: Vec<TargetModule>) -> Result<Vec<TargetModule>> {
    let targets = &config.settings.adapter.targets;
    let short_names: BTreeSet<&str> = modules.iter().map(TargetModule::short_name).collect();
    let short_names: Vec<&str> = short_names.into_iter().collect();
    if let Targets::Names(names) = targets
        && let Some(name) = names.iter().find(|name| !modules.iter().any(|module| module.matches_name(name)))
    {
        let problem = format!("the chosen layers have no matrix `{name}`");
        return Err(config.error("adapter.targets", problem, did_you_mean(name, &short_names)));
    }
    let selected = targets.select(modules.iter().cloned());
    if selected.is_empty() {
        let help =
            format!("list some of {}, or match whole names such as `{}`", short_names.join(", "), modules[0].name);
        return Err(config.error("adapter.targets", "it finds no matrix", help));
    }
    Ok(selected)
}
