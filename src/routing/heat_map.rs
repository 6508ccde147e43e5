//! The heat map of layers against experts, with the selected experts outlined.

use super::scores::ScoreTable;
use crate::adapter::esft::ExpertSelection;
use crate::config::ExpertScore;
use crate::report::plot::{Axis, Content, Figure, Heatmap, Panel};

/// The height of a layer's row, and that of the title, the legend and the axis together, in pixels.
const ROW_HEIGHT: u32 = 20;
const FRAME_HEIGHT: u32 = 120;

/// Returns an SVG image of the scores in `table`, which are of this `kind`.
pub(super) fn draw(table: &ScoreTable, kind: ExpertScore, selection: &ExpertSelection) -> String {
    let num_experts = table.values().map(|scores| scores.len()).max().unwrap_or(0);
    let mut values = Vec::new();
    let mut is_selected = Vec::new();
    for expert in 0..num_experts {
        for (layer, scores) in table {
            values.push(scores.get(&expert).copied().unwrap_or(f64::NAN));
            is_selected.push(selection.experts.get(layer).is_some_and(|ids| ids.contains(&expert)));
        }
    }

    let experts = (0..num_experts).map(|expert| expert as f64).collect();
    let layers = table.keys().map(|&layer| layer as f64).collect();
    let heatmap = Heatmap::new(experts, layers, values).sequential().with_outlines(is_selected, selection.describe());
    let title = match kind {
        ExpertScore::Token => "Each expert's share of a layer's choices",
        ExpertScore::Gate => "The mean weight of each expert's output",
    };
    let x_axis = Axis::new("expert").integer_ticks().with_max_ticks(num_experts.min(32));
    let y_axis = Axis::new("layer").integer_ticks().with_max_ticks(table.len()).reversed();
    let panel = Panel::new(title, x_axis, y_axis, Content::Heatmap(heatmap));
    Figure::new(1, [panel]).with_panel_height(FRAME_HEIGHT + ROW_HEIGHT * table.len().max(4) as u32).svg()
}
