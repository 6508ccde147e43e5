//! What all kinds of plot share: fonts, the place of the legend, and the types of `plotters` that they draw on.

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

const FONT: &str = "sans-serif";
const TEXT_COLOUR: RGBColor = RGBColor(60, 64, 72);

/// The left edge of a panel's title and legend, in pixels.
pub const HEADER_LEFT: i32 = 72;
/// The top edge of a panel's legend, in pixels.
pub const LEGEND_TOP: i32 = 36;
/// Values beyond this magnitude are not drawn.
pub const MAX_MAGNITUDE: f64 = 1e29;

/// A whole panel, whose coordinates are pixels.
pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// The part of a panel within its axes, whose coordinates are those of the data.
pub type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;
pub type DrawResult = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub fn title_style() -> TextStyle<'static> {
    (FONT, 18, FontStyle::Bold).into_font().color(&TEXT_COLOUR)
}

pub fn label_style() -> TextStyle<'static> {
    (FONT, 14).into_font().color(&TEXT_COLOUR)
}
