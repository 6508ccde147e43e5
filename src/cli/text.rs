//! What several commands print alike.

use serde::Serialize;

use crate::task::{Difference, Split};
use crate::train::Summary;

pub fn change(Difference { mean, low, high }: &Difference) -> String {
    format!("change {mean:+.3}  (95% interval {low:+.3} to {high:+.3})")
}

pub fn comparison(summary: &Summary) -> String {
    let Summary { metric, split, base, tuned, base_metrics, tuned_metrics, best_step, steps, seconds, .. } = summary;
    let base_name = summary.base_name();
    let picked_on = if summary.diagnostics.picked_on_train { "the training rows" } else { "validation" };
    let mut lines = vec![format!("The {metric} on {} {split} rows, after {steps} steps and {seconds:.0} s:", base.n)];
    lines.push(format!("  {base_name:<7} {:.3}", base.score));
    if *best_step == 0 {
        lines.push(format!(
            "  tuned   {:.3}  (no step beat the {base_name} model, so the {base_name} is kept)",
            tuned.score
        ));
    } else {
        lines.push(format!("  tuned   {:.3}  (step {best_step}, the best on {picked_on})", tuned.score));
        if *split != Split::Train {
            lines.push(format!("  {}", change(&summary.difference)));
        }
    }
    lines.extend(summary.remarks());
    if !base_metrics.is_empty() {
        lines.push(format!("\n  {:<15}{base_name:>9}{:>9}", "", "tuned"));
        let pairs = base_metrics.iter().filter_map(|(name, base)| Some((name, base, tuned_metrics.get(name)?)));
        lines.extend(pairs.map(|(name, base, tuned)| format!("  {name:<15} {base:>8.3} {tuned:>8.3}")));
    }
    lines.join("\n") + "\n"
}

/// This program with these words, quoted so that a shell takes each as text.
pub fn command(words: &[&str]) -> String {
    let program = std::env::args_os().next().map_or("temper".into(), |program| program.to_string_lossy().into_owned());
    shlex::Quoter::new()
        .allow_nul(true)
        .join([&program[..]].into_iter().chain(words.iter().copied()))
        .unwrap_or_default()
}

/// The text with control characters spelt out, so that a data file cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

pub fn json_lines(rows: &[impl Serialize]) -> String {
    rows.iter().map(|row| serde_json::to_string(row).expect("rows hold only text and numbers") + "\n").collect()
}
