//! The names of the files in a run's folder that code outside `train/` reads too.

/// The run's config, with every key filled in.
pub const RUN_CONFIG: &str = "config.toml";
/// The run's log: one JSON object for each step and for each validation.
pub const RUN_METRICS: &str = "metrics.jsonl";
/// The run's result. It exists only once the run has finished.
pub const RUN_SUMMARY: &str = "summary.json";
