//! Formats the results of an evaluation for the terminal.

use crate::physics::eval::EvalReport;
use crate::physics::eval::comparison::{Comparison, ComparisonRow};
use crate::physics::eval::waves::{MIN_WAVE_SPEED, Mode, Stability};
use crate::physics::variables::PerVariable;

/// With more sources than this, their R² is listed only in the files.
const MAX_LISTED_SOURCES: usize = 8;

pub fn format_report(report: &EvalReport) -> String {
    let EvalReport { split, num_windows, num_leads, one_step, long_run, steady_run, .. } = report;
    let mut lines = vec![format!(
        "Mean absolute error over leads 1 to {num_leads}, on {num_windows} {split} windows, with 95% intervals:"
    )];
    lines.extend(comparison_table(&report.comparison));
    for (name, comparison) in &report.by_record {
        lines.push(format!("On the {} windows of {}:", comparison.num_windows, name.to_string().escape_debug()));
        lines.extend(comparison_table(comparison));
    }

    lines.push("R² of the apparent sources of s and of q:".to_owned());
    lines.push(r2_row("all", one_step.r2));
    if (2..=MAX_LISTED_SOURCES).contains(&one_step.r2_by_source.len()) {
        for (source, &r2) in &one_step.r2_by_source {
            lines.push(r2_row(&format!("source {}", source.to_string().escape_debug()), r2));
        }
    }

    let reference = one_step.rain[one_step.rain.len() - 1].name;
    lines.push(format!("Rain in mm/day, its share of negative steps, and its correlation with the {reference} rain:"));
    for rain in &one_step.rain {
        lines.push(table_row(rain.name, &[rain.mean, rain.negative_share, rain.correlation]));
    }

    lines.push(format!("Long runs:\n  repeated forcing  {long_run}\n  mean forcing      {steady_run}"));
    lines.push(format_stability(&report.stability));
    lines.join("\n")
}

fn comparison_table(comparison: &Comparison) -> Vec<String> {
    let line = |label: &str, s: &str, q: &str| format!("  {label:<21} {s:>26} {q:>26}");
    let mut lines = vec![line("", "s (K)", "q (g/kg)")];
    for ComparisonRow { label, cells: [s, q] } in comparison.rows() {
        lines.push(line(&label, &s, &q));
    }
    lines.extend(comparison.caveat().map(|caveat| format!("  {caveat}")));
    lines
}

pub fn format_stability(stability: &Stability) -> String {
    format!(
        "Fastest linear growth, per day:\n  the column alone  {:+.4}\n  waves over {MIN_WAVE_SPEED} m/s  {}\n  slower modes      {}\n",
        stability.column_growth_per_day,
        format_mode(stability.wave),
        format_mode(stability.stationary)
    )
}

fn format_mode(mode: Option<Mode>) -> String {
    let Some(Mode { growth_per_day, speed, wavelength_km }) = mode else { return "none".to_owned() };
    format!("{growth_per_day:+.4}  at {speed:.1} m/s and {wavelength_km:.0} km")
}

fn r2_row(label: &str, r2: PerVariable<Option<f64>>) -> String {
    table_row(label, &[r2.s.unwrap_or(f64::NAN), r2.q.unwrap_or(f64::NAN)])
}

fn table_row(label: &str, values: &[f64]) -> String {
    let mut row = format!("  {:<16}", label.replace('_', " "));
    for value in values {
        row += &if value.abs() < 1e4 { format!("{value:>9.3}") } else { format!("{value:>9.1e}") };
    }
    row
}
