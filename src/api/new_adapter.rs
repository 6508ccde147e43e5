//! What `mix`, `transfer` and `import` share: each makes an adapter for a model without training.

use std::path::Path;

use super::model::Model;
use crate::adapter::{Adapter, MixWeighting, NamedAdapter};
use crate::config::Precision;
use crate::util::error::Result;
use crate::util::files::check_output_dir_is_empty;
use crate::util::monitor::Monitor;

/// Loads the model that a new adapter is for, once it is known that the adapter can go to `out`.
pub(super) fn load_model(source: &str, out: &Path, monitor: &dyn Monitor) -> Result<Model> {
    check_output_dir_is_empty(out)?;
    Model::load(source, Precision::Auto, monitor)
}

/// Returns the weighted sum of named SVF adapters of `model`.
pub(super) fn weighted_sum(
    model: &Model,
    named_adapters: &[NamedAdapter],
    weights: &[f32],
    weighting: MixWeighting,
    monitor: &dyn Monitor,
) -> Result<Adapter> {
    let adapters: Vec<&Adapter> = named_adapters.iter().map(|named| &named.adapter).collect();
    model.check_memory(model.memory_for(&adapters))?;
    let pretrained = &model.pretrained;
    Ok(pretrained.mix(named_adapters, weighting, monitor)?.to_stored(&pretrained.identity, weights))
}

/// Saves `adapter` to `out`, with `description` in place of its own if one is given.
///
/// It returns the adapter as it is read back, so that later error messages name its files.
pub(super) fn save(mut adapter: Adapter, description: Option<&str>, out: &Path) -> Result<Adapter> {
    if let Some(description) = description {
        adapter.manifest.description = Some(description.to_owned());
    }
    adapter.save(out)?;
    drop(adapter);
    Adapter::load(out)
}
