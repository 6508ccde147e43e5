//! The plots of an evaluation.

use super::budget::Budget;
use super::comparison::ForecastKind;
use super::forecast::Forecast;
use super::long_run::{LongRun, Snapshot};
use super::report::EvalReport;
use super::waves::{Mode, Stability};
use crate::physics::data::{Grid, Rows, Source};
use crate::physics::spec::NetworkSpec;
use crate::physics::statistics::to_f64;
use crate::physics::variables::{PerVariable, Variable};
use crate::report::plot::{Axis, Content, Figure, Heatmap, Panel, Series};

/// The most times in a time-height section.
const MAX_SECTION_TIMES: usize = 200;
/// The most steps in the plot of the rain.
const MAX_RAIN_STEPS: usize = 400;

#[derive(Debug, Clone, Copy)]
pub enum Plot {
    Forecast,
    Sources,
    Rain,
    Sections,
    LongRun,
    Response,
    Waves,
}

impl Plot {
    pub const ALL: [Self; 7] =
        [Self::Forecast, Self::Sources, Self::Rain, Self::Sections, Self::LongRun, Self::Response, Self::Waves];

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Forecast => "forecast.svg",
            Self::Sources => "sources.svg",
            Self::Rain => "rain.svg",
            Self::Sections => "sections.svg",
            Self::LongRun => "long_run.svg",
            Self::Response => "response.svg",
            Self::Waves => "waves.svg",
        }
    }

    /// Returns the heading of the plot's section in the HTML report.
    pub fn title(self) -> &'static str {
        match self {
            Self::Forecast => "Forecasts",
            Self::Sources => "Sources",
            Self::Rain => "Rain",
            Self::Sections => "Sections",
            Self::LongRun => "Long runs",
            Self::Response => "Response",
            Self::Waves => "Waves",
        }
    }

    pub fn figure(self, report: &EvalReport) -> Figure {
        match self {
            Self::Forecast => forecast(report),
            Self::Sources => Figure::new(2, [r2_by_level(report), r2_by_source(&report.one_step)]),
            Self::Rain => rain(report),
            Self::Sections => free_run_sections(report),
            Self::LongRun => long_runs(report),
            Self::Response => linear_response(report),
            Self::Waves => waves(&report.stability),
        }
    }
}

fn pressure_axis() -> Axis {
    Axis::new("pressure (hPa)").reversed()
}

fn forecast(report: &EvalReport) -> Figure {
    let errors = Variable::ALL.map(|variable| against_lead(report, variable, "mean absolute error", |f| &f.error));
    let biases = Variable::ALL.map(|variable| against_lead(report, variable, "bias", |f| &f.bias));
    Figure::new(2, errors.into_iter().chain(biases))
}

/// Plots one measure of each kind of forecast against the lead time.
fn against_lead(
    report: &EvalReport,
    variable: Variable,
    measure: &str,
    select: fn(&Forecast) -> &[PerVariable<f64>],
) -> Panel {
    let mut lines = Vec::new();
    for kind in ForecastKind::DISPLAY_ORDER {
        // The other forecasts start from the observed state, without error.
        let mut points = if kind == ForecastKind::TimeMean { Vec::new() } else { vec![[0.0, 0.0]] };
        for (lead, value) in (1..).zip(select(&report.forecasts[&kind])) {
            points.push([f64::from(lead) * report.spec.dt_days(), value[variable]]);
        }
        lines.push(Series::new(&kind.name().replace('_', " "), points));
    }
    let title = format!("{}: {measure}", variable.name());
    Panel::new(title, Axis::new("lead (days)"), Axis::new(variable.units()), Content::Lines(lines))
}

fn r2_by_level(report: &EvalReport) -> Panel {
    let grid = &report.spec.grid;
    let lines = Variable::ALL.map(|variable| {
        let profile = &report.one_step.r2_by_level[variable.range(grid.num_levels())];
        let points = profile.iter().zip(grid.pressure_hpa()).map(|(r2, pressure)| [r2.clamp(-1.0, 1.0), pressure]);
        Series::new(variable.name(), points)
    });
    let x_axis = Axis::new("R² (cut off at -1)");
    Panel::new("Apparent sources explained, by level", x_axis, pressure_axis(), Content::Lines(lines.into()))
}

fn r2_by_source(budget: &Budget) -> Panel {
    let series = Variable::ALL.map(|variable| {
        let mut points = Vec::new();
        for (position, (source, r2)) in budget.r2_by_source.iter().enumerate() {
            let x = match source {
                Source::Number(number) => *number as f64,
                Source::Name(_) => position as f64,
            };
            if let Some(r2) = r2[variable] {
                points.push([x, r2]);
            }
        }
        Series::new(variable.name(), points)
    });
    let has_names = budget.r2_by_source.keys().any(|source| matches!(source, Source::Name(_)));
    let x_label = if has_names { "source, counted in the order of their names" } else { "source" };
    let y_axis = Axis::new("R²").including(0.0).including(1.0);
    Panel::new("By source", Axis::new(x_label).integer_ticks(), y_axis, Content::Points(series.into()))
}

fn rain(report: &EvalReport) -> Figure {
    let num_steps = (report.free_run.observed.len() - 1).min(MAX_RAIN_STEPS);
    let midpoint_day = |step: usize| (step as f64 + 0.5) * report.spec.dt_days();
    let mut lines = Vec::new();
    for rain in &report.one_step.rain {
        let points = (0..num_steps).zip(&rain.values).map(|(step, &value)| [midpoint_day(step), value]);
        lines.push(Series::new(rain.name, points));
    }
    let title = "Rain from the water budget, one step from each observed state";
    Figure::new(1, [Panel::new(title, Axis::new("days"), Axis::new("mm/day"), Content::Lines(lines))])
}

