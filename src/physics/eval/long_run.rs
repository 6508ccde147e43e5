//! Runs far longer than any window, which end when a state leaves the physical bounds.

use std::fmt;

use serde::Serialize;

use crate::backend::{TransformerOps, to_host};
use crate::physics::config::EvalSettings;
use crate::physics::data::{Forcing, Record, Start, VARIABLES, moments};
use crate::physics::network::Network;
use crate::physics::spec::NetworkSpec;
use crate::task::Split;

/// Runs that go side by side, from different columns or times.
const MEMBERS: usize = 8;
/// The most states that are kept to be drawn.
const MOST_KEPT: usize = 1000;

#[derive(Debug, Clone, Serialize)]
pub struct LongRun {
    /// Those that stayed within the bounds.
    pub steps: usize,
    /// The largest departure from the training mean in them, in K and g/kg.
    pub peak: [f64; 2],
    /// The lowest humidity, in g/kg.
    pub driest: f64,
    /// The trend of the column means of the first member, per day.
    pub drift: [f64; 2],
    pub blow_up: Option<BlowUp>,
    /// Days since the start, and the departures of the first member then.
    #[serde(skip)]
    pub kept: Vec<(f64, Vec<f32>)>,
}

#[derive(Debug, Clone, Serialize)]
pub struct BlowUp {
    pub step: usize,
    pub variable: &'static str,
    /// From 0 at the surface.
    pub level: usize,
    pub pressure_hpa: f64,
    pub cause: String,
}

impl fmt::Display for LongRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.blow_up {
            None => write!(
                f,
                "{} steps stay within {:.1} K and {:.1} g/kg of the mean",
                self.steps, self.peak[0], self.peak[1]
            ),
            Some(BlowUp { step, variable, level, pressure_hpa, cause }) => {
                write!(f, "blows up at step {step}: {variable} on level {level} ({pressure_hpa:.0} hPa) {cause}")
            }
        }
    }
}

impl LongRun {
    /// Under the forcing of `records`, one after the other and then over again.
    pub fn repeating<B: TransformerOps>(
        network: &Network<B>,
        records: &[(Split, &Record)],
        settings: &EvalSettings,
    ) -> Self {
        let courses = Vec::from_iter((0..MEMBERS).map(|member| {
            let series = records.iter().map(|(_, record)| &record.series[member * record.series.len() / MEMBERS]);
            let mut steps: Vec<Start> =
                series.flat_map(|series| (0..series.steps()).map(move |step| (series, step))).collect();
            let shift = member * steps.len() / MEMBERS;
            steps.rotate_left(shift);
            steps
        }));
        let initial = courses.iter().flat_map(|steps| &steps[0].0.states[steps[0].1]).copied().collect();
        let scheme = network.design.settings.scheme;
        Self::of(network, initial, settings, |step| {
            Forcing::of(courses.iter().map(|steps| steps[step % steps.len()]), scheme)
        })
    }

    /// From the training mean, under the mean forcing of `record`.
    pub fn steady<B: TransformerOps>(network: &Network<B>, record: &Record, settings: &EvalSettings) -> Self {
        let (mean, surface) = network.design.mean.split_at(network.design.width());
        let [advection, _] = moments(record.series.iter().flat_map(|series| &series.advection));
        let forcing =
            Forcing { advection: advection.iter().map(|&mean| mean as f32).collect(), surface: surface.to_vec() };
        Self::of(network, mean.to_vec(), settings, |_| forcing.clone())
    }

    fn of<B: TransformerOps>(
        network: &Network<B>,
        initial: Vec<f32>,
        settings: &EvalSettings,
        forcing: impl Fn(usize) -> Forcing,
    ) -> Self {
        let (design, mut state) = (&network.design, network.states(initial));
        let (levels, every) = (design.num_levels(), settings.long_run.div_ceil(MOST_KEPT));
        let mut run =
            Self { steps: 0, peak: [0.0; 2], driest: f64::MAX, drift: [0.0; 2], blow_up: None, kept: Vec::new() };
        run.kept.push((0.0, to_host(state.clone())[..2 * levels].to_vec()));
        for step in 1..=settings.long_run {
            let next = network.advance::<B>(state, forcing(step - 1));
            let departures = to_host(next.state.clone());
            let excess = |index: usize| f64::from(departures[index].abs()) / settings.bounds[index / levels % 2];
            let worst = (0..departures.len()).max_by(|&a, &b| excess(a).total_cmp(&excess(b))).unwrap_or(0);
            if excess(worst).is_nan() || excess(worst) > 1.0 {
                let rates = [to_host(next.tendency)[worst], forcing(step - 1).advection[worst]];
                run.blow_up = Some(BlowUp::new(design, step, worst % (2 * levels), departures[worst], rates));
                break;
            }
            for (index, &departure) in departures.iter().enumerate() {
                let variable = index / levels % 2;
                run.peak[variable] = run.peak[variable].max(departure.abs().into());
                if variable == 1 {
                    run.driest = run.driest.min((departure + design.mean[index % (2 * levels)]).into());
                }
            }
            run.kept.extend(
                step.is_multiple_of(every).then(|| (step as f64 * design.days(), departures[..2 * levels].to_vec())),
            );
            (state, run.steps) = (next.state, step);
        }
        run.drift = [0, levels].map(|first| {
            let mean = |state: &[f32]| design.grid.mean(state[first..].iter().map(|&value| value.into()));
            super::Pairs::of(run.kept.iter().map(|(day, state)| [*day, mean(state)])).slope()
        });
        run
    }
}

impl BlowUp {
    fn new(design: &NetworkSpec, step: usize, index: usize, departure: f32, [physics, advection]: [f32; 2]) -> Self {
        let ((variable, units), level) = (VARIABLES[index / design.num_levels()], index % design.num_levels());
        let cause = if departure.is_finite() {
            let side = if departure > 0.0 { "above" } else { "below" };
            let driver = if (physics - advection) * departure > 0.0 { "the network" } else { "advection" };
            format!(
                "is {:.1} {units} {side} the training mean, driven by {driver} \
                 (network {physics:+.1}, advection {advection:+.1} {units}/day)",
                departure.abs()
            )
        } else {
            "is not finite".to_owned()
        };
        Self { step, variable, level, pressure_hpa: design.grid.pressure[level] / 100.0, cause }
    }
}
