//! The network's forecast error beside those of its baselines, with intervals.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::bootstrap::{Estimate, MIN_BLOCKS};
use super::forecast::{Forecast, ForecastWindows};
use crate::physics::data::Source;
use crate::physics::variables::{PerVariable, Variable};

/// The network's forecast, or one of its baselines. Files list them in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ForecastKind {
    Network,
    /// The same time stepping with advection alone.
    NetworkOff,
    /// The initial state at every lead.
    Persistence,
    /// The training mean at every lead.
    TimeMean,
    /// The same time stepping with a linear model that is fitted to the training data.
    Linear,
}

impl ForecastKind {
    /// All kinds, in the order in which tables and plots show them.
    pub const DISPLAY_ORDER: [Self; 5] =
        [Self::Network, Self::Linear, Self::Persistence, Self::TimeMean, Self::NetworkOff];

    pub fn name(self) -> &'static str {
        match self {
            Self::Network => "network",
            Self::NetworkOff => "network_off",
            Self::Persistence => "persistence",
            Self::TimeMean => "time_mean",
            Self::Linear => "linear",
        }
    }
}

/// The errors of all forecasts on the same windows, averaged over the leads.
#[derive(Debug, Clone, Serialize)]
pub struct Comparison {
    #[serde(rename = "windows")]
    pub num_windows: usize,
    /// Whether there are too few windows for blocks of the proper length, so that the intervals are too narrow.
    pub has_short_blocks: bool,
    pub error: BTreeMap<ForecastKind, PerVariable<Estimate>>,
    /// The network's error less that of each baseline, paired by window.
    pub network_minus: BTreeMap<ForecastKind, PerVariable<Estimate>>,
}

/// One row of a table of a [`Comparison`].
pub struct ComparisonRow {
    pub label: String,
    /// The estimates for `s` and for `q`, as text.
    pub cells: [String; 2],
}

impl Comparison {
    /// Compares the `forecasts` on all `windows`.
    pub fn overall(forecasts: &BTreeMap<ForecastKind, Forecast>, windows: &ForecastWindows) -> Self {
        Self::new(forecasts, windows, 0..windows.starts.len())
    }

    /// Compares the `forecasts` on each file of a record that joins several.
    pub fn by_record(
        forecasts: &BTreeMap<ForecastKind, Forecast>,
        windows: &ForecastWindows,
    ) -> BTreeMap<Source, Self> {
        let mut comparisons = BTreeMap::new();
        let mut first = 0;
        for starts in windows.starts.chunk_by(|a, b| a.series.source == b.series.source) {
            let comparison = Self::new(forecasts, windows, first..first + starts.len());
            comparisons.insert(starts[0].series.source.clone(), comparison);
            first += starts.len();
        }
        comparisons
    }

    fn new(forecasts: &BTreeMap<ForecastKind, Forecast>, windows: &ForecastWindows, selected: Range<usize>) -> Self {
        // A block is twice as long as the overlap, since the errors of windows that merely touch are correlated too.
        let block_length = 2 * windows.num_overlapping();
        let errors = |kind: ForecastKind, variable: Variable| {
            forecasts[&kind].window_errors[selected.clone()].iter().map(move |error| error[variable])
        };
        let mut error = BTreeMap::new();
        let mut network_minus = BTreeMap::new();
        for &kind in forecasts.keys() {
            let estimate_error = |variable| {
                let Estimate { mean, interval } = Estimate::new(&Vec::from_iter(errors(kind, variable)), block_length);
                Estimate { mean, interval: interval.map(|[low, high]| [low.max(0.0), high]) }
            };
            error.insert(kind, PerVariable::from_fn(estimate_error));
            let estimate_difference = |variable| {
                let pairs = errors(ForecastKind::Network, variable).zip(errors(kind, variable));
                Estimate::new(&Vec::from_iter(pairs.map(|(network, baseline)| network - baseline)), block_length)
            };
            if kind != ForecastKind::Network {
                network_minus.insert(kind, PerVariable::from_fn(estimate_difference));
            }
        }
        let num_windows = selected.len();
        Self { num_windows, has_short_blocks: num_windows < MIN_BLOCKS * block_length, error, network_minus }
    }

    /// Returns a row for each forecast, and then one for the network's difference from its two closest rivals.
    pub fn rows(&self) -> Vec<ComparisonRow> {
        let row = |label: String, estimates: PerVariable<Estimate>, format: fn(f64) -> String| {
            let cell = |variable| match estimates[variable] {
                Estimate { mean, interval: Some([low, high]) } => {
                    format!("{} ({} to {})", format(mean), format(low), format(high))
                }
                Estimate { mean, interval: None } => format(mean),
            };
            ComparisonRow { label: label.replace('_', " "), cells: Variable::ALL.map(cell) }
        };
        let plain = |value: f64| if value < 1e4 { format!("{value:.3}") } else { format!("{value:.1e}") };
        let signed = |value: f64| if value.abs() < 1e4 { format!("{value:+.3}") } else { format!("{value:+.1e}") };
        let mut rows = Vec::new();
        for kind in ForecastKind::DISPLAY_ORDER {
            rows.push(row(kind.name().to_owned(), self.error[&kind], plain));
        }
        for kind in [ForecastKind::Linear, ForecastKind::Persistence] {
            rows.push(row(format!("network - {}", kind.name()), self.network_minus[&kind], signed));
        }
        rows
    }

    /// Returns a sentence if the intervals cannot be taken at face value.
    pub fn caveat(&self) -> Option<&'static str> {
        if self.num_windows < MIN_BLOCKS {
            Some("These windows are too few for intervals.")
        } else if self.has_short_blocks {
            Some("These windows overlap so much that the intervals are too narrow.")
        } else {
            None
        }
    }
}
