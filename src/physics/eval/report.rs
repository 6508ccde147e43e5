//! Runs every measurement of an evaluation, and condenses the results into a run's summary.

use std::collections::BTreeMap;

use burn::tensor::backend::Backend;
use serde::Serialize;

use super::budget::Budget;
use super::comparison::{Comparison, ForecastKind};
use super::forecast::{Forecast, ForecastWindows};
use super::long_run::LongRun;
use super::response::LinearResponse;
use super::waves::Stability;
use crate::backend::TransformerOps;
use crate::optim::NamedTensors;
use crate::physics::column::ColumnModel;
use crate::physics::config::EvalSettings;
use crate::physics::data::{Record, Rows, Source, Splits};
use crate::physics::factory::ModelFactory;
use crate::physics::linear::LinearFit;
use crate::physics::spec::NetworkSpec;
use crate::physics::variables::{PerVariable, Variable};
use crate::task::{Difference, Exposure, Score, Split};
use crate::train::{ForecastScore, Summary};
use crate::util::error::{Error, Result};
use crate::util::monitor::{Monitor, check_stop};

const FORMAT_VERSION: u64 = 1;
/// The most time steps in a [`FreeRun`].
const MAX_FREE_RUN_STEPS: usize = 1000;

/// The results of an evaluation. Serialised, it is `evaluation.json`.
#[derive(Debug, Clone, Serialize)]
pub struct EvalReport {
    pub format_version: u64,
    pub split: Split,
    #[serde(rename = "windows")]
    pub num_windows: usize,
    #[serde(rename = "leads")]
    pub num_leads: usize,
    /// The error of each forecast, averaged over the leads.
    pub mean_error: BTreeMap<ForecastKind, PerVariable<f64>>,
    pub comparison: Comparison,
    /// The same for each file, if the split joins several.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub by_record: BTreeMap<Source, Comparison>,
    pub forecasts: BTreeMap<ForecastKind, Forecast>,
    pub one_step: Budget,
    /// A long run under the repeated forcing of the data.
    pub long_run: LongRun,
    /// A long run under the mean forcing of the training data.
    pub steady_run: LongRun,
    pub stability: Stability,
    /// The spectral radius of the linearised time step. Above 1, small anomalies grow from step to step.
    pub spectral_radius: f64,
    #[serde(skip)]
    pub spec: NetworkSpec,
    #[serde(skip)]
    pub response: LinearResponse,
    #[serde(skip)]
    pub free_run: FreeRun,
}

impl EvalReport {
    /// Evaluates the network with these `parameters` on `split`, beside the `linear` model and other baselines.
    pub fn compute<B: TransformerOps>(
        factory: &ModelFactory<B>,
        parameters: &NamedTensors<B>,
        linear: &LinearFit,
        splits: &Splits,
        split: Split,
        settings: &EvalSettings,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let Some(record) = splits.get(split) else {
            let help = format!("set `data.{split}` or `data.{split}_share`, or choose another --split");
            return Err(Error::input("--split", format!("there are no {split} data"), help));
        };
        let spec = &factory.spec;
        let model = &factory.model(parameters);
        let windows = ForecastWindows::new(record, settings.leads);
        let num_leads = windows.num_leads;
        if num_leads < settings.leads {
            monitor.warning(&format!("the {split} data allow only {num_leads} of the {} `eval.leads`", settings.leads));
        }
        let forecasts = BTreeMap::from([
            (ForecastKind::Network, Forecast::rollout(model, &windows)),
            (ForecastKind::Linear, Forecast::rollout(&linear.model::<B>(spec, &factory.device), &windows)),
            (ForecastKind::Persistence, Forecast::persistence(spec, &windows)),
            (ForecastKind::TimeMean, Forecast::time_mean(spec, &windows)),
            (ForecastKind::NetworkOff, Forecast::rollout(&model.without_network(), &windows)),
        ]);
        check_stop(monitor)?;
        let response = LinearResponse::at_training_mean(&factory.frozen_autodiff_model(parameters));
        let stability = response.stability()?;
        Ok(Self {
            format_version: FORMAT_VERSION,
            split,
            num_windows: windows.starts.len(),
            num_leads,
            mean_error: forecasts.iter().map(|(&kind, forecast)| (kind, forecast.mean_error())).collect(),
            comparison: Comparison::overall(&forecasts, &windows),
            by_record: if record.is_joined { Comparison::by_record(&forecasts, &windows) } else { BTreeMap::new() },
            forecasts,
            one_step: Budget::compute(model, record),
            long_run: LongRun::with_repeated_forcing(model, &splits.records_up_to(Split::Test), settings),
            steady_run: LongRun::with_mean_forcing(model, splits.train(), settings),
            spectral_radius: spectral_radius(&stability, spec),
            stability,
            spec: spec.clone(),
            response,
            free_run: FreeRun::compute(model, record),
        })
    }

