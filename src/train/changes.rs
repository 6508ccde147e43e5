//! The sections of the HTML report that show what an adapter changed: in the replies, and in the singular values.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::adapter::TargetModule;
use crate::report::plot::{Axis, Content, Figure, Heatmap, Panel};
use crate::report::{Html, Section, format_number, paragraph, table};
use crate::task::{EvalResults, PairedValue};

/// The most rows in each of the tables of changed replies.
const MAX_CHANGED_ROWS: usize = 10;
const MAX_HEATMAPS: usize = 8;
/// The number of columns of a heat map. Each covers an equal part of a matrix's singular values.
const SPECTRUM_BINS: usize = 48;

/// The element of a table whose cells hold prose.
pub const TEXT_TABLE: &str = r#"table class="texts""#;

/// Returns the text in a column of an evaluated row, which is empty if the row has none.
pub fn column<'a>(row: &'a Map<String, Value>, key: &str) -> &'a str {
    row.get(key).and_then(Value::as_str).unwrap_or_default()
}

pub fn table_row(cells: impl IntoIterator<Item = Html>) -> Html {
    cells.into_iter().map(|cell| cell.wrap_in("td")).collect()
}

/// The results of both models on the rows that both have a value for.
struct Comparison<'a> {
    base: &'a EvalResults,
    tuned: &'a EvalResults,
    base_name: &'a str,
    /// The rows, with the largest change first.
    rows: Vec<PairedValue>,
}

/// Returns one section with the rows that gained the most, and one with those that lost the most.
pub fn changed_outputs(base: &EvalResults, tuned: &EvalResults, base_name: &str) -> [Section; 2] {
    let mut rows = tuned.paired_values(base);
    let change = |row: &PairedValue| (row.value - row.baseline).abs();
    rows.sort_by(|left, right| change(right).total_cmp(&change(left)));
    let comparison = Comparison { base, tuned, base_name, rows };
    let metric = tuned.metric;
    [
        comparison.section("Mended", "better", |row| metric.is_better(row.value, row.baseline)),
        comparison.section("Broken", "worse", |row| metric.is_better(row.baseline, row.value)),
    ]
}

impl Comparison<'_> {
    /// Returns a section on the rows for which `belongs` holds, on which the tuned model does "better" or "worse".
    fn section(&self, title: &str, direction: &str, belongs: impl Fn(&PairedValue) -> bool) -> Section {
        let rows: Vec<&PairedValue> = self.rows.iter().filter(|row| belongs(row)).collect();
        let mut intro = format!("The tuned model does {direction} on {} of {} rows.", rows.len(), self.rows.len());
        if rows.len() > MAX_CHANGED_ROWS {
            intro += &format!(" Here are {MAX_CHANGED_ROWS}; the folder outputs has all.");
        }
        let mut parts = vec![paragraph(intro)];
        if !rows.is_empty() {
            parts.push(self.replies_table(&rows[..rows.len().min(MAX_CHANGED_ROWS)]));
        }
        Section::new(title, parts)
    }

    fn replies_table(&self, rows: &[&PairedValue]) -> Html {
        // Where every reply is just right or wrong, the section's title says all that a score would.
        let is_binary = |score: f64| score == 0.0 || score == 1.0;
        let shows_scores = !self.rows.iter().all(|row| is_binary(row.baseline) && is_binary(row.value));
        let reply_cell = |results: &EvalResults, index: usize, score: f64| -> Html {
            let mut parts = vec![Html::excerpt(column(&results.rows()[index], "text"))];
            if shows_scores {
                parts.push(paragraph(format!("{} {}", self.tuned.metric.name(), format_number(score))));
            }
            parts.into_iter().collect()
        };
        let rows = rows.iter().map(|pair| {
            let row = &self.base.rows()[pair.row];
            table_row([
                Html::excerpt(column(row, "input")),
                Html::excerpt(column(row, "target")),
                reply_cell(self.base, pair.row, pair.baseline),
                reply_cell(self.tuned, pair.row, pair.value),
            ])
        });
        table(TEXT_TABLE, ["input", "target", self.base_name, "tuned"], rows)
    }
}

/// For each layer and each of the [`SPECTRUM_BINS`], the relative changes of the singular values that fall into it.
type BinsByLayer = BTreeMap<usize, Vec<Vec<f64>>>;

/// Returns heat maps of what SVF did to the singular values, or `None` if there are none.
///
/// Each matrix comes with the relative change `ρ - 1` of each of its singular values, the largest singular value first.
pub fn singular_values(changes: &[(&TargetModule, Vec<f64>)]) -> Option<Section> {
    let percents: Vec<f64> = changes.iter().flat_map(|(_, deltas)| deltas).map(|delta| 100.0 * delta).collect();
    let min = percents.iter().copied().reduce(f64::min)?;
    let max = percents.iter().copied().reduce(f64::max)?;
    let rms = (percents.iter().map(|percent| percent * percent).sum::<f64>() / percents.len() as f64).sqrt();
    let intro = format!(
        "The singular values changed by {min:+.1}% to {max:+.1}%, with a root mean square of {rms:.1}%. Each matrix keeps \
         their sum."
    );

    // There is one heat map for each kind of matrix, such as `up_proj`. The experts of a layer share their bins.
    let mut by_short_name = BTreeMap::<&str, BinsByLayer>::new();
    for (module, deltas) in changes {
        let layers = by_short_name.entry(module.short_name()).or_default();
        let bins = layers.entry(module.layer).or_insert_with(|| vec![Vec::new(); SPECTRUM_BINS]);
        for (index, bin) in bins.iter_mut().enumerate() {
            let start = index * deltas.len() / SPECTRUM_BINS;
            let end = (index + 1) * deltas.len() / SPECTRUM_BINS;
            // With fewer singular values than bins, neighbouring bins repeat a value.
            bin.extend(&deltas[start..end.max(start + 1)]);
        }
    }
    let panels = by_short_name.iter().take(MAX_HEATMAPS).map(|(short_name, layers)| spectrum_panel(short_name, layers));
    Some(Section::new("Singular values", [paragraph(intro), Html::figure(&Figure::new(2, panels))]))
}

fn spectrum_panel(short_name: &str, layers: &BinsByLayer) -> Panel {
    let mut mean_percents = Vec::new(); // [SPECTRUM_BINS, num_layers]
    for index in 0..SPECTRUM_BINS {
        for bins in layers.values() {
            mean_percents.push(100.0 * bins[index].iter().sum::<f64>() / bins[index].len() as f64);
        }
    }
    let bin_centres = (0..SPECTRUM_BINS).map(|index| 100.0 * (index as f64 + 0.5) / SPECTRUM_BINS as f64).collect();
    let layer_indices = layers.keys().map(|&layer| layer as f64).collect();
    Panel::new(
        format!("{short_name}: mean change (%)"),
        Axis::new("place in the spectrum (%), largest first"),
        Axis::new("layer").integer_ticks(),
        Content::Heatmap(Heatmap::new(bin_centres, layer_indices, mean_percents)),
    )
}
