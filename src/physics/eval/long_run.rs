//! Rollouts far longer than any training window, which end when a state leaves `eval.bounds`.
//!
//! A *departure* is a state less the mean of the column whose forcing drives it, since the columns of one record may lie
//! further apart than the bounds.

use std::collections::HashSet;
use std::fmt;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;
use bytemuck::cast_slice;
use faer::Mat;
use serde::Serialize;

use super::waves::eigenvalues;
use crate::backend::to_host;
use crate::physics::column::ColumnModel;
use crate::physics::config::EvalSettings;
use crate::physics::data::{Forcing, Record, Series, WindowStart};
use crate::physics::spec::NetworkSpec;
use crate::physics::statistics::{Covariance, Moments, to_f32, to_f64};
use crate::physics::variables::{PerVariable, Variable};

/// The number of runs that go side by side, from different columns or times.
const ENSEMBLE_SIZE: usize = 8;
/// The most states that are kept for plots, beside the first.
const MAX_SNAPSHOTS: usize = 1000;

#[derive(Debug, Clone, Serialize)]
pub struct LongRun {
    /// The number of steps that stayed within the bounds.
    #[serde(rename = "steps")]
    pub bounded_steps: usize,
    /// The largest departure in those steps, in K and g/kg.
    #[serde(rename = "peak")]
    pub max_anomaly: PerVariable<f64>,
    /// The lowest humidity in those steps, in g/kg.
    #[serde(rename = "driest")]
    pub min_humidity: f64,
    /// The trend of the first ensemble member's column means, per day.
    pub drift: PerVariable<f64>,
    pub blow_up: Option<BlowUp>,
    /// The first ensemble member at evenly spaced times.
    #[serde(skip)]
    pub snapshots: Vec<Snapshot>,
}

#[derive(Debug, Clone)]
pub struct Snapshot {
    /// The time since the start.
    pub day: f64,
    /// The state less a mean state.
    pub anomaly: Vec<f32>,
}

/// Where and why a run left the bounds.
#[derive(Debug, Clone, Serialize)]
pub struct BlowUp {
    pub step: usize,
    pub variable: &'static str,
    /// The level, counted from 0 at the surface.
    pub level: usize,
    pub pressure_hpa: f64,
    pub cause: String,
}

impl fmt::Display for LongRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.blow_up {
            None => {
                let PerVariable { s, q } = self.max_anomaly;
                write!(f, "{} steps stay within {s:.1} K and {q:.1} g/kg of the column's mean", self.bounded_steps)
            }
            Some(BlowUp { step, variable, level, pressure_hpa, cause }) => {
                write!(f, "blows up at step {step}: {variable} on level {level} ({pressure_hpa:.0} hPa) {cause}")
            }
        }
    }
}

impl LongRun {
    /// Runs an ensemble of the columns of `records`, each under its own forcing, over and over.
    pub fn with_repeated_forcing<B: Backend>(
        model: &ColumnModel<B>,
        records: &[&Record],
        settings: &EvalSettings,
    ) -> Self {
        let first_parts = first_parts(records);
        let mut cycles: Vec<Vec<WindowStart>> = Vec::new();
        let mut column_means = Vec::new();
        for member in 0..ENSEMBLE_SIZE {
            // The members take different columns, and start at different points of them.
            let parts = with_later_parts(first_parts[member * first_parts.len() / ENSEMBLE_SIZE], records);
            let num_steps: usize = parts.iter().map(|series| series.num_steps()).sum();
            let steps = parts.iter().flat_map(|series| series.step_starts());
            let offset = member * num_steps / ENSEMBLE_SIZE;
            let cycle: Vec<WindowStart> = steps.cycle().skip(offset).take(num_steps.min(settings.long_run)).collect();
            column_means.extend(to_f32(&Moments::from_rows(cycle.iter().map(|start| start.state())).mean));
            cycles.push(cycle);
        }
        let initial_states = cycles.iter().flat_map(|cycle| cycle[0].state()).copied().collect();
        Self::run(model, initial_states, &column_means, settings, |step| {
            Forcing::gather(cycles.iter().map(|cycle| cycle[step % cycle.len()]), model.spec.settings.scheme)
        })
    }

    /// Runs one column from the training mean, under the mean forcing of the training data `record`.
    pub fn with_mean_forcing<B: Backend>(model: &ColumnModel<B>, record: &Record, settings: &EvalSettings) -> Self {
        let advection = Moments::from_rows(record.series.iter().flat_map(|series| series.advection.iter())).mean;
        let forcing = Forcing { advection: to_f32(&advection), surface: model.spec.surface_mean().to_vec() };
        let mean = model.spec.state_mean();
        Self::run(model, mean.to_vec(), mean, settings, |_| forcing.clone())
    }

