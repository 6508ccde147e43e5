//! Errors against lead time: of free runs from observed states, and of guesses that need no network.

use serde::Serialize;

use crate::backend::{TransformerOps, to_host};
use crate::distributed::world;
use crate::physics::data::{Forcing, Record, Start, widened};
use crate::physics::network::Network;
use crate::physics::spec::NetworkSpec;

/// Beyond this many, windows are thinned out evenly.
pub const MOST_WINDOWS: usize = 4096;
/// What an error that has overflowed counts as, so that means and files stay finite.
pub const OVERFLOW: f64 = 1e30;

pub struct Windows<'a> {
    pub starts: Vec<Start<'a>>,
    pub leads: usize,
}

/// With as many of the `leads` as the record is long enough for.
pub fn windows(record: &Record, leads: usize) -> Windows<'_> {
    let leads = leads.min(record.longest());
    let all = record.windows(leads, 1);
    Windows { starts: all.iter().copied().step_by(all.len().div_ceil(MOST_WINDOWS)).collect(), leads }
}

#[derive(Debug, Clone, Serialize)]
pub struct Forecast {
    /// For each lead from 1 on, the mass-weighted mean absolute error of `s` and of `q`.
    pub error: Vec<[f64; 2]>,
    pub bias: Vec<[f64; 2]>,
    /// For each window, its errors in units of the training deviations, averaged over leads and variables.
    #[serde(skip)]
    pub scores: Vec<f64>,
}

impl Forecast {
    pub fn of<B: TransformerOps>(network: &Network<B>, record: &Record, windows: &Windows) -> Self {
        let mut state = None;
        Self::judging(&network.design, record, windows, |own, lead| {
            let steps = own.starts.iter().map(|&(series, start)| (series, start + lead - 1));
            let before = state.take().unwrap_or_else(|| network.states(own.states(0)));
            let after = network.advance::<B>(before, Forcing::of(steps, network.design.settings.scheme)).state;
            network.whole(to_host(state.insert(after).clone()))
        })
    }

    pub fn persistence(design: &NetworkSpec, record: &Record, windows: &Windows) -> Self {
        Self::judging(design, record, windows, |own, _| own.states(0))
    }

    pub fn time_mean(design: &NetworkSpec, record: &Record, windows: &Windows) -> Self {
        Self::judging(design, record, windows, |own, _| design.mean[..design.width()].repeat(own.starts.len()))
    }

    /// `predict` is asked for the states of this rank's windows at each lead in turn.
    fn judging(
        design: &NetworkSpec,
        record: &Record,
        windows: &Windows,
        mut predict: impl FnMut(&Windows, usize) -> Vec<f32>,
    ) -> Self {
        let (count, leads, levels) = (windows.starts.len(), windows.leads, design.num_levels());
        let own = &Windows { starts: world().shard(&windows.starts).to_vec(), leads };
        // For each window, lead and variable: the error and the bias.
        let mut measured = vec![Vec::new(); own.starts.len()];
        for lead in (1..=leads).filter(|_| !own.starts.is_empty()) {
            let (predicted, truth) = (predict(own, lead), own.states(lead));
            for (index, (predicted, truth)) in predicted.chunks(levels).zip(truth.chunks(levels)).enumerate() {
                let errors = widened(predicted).zip(widened(truth)).map(|(predicted, truth)| predicted - truth);
                let errors = errors.map(|error| if error.abs() < OVERFLOW { error } else { OVERFLOW });
                measured[index / 2].push([record.grid.mean(errors.clone().map(f64::abs)), record.grid.mean(errors)]);
            }
        }
        let mut found = Self { error: vec![[0.0; 2]; leads], bias: vec![[0.0; 2]; leads], scores: vec![0.0; count] };
        for (index, [error, bias]) in world().all_gather(&measured.concat()).concat().into_iter().enumerate() {
            let (window, lead, variable) = (index / 2 / leads, index / 2 % leads, index % 2);
            found.error[lead][variable] += error / count as f64;
            found.bias[lead][variable] += bias / count as f64;
            found.scores[window] += error / design.deviation[variable] / (2 * leads) as f64;
        }
        found
    }

    /// Over the leads.
    pub fn mean_error(&self) -> [f64; 2] {
        [0, 1].map(|variable| self.error.iter().map(|error| error[variable]).sum::<f64>() / self.error.len() as f64)
    }

    pub fn score(&self) -> f64 {
        self.scores.iter().sum::<f64>() / self.scores.len() as f64
    }
}

impl Windows<'_> {
    fn states(&self, lead: usize) -> Vec<f32> {
        self.starts.iter().flat_map(|(series, start)| &series.states[start + lead]).copied().collect()
    }
}
