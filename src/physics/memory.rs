//! Estimates the memory that training and evaluation need, and refuses work that cannot fit by naming the key to lower.
//!
//! Sizes are bytes in f64. The factors count the copies that the code makes. A custom network is taken to have the
//! activations of the built-in one. `docs/reference/physics.md` compares the estimates with the peak memory of some
//! runs.

use super::config::{DataSettings, EvalSettings, ModelSettings, Settings};
use super::data::{Record, Splits};
use super::eval::forecast::{self, ForecastWindows};
use super::eval::{budget, waves};
use super::spec::NetworkSpec;
use crate::config::ConfigFile;
use crate::task::Split;
use crate::util::available;
use crate::util::error::Result;

const F32_BYTES: f64 = 4.0;
const F64_BYTES: f64 = 8.0;
/// The threads, the plots and the allocator's slack.
const OVERHEAD_BYTES: f64 = 0.1e9;
/// The nodes of the autodiff graph for one substep, whatever the size of their tensors.
const GRAPH_BYTES_PER_SUBSTEP: f64 = 20e3;
/// The initial, latest and best parameters, Adam's moments, the gradient, and the copies in a network and a checkpoint.
const PARAMETER_COPIES_IN_TRAINING: f64 = 12.0;
const PARAMETER_COPIES_IN_EVALUATION: f64 = 4.0;
/// What indexes each training step: its window, its place in the shuffle, and its fingerprint.
const INDEX_BYTES_PER_STEP: f64 = 48.0;

/// The peak memory of a run.
pub struct MemoryEstimate {
    pub total_bytes: f64,
    pub data_bytes: f64,
}

/// The memory that one phase of the work needs, with the words to refuse it.
struct Phase {
    bytes: f64,
    /// The key that does most to make it large.
    key: &'static str,
    description: String,
    help: &'static str,
}

/// Returns an error if the training steps, or the evaluation at the end, cannot fit beside the data. The rollouts of
/// `concurrent_windows` windows are in memory at once.
pub fn check_training(
    settings: &Settings,
    spec: &NetworkSpec,
    splits: &Splits,
    concurrent_windows: usize,
    config_file: &ConfigFile,
) -> Result<MemoryEstimate> {
    let mut phases = vec![rollouts(&settings.data, spec, concurrent_windows), wave_analysis(spec)];
    for split in [Split::Validation, Split::Test] {
        let (_, record) = splits.get_or_earlier(split);
        phases.extend([forecasts(spec, record, &settings.eval), single_steps(spec, record)]);
    }
    let index_bytes = INDEX_BYTES_PER_STEP * splits.train().num_steps() as f64;
    let resident_bytes = PARAMETER_COPIES_IN_TRAINING * parameter_bytes(spec) + index_bytes;
    let work_bytes = check_peak(phases, resident_bytes, |key| config_file.location(key))?;
    let data_bytes = splits.records_up_to(Split::Test).iter().map(|record| record.num_bytes() as f64).sum();
    Ok(MemoryEstimate { total_bytes: data_bytes + work_bytes, data_bytes })
}

/// Returns an error if the evaluation of a trained network on `record` cannot fit.
pub fn check_evaluation(
    spec: &NetworkSpec,
    record: &Record,
    settings: &EvalSettings,
    config_file: &ConfigFile,
) -> Result<()> {
    let phases = vec![forecasts(spec, record, settings), single_steps(spec, record), wave_analysis(spec)];
    check_peak(phases, PARAMETER_COPIES_IN_EVALUATION * parameter_bytes(spec), |key| {
        // The keys of [model] come from the network's file, not from the config.
        if key.starts_with("model.") { format!("the network's `{key}`") } else { config_file.location(key) }
    })?;
    Ok(())
}

/// Checks the largest of `phases`, on top of the `resident_bytes` that are held throughout, and returns their sum.
fn check_peak(phases: Vec<Phase>, resident_bytes: f64, location_of: impl Fn(&str) -> String) -> Result<f64> {
    let Some(peak) = phases.into_iter().max_by(|a, b| a.bytes.total_cmp(&b.bytes)) else { return Ok(0.0) };
    let bytes = OVERHEAD_BYTES + resident_bytes + peak.bytes;
    available::check(location_of(peak.key), peak.description, bytes, peak.help)?;
    Ok(bytes)
}

