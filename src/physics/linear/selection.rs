//! Chooses the prior of the linear model by cross-validation within the training data.

use super::regression::{LinearFit, NormalEquations, Prior};
use crate::backend::Cpu;
use crate::physics::config::EvalSettings;
use crate::physics::data::Record;
use crate::physics::eval::forecast::{Forecast, ForecastWindows};
use crate::physics::eval::{LongRun, has_growing_mode};
use crate::physics::spec::NetworkSpec;
use crate::util::error::Result;
use crate::util::monitor::{Monitor, check_stop};

const NUM_FOLDS: usize = 4;
const MAX_WINDOWS_PER_FOLD: usize = 48;
/// From the strongest prior to the weakest, which is also the order of preference among equal scores.
const RIDGES: [f64; 7] = [3000.0, 300.0, 100.0, 30.0, 10.0, 1.0, 0.03];
const RELAXATION_DAYS: [Option<f64>; 5] = [Some(0.05), Some(0.15), Some(0.3), Some(1.0), None];

impl LinearFit {
    /// Fits the training data `record` with the prior whose forecasts are best on periods that were left out, among
    /// those that are stable, if any is.
    ///
    /// It runs on the processor, whatever the backend, so every backend starts from the same weights.
    pub fn new(spec: &NetworkSpec, record: &Record, settings: &EvalSettings, monitor: &dyn Monitor) -> Result<Self> {
        let folds = cut_into_folds(record);
        let equations: Vec<NormalEquations> = folds.iter().map(|fold| NormalEquations::new(spec, fold)).collect();
        let sum_without = |left_out: Option<usize>| {
            let mut sum = NormalEquations::zeros(spec);
            for (_, part) in equations.iter().enumerate().filter(|&(fold, _)| Some(fold) != left_out) {
                sum.add(part);
            }
            sum
        };

        let mut scored_priors: Vec<(Prior, f64)> = Vec::new();
        for ridge in RIDGES {
            scored_priors.extend(RELAXATION_DAYS.map(|relaxation_days| (Prior { ridge, relaxation_days }, 0.0)));
        }
        // A single fold leaves nothing to fit to.
        for (index, fold) in folds.iter().enumerate().filter(|_| folds.len() > 1) {
            let others = sum_without(Some(index));
            let max_leads = settings.leads.min(fold.max_window_steps().div_ceil(2));
            let windows = ForecastWindows::thinned(fold, max_leads, MAX_WINDOWS_PER_FOLD);
            for (prior, score) in &mut scored_priors {
                check_stop(monitor)?;
                let model = others.solve(spec, *prior).model::<Cpu>(spec, &Default::default());
                *score += Forecast::rollout(&model, &windows).score();
            }
        }
        scored_priors.sort_by(|(_, a), (_, b)| a.total_cmp(b));

        let all = sum_without(None);
        for &(prior, _) in &scored_priors {
            check_stop(monitor)?;
            let fit = all.solve(spec, prior);
            if fit.is_stable(spec, record, settings) {
                return Ok(fit);
            }
        }
        let (most_accurate, _) = scored_priors[0];
        Ok(all.solve(spec, most_accurate))
    }

    fn is_stable(&self, spec: &NetworkSpec, record: &Record, settings: &EvalSettings) -> bool {
        if has_growing_mode(&self.jacobian(spec), spec, settings) {
            return false;
        }
        let model = self.model::<Cpu>(spec, &Default::default());
        LongRun::with_repeated_forcing(&model, &[record], settings).blow_up.is_none()
    }
}

/// Cuts each series into consecutive periods, one for each fold. A series that is too short for that goes whole into one.
fn cut_into_folds(record: &Record) -> Vec<Record> {
    let mut folds = vec![Vec::new(); NUM_FOLDS];
    for (index, series) in record.series.iter().enumerate() {
        let num_steps = series.num_steps();
        if num_steps < NUM_FOLDS {
            folds[index * NUM_FOLDS / record.series.len()].push(series.clone());
            continue;
        }
        for (fold, periods) in folds.iter_mut().enumerate() {
            periods.push(series.slice(fold * num_steps / NUM_FOLDS..(fold + 1) * num_steps / NUM_FOLDS));
        }
    }
    folds.into_iter().filter(|periods| !periods.is_empty()).map(|periods| record.with_series(periods)).collect()
}
