//! The sections that open the HTML report of any run: its result, and its learning curves.

use indexmap::IndexSet;
use serde_json::{Map, Value};

use super::rollout_metrics::MAX_REWARD_PARTS;
use super::step_metrics::is_validation;
use super::summary::Summary;
use crate::report::plot::{Axis, Content, Figure, Panel, Series};
use crate::report::{Html, Section, format_number, number_row, paragraph, table};
use crate::task::{Difference, Split};
use crate::util::error::excerpt;

/// The most points in a curve. Beyond that, neighbouring points are averaged.
const MAX_POINTS: usize = 400;

/// A panel of curves over the training steps.
struct CurvePanel {
    title: &'static str,
    /// For each curve, its key in a line of `metrics.jsonl`. A `/` leads into a nested object.
    keys: &'static [&'static str],
}

/// A run gets those of these panels whose values it logged, and that are not constant.
const CURVE_PANELS: &[CurvePanel] = &[
    CurvePanel { title: "Reward in training", keys: &["reward"] },
    CurvePanel { title: "Fitness of the candidates", keys: &["fitness/max", "fitness/mean"] },
    CurvePanel { title: "Loss in training", keys: &["loss"] },
    CurvePanel { title: "Preference accuracy in training", keys: &["preference_accuracy"] },
    CurvePanel { title: "Implicit rewards", keys: &["reward_chosen", "reward_rejected"] },
    CurvePanel { title: "Share of clipped tokens", keys: &["clipped_tokens"] },
    CurvePanel { title: "Format loss", keys: &["loss_format"] },
    CurvePanel { title: "Terms of the loss", keys: &["loss_q", "loss_v", "loss_cql", "loss_awac"] },
    CurvePanel { title: "KL divergence from the base model", keys: &["kl"] },
    CurvePanel { title: "Entropy", keys: &["entropy"] },
    CurvePanel { title: "Tokens in a reply", keys: &["length"] },
    CurvePanel { title: "Share of groups with equal rewards", keys: &["uniform_groups"] },
    CurvePanel { title: "Share of replies cut at the limit", keys: &["cut_replies"] },
    CurvePanel { title: "Share of distinct replies", keys: &["distinct_replies"] },
    CurvePanel { title: "Gradient norm", keys: &["grad_norm"] },
    CurvePanel { title: "Learning rate", keys: &["learning_rate"] },
];

#[derive(Clone, Copy)]
struct Point {
    step: f64,
    value: f64,
}

/// Returns the two sections for a run that logged these lines of `metrics`.
pub fn sections(summary: &Summary, metrics: &[Value]) -> Vec<Section> {
    vec![result_section(summary), Section::new("Curves", [Html::figure(&curves(summary, metrics))])]
}

