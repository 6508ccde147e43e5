//! Single steps from observed states: how much of the apparent sources the network explains, and the rain that it
//! implies.
//!
//! The *apparent source* of a step is the tendency that advection leaves unexplained: `(x' - x) / h - g`.

use std::collections::BTreeMap;

use burn::tensor::backend::Backend;
use serde::Serialize;

use super::forecast::MAX_ERROR;
use crate::backend::to_host;
use crate::physics::column::ColumnModel;
use crate::physics::config::Scheme;
use crate::physics::data::{Forcing, Grid, Record, Source, WindowStart, stack_states};
use crate::physics::statistics::{Covariance, mean};
use crate::physics::variables::{Flux, PerVariable};

/// The number of single steps that are taken at once.
pub const BATCH_SIZE: usize = 4096;

#[derive(Debug, Clone, Serialize)]
pub struct Budget {
    /// The mass-weighted R² of the tendencies. It is `None` where the apparent source does not vary.
    pub r2: PerVariable<Option<f64>>,
    pub r2_by_source: BTreeMap<Source, PerVariable<Option<f64>>>,
    /// The R² of each entry of a state.
    #[serde(skip)]
    pub r2_by_level: Vec<f64>,
    /// The share of the humidity tendencies that the limiter raised.
    #[serde(rename = "limited")]
    pub limited_share: f64,
    /// The rain from the network, from the apparent source, and as the file has it, if it does.
    pub rain: Vec<Rain>,
}

/// One estimate of the rain, in mm/day.
#[derive(Debug, Clone, Serialize)]
pub struct Rain {
    pub name: &'static str,
    pub mean: f64,
    pub negative_share: f64,
    /// The correlation with the last estimate in [`Budget::rain`].
    pub correlation: f64,
    /// The rain in each step of each series.
    #[serde(skip)]
    pub values: Vec<f64>,
}

impl Budget {
    pub fn compute<B: Backend>(model: &ColumnModel<B>, record: &Record) -> Self {
        let grid = &record.grid;
        let state_size = model.spec.state_size();
        let starts = record.windows(1, 1);
        let mut overall = Fit::new(state_size);
        let mut by_source: BTreeMap<&Source, Fit> = BTreeMap::new();
        let mut network_rain = Vec::new();
        let mut apparent_rain = Vec::new();
        let mut num_limited = 0;
        for batch in starts.chunks(BATCH_SIZE) {
            let output = model.step(model.to_anomalies(stack_states(batch, 0)), model.forcing(batch, 0));
            num_limited += output.num_limited();
            for (&start, predicted) in batch.iter().zip(to_host(output.tendency()).chunks(state_size)) {
                let forcing = Forcing::gather([start], Scheme::Split);
                let apparent = apparent_source(start, &forcing, record);
                overall.add(predicted, &apparent);
                by_source.entry(&start.series.source).or_insert_with(|| Fit::new(state_size)).add(predicted, &apparent);
                let latent = forcing.surface[Flux::Latent.index()];
                network_rain.push(grid.budget_rain(predicted, latent));
                apparent_rain.push(grid.budget_rain(&apparent, latent));
            }
        }

        let observed_rain: Option<Vec<f64>> = starts.iter().map(|start| start.observed_rain()).collect();
        let reference = observed_rain.as_ref().unwrap_or(&apparent_rain).clone();
        let mut rain =
            vec![Rain::new("network", network_rain, &reference), Rain::new("budget", apparent_rain, &reference)];
        if let Some(values) = observed_rain {
            rain.push(Rain::new("observed", values, &reference));
        }

        Self {
            r2: overall.r2(grid),
            r2_by_source: by_source.into_iter().map(|(source, fit)| (source.clone(), fit.r2(grid))).collect(),
            r2_by_level: overall.r2_by_level(),
            limited_share: num_limited as f64 / (starts.len() * grid.num_levels()) as f64,
            rain,
        }
    }
}

/// Returns the apparent source of the step at `start`, which has this `forcing`. `[2 * levels]`
fn apparent_source(start: WindowStart, forcing: &Forcing, record: &Record) -> Vec<f32> {
    let dt_days = record.dt_days() as f32;
    let changes = start.state().iter().zip(start.after(1).state()).map(|(before, after)| after - before);
    changes.zip(&forcing.advection).map(|(change, advection)| change / dt_days - advection).collect()
}

/// How well predicted tendencies fit the apparent sources, for each entry of a state.
struct Fit {
    num_steps: f64,
    squared_errors: Vec<f64>,
    /// The mean of the apparent sources.
    mean: Vec<f64>,
    /// The sum of their squared deviations from it.
    squared_deviations: Vec<f64>,
}

impl Fit {
    fn new(state_size: usize) -> Self {
        let zeros = vec![0.0; state_size];
        Self { num_steps: 0.0, squared_errors: zeros.clone(), mean: zeros.clone(), squared_deviations: zeros }
    }

    /// Adds one step, by Welford's algorithm.
    fn add(&mut self, predicted: &[f32], apparent: &[f32]) {
        self.num_steps += 1.0;
        for (entry, (&predicted, &apparent)) in predicted.iter().zip(apparent).enumerate() {
            self.squared_errors[entry] += f64::from(predicted - apparent).powi(2).min(MAX_ERROR);
            let deviation = f64::from(apparent) - self.mean[entry];
            self.mean[entry] += deviation / self.num_steps;
            self.squared_deviations[entry] += deviation * (f64::from(apparent) - self.mean[entry]);
        }
    }

    fn r2(&self, grid: &Grid) -> PerVariable<Option<f64>> {
        PerVariable::from_fn(|variable| {
            let integral = |values: &[f64]| grid.integral(values[variable.range(grid.num_levels())].iter().copied());
            let variance = integral(&self.squared_deviations);
            if variance > 0.0 { Some(1.0 - integral(&self.squared_errors) / variance) } else { None }
        })
    }

    fn r2_by_level(&self) -> Vec<f64> {
        self.squared_errors
            .iter()
            .zip(&self.squared_deviations)
            .map(|(error, variance)| 1.0 - error / variance)
            .collect()
    }
}

impl Rain {
    fn new(name: &'static str, values: Vec<f64>, reference: &[f64]) -> Self {
        Self {
            name,
            mean: mean(&values),
            negative_share: values.iter().filter(|&&rain| rain < 0.0).count() as f64 / values.len() as f64,
            correlation: Covariance::new(&values, reference).correlation(),
            values,
        }
    }
}
