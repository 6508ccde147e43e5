//! Forecast errors against lead time: of rollouts from observed states, and of baselines that need no network.

use burn::tensor::backend::Backend;
use serde::Serialize;

use crate::distributed::world;
use crate::physics::column::ColumnModel;
use crate::physics::data::{Grid, Record, WindowStart, stack_states};
use crate::physics::spec::NetworkSpec;
use crate::physics::statistics::{mean, to_f64};
use crate::physics::variables::{PerVariable, Variable};

/// Beyond this many, the windows are thinned out evenly.
pub const MAX_WINDOWS: usize = 4096;
/// What an error that has overflowed counts as, so that means and files stay finite.
pub const MAX_ERROR: f64 = 1e30;

/// The windows of a record that forecasts are scored on.
pub struct ForecastWindows<'a> {
    pub starts: Vec<WindowStart<'a>>,
    pub num_leads: usize,
    /// The number of time steps from one start to the next.
    stride: usize,
    grid: &'a Grid,
}

impl<'a> ForecastWindows<'a> {
    /// Takes windows with as many of `max_leads` steps as the record is long enough for.
    pub fn new(record: &'a Record, max_leads: usize) -> Self {
        Self::thinned(record, max_leads, MAX_WINDOWS)
    }

    /// Takes windows as [`Self::new`] does, and thins them out evenly to at most `max_windows`.
    pub fn thinned(record: &'a Record, max_leads: usize, max_windows: usize) -> Self {
        let num_leads = max_leads.min(record.max_window_steps());
        let all = record.windows(num_leads, 1);
        let stride = all.len().div_ceil(max_windows);
        Self { starts: all.iter().copied().step_by(stride).collect(), num_leads, stride, grid: &record.grid }
    }

    /// Returns how many consecutive windows share a time step.
    pub fn num_overlapping(&self) -> usize {
        self.num_leads.div_ceil(self.stride)
    }

    /// Returns the starts of the windows that this rank forecasts.
    fn local_starts(&self) -> &[WindowStart<'a>] {
        world().shard(&self.starts)
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Forecast {
    /// The mass-weighted mean absolute error at each lead from 1 on.
    pub error: Vec<PerVariable<f64>>,
    /// The mass-weighted mean error at each lead from 1 on.
    pub bias: Vec<PerVariable<f64>>,
    /// The error of each window in training standard deviations, averaged over leads and variables.
    #[serde(skip)]
    pub window_scores: Vec<f64>,
    /// The error of each window in K and g/kg, averaged over the leads.
    #[serde(skip)]
    pub window_errors: Vec<PerVariable<f64>>,
}

/// The mass-weighted errors of one predicted profile.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ProfileError {
    absolute: f64,
    bias: f64,
}

impl ProfileError {
    fn new(predicted: &[f32], observed: &[f32], grid: &Grid) -> Self {
        let errors = to_f64(predicted).zip(to_f64(observed)).map(|(predicted, observed)| {
            let error = predicted - observed;
            if error.abs() < MAX_ERROR { error } else { MAX_ERROR }
        });
        Self { absolute: grid.mean(errors.clone().map(f64::abs)), bias: grid.mean(errors) }
    }
}

impl Forecast {
    /// Scores free rollouts of `model` from the first state of each window.
    pub fn rollout<B: Backend>(model: &ColumnModel<B>, windows: &ForecastWindows) -> Self {
        let starts = windows.local_starts();
        // The tensor is made at the first lead, since a rank may have no windows.
        let mut state = None;
        Self::measure(&model.spec, windows, |lead| {
            let before = state.take().unwrap_or_else(|| model.to_anomalies(stack_states(starts, 0)));
            let after = model.step(before, model.forcing(starts, lead - 1)).state;
            state = Some(after.clone());
            model.to_full_states(after)
        })
    }

    /// Scores the forecast that nothing changes.
    pub fn persistence(spec: &NetworkSpec, windows: &ForecastWindows) -> Self {
        Self::measure(spec, windows, |_| stack_states(windows.local_starts(), 0))
    }

    /// Scores the forecast that every state is the training mean.
    pub fn time_mean(spec: &NetworkSpec, windows: &ForecastWindows) -> Self {
        Self::measure(spec, windows, |_| spec.state_mean().repeat(windows.local_starts().len()))
    }

    /// Calls `predict` for each lead in turn, which returns this rank's states as `[local windows, 2 * levels]`. All
    /// ranks get the result over all windows.
    fn measure(spec: &NetworkSpec, windows: &ForecastWindows, predict: impl FnMut(usize) -> Vec<f32>) -> Self {
        let num_windows = windows.starts.len();
        let num_leads = windows.num_leads;
        // [windows, leads, variables]
        let errors = world().all_gather(&local_errors(windows, predict)).concat();

        let mut forecast = Self {
            error: vec![PerVariable::default(); num_leads],
            bias: vec![PerVariable::default(); num_leads],
            window_scores: vec![0.0; num_windows],
            window_errors: vec![PerVariable::default(); num_windows],
        };
        let errors_per_window = num_leads * Variable::ALL.len();
        for (window, window_errors) in errors.chunks(errors_per_window).enumerate() {
            for (lead, lead_errors) in window_errors.chunks(Variable::ALL.len()).enumerate() {
                for (variable, error) in Variable::ALL.into_iter().zip(lead_errors) {
                    forecast.error[lead][variable] += error.absolute / num_windows as f64;
                    forecast.bias[lead][variable] += error.bias / num_windows as f64;
                    forecast.window_errors[window][variable] += error.absolute / num_leads as f64;
                    forecast.window_scores[window] +=
                        error.absolute / spec.state_std[variable] / errors_per_window as f64;
                }
            }
        }
        forecast
    }

    /// Returns the error averaged over the leads.
    pub fn mean_error(&self) -> PerVariable<f64> {
        let num_leads = self.error.len() as f64;
        PerVariable::from_fn(|variable| self.error.iter().map(|error| error[variable]).sum::<f64>() / num_leads)
    }

    /// Returns the metric `error`, which is the mean of the windows' scores.
    pub fn score(&self) -> f64 {
        mean(&self.window_scores)
    }
}

/// Returns the errors of this rank's windows as `[local windows, leads, variables]`.
fn local_errors(windows: &ForecastWindows, mut predict: impl FnMut(usize) -> Vec<f32>) -> Vec<ProfileError> {
    let starts = windows.local_starts();
    if starts.is_empty() {
        return Vec::new();
    }
    let num_levels = windows.grid.num_levels();
    let mut by_window = vec![Vec::new(); starts.len()];
    for lead in 1..=windows.num_leads {
        let predictions = predict(lead);
        for ((errors, start), predicted) in by_window.iter_mut().zip(starts).zip(predictions.chunks(2 * num_levels)) {
            let observed = start.after(lead).state();
            for variable in Variable::ALL {
                let levels = variable.range(num_levels);
                errors.push(ProfileError::new(&predicted[levels.clone()], &observed[levels], windows.grid));
            }
        }
    }
    by_window.concat()
}