fn result_section(summary: &Summary) -> Section {
    let Summary { split, seconds, .. } = summary;
    let base_name = summary.base_name();
    let metric = summary.metric.replace('_', " ");
    let direction = if summary.lower_is_better() { "Less" } else { "More" };
    let num_rows = summary.base.n;
    let mut parts =
        Vec::from_iter(summary.alerts().into_iter().map(|text| Html::text(text).wrap_in(r#"p class="alert""#)));
    parts.extend([
        score_tiles(summary),
        paragraph(format!(
            "The {metric} on {num_rows} {split} rows. {direction} is better. The run took {seconds:.0} s."
        )),
    ]);
    if let (Some(baseline), Some(over_baseline)) = (&summary.baseline, summary.over_baseline) {
        let mut tiles = vec![tile(
            "div",
            &format_number(baseline.score),
            &format!("baseline {}", baseline.metric.replace('_', " ")),
        )];
        if summary.split != Split::Train {
            tiles.push(difference_tile(over_baseline, "over the baseline", false));
        }
        parts.push(tiles.into_iter().collect::<Html>().wrap_in(r#"div class="tiles""#));
        parts.push(paragraph(
            "The baseline is a linear model on the TF-IDF of word and character n-grams, fitted to the same rows.",
        ));
    }
    if summary.keeps_base() {
        parts.push(paragraph(format!("No step beat the {base_name} model, so the {base_name} is kept.")));
    }
    parts.extend(summary.remarks().into_iter().map(paragraph));
    if !summary.base_metrics.is_empty() {
        let mut rows = Vec::new();
        for (name, &base) in &summary.base_metrics {
            if let Some(&tuned) = summary.tuned_metrics.get(name) {
                rows.push(number_row(name, [base, tuned]));
            }
        }
        parts.push(table("table", ["", base_name, "tuned"], rows));
    }
    Section::new("Result", parts)
}

/// Returns the large figures at the top: the two scores, and their difference unless it is on the training rows.
fn score_tiles(summary: &Summary) -> Html {
    let tuned_label = format!("tuned, at step {} of {}", summary.best_step, summary.steps);
    let mut tiles = vec![
        tile("div", &format_number(summary.base.score), summary.base_name()),
        tile("div", &format_number(summary.tuned.score), &tuned_label),
    ];
    if summary.split != Split::Train {
        tiles.push(difference_tile(summary.difference, "change", summary.lower_is_better()));
    }
    tiles.into_iter().collect::<Html>().wrap_in(r#"div class="tiles""#)
}

fn difference_tile(Difference { mean, low, high }: Difference, name: &str, lower_is_better: bool) -> Html {
    let is_significant = low > 0.0 || high < 0.0;
    let tag = if !is_significant {
        "div"
    } else if (mean < 0.0) == lower_is_better {
        r#"div class="gain""#
    } else {
        r#"div class="loss""#
    };
    tile(tag, &with_sign(mean), &format!("{name}; 95% interval {} to {}", with_sign(low), with_sign(high)))
}

fn tile(tag: &'static str, value: &str, label: &str) -> Html {
    [Html::text(value).wrap_in("b"), Html::text(label).wrap_in("span")].into_iter().collect::<Html>().wrap_in(tag)
}

fn with_sign(value: f64) -> String {
    let plus = if value < 0.0 { "" } else { "+" };
    format!("{plus}{}", format_number(value))
}

fn curves(summary: &Summary, metrics: &[Value]) -> Figure {
    let (validation_lines, step_lines): (Vec<&Value>, Vec<&Value>) =
        metrics.iter().partition(|line| is_validation(line));
    let mut panels = vec![validation_panel(summary, &validation_lines)];
    for CurvePanel { title, keys } in CURVE_PANELS {
        let curves: Vec<Vec<Point>> = keys.iter().map(|key| curve(&step_lines, key)).collect();
        if curves.iter().all(|points| is_constant(points)) {
            continue;
        }
        let mut all_series = Vec::new();
        for (key, points) in keys.iter().zip(curves) {
            // Only a panel with several curves has a legend, in which `loss_q` is `q` and `fitness/max` is `max`.
            let label = if keys.len() > 1 { key.rsplit(['/', '_']).next().unwrap_or(key) } else { "" };
            all_series.push(series(label, &points));
        }
        panels.push(panel_over_steps(title, all_series));
    }
    panels.extend(reward_part_panels(&step_lines));
    Figure::new(2, panels)
}

/// Returns a panel for each part of a reward. A constant one is shown too, since a part that is never earned is a finding.
fn reward_part_panels(step_lines: &[&Value]) -> Vec<Panel> {
    let logged_parts = step_lines.iter().filter_map(|line| line["reward_parts"].as_object());
    let names: IndexSet<&String> = logged_parts.flat_map(Map::keys).collect();
    let mut panels = Vec::new();
    for name in names.into_iter().take(MAX_REWARD_PARTS) {
        // These are the escapes of a JSON pointer.
        let key = format!("reward_parts/{}", name.replace('~', "~0").replace('/', "~1"));
        panels
            .push(panel_over_steps(&format!("Grader's {}", excerpt(name)), vec![series("", &curve(step_lines, &key))]));
    }
    panels
}

/// Returns the panel of the score that picks the best step, with that step marked.
fn validation_panel(summary: &Summary, validation_lines: &[&Value]) -> Panel {
    let scores = curve(validation_lines, "score");
    let best: Vec<Point> = scores.iter().copied().filter(|point| point.step == summary.best_step as f64).collect();
    let split = if summary.diagnostics.picked_on_train { "Training" } else { "Validation" };
    let title = format!("{split} {}", summary.metric.replace('_', " "));
    panel_over_steps(&title, vec![series("", &scores), series("kept", &best)])
}

fn panel_over_steps(title: &str, series: Vec<Series>) -> Panel {
    Panel::new(title, Axis::new("step").integer_ticks(), Axis::new(""), Content::Lines(series))
}

fn series(label: &str, points: &[Point]) -> Series {
    Series::new(label, points.iter().map(|point| [point.step, point.value]))
}

/// Returns the values of `key` in the `lines` that have it, averaged down to at most [`MAX_POINTS`].
fn curve(lines: &[&Value], key: &str) -> Vec<Point> {
    let pointer = format!("/{key}");
    let point = |line: &&Value| Some(Point { step: line["step"].as_f64()?, value: line.pointer(&pointer)?.as_f64()? });
    let points: Vec<Point> = lines.iter().filter_map(point).collect();
    points.chunks(points.len().div_ceil(MAX_POINTS).max(1)).map(mean_point).collect()
}

fn mean_point(points: &[Point]) -> Point {
    let count = points.len() as f64;
    Point {
        step: points.iter().map(|point| point.step).sum::<f64>() / count,
        value: points.iter().map(|point| point.value).sum::<f64>() / count,
    }
}

fn is_constant(points: &[Point]) -> bool {
    points.iter().all(|point| point.value == points[0].value)
}
