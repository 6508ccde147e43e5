//! The plots of an evaluation.

use super::{EvalReport, FORECASTS, LongRun, Response, Stability};
use crate::physics::data::{Source, VARIABLES, widened};
use crate::physics::spec::NetworkSpec;
use crate::report::plot::{Axis, Content, Figure, Heatmap, Panel, Series};

/// The most times that a section shows.
const MOST_TIMES: usize = 200;
/// The most steps in the plot of the rain.
const MOST_STEPS: usize = 400;

/// Each with the name of its file.
pub fn all(findings: &EvalReport) -> Vec<(&'static str, Figure)> {
    let pressure = Vec::from_iter(findings.design.grid.pressure.iter().map(|pressure| pressure / 100.0));
    let (design, runs) =
        (&findings.design, [("repeated forcing", &findings.long_run), ("mean forcing", &findings.steady_run)]);
    vec![
        ("forecast.svg", forecast(findings)),
        ("sources.svg", sources(findings, &pressure)),
        ("rain.svg", rain(findings)),
        ("sections.svg", sections(findings, &pressure)),
        ("long_run.svg", long_run(design, runs, &pressure)),
        ("response.svg", response(&findings.response, &pressure)),
        ("waves.svg", waves(&findings.stability)),
    ]
}

fn height() -> Axis {
    Axis::new("pressure (hPa)").reversed()
}

fn forecast(findings: &EvalReport) -> Figure {
    let panels = ["mean absolute error", "bias"].into_iter().enumerate().flat_map(|(kind, measure)| {
        VARIABLES.into_iter().enumerate().map(move |(variable, (name, units))| {
            let lines = FORECASTS.map(|label| {
                let forecast = &findings.forecasts[label];
                let values = (1..).zip([&forecast.error, &forecast.bias][kind]);
                let points = values.map(|(lead, pair)| [f64::from(lead) * findings.design.days(), pair[variable]]);
                Series::new(
                    &label.replace('_', " "),
                    [[0.0; 2]].into_iter().filter(|_| label != "time_mean").chain(points),
                )
            });
            Panel::new(
                format!("{name}: {measure}"),
                Axis::new("lead (days)"),
                Axis::new(units),
                Content::Lines(lines.into()),
            )
        })
    });
    Figure::new(2, panels)
}

fn sources(findings: &EvalReport, pressure: &[f64]) -> Figure {
    let profiles = VARIABLES.iter().zip(findings.one_step.r2_by_level.chunks(pressure.len()));
    let lines = profiles.map(|((name, _), r2)| {
        Series::new(name, r2.iter().zip(pressure).map(|(r2, &level)| [r2.clamp(-1.0, 1.0), level]))
    });
    let by_source = VARIABLES.iter().enumerate().map(|(variable, (name, _))| {
        let mut points = Vec::new();
        for (position, (source, r2)) in findings.one_step.r2_by_source.iter().enumerate() {
            let x = if let Source::Number(number) = source { *number as f64 } else { position as f64 };
            points.extend(r2[variable].map(|r2| [x, r2]));
        }
        Series::new(name, points)
    });
    let are_named = findings.one_step.r2_by_source.keys().any(|source| matches!(source, Source::Name(_)));
    let source =
        Axis::new(if are_named { "source, counted in the order of their names" } else { "source" }).integer_ticks();
    let r2 = Axis::new("R² (cut off at -1)");
    Figure::new(
        2,
        [
            Panel::new("Apparent sources explained, by level", r2, height(), Content::Lines(lines.collect())),
            Panel::new(
                "By source",
                source,
                Axis::new("R²").including(0.0).including(1.0),
                Content::Points(by_source.collect()),
            ),
        ],
    )
}

fn rain(findings: &EvalReport) -> Figure {
    let steps = (findings.section[0].len() - 1).min(MOST_STEPS);
    let lines = findings.one_step.rain.iter().map(|rain| {
        Series::new(
            rain.name,
            (0..steps).zip(&rain.values).map(|(step, &rain)| [(step as f64 + 0.5) * findings.design.days(), rain]),
        )
    });
    let title = "Rain from the water budget, one step from each observed state";
    Figure::new(1, [Panel::new(title, Axis::new("days"), Axis::new("mm/day"), Content::Lines(lines.collect()))])
}

