//! Single steps from observed states: how much of the apparent sources the network explains, and the rain that it implies.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Pairs;
use super::forecast::OVERFLOW;
use crate::backend::{TransformerOps, to_host};
use crate::physics::config::Scheme;
use crate::physics::data::{Forcing, Record, SURFACE, Source, moments};
use crate::physics::network::Network;

/// Steps that are taken at once.
pub const PASS: usize = 4096;

#[derive(Debug, Clone, Serialize)]
pub struct Budget {
    /// For `s` and `q`. A source that does not vary has none.
    pub r2: [Option<f64>; 2],
    pub r2_by_source: BTreeMap<Source, [Option<f64>; 2]>,
    #[serde(skip)]
    pub r2_by_level: Vec<f64>,
    /// The share of the humidity tendencies that the limiter raised.
    pub limited: f64,
    /// From the network, from the apparent source, and as the file has it, if it does.
    pub rain: Vec<Rain>,
}

/// In mm/day.
#[derive(Debug, Clone, Serialize)]
pub struct Rain {
    pub name: &'static str,
    pub mean: f64,
    pub negative_share: f64,
    /// With the last kind of rain in the list.
    pub correlation: f64,
    /// For each step of each series.
    #[serde(skip)]
    pub values: Vec<f64>,
}

impl Budget {
    pub fn of<B: TransformerOps>(network: &Network<B>, record: &Record) -> Self {
        let (grid, steps, width) = (&record.grid, record.windows(1, 1), network.design.width());
        let (mut predicted, mut limited) = (Vec::new(), 0);
        for steps in steps.chunks(PASS) {
            let states =
                network.states(steps.iter().flat_map(|&(series, step)| &series.states[step]).copied().collect());
            let next = network.advance::<B>(states, Forcing::of(steps.iter().copied(), network.design.settings.scheme));
            predicted.extend(to_host(next.tendency).chunks(width).map(<[f32]>::to_vec));
            limited += next.limited.into_iter().flat_map(to_host).filter(|&rise| rise > 0.0).count();
        }
        let forcing = Forcing::of(steps.iter().copied(), Scheme::Split);
        let apparent =
            Vec::from_iter(steps.iter().zip(forcing.advection.chunks(width)).map(|(&(series, step), advection)| {
                let changes =
                    series.states[step + 1].iter().zip(&series.states[step]).map(|(after, before)| after - before);
                Vec::from_iter(
                    changes.zip(advection).map(|(change, advection)| change / record.days() as f32 - advection),
                )
            }));

        // The mean squared error and the variance of each entry, over some steps.
        let spread = |rows: &[usize]| {
            let square = |entry: usize, row: usize| {
                f64::from(predicted[row][entry] - apparent[row][entry]).powi(2).min(OVERFLOW)
            };
            let errors =
                (0..width).map(|entry| rows.iter().map(|&row| square(entry, row)).sum::<f64>() / rows.len() as f64);
            let [_, variance] = moments(rows.iter().map(|&row| &apparent[row]));
            [errors.collect(), variance]
        };
        let r2 = |spread: &[Vec<f64>; 2]| {
            [0, grid.levels()].map(|first| {
                let [error, variance] = spread.each_ref().map(|all| grid.integral(all[first..].iter().copied()));
                (variance > 0.0).then(|| 1.0 - error / variance)
            })
        };
        let mut sources = BTreeMap::<&Source, Vec<usize>>::new();
        for (row, (series, _)) in steps.iter().enumerate() {
            sources.entry(&series.source).or_default().push(row);
        }
        let all = spread(&Vec::from_iter(0..steps.len()));

        let implied = |tendencies: &[Vec<f32>]| {
            Vec::from_iter(
                tendencies
                    .iter()
                    .zip(forcing.surface.chunks(SURFACE))
                    .map(|(tendency, surface)| grid.rain(tendency, surface[1])),
            )
        };
        let observed =
            steps.iter().map(|&(series, step)| Some(f64::from(series.rain.get(step)?.midpoint(series.rain[step + 1]))));
        let mut rains = vec![("network", implied(&predicted)), ("budget", implied(&apparent))];
        rains.extend(observed.collect::<Option<_>>().map(|values| ("observed", values)));
        let reference = rains[rains.len() - 1].1.clone();
        Self {
            r2: r2(&all),
            r2_by_source: sources.iter().map(|(&source, rows)| (source.clone(), r2(&spread(rows)))).collect(),
            r2_by_level: all[0].iter().zip(&all[1]).map(|(error, variance)| 1.0 - error / variance).collect(),
            limited: limited as f64 / (steps.len() * grid.levels()) as f64,
            rain: rains.into_iter().map(|(name, values)| Rain::new(name, values, &reference)).collect(),
        }
    }
}

impl Rain {
    fn new(name: &'static str, values: Vec<f64>, reference: &[f64]) -> Self {
        let count = values.len() as f64;
        Self {
            name,
            mean: values.iter().sum::<f64>() / count,
            negative_share: values.iter().filter(|&&rain| rain < 0.0).count() as f64 / count,
            correlation: Pairs::of(values.iter().zip(reference).map(|(&own, &other)| [own, other])).correlation(),
            values,
        }
    }
}