/// Returns the anomalies of one variable against time and height.
fn section_heatmap(snapshots: &[Snapshot], variable: Variable, grid: &Grid) -> Heatmap {
    let mut days = Vec::new();
    let mut values = Vec::new();
    for snapshot in snapshots.iter().step_by(snapshots.len().div_ceil(MAX_SECTION_TIMES)) {
        days.push(snapshot.day);
        values.extend(to_f64(&snapshot.anomaly[variable.range(grid.num_levels())]));
    }
    Heatmap::new(days, grid.pressure_hpa(), values)
}

fn section_panel(heatmap: Heatmap, variable: Variable, label: &str) -> Panel {
    let title = format!("{} less its mean ({}), {label}", variable.name(), variable.units());
    Panel::new(title, Axis::new("days"), pressure_axis(), Content::Heatmap(heatmap))
}

fn to_snapshots(states: &Rows, spec: &NetworkSpec) -> Vec<Snapshot> {
    let snapshot = |(step, state): (usize, &[f32])| Snapshot {
        day: step as f64 * spec.dt_days(),
        anomaly: state.iter().zip(spec.state_mean()).map(|(value, mean)| value - mean).collect(),
    };
    states.iter().enumerate().map(snapshot).collect()
}

fn free_run_sections(report: &EvalReport) -> Figure {
    let spec = &report.spec;
    let observed = to_snapshots(&report.free_run.observed, spec);
    let predicted = to_snapshots(&report.free_run.predicted, spec);
    let mut panels = Vec::new();
    for variable in Variable::ALL {
        let observed = section_heatmap(&observed, variable, &spec.grid);
        let mut predicted = section_heatmap(&predicted, variable, &spec.grid);
        // The two share a colour scale.
        predicted.limit = observed.limit;
        panels.push(section_panel(observed, variable, "observed"));
        panels.push(section_panel(predicted, variable, "run freely"));
    }
    Figure::new(2, panels)
}

fn long_runs(report: &EvalReport) -> Figure {
    let grid = &report.spec.grid;
    let mut panels = Vec::new();
    for variable in Variable::ALL {
        let lines = vec![
            max_anomaly_line("repeated forcing", &report.long_run, variable, grid),
            max_anomaly_line("mean forcing", &report.steady_run, variable, grid),
        ];
        let title = format!("{}: largest departure from the column's mean", variable.name());
        let y_axis = Axis::new(variable.units()).including(0.0);
        panels.push(Panel::new(title, Axis::new("days"), y_axis, Content::Lines(lines)));
    }
    for variable in Variable::ALL {
        let heatmap = section_heatmap(&report.long_run.snapshots, variable, grid);
        panels.push(section_panel(heatmap, variable, "repeated forcing"));
    }
    Figure::new(2, panels)
}

fn max_anomaly_line(label: &str, run: &LongRun, variable: Variable, grid: &Grid) -> Series {
    let points = run.snapshots.iter().map(|snapshot| {
        let profile = &snapshot.anomaly[variable.range(grid.num_levels())];
        [snapshot.day, to_f64(profile).map(f64::abs).fold(0.0, f64::max)]
    });
    let remark = if run.blow_up.is_some() { " (blows up)" } else { "" };
    Series::new(&format!("{label}{remark}"), points)
}

fn linear_response(report: &EvalReport) -> Figure {
    let grid = &report.spec.grid;
    let mut panels = Vec::new();
    for output in Variable::ALL {
        for input in Variable::ALL {
            let mut values = Vec::new();
            for input_level in 0..grid.num_levels() {
                values.extend(
                    (0..grid.num_levels()).map(|level| report.response.entry(output, level, input, input_level)),
                );
            }
            let heatmap = Heatmap::new(grid.pressure_hpa(), grid.pressure_hpa(), values);
            let title = format!(
                "Response of {} to {} ({}/day per {})",
                output.name(),
                input.name(),
                output.units(),
                input.units()
            );
            let x_axis = Axis::new(&format!("level of the change in {} (hPa)", input.name())).reversed();
            panels.push(Panel::new(title, x_axis, pressure_axis(), Content::Heatmap(heatmap)));
        }
    }
    Figure::new(2, panels)
}

/// Plots the growth rates of the column alone, and coupled to gravity waves.
pub fn waves(stability: &Stability) -> Figure {
    let growth_axis = || Axis::new("growth (1/day)").including(0.0);
    let eigenvalues = Series::new("", stability.eigenvalues.iter().map(|value| [value.im, value.re]));
    let alone = Panel::new(
        "The column alone",
        Axis::new("frequency (1/day)"),
        growth_axis(),
        Content::Points(vec![eigenvalues]),
    );

    // Modes come in pairs that travel either way, and those that decay fast would squeeze the rest flat.
    let min_growth = -stability.modes.iter().map(|mode| mode.growth_per_day).fold(0.5, f64::max);
    let shown = stability.modes.iter().filter(|mode| mode.speed >= 0.0 && mode.growth_per_day > min_growth);
    let (long, short): (Vec<&Mode>, Vec<&Mode>) = shown.partition(|mode| mode.wavelength_km > 1e3);
    let point = |mode: &Mode| [mode.speed, mode.growth_per_day];
    let series = vec![
        Series::new("over 1000 km", long.into_iter().map(point)),
        Series::new("100 to 1000 km", short.into_iter().map(point)),
    ];
    let coupled =
        Panel::new("Coupled to gravity waves", Axis::new("phase speed (m/s)"), growth_axis(), Content::Points(series));
    Figure::new(2, [alone, coupled])
}