/// Departures of one variable against time and height.
fn section(states: &[(f64, Vec<f32>)], variable: usize, pressure: &[f64]) -> Heatmap {
    let shown = states.iter().step_by(states.len().div_ceil(MOST_TIMES));
    let profiles = shown.clone().flat_map(|(_, state)| widened(&state[variable * pressure.len()..][..pressure.len()]));
    Heatmap::new(shown.map(|(day, _)| *day).collect(), pressure.to_vec(), profiles.collect())
}

fn sections(findings: &EvalReport, pressure: &[f64]) -> Figure {
    let design = &findings.design;
    let departures = findings.section.each_ref().map(|states| {
        let departure = |state: &Vec<f32>| state.iter().zip(&design.mean).map(|(value, mean)| value - mean).collect();
        Vec::from_iter(states.iter().enumerate().map(|(step, state)| (step as f64 * design.days(), departure(state))))
    });
    let panels = VARIABLES.into_iter().enumerate().flat_map(|(variable, (name, units))| {
        let [observed, mut free] = departures.each_ref().map(|states| section(states, variable, pressure));
        free.limit = observed.limit;
        [("observed", observed), ("run freely", free)].map(|(kind, field)| {
            Panel::new(
                format!("{name} less its mean ({units}), {kind}"),
                Axis::new("days"),
                height(),
                Content::Heatmap(field),
            )
        })
    });
    Figure::new(2, panels)
}

fn long_run(design: &NetworkSpec, runs: [(&str, &LongRun); 2], pressure: &[f64]) -> Figure {
    let peaks = VARIABLES.into_iter().enumerate().map(|(variable, (name, units))| {
        let peak = |state: &[f32]| {
            widened(&state[variable * design.num_levels()..][..design.num_levels()])
                .fold(0.0, |peak: f64, value| peak.max(value.abs()))
        };
        let lines = runs.map(|(label, run)| {
            let label = format!("{label}{}", if run.blow_up.is_some() { " (blows up)" } else { "" });
            Series::new(&label, run.kept.iter().map(|(day, state)| [*day, peak(state)]))
        });
        let title = format!("{name}: largest departure from the mean");
        Panel::new(title, Axis::new("days"), Axis::new(units).including(0.0), Content::Lines(lines.into()))
    });
    let fields = VARIABLES.into_iter().enumerate().map(|(variable, (name, units))| {
        let field = Content::Heatmap(section(&runs[0].1.kept, variable, pressure));
        Panel::new(format!("{name} less its mean ({units}), {}", runs[0].0), Axis::new("days"), height(), field)
    });
    Figure::new(2, peaks.chain(fields))
}

fn response(response: &Response, pressure: &[f64]) -> Figure {
    let levels = pressure.len();
    let panels = [[0, 0], [0, 1], [1, 0], [1, 1]].map(|[output, input]| {
        let entries = (0..levels * levels)
            .map(|index| response.matrix[(output * levels + index % levels, input * levels + index / levels)]);
        let ((name, units), (cause, per)) = (VARIABLES[output], VARIABLES[input]);
        let field = Content::Heatmap(Heatmap::new(pressure.to_vec(), pressure.to_vec(), entries.collect()));
        let x = Axis::new(&format!("level of the change in {cause} (hPa)")).reversed();
        Panel::new(format!("Response of {name} to {cause} ({units}/day per {per})"), x, height(), field)
    });
    Figure::new(2, panels)
}

pub fn waves(stability: &Stability) -> Figure {
    let eigenvalues = Series::new("", stability.eigenvalues.iter().map(|&[re, im]| [im, re]));
    // Modes come in pairs that travel either way, and those that decay fast would squeeze the rest flat.
    let floor = -stability.modes.iter().map(|mode| mode.growth_per_day).fold(0.5, f64::max);
    let modes = stability.modes.iter().filter(|mode| mode.speed >= 0.0 && mode.growth_per_day > floor);
    let groups = [("over 1000 km", true), ("100 to 1000 km", false)].map(|(label, is_long)| {
        let modes = modes.clone().filter(|mode| (mode.wavelength_km > 1e3) == is_long);
        Series::new(label, modes.map(|mode| [mode.speed, mode.growth_per_day]))
    });
    let growth = || Axis::new("growth (1/day)").including(0.0);
    Figure::new(
        2,
        [
            Panel::new(
                "The column alone",
                Axis::new("frequency (1/day)"),
                growth(),
                Content::Points(vec![eigenvalues]),
            ),
            Panel::new(
                "Coupled to gravity waves",
                Axis::new("phase speed (m/s)"),
                growth(),
                Content::Points(groups.into()),
            ),
        ],
    )
}
