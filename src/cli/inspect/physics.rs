//! The descriptions of a physics config and of a trained physics network.

use std::path::Path;

use serde_json::json;

use super::configs::count_by_split;
use super::description::Description;
use crate::cli::terminal::Terminal;
use crate::cli::text::format_summary;
use crate::physics::data::Splits;
use crate::physics::spec::{NetworkSpec, StoredNetwork};
use crate::train::Summary;
use crate::util::error::Result;

/// Describes a config of column physics. Its rows are the windows of each split.
pub fn describe_physics_config(path: &Path, overrides: &[String], terminal: &Terminal) -> Result<Description> {
    let settings = crate::cli::physics::load(path, overrides)?.settings;
    let data = &settings.data;
    let splits = Splits::load(data, None, terminal)?;
    splits.check_window(data)?;
    let num_windows =
        |split| splits.get(split).map_or(0, |record| record.windows(data.rollout_steps(), data.stride).len());
    Ok(Description::new(json!({
        "type": "physics config",
        "data": splits.describe(),
        "rows": count_by_split(num_windows),
        "model": settings.model,
    })))
}

/// Describes a run of column physics, or its export.
pub fn describe_physics_network(folder: &Path) -> Result<Description> {
    let StoredNetwork { spec, parameters } = NetworkSpec::load(folder)?;
    let summary = Summary::read(folder)?;
    let description = Description::new(json!({
        "type": "physics",
        "levels": spec.num_levels(),
        "dt_seconds": spec.dt_seconds,
        "parameters": parameters.len(),
        "model": spec.settings,
        "best_step": summary.as_ref().map(|summary| summary.best_step),
        "summary": summary,
    }));
    Ok(match summary {
        Some(summary) => description.with_prose("summary", format!("\n{}", format_summary(&summary))),
        None => description,
    })
}
