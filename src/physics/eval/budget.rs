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
use crate::physics::statistics::{Covariance, Moments, mean};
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
        let starts = record.windows(1, 1);
        let predicted = Predictions::compute(model, &starts);
        let forcing = Forcing::gather(starts.iter().copied(), Scheme::Split);
        let apparent = apparent_sources(&starts, &forcing, record);

        let fit_on = |rows: &[usize]| Fit::new(&predicted.tendencies, &apparent, rows);
        let all_rows: Vec<usize> = (0..starts.len()).collect();
        let overall = fit_on(&all_rows);
        let mut rows_by_source: BTreeMap<&Source, Vec<usize>> = BTreeMap::new();
        for (row, start) in starts.iter().enumerate() {
            rows_by_source.entry(&start.series.source).or_default().push(row);
        }

        let network_rain = budget_rain(&predicted.tendencies, &forcing, grid);
        let apparent_rain = budget_rain(&apparent, &forcing, grid);
        let observed_rain: Option<Vec<f64>> = starts.iter().map(observed_rain).collect();
        let reference = observed_rain.as_ref().unwrap_or(&apparent_rain).clone();
        let mut rain =
            vec![Rain::new("network", network_rain, &reference), Rain::new("budget", apparent_rain, &reference)];
        if let Some(values) = observed_rain {
            rain.push(Rain::new("observed", values, &reference));
        }

        Self {
            r2: overall.r2(grid),
            r2_by_source: rows_by_source
                .iter()
                .map(|(&source, rows)| (source.clone(), fit_on(rows).r2(grid)))
                .collect(),
            r2_by_level: overall.r2_by_level(),
            limited_share: predicted.num_limited as f64 / (starts.len() * grid.num_levels()) as f64,
            rain,
        }
    }
}

/// What the model does in one step from each observed state.
struct Predictions {
    /// The tendencies of the physics, `[steps][2 * levels]`.
    tendencies: Vec<Vec<f32>>,
    /// The number of humidity tendencies that the limiter raised.
    num_limited: usize,
}

impl Predictions {
    fn compute<B: Backend>(model: &ColumnModel<B>, starts: &[WindowStart]) -> Self {
        let mut tendencies = Vec::new();
        let mut num_limited = 0;
        for batch in starts.chunks(BATCH_SIZE) {
            let output = model.step(model.to_anomalies(stack_states(batch, 0)), model.forcing(batch, 0));
            tendencies.extend(to_host(output.tendency).chunks(model.spec.state_size()).map(<[f32]>::to_vec));
            if let Some(moistening) = output.limiter_moistening {
                num_limited += to_host(moistening).into_iter().filter(|&added| added > 0.0).count();
            }
        }
        Self { tendencies, num_limited }
    }
}

/// Returns the apparent source of each step, `[steps][2 * levels]`.
fn apparent_sources(starts: &[WindowStart], forcing: &Forcing, record: &Record) -> Vec<Vec<f32>> {
    let dt_days = record.dt_days() as f32;
    let state_size = 2 * record.grid.num_levels();
    let mut sources = Vec::with_capacity(starts.len());
    for (start, advection) in starts.iter().zip(forcing.advection.chunks(state_size)) {
        let before = start.state();
        let after = start.after(1).state();
        sources
            .push((0..state_size).map(|entry| (after[entry] - before[entry]) / dt_days - advection[entry]).collect());
    }
    sources
}

/// How well predicted tendencies fit the apparent sources, for each entry of a state.
struct Fit {
    mean_squared_error: Vec<f64>,
    variance: Vec<f64>,
}

impl Fit {
    /// Measures the fit over the steps that `rows` selects.
    fn new(predicted: &[Vec<f32>], apparent: &[Vec<f32>], rows: &[usize]) -> Self {
        let variance = Moments::from_rows(rows.iter().map(|&row| &apparent[row])).variance;
        let mean_squared_error = |entry: usize| {
            let errors = rows.iter().map(|&row| f64::from(predicted[row][entry] - apparent[row][entry]));
            errors.map(|error| error.powi(2).min(MAX_ERROR)).sum::<f64>() / rows.len() as f64
        };
        Self { mean_squared_error: (0..variance.len()).map(mean_squared_error).collect(), variance }
    }

    fn r2(&self, grid: &Grid) -> PerVariable<Option<f64>> {
        PerVariable::from_fn(|variable| {
            let integral = |values: &[f64]| grid.integral(values[variable.range(grid.num_levels())].iter().copied());
            let variance = integral(&self.variance);
            if variance > 0.0 { Some(1.0 - integral(&self.mean_squared_error) / variance) } else { None }
        })
    }

    fn r2_by_level(&self) -> Vec<f64> {
        self.mean_squared_error.iter().zip(&self.variance).map(|(error, variance)| 1.0 - error / variance).collect()
    }
}

/// Returns the rain that closes the water budget of each step, given its tendencies.
fn budget_rain(tendencies: &[Vec<f32>], forcing: &Forcing, grid: &Grid) -> Vec<f64> {
    let latent_fluxes = forcing.surface.chunks(Flux::COUNT).map(|fluxes| fluxes[Flux::Latent.index()]);
    tendencies.iter().zip(latent_fluxes).map(|(tendency, latent)| grid.budget_rain(tendency, latent)).collect()
}

/// Returns the observed rain averaged over a step, if its series has any.
fn observed_rain(start: &WindowStart) -> Option<f64> {
    let rain = &start.series.rain;
    Some(rain.get(start.time)?.midpoint(rain[start.time + 1]).into())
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
