//! What training and evaluating a network will need of memory, and a refusal that names the setting to blame.
//!
//! Sizes are bytes in f64. The factors count the copies that the code makes. `docs/physics.md` compares the estimates
//! with the peak memory of some runs.

use super::config::{DataSettings, EvalSettings, ModelSettings, Settings};
use super::data::{Record, Splits};
use super::eval::{budget, forecast};
use super::loss;
use super::spec::NetworkSpec;
use crate::config::ConfigFile;
use crate::distributed::world;
use crate::task::Split;
use crate::util::available;
use crate::util::error::Result;

const F32: f64 = 4.0;
const F64: f64 = 8.0;
/// The threads, the plots and the allocator's slack.
const OVERHEAD: f64 = 0.1e9;

/// One phase of the work.
struct Need {
    bytes: f64,
    /// The setting that does most to make it large.
    key: &'static str,
    work: String,
    remedy: &'static str,
}

/// Refuses a run whose steps, or whose evaluation at the end, cannot fit. An update has `batch` windows.
pub fn check_training(
    settings: &Settings,
    design: &NetworkSpec,
    splits: &Splits,
    batch: usize,
    config: &ConfigFile,
) -> Result<()> {
    let mut needs = vec![rollouts(&settings.data, design, batch), waves(design)];
    for last in [Split::Validation, Split::Test] {
        let (_, record) = splits.latest(last);
        needs.extend(evaluation(design, record, &settings.eval));
    }
    // The initial, latest and best parameters, Adam's moments, the gradient, and the copies in a network and a checkpoint.
    check(needs, 12.0 * parameters(design) * F32, |key| config.location(key))
}

/// Refuses an evaluation of a trained network on `record` that cannot fit.
pub fn check_evaluation(
    design: &NetworkSpec,
    record: &Record,
    settings: &EvalSettings,
    config: &ConfigFile,
) -> Result<()> {
    let mut needs = evaluation(design, record, settings);
    needs.push(waves(design));
    let place =
        |key: &str| if key.starts_with("model.") { format!("the network's `{key}`") } else { config.location(key) };
    check(needs, 4.0 * parameters(design) * F32, place)
}

fn check(needs: Vec<Need>, held: f64, place: impl Fn(&str) -> String) -> Result<()> {
    let Some(peak) = needs.into_iter().max_by(|a, b| a.bytes.total_cmp(&b.bytes)) else { return Ok(()) };
    available::check(place(peak.key), peak.work, OVERHEAD + held + peak.bytes, peak.remedy)
}

fn parameters(design: &NetworkSpec) -> f64 {
    design.tensors().iter().map(|(_, [rows, columns])| *rows as f64 * *columns as f64).sum()
}

/// A backward pass keeps the activations of every substep of every window in it.
fn rollouts(data: &DataSettings, design: &NetworkSpec, batch: usize) -> Need {
    /// The nodes of the autodiff graph for one substep, whatever the size of their tensors.
    const GRAPH: f64 = 20e3;
    let ModelSettings { hidden, substeps, .. } = design.settings;
    let windows = batch.div_ceil(world().size).min(loss::PASS);
    // The hidden layer before and after its activation, the inputs, and the error.
    let per_window = 2.0 * (hidden + design.width()) as f64 * F32;
    let per_substep = windows as f64 * per_window + GRAPH;
    // The last term is for the tensors that exist only while one substep is computed.
    let kept_substeps = ((data.window - 1) * substeps) as f64 + 4.0;

    let usual = ModelSettings::default();
    let key = largest(&[
        ("data.window", data.window as f64 / DataSettings::default().window as f64),
        ("model.hidden", hidden as f64 / usual.hidden as f64),
        ("model.substeps", substeps as f64 / usual.substeps as f64),
    ]);
    Need {
        bytes: kept_substeps * per_substep,
        key,
        work: format!(
            "training on {windows} windows of {} states at once, with {hidden} hidden units and {substeps} substeps,",
            data.window
        ),
        remedy: "lower `data.window`, `model.hidden`, `model.substeps` or `train.batch_size`",
    }
}

/// The key whose value is the largest multiple of its default.
fn largest(ratios: &[(&'static str, f64)]) -> &'static str {
    ratios.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or("", |(key, _)| key)
}

fn evaluation(design: &NetworkSpec, record: &Record, settings: &EvalSettings) -> Vec<Need> {
    let hidden = design.settings.hidden;
    let width = design.width() as f64;
    let steps = record.steps();
    let at_once = steps.min(forecast::MOST_WINDOWS.max(budget::PASS));
    let leads = settings.leads.min(record.longest());
    let windows = forecast::windows(record, leads).starts.len();

    let network = at_once as f64 * (3.0 * hidden as f64 + 12.0 * width) * F32;
    // An error and a bias for each of two variables, as they are measured, joined and gathered.
    let errors = 5.0 * windows as f64 * leads as f64 * 4.0 * F64;
    // The predicted and the apparent source of each step, and its forcing.
    let sources = steps as f64 * (4.0 * width * F32 + 200.0);
    vec![
        Need {
            bytes: network + errors,
            key: if errors > network { "eval.leads" } else { "model.hidden" },
            work: format!("forecasting {windows} windows over {leads} leads with {hidden} hidden units"),
            remedy: "lower `eval.leads`, or use a narrower network",
        },
        Need {
            bytes: network + sources,
            key: if sources > network { "data" } else { "model.hidden" },
            work: format!("evaluating {hidden} hidden units on {steps} steps"),
            remedy: "judge the network on a shorter record, or use a narrower one",
        },
    ]
}

fn waves(design: &NetworkSpec) -> Need {
    let hidden = design.settings.hidden;
    let jacobian = 4.0 * design.width() as f64 * hidden as f64 * F32;
    let eigenvalues = wave_bytes(design.num_levels());
    Need {
        bytes: jacobian + eigenvalues,
        key: if jacobian > eigenvalues { "model.hidden" } else { "data.train" },
        work: format!("finding the waves of {} levels and {hidden} hidden units", design.num_levels()),
        remedy: "interpolate the data to fewer levels, use a narrower network, or lower --threads",
    }
}

/// Each thread finds the eigenvalues of a matrix with three rows for each level.
pub fn wave_bytes(levels: usize) -> f64 {
    let matrix = (3.0 * levels as f64).powi(2) * F64;
    3.0 * matrix * rayon::current_num_threads() as f64
}