fn parameter_bytes(spec: &NetworkSpec) -> f64 {
    spec.num_parameters() as f64 * F32_BYTES
}

/// A backward pass keeps the activations of every substep of every window in its micro-batch.
fn rollouts(data: &DataSettings, spec: &NetworkSpec, num_windows: usize) -> Phase {
    let ModelSettings { hidden, substeps, .. } = spec.settings;
    // The hidden layer before and after its activation, the inputs, and the error.
    let bytes_per_window = 2.0 * (hidden + spec.state_size()) as f64 * F32_BYTES;
    let bytes_per_substep = num_windows as f64 * bytes_per_window + GRAPH_BYTES_PER_SUBSTEP;
    // The last term is for the tensors that exist only while one substep is computed.
    let saved_substeps = (data.rollout_steps() * substeps) as f64 + 4.0;
    Phase {
        bytes: saved_substeps * bytes_per_substep,
        key: key_furthest_above_default(data, &spec.settings),
        description: format!(
            "training on {num_windows} windows of {} states at once, with {hidden} hidden units and {substeps} substeps,",
            data.window
        ),
        help: "lower `data.window`, `model.hidden`, `model.substeps` or `train.batch_size`",
    }
}

/// Returns the key, of those that size a rollout, whose value is the largest multiple of its default.
fn key_furthest_above_default(data: &DataSettings, model: &ModelSettings) -> &'static str {
    let defaults = Settings::default();
    let window = data.window as f64 / defaults.data.window as f64;
    let hidden = model.hidden as f64 / defaults.model.hidden as f64;
    let substeps = model.substeps as f64 / defaults.model.substeps as f64;
    if substeps >= window.max(hidden) {
        "model.substeps"
    } else if hidden >= window {
        "model.hidden"
    } else {
        "data.window"
    }
}

/// Returns the bytes of the activations in the largest batch of an evaluation.
fn activation_bytes(spec: &NetworkSpec, record: &Record) -> f64 {
    let batch_size = record.num_steps().min(forecast::MAX_WINDOWS.max(budget::BATCH_SIZE));
    batch_size as f64 * (3.0 * spec.settings.hidden as f64 + 12.0 * spec.state_size() as f64) * F32_BYTES
}

fn forecasts(spec: &NetworkSpec, record: &Record, settings: &EvalSettings) -> Phase {
    let hidden = spec.settings.hidden;
    let windows = ForecastWindows::new(record, settings.leads);
    let num_windows = windows.starts.len();
    let num_leads = windows.num_leads;
    let activations = activation_bytes(spec, record);
    // An error and a bias for each of two variables, as they are measured, joined and gathered.
    let errors = 5.0 * num_windows as f64 * num_leads as f64 * 4.0 * F64_BYTES;
    Phase {
        bytes: activations + errors,
        key: if errors > activations { "eval.leads" } else { "model.hidden" },
        description: format!("forecasting {num_windows} windows over {num_leads} leads with {hidden} hidden units"),
        help: "lower `eval.leads`, or use a narrower network",
    }
}

fn single_steps(spec: &NetworkSpec, record: &Record) -> Phase {
    let num_steps = record.num_steps();
    let activations = activation_bytes(spec, record);
    // The start of each step, and three estimates of its rain with their copies in the netCDF file.
    let sources = num_steps as f64 * 12.0 * F64_BYTES;
    Phase {
        bytes: activations + sources,
        key: if sources > activations { "data" } else { "model.hidden" },
        description: format!("evaluating {} hidden units on {num_steps} steps", spec.settings.hidden),
        help: "judge the network on a shorter record, or use a narrower one",
    }
}

fn wave_analysis(spec: &NetworkSpec) -> Phase {
    let hidden = spec.settings.hidden;
    let jacobian = 4.0 * spec.state_size() as f64 * hidden as f64 * F32_BYTES;
    let eigenvalues = waves::bytes_for_stability(spec.num_levels());
    Phase {
        bytes: jacobian + eigenvalues,
        key: if jacobian > eigenvalues { "model.hidden" } else { "data.train" },
        description: format!("finding the waves of {} levels and {hidden} hidden units", spec.num_levels()),
        help: "interpolate the data to fewer levels, use a narrower network, or lower --threads",
    }
}
