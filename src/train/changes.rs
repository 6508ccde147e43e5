//! The sections of a report that show what an adapter changed: in the outputs, and in the singular values.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::adapter::TargetModule;
use crate::report::plot::{Axis, Content, Figure, Heatmap, Panel};
use crate::report::{Html, Section, format_number, paragraph, table};
use crate::task::EvalResults;

const MOST_SHOWN: usize = 10;
const MOST_LABELS: usize = 40;
/// Of the heat maps: how many there are, and their columns.
const MOST_MAPS: usize = 8;
const BINS: usize = 48;

const TEXTS: &str = r#"table class="texts""#;

type Row = Map<String, Value>;

fn text<'a>(row: &'a Row, key: &str) -> &'a str {
    row.get(key).and_then(Value::as_str).unwrap_or_default()
}

/// `base_name` is what the report calls the model that the run started from.
pub fn confusion_matrix(labels: &[String], [base, tuned]: [&EvalResults; 2], base_name: &str) -> Option<Section> {
    let matrix = |assessment: &EvalResults| {
        let rows = labels.iter().map(|truth| {
            let replies = Vec::from_iter(
                assessment.rows().iter().filter(|row| text(row, "target") == truth).map(|row| text(row, "text")),
            );
            let cells = labels.iter().map(|label| {
                let count = replies.iter().filter(|reply| *reply == label).count();
                let shown = if count > 0 { Html::text(count) } else { Html::default() };
                shown.tinted_cell(count as f64 / replies.len().max(1) as f64, label == truth)
            });
            [Html::excerpt(truth).wrap_in("th")].into_iter().chain(cells).collect()
        });
        table(r#"table class="matrix""#, [""].into_iter().chain(labels.iter().map(String::as_str)), rows)
    };
    let parts = match labels.len() {
        0 => return None,
        1..=MOST_LABELS => vec![
            paragraph("Each row is a true label, and each column a reply. The tuned model:"),
            matrix(tuned),
            paragraph(format!("The {base_name} model:")),
            matrix(base),
        ],
        _ => {
            let mut counts = BTreeMap::<_, usize>::new();
            let pairs = tuned.rows().iter().map(|row| [text(row, "target"), text(row, "text")]);
            pairs.filter(|[truth, reply]| truth != reply).for_each(|pair| *counts.entry(pair).or_default() += 1);
            let mut counts = Vec::from_iter(counts);
            counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            let row = |&([truth, reply], count): &([&str; 2], usize)| {
                cells([Html::excerpt(truth), Html::excerpt(reply), Html::text(count)])
            };
            let rows = counts.iter().take(MOST_LABELS).map(row);
            vec![
                paragraph("There are too many labels for a matrix. The tuned model's commonest mistakes:"),
                table(TEXTS, ["label", "reply", "rows"], rows),
            ]
        }
    };
    Some(Section::new("Confusion", parts))
}

fn cells(all: impl IntoIterator<Item = Html>) -> Html {
    all.into_iter().map(|cell| cell.wrap_in("td")).collect()
}

/// The rows that gained the most, and those that lost the most.
pub fn changed_outputs([base, tuned]: [&EvalResults; 2], base_name: &str) -> [Section; 2] {
    let (metric, mut changed) = (tuned.metric, tuned.beside(base));
    changed.sort_by(|a, b| (b.1[1] - b.1[0]).abs().total_cmp(&(a.1[1] - a.1[0]).abs()));
    let is_graded = changed.iter().all(|(_, values)| values.iter().all(|value| [0.0, 1.0].contains(value)));
    [("Mended", [1, 0], "better"), ("Broken", [0, 1], "worse")].map(|(title, [winner, loser], way)| {
        let own = Vec::from_iter(changed.iter().filter(|(_, values)| metric.is_better(values[winner], values[loser])));
        let rows = own.iter().take(MOST_SHOWN).map(|&&(index, values)| {
            let rows = [base, tuned].map(|assessment| &assessment.rows()[index]);
            let replies = rows.into_iter().zip(values).map(|(row, value)| {
                let measure = (!is_graded).then(|| paragraph(format!("{} {}", metric.name(), format_number(value))));
                [Html::excerpt(text(row, "text"))].into_iter().chain(measure).collect()
            });
            cells(["input", "target"].map(|key| Html::excerpt(text(rows[0], key))).into_iter().chain(replies))
        });
        let shown = if own.len() > MOST_SHOWN {
            format!(" Here are {MOST_SHOWN}; the folder outputs has all.")
        } else {
            String::new()
        };
        let said = paragraph(format!("The tuned model does {way} on {} of {} rows.{shown}", own.len(), changed.len()));
        Section::new(
            title,
            [said]
                .into_iter()
                .chain((!own.is_empty()).then(|| table(TEXTS, ["input", "target", base_name, "tuned"], rows))),
        )
    })
}

/// From each matrix's `ρ - 1`.
pub fn singular_values(stretches: &[(&TargetModule, Vec<f64>)]) -> Option<Section> {
    let all = stretches.iter().flat_map(|(_, deltas)| deltas).map(|delta| 100.0 * delta);
    let (low, high) = (all.clone().reduce(f64::min)?, all.clone().reduce(f64::max)?);
    let typical = (all.clone().map(|change| change * change).sum::<f64>() / all.count() as f64).sqrt();
    // By kind of matrix and by layer, the changes in each stretch of the spectrum. Experts of a layer are averaged.
    let mut kinds = BTreeMap::<&str, BTreeMap<usize, Vec<Vec<f64>>>>::new();
    for (site, deltas) in stretches {
        let bins =
            kinds.entry(site.short_name()).or_default().entry(site.layer).or_insert_with(|| vec![Vec::new(); BINS]);
        for (bin, values) in bins.iter_mut().enumerate() {
            let first = bin * deltas.len() / BINS;
            values.extend(&deltas[first..((bin + 1) * deltas.len() / BINS).max(first + 1)]);
        }
    }
    let panels = kinds.iter().take(MOST_MAPS).map(|(kind, layers)| {
        let means = (0..BINS).flat_map(|bin| {
            layers.values().map(move |bins| 100.0 * bins[bin].iter().sum::<f64>() / bins[bin].len() as f64)
        });
        let places = (0..BINS).map(|bin| 100.0 * (bin as f64 + 0.5) / BINS as f64).collect();
        let field = Heatmap::new(places, layers.keys().map(|&layer| layer as f64).collect(), means.collect());
        let x = Axis::new("place in the spectrum (%), largest first");
        Panel::new(format!("{kind}: mean change (%)"), x, Axis::new("layer").integer_ticks(), Content::Heatmap(field))
    });
    let said = format!(
        "The singular values changed by {low:+.1}% to {high:+.1}%, with a root mean square of {typical:.1}%. Each matrix keeps their sum."
    );
    Some(Section::new("Singular values", [paragraph(said), Html::figure(&Figure::new(2, panels))]))
}
