//! The heat map of layers against experts, as SVG. It holds only numbers and fixed words.

use super::Table;
use crate::adapter::esft::ExpertSelection;
use crate::config::ExpertScore;

const CELL: usize = 16;
const LEFT: usize = 64;
const TOP: usize = 72;
const OUTLINE: &str = r##"fill="none" stroke="#d9480f" stroke-width="2""##;

/// From nearly white at 0 to dark blue at 1.
fn shade(share: f64) -> String {
    let [red, green, blue] =
        [(247.0, 8.0), (251.0, 48.0), (255.0, 107.0)].map(|(low, high): (f64, f64)| (low + (high - low) * share) as u8);
    format!(r##"fill="#{red:02x}{green:02x}{blue:02x}""##)
}

fn text(x: usize, y: usize, anchor: &str, words: impl std::fmt::Display) -> String {
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>"#)
}

fn square(x: usize, y: usize, style: &str, hint: &str) -> String {
    format!(
        r#"<rect x="{}" y="{}" width="{size}" height="{size}" {style}><title>{hint}</title></rect>"#,
        x + 1,
        y + 1,
        size = CELL - 2
    )
}

pub fn draw(table: &Table, by: ExpertScore, selection: &ExpertSelection) -> String {
    let experts = table.values().map(|row| row.len()).max().unwrap_or(0);
    let highest = table.values().flat_map(|row| row.values()).copied().fold(f64::MIN_POSITIVE, f64::max);
    let (width, bottom) = ((LEFT + experts * CELL + 24).max(460), TOP + table.len() * CELL);
    let title = match by {
        ExpertScore::Token => "Each expert's share of a layer's choices",
        ExpertScore::Gate => "The mean weight of each expert's output",
    };
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{}" font-family="sans-serif" font-size="11">"#,
            bottom + 50
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        format!(r#"<text x="{LEFT}" y="24" font-size="15" font-weight="bold">{title}</text>"#),
        text(LEFT, TOP - 22, "start", "expert"),
        text(LEFT - 8, TOP - 6, "end", "layer"),
    ];
    parts.extend(
        (0..experts)
            .step_by(experts.div_ceil(16).clamp(1, 4))
            .map(|id| text(LEFT + id * CELL + CELL / 2, TOP - 6, "middle", id)),
    );
    for (y, (layer, row)) in (TOP..).step_by(CELL).zip(table) {
        parts.push(text(LEFT - 8, y + 12, "end", layer));
        for (id, score) in row {
            let hint = format!("layer {layer}, expert {id}: {score:.4}");
            parts.push(square(LEFT + id * CELL, y, &shade(score / highest), &hint));
            let is_selected = selection.experts.get(layer).is_some_and(|ids| ids.contains(id));
            parts.extend(is_selected.then(|| square(LEFT + id * CELL, y, OUTLINE, &hint)));
        }
    }
    let (y, after) = (bottom + 16, LEFT + 6 * CELL);
    parts.extend((0..6).map(|step| square(LEFT + step * CELL, y, &shade(step as f64 / 5.0), "")));
    parts.extend([text(LEFT - 4, y + 12, "end", 0), text(after + 4, y + 12, "start", format!("{highest:.3}"))]);
    parts.extend([
        square(after + 56, y, OUTLINE, ""),
        text(after + 78, y + 12, "start", selection.describe()),
        "</svg>\n".into(),
    ]);
    parts.join("\n")
}
