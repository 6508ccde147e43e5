//! Formatting that several commands share.

use serde::Serialize;

use crate::task::{Difference, Split};
use crate::train::{ForecastScore, Summary};

/// Formats a paired difference with its confidence interval.
pub fn format_difference(difference: &Difference) -> String {
    let Difference { mean, low, high } = difference;
    format!("change {mean:+.3}  (95% interval {low:+.3} to {high:+.3})")
}

/// Formats how a run's best adapter compares with the model that it started from.
pub fn format_summary(summary: &Summary) -> String {
    let Summary { metric, split, base, tuned, best_step, steps, seconds, .. } = summary;
    let base_name = summary.base_name();
    let unit = if *steps == 1 { "step" } else { "steps" };
    let mut lines = summary.alerts();
    lines.extend([
        format!("The {metric} on {} {split} rows, after {steps} {unit} and {seconds:.0} s:", base.n),
        format!("  {base_name:<7} {:.3}", base.score),
    ]);
    if summary.keeps_base() {
        let remark = format!("no step beat the {base_name} model, so the {base_name} is kept");
        lines.push(format!("  tuned   {:.3}  ({remark})", tuned.score));
    } else {
        let picked_on = if summary.diagnostics.picked_on_train { "the training rows" } else { "validation" };
        lines.push(format!("  tuned   {:.3}  (step {best_step}, the best on {picked_on})", tuned.score));
        if *split != Split::Train {
            lines.push(format!("  {}", format_difference(&summary.difference)));
        }
    }
    if let (Some(baseline), Some(Difference { mean, low, high })) = (&summary.baseline, summary.over_baseline) {
        let in_other_metric =
            if baseline.metric == *metric { String::new() } else { format!(" in {}", baseline.metric) };
        lines.push(format!(
            "The baseline, a linear model on n-grams of the same rows, scores {:.3}{in_other_metric}.",
            baseline.score
        ));
        if *split != Split::Train {
            lines.push(format!("  tuned minus baseline {mean:+.3}  (95% interval {low:+.3} to {high:+.3})"));
        }
    }
    if let Some(error) = summary.diagnostics.calibration_error {
        lines.push(format!("The expected calibration error of the tuned model's probabilities is {error:.3}."));
    }
    lines.extend(summary.remarks());

    if !summary.base_metrics.is_empty() {
        lines.push(format!("\n  {:<20}{base_name:>8}{:>9}", "", "tuned"));
    }
    for (name, base) in &summary.base_metrics {
        if let Some(tuned) = summary.tuned_metrics.get(name) {
            lines.push(format!("  {name:<19} {base:>8.3} {tuned:>8.3}"));
        }
    }
    if !summary.forecasts.is_empty() {
        lines.push("\nEach forecast, with 95% intervals:".to_owned());
    }
    for ForecastScore { forecast, metric, score, interval } in &summary.forecasts {
        let interval = interval.map(|[low, high]| format!("  ({low:.3} to {high:.3})")).unwrap_or_default();
        lines.push(format!("  {forecast:<12} {metric} {score:>7.3}{interval}"));
    }
    lines.join("\n") + "\n"
}

pub fn format_size(bytes: u64) -> String {
    if bytes < 1_000_000 { format!("{} KB", bytes.div_ceil(1000)) } else { format!("{:.1} MB", bytes as f64 / 1e6) }
}

/// Formats rows of cells as indented columns of equal width.
pub fn format_table(rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.iter().map(|cell| printable(cell).replace('\n', "\\n")).collect()).collect();
    let width_of = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width_of).collect();
    let mut text = String::new();
    for row in &rows {
        let line: String = row.iter().zip(&widths).map(|(cell, &width)| format!("  {cell:<width$}")).collect();
        text += &format!("{}\n", line.trim_end());
    }
    text
}

/// Returns the command line that runs this program with `arguments`, quoted so that a shell takes each as text.
pub fn shell_command(arguments: &[&str]) -> String {
    let program = std::env::args_os().next().map_or("temper".into(), |program| program.to_string_lossy().into_owned());
    let mut words = vec![program.as_str()];
    words.extend(arguments);
    shell_words(&words)
}

/// Joins the words of a command line, quoted so that a shell takes each as text.
pub fn shell_words(words: &[&str]) -> String {
    shlex::Quoter::new().allow_nul(true).join(words.iter().copied()).unwrap_or_default()
}

/// Returns the text with its control characters escaped, so that a data file cannot drive the terminal.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && character != '\n' {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Formats each row as one line of JSON.
pub fn json_lines(rows: &[impl Serialize]) -> String {
    rows.iter().map(|row| serde_json::to_string(row).expect("rows hold only text and numbers") + "\n").collect()
}
