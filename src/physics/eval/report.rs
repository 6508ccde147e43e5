//! An evaluation as sections of a run's report.

use std::collections::BTreeMap;

use super::{EvalReport, FORECASTS, figures};
use crate::report::{self, Html, Section, paragraph, table};

pub fn sections(findings: &EvalReport) -> Vec<Section> {
    let EvalReport { split, windows, leads, one_step, long_run, steady_run, stability, .. } = findings;
    let errors = FORECASTS.map(|name| report::number_row(name, findings.mean_error[name]));
    let rain = one_step
        .rain
        .iter()
        .map(|rain| report::number_row(rain.name, [rain.mean, rain.negative_share, rain.correlation]));
    let [s, q] = one_step.r2.map(|r2| report::format_number(r2.unwrap_or(f64::NAN)));
    let wave = stability.wave.map_or("No wave travels.".into(), |mode| {
        format!(
            "The fastest-growing wave grows by {:+.3} a day, and travels at {:.1} m/s.",
            mode.growth_per_day, mode.speed
        )
    });
    let texts = [
        (
            "Forecasts",
            "forecast.svg",
            vec![
                paragraph(format!(
                    "The mass-weighted mean absolute error over leads 1 to {leads}, on {windows} {split} windows. The base above is the network off."
                )),
                table("table", ["", "s (K)", "q (g/kg)"], errors),
            ],
        ),
        (
            "Sources",
            "sources.svg",
            vec![paragraph(format!(
                "From observed states, the network's tendencies have an R² of {s} for s and {q} for q."
            ))],
        ),
        ("Rain", "rain.svg", vec![table("table", ["", "mm/day", "share below 0", "correlation with the last"], rain)]),
        (
            "Sections",
            "sections.svg",
            vec![paragraph("One series, and the network run freely from its first state under the same forcing.")],
        ),
        (
            "Long runs",
            "long_run.svg",
            vec![
                paragraph(format!("Under repeated forcing: {long_run}.")),
                paragraph(format!("Under mean forcing: {steady_run}.")),
            ],
        ),
        (
            "Response",
            "response.svg",
            vec![paragraph("How each tendency changes with each input, at the training mean.")],
        ),
        (
            "Waves",
            "waves.svg",
            vec![paragraph(format!(
                "The column alone grows by at most {:+.3} a day. {wave}",
                stability.column_growth_per_day
            ))],
        ),
    ];
    let figures = BTreeMap::from_iter(figures::all(findings));
    texts
        .into_iter()
        .map(|(title, file, parts)| Section::new(title, parts.into_iter().chain([Html::figure(&figures[file])])))
        .collect()
}