    /// Returns the summary of a run, which compares the network with the same time stepping without it.
    pub fn summary(&self, exposure: Exposure, best_step: usize, steps: usize, seconds: f64) -> Summary {
        let tuned = &self.forecasts[&ForecastKind::Network];
        let base = &self.forecasts[&ForecastKind::NetworkOff];
        let metrics = |forecast: &Forecast| {
            let error = forecast.mean_error();
            BTreeMap::from([("s_error".to_owned(), error.s), ("q_error".to_owned(), error.q)])
        };
        Summary {
            metric: "error".to_owned(),
            split: self.split,
            base: Score { score: base.score(), n: self.num_windows },
            tuned: Score { score: tuned.score(), n: self.num_windows },
            difference: self.paired_difference(tuned, base, exposure),
            baseline: None,
            over_baseline: None,
            forecasts: self.forecast_scores(),
            base_metrics: metrics(base),
            tuned_metrics: metrics(tuned),
            rows: None,
            best_step,
            steps,
            seconds,
            diagnostics: Default::default(),
        }
    }

    fn forecast_scores(&self) -> Vec<ForecastScore> {
        let mut scores = Vec::new();
        for kind in ForecastKind::DISPLAY_ORDER {
            for variable in Variable::ALL {
                let estimate = self.comparison.error[&kind][variable];
                scores.push(ForecastScore {
                    forecast: kind.name().to_owned(),
                    metric: format!("{}_error", variable.name()),
                    score: estimate.mean,
                    interval: estimate.interval,
                });
            }
        }
        scores
    }

    /// Returns `tuned` less `base` with its confidence interval. Neighbouring windows overlap and are not independent,
    /// so the samples are blocks of windows, each about as long as a forecast.
    fn paired_difference(&self, tuned: &Forecast, base: &Forecast, exposure: Exposure) -> Difference {
        let differences: Vec<f64> =
            tuned.window_scores.iter().zip(&base.window_scores).map(|(tuned, base)| tuned - base).collect();
        let num_blocks = (self.num_windows / self.num_leads).max(1);
        let block_start = |block: usize| block * self.num_windows / num_blocks;
        let block_means = (0..num_blocks).map(|block| {
            let sum: f64 = differences[block_start(block)..block_start(block + 1)].iter().sum();
            sum * num_blocks as f64 / self.num_windows as f64
        });
        Difference::from_samples(block_means, exposure)
    }
}

/// Returns the spectral radius of `(I + hM)^substeps`, where `M` is the linear response and `h` the length of a
/// substep.
fn spectral_radius(stability: &Stability, spec: &NetworkSpec) -> f64 {
    let h = spec.substep_days();
    let substeps = spec.settings.substeps as i32;
    let gains = stability.eigenvalues.iter().map(|value| (1.0 + h * value.re).hypot(h * value.im).powi(substeps));
    gains.fold(0.0, f64::max)
}

/// The states of the longest series, `[times, 2 * levels]`: as observed, and as the model has them from the first on.
#[derive(Debug, Clone)]
pub struct FreeRun {
    pub observed: Rows,
    pub predicted: Rows,
}

impl FreeRun {
    fn compute<B: Backend>(model: &ColumnModel<B>, record: &Record) -> Self {
        let max_steps = record.max_series_steps();
        let series = record.series.iter().find(|series| series.num_steps() == max_steps).unwrap_or(&record.series[0]);
        let num_steps = max_steps.min(MAX_FREE_RUN_STEPS);
        let mut predicted = series.states[0].to_vec();
        let mut state = model.to_anomalies(predicted.clone());
        for start in series.step_starts().take(num_steps) {
            state = model.step(state, model.forcing(&[start], 0)).state;
            predicted.extend(model.to_full_states(state.clone()));
        }
        Self { observed: series.states.slice(0..num_steps + 1), predicted: Rows::new(predicted, series.states.width()) }
    }
}
