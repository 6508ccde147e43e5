//! Whether a network is accurate, and whether it is stable.

pub mod budget;
pub mod figures;
pub mod forecast;
pub mod jacobian;
mod long_run;
mod output;
mod report;
mod response;

use std::collections::BTreeMap;
use std::path::Path;

use budget::Budget;
pub use forecast::Forecast;
pub use long_run::LongRun;
pub use report::sections;
pub use response::{Mode, PROPAGATING, Response, Stability};
use serde::Serialize;

use super::config::EvalSettings;
use super::data::{Forcing, Record, Splits};
use super::network::Network;
use super::spec::NetworkSpec;
use crate::backend::{TransformerOps, to_host};
use crate::task::{Difference, Exposure, Score, Split};
use crate::train::Summary;
use crate::util::error::{Error, Result};
use crate::util::files::{write_atomically, write_json};
use crate::util::monitor::{Monitor, check_stop};

const VERSION: u64 = 1;
/// The most steps in the sections of a free run.
const MOST_SECTION: usize = 1000;
/// The forecasts, in order.
pub const FORECASTS: [&str; 4] = ["network", "persistence", "time_mean", "network_off"];

#[derive(Debug, Clone, Serialize)]
pub struct EvalReport {
    format_version: u64,
    pub split: Split,
    pub windows: usize,
    pub leads: usize,
    /// For each of [`FORECASTS`], over all leads.
    pub mean_error: BTreeMap<&'static str, [f64; 2]>,
    pub forecasts: BTreeMap<&'static str, Forecast>,
    pub one_step: Budget,
    pub long_run: LongRun,
    pub steady_run: LongRun,
    pub stability: Stability,
    /// That of `I + hM`. Above 1, small departures from the mean grow from step to step.
    pub spectral_radius: f64,
    #[serde(skip)]
    pub design: NetworkSpec,
    #[serde(skip)]
    pub response: Response,
    /// The states of the longest series: as observed, and run freely from its first.
    #[serde(skip)]
    pub section: [Vec<Vec<f32>>; 2],
}

impl EvalReport {
    pub fn of<B: TransformerOps>(
        network: &Network<B>,
        splits: &Splits,
        split: Split,
        settings: &EvalSettings,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let remedy = format!("set `data.{split}` or `data.{split}_share`, or choose another --split");
        let record =
            splits.get(split).ok_or_else(|| Error::input("--split", format!("there are no {split} data"), remedy))?;
        let (design, windows) = (&network.design, &forecast::windows(record, settings.leads));
        if windows.leads < settings.leads {
            monitor.warning(&format!(
                "the {split} data allow only {} of the {} `eval.leads`",
                windows.leads, settings.leads
            ));
        }
        let forecasts = BTreeMap::from_iter(FORECASTS.into_iter().zip([
            Forecast::of(network, record, windows),
            Forecast::persistence(design, record, windows),
            Forecast::time_mean(design, record, windows),
            Forecast::of(&network.switched_off(), record, windows),
        ]));
        check_stop(monitor)?;
        let response = Response::of(network);
        let (stability, substeps) = (response.stability()?, design.settings.substeps);
        let days = design.days() / substeps as f64;
        let gains =
            stability.eigenvalues.iter().map(|[re, im]| (1.0 + days * re).hypot(days * im).powi(substeps as i32));
        Ok(Self {
            format_version: VERSION,
            split,
            windows: windows.starts.len(),
            leads: windows.leads,
            mean_error: forecasts.iter().map(|(&name, forecast)| (name, forecast.mean_error())).collect(),
            forecasts,
            one_step: Budget::of(network, record),
            long_run: LongRun::repeating(network, &splits.up_to(Split::Test), settings),
            steady_run: LongRun::steady(network, splits.train(), settings),
            spectral_radius: gains.fold(0.0, f64::max),
            stability,
            design: design.clone(),
            response,
            section: section(network, record),
        })
    }

    /// The figures as JSON, the fields as netCDF, and the plots.
    pub fn save(&self, folder: &Path) -> Result<()> {
        write_json(&folder.join("evaluation.json"), self)?;
        output::write(self, VERSION, &folder.join("evaluation.nc"))?;
        figures::all(self)
            .iter()
            .try_for_each(|(name, figure)| write_atomically(&folder.join(name), figure.svg().as_bytes()))
    }

    /// The network against the scheme without it. Windows overlap, so the interval is taken over blocks of them that do not.
    pub fn summary(&self, exposure: Exposure, best_step: usize, steps: usize, seconds: f64) -> Summary {
        let [tuned, base] = ["network", "network_off"].map(|name| &self.forecasts[name]);
        let changes = Vec::from_iter(tuned.scores.iter().zip(&base.scores).map(|(tuned, base)| tuned - base));
        let blocks = (self.windows / self.leads).max(1);
        let edge = |block: usize| block * self.windows / blocks;
        let block = |block: usize| {
            changes[edge(block)..edge(block + 1)].iter().sum::<f64>() * blocks as f64 / self.windows as f64
        };
        let metrics = |forecast: &Forecast| {
            ["s_error", "q_error"].map(str::to_owned).into_iter().zip(forecast.mean_error()).collect()
        };
        Summary {
            metric: "error".to_owned(),
            split: self.split,
            base: Score { score: base.score(), n: self.windows },
            tuned: Score { score: tuned.score(), n: self.windows },
            difference: Difference::from_samples((0..blocks).map(block), exposure),
            base_metrics: metrics(base),
            tuned_metrics: metrics(tuned),
            best_step,
            steps,
            seconds,
            diagnostics: Default::default(),
        }
    }
}

fn section<B: TransformerOps>(network: &Network<B>, record: &Record) -> [Vec<Vec<f32>>; 2] {
    let longest = record.longest();
    let series = record.series.iter().find(|series| series.steps() == longest).unwrap_or(&record.series[0]);
    let observed = series.states[..=longest.min(MOST_SECTION)].to_vec();
    let (mut state, mut free) = (network.states(observed[0].clone()), vec![observed[0].clone()]);
    for step in 0..observed.len() - 1 {
        state = network.advance::<B>(state, Forcing::of([(series, step)], network.design.settings.scheme)).state;
        free.push(network.whole(to_host(state.clone())));
    }
    [observed, free]
}

/// The sums of squares and products of two quantities about their means.
struct Pairs {
    squares: [f64; 2],
    product: f64,
}

impl Pairs {
    fn of(pairs: impl Iterator<Item = [f64; 2]> + Clone) -> Self {
        let mean = [0, 1].map(|side| pairs.clone().map(|pair| pair[side]).sum::<f64>() / pairs.clone().count() as f64);
        let sum = |a: usize, b: usize| pairs.clone().map(|pair| (pair[a] - mean[a]) * (pair[b] - mean[b])).sum();
        Self { squares: [sum(0, 0), sum(1, 1)], product: sum(0, 1) }
    }

    fn slope(&self) -> f64 {
        self.product / self.squares[0].max(f64::MIN_POSITIVE)
    }

    fn correlation(&self) -> f64 {
        self.product / (self.squares[0] * self.squares[1]).sqrt().max(f64::MIN_POSITIVE)
    }
}
