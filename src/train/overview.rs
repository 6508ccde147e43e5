//! The sections that open the report of any run: its result, and its curves.

use serde_json::Value;

use super::Summary;
use crate::report::plot::{Axis, Content, Figure, Panel, Series};
use crate::report::{Html, Section, format_number, number_row, paragraph, table};
use crate::task::{Difference, Split};

/// The most points in a curve. Beyond that, neighbours are averaged.
const MOST_POINTS: usize = 400;
/// Each panel's title, and where its curves are in a line of the metrics.
const CURVES: [(&str, &[&str]); 10] = [
    ("Reward in training", &["reward"]),
    ("Fitness of the candidates", &["fitness/max", "fitness/mean"]),
    ("Loss in training", &["loss"]),
    ("Loss on keeping to the labels", &["loss_format"]),
    ("Terms of the loss", &["loss_q", "loss_v", "loss_cql", "loss_awac"]),
    ("Divergence from the base model", &["kl"]),
    ("Entropy", &["entropy"]),
    ("Tokens in a reply", &["length"]),
    ("Norm of the gradient", &["grad_norm"]),
    ("Learning rate", &["learning_rate"]),
];

pub fn sections(summary: &Summary, metrics: &[Value]) -> Vec<Section> {
    vec![result(summary), Section::new("Curves", [Html::figure(&curves(summary, metrics))])]
}

fn result(summary: &Summary) -> Section {
    let Summary { metric, split, base, tuned, base_metrics, tuned_metrics, best_step, steps, seconds, .. } = summary;
    let (Difference { mean, low, high }, base_name) = (summary.difference, summary.base_name());
    let tile = |tag, value: String, label: String| {
        Html::from_iter([Html::text(value).wrap_in("b"), Html::text(label).wrap_in("span")]).wrap_in(tag)
    };
    let verdict = match low > 0.0 || high < 0.0 {
        false => "div",
        true if (mean < 0.0) == summary.lower_is_better() => r#"div class="gain""#,
        true => r#"div class="loss""#,
    };
    let signed = |value: f64| format!("{}{}", if value < 0.0 { "" } else { "+" }, format_number(value));
    let mut tiles = vec![
        tile("div", format_number(base.score), base_name.into()),
        tile("div", format_number(tuned.score), format!("tuned, at step {best_step} of {steps}")),
    ];
    if *split != Split::Train {
        tiles.push(tile(verdict, signed(mean), format!("change; 95% interval {} to {}", signed(low), signed(high))));
    }
    let (name, better) = (metric.replace('_', " "), if summary.lower_is_better() { "Less" } else { "More" });
    let mut parts = vec![
        Html::from_iter(tiles).wrap_in(r#"div class="tiles""#),
        paragraph(format!("The {name} on {} {split} rows. {better} is better. The run took {seconds:.0} s.", base.n)),
    ];
    if *best_step == 0 {
        parts.push(paragraph(format!("No step beat the {base_name} model, so the {base_name} is kept.")));
    }
    parts.extend(summary.remarks().into_iter().map(paragraph));
    let rows =
        base_metrics.iter().filter_map(|(name, base)| Some(number_row(name, [*base, *tuned_metrics.get(name)?])));
    parts.extend((!base_metrics.is_empty()).then(|| table("table", ["", base_name, "tuned"], rows)));
    Section::new("Result", parts)
}

fn curves(summary: &Summary, metrics: &[Value]) -> Figure {
    let points = |path: &str, is_validation: bool| {
        let lines = metrics.iter().filter(|line| line.get("split").is_some() == is_validation);
        let all = Vec::from_iter(
            lines.filter_map(|line| Some([line["step"].as_f64()?, line.pointer(&format!("/{path}"))?.as_f64()?])),
        );
        let mean = |some: &[[f64; 2]]| {
            [0, 1].map(|side| some.iter().map(|point| point[side]).sum::<f64>() / some.len() as f64)
        };
        Vec::from_iter(all.chunks(all.len().div_ceil(MOST_POINTS).max(1)).map(mean))
    };
    let panel = |title: String, lines| {
        Panel::new(title, Axis::new("step").integer_ticks(), Axis::new(""), Content::Lines(lines))
    };
    let scores = points("score", true);
    let kept = Series::new("kept", scores.iter().copied().filter(|[step, _]| *step == summary.best_step as f64));
    let rows = if summary.diagnostics.picked_on_train { "Training" } else { "Validation" };
    let mut panels =
        vec![panel(format!("{rows} {}", summary.metric.replace('_', " ")), vec![Series::new("", scores), kept])];
    for (title, paths) in CURVES {
        let all = Vec::from_iter(paths.iter().map(|path| points(path, false)));
        if all.iter().any(|points| points.iter().any(|point| point[1] != points[0][1])) {
            let label =
                |path: &'static str| if paths.len() > 1 { path.rsplit(['/', '_']).next().unwrap_or(path) } else { "" };
            panels.push(panel(
                title.into(),
                paths.iter().zip(all).map(|(path, points)| Series::new(label(path), points)).collect(),
            ));
        }
    }
    Figure::new(2, panels)
}