    /// Runs from `initial_states`, whose columns have the means `column_means`, both `[members, 2 * levels]`.
    /// `forcing_at` counts steps from 0.
    fn run<B: Backend>(
        model: &ColumnModel<B>,
        initial_states: Vec<f32>,
        column_means: &[f32],
        settings: &EvalSettings,
        forcing_at: impl Fn(usize) -> Forcing,
    ) -> Self {
        let spec = &model.spec;
        let snapshot_every = settings.long_run.div_ceil(MAX_SNAPSHOTS);
        let snapshot = |step: usize, anomalies: &[f32]| Snapshot {
            day: step as f64 * spec.dt_days(),
            anomaly: anomalies[..spec.state_size()].to_vec(),
        };
        let mean_anomalies = model.to_anomalies(column_means.to_vec());
        let departures = |state: &Tensor<B, 2>| to_host(state.clone() - mean_anomalies.clone());
        let mut state = model.to_anomalies(initial_states);
        let mut run = Self {
            bounded_steps: 0,
            max_anomaly: PerVariable::default(),
            min_humidity: f64::MAX,
            drift: PerVariable::default(),
            blow_up: None,
            snapshots: vec![snapshot(0, &departures(&state))],
        };
        for step in 1..=settings.long_run {
            let output = model.step(state, forcing_at(step - 1));
            let anomalies = departures(&output.state);
            if let Some(index) = worst_out_of_bounds(&anomalies, settings.bounds, spec.num_levels()) {
                let culprit = OutOfBounds {
                    entry: index % spec.state_size(),
                    anomaly: anomalies[index],
                    physics: to_host(output.tendency())[index],
                    advection: forcing_at(step - 1).advection[index],
                };
                run.blow_up = Some(BlowUp::new(spec, step, &culprit));
                break;
            }
            run.update_extremes(&anomalies, column_means, spec);
            if step.is_multiple_of(snapshot_every) {
                run.snapshots.push(snapshot(step, &anomalies));
            }
            run.bounded_steps = step;
            state = output.state;
        }
        run.drift = PerVariable::from_fn(|variable| drift(&run.snapshots, variable, spec));
        run
    }

    fn update_extremes(&mut self, anomalies: &[f32], column_means: &[f32], spec: &NetworkSpec) {
        for (index, (&anomaly, mean)) in anomalies.iter().zip(column_means).enumerate() {
            let variable = Variable::at(index, spec.num_levels());
            self.max_anomaly[variable] = self.max_anomaly[variable].max(anomaly.abs().into());
            if variable == Variable::Q {
                self.min_humidity = self.min_humidity.min((anomaly + mean).into());
            }
        }
    }
}

/// Returns whether a mode of the linearised physics grows by a factor of e within a long run. Such physics may stay within
/// bounds under one forcing, and leave them under another that excites the mode. `jacobian` is per day.
pub fn has_growing_mode(jacobian: &Mat<f64>, spec: &NetworkSpec, settings: &EvalSettings) -> bool {
    let long_run_days = settings.long_run as f64 * spec.dt_days();
    let Ok(eigenvalues) = eigenvalues(jacobian) else { return true };
    eigenvalues.iter().any(|eigenvalue| eigenvalue.re * long_run_days > 1.0)
}

/// Returns the series that do not continue one of an earlier record, as those do that a split has cut off.
fn first_parts<'a>(records: &[&'a Record]) -> Vec<&'a Series> {
    let mut last_states: HashSet<&[u32]> = HashSet::new();
    let mut first_parts = Vec::new();
    for record in records {
        let is_first = |series: &&Series| !last_states.contains(cast_slice(&series.states[0]));
        first_parts.extend(record.series.iter().filter(is_first));
        last_states.extend(record.series.iter().map(|series| cast_slice(series.last_state())));
    }
    first_parts
}

/// Returns `first`, and the series of each record that continues it.
fn with_later_parts<'a>(first: &'a Series, records: &[&'a Record]) -> Vec<&'a Series> {
    let mut parts = vec![first];
    for record in &records[1..] {
        let last_state = parts[parts.len() - 1].last_state();
        parts.extend(record.series.iter().find(|series| series.states[0] == *last_state));
    }
    parts
}

/// Returns the index of the anomaly that is the largest multiple of its bound, if it exceeds that bound or is NaN.
fn worst_out_of_bounds(anomalies: &[f32], bounds: PerVariable<f64>, num_levels: usize) -> Option<usize> {
    let ratio = |index: usize| f64::from(anomalies[index].abs()) / bounds[Variable::at(index, num_levels)];
    let worst = (0..anomalies.len()).max_by(|&a, &b| ratio(a).total_cmp(&ratio(b)))?;
    if ratio(worst) <= 1.0 { None } else { Some(worst) }
}

/// Returns the least-squares trend of a variable's column mean, per day.
fn drift(snapshots: &[Snapshot], variable: Variable, spec: &NetworkSpec) -> f64 {
    let column_mean =
        |snapshot: &Snapshot| spec.grid.mean(to_f64(&snapshot.anomaly[variable.range(spec.num_levels())]));
    let days: Vec<f64> = snapshots.iter().map(|snapshot| snapshot.day).collect();
    let means: Vec<f64> = snapshots.iter().map(column_mean).collect();
    Covariance::new(&days, &means).regression_slope()
}

/// The entry of a state that left the bounds, with the tendencies that took it there.
struct OutOfBounds {
    entry: usize,
    anomaly: f32,
    physics: f32,
    advection: f32,
}

impl BlowUp {
    fn new(spec: &NetworkSpec, step: usize, culprit: &OutOfBounds) -> Self {
        let &OutOfBounds { entry, anomaly, physics, advection } = culprit;
        let variable = Variable::at(entry, spec.num_levels());
        let level = entry % spec.num_levels();
        let cause = if anomaly.is_finite() {
            let units = variable.units();
            let side = if anomaly > 0.0 { "above" } else { "below" };
            let driver = if (physics - advection) * anomaly > 0.0 { "the network" } else { "advection" };
            format!(
                "is {:.1} {units} {side} the column's mean, driven by {driver} \
                 (network {physics:+.1}, advection {advection:+.1} {units}/day)",
                anomaly.abs()
            )
        } else {
            "is not finite".to_owned()
        };
        Self { step, variable: variable.name(), level, pressure_hpa: spec.grid.pressure_hpa()[level], cause }
    }
}
