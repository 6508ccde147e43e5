//! An evaluation as sections of a run's HTML report.

use super::comparison::{Comparison, ComparisonRow};
use super::figures::Plot;
use super::report::EvalReport;
use crate::physics::variables::PerVariable;
use crate::report::{Html, Section, format_number, number_row, paragraph, table};

/// Returns a section for each plot.
pub fn html_sections(report: &EvalReport) -> Vec<Section> {
    let section = |plot: Plot| {
        let mut parts = commentary(plot, report);
        parts.push(Html::figure(&plot.figure(report)));
        Section::new(plot.title(), parts)
    };
    Plot::ALL.into_iter().map(section).collect()
}

/// Returns the text and the tables that stand above a plot.
fn commentary(plot: Plot, report: &EvalReport) -> Vec<Html> {
    let EvalReport { split, num_windows, num_leads, one_step, long_run, steady_run, stability, .. } = report;
    match plot {
        Plot::Forecast => {
            let text = format!(
                "The mass-weighted mean absolute error over leads 1 to {num_leads}, on {num_windows} {split} windows, \
                 with 95% intervals from a block bootstrap. The base above is the network off."
            );
            let mut parts = vec![paragraph(text)];
            parts.extend(comparison_table(&report.comparison));
            for (name, comparison) in &report.by_record {
                parts.push(paragraph(format!("On the {} windows of {name}:", comparison.num_windows)));
                parts.extend(comparison_table(comparison));
            }
            parts
        }
        Plot::Sources => {
            let PerVariable { s, q } =
                PerVariable::from_fn(|variable| format_number(one_step.r2[variable].unwrap_or(f64::NAN)));
            let text = format!("From observed states, the network's tendencies have an R² of {s} for s and {q} for q.");
            vec![paragraph(text)]
        }
        Plot::Rain => {
            let rows = one_step
                .rain
                .iter()
                .map(|rain| number_row(rain.name, [rain.mean, rain.negative_share, rain.correlation]));
            vec![table("table", ["", "mm/day", "share below 0", "correlation with the last"], rows)]
        }
        Plot::Sections => {
            vec![paragraph("One series, and the network run freely from its first state under the same forcing.")]
        }
        Plot::LongRun => vec![
            paragraph(format!("Under repeated forcing: {long_run}.")),
            paragraph(format!("Under mean forcing: {steady_run}.")),
        ],
        Plot::Response => vec![paragraph("How each tendency changes with each input, at the training mean.")],
        Plot::Waves => {
            let wave = match stability.wave {
                Some(mode) => format!(
                    "The fastest-growing wave grows by {:+.3} a day, and travels at {:.1} m/s.",
                    mode.growth_per_day, mode.speed
                ),
                None => "No wave travels.".to_owned(),
            };
            let growth = stability.column_growth_per_day;
            vec![paragraph(format!("The column alone grows by at most {growth:+.3} a day. {wave}"))]
        }
    }
}

fn comparison_table(comparison: &Comparison) -> Vec<Html> {
    let to_html = |ComparisonRow { label, cells }| -> Html {
        let cells = cells.map(|cell| Html::text(cell).wrap_in("td"));
        [Html::text(label).wrap_in("th")].into_iter().chain(cells).collect()
    };
    let mut parts = vec![table("table", ["", "s (K)", "q (g/kg)"], comparison.rows().into_iter().map(to_html))];
    parts.extend(comparison.caveat().map(paragraph));
    parts
}
