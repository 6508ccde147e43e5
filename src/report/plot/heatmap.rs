//! Heat maps: values on a grid, shown as colours.

use plotters::prelude::*;

use super::axis::{Axes, format_tick};
use super::style::{Area, Chart, DrawResult, HEADER_LEFT, LEGEND_TOP, MAX_MAGNITUDE, label_style};

const NEUTRAL: RGBColor = RGBColor(250, 250, 250);
const NEGATIVE: RGBColor = RGBColor(33, 102, 172);
const POSITIVE: RGBColor = RGBColor(178, 24, 43);
const SEQUENTIAL: RGBColor = RGBColor(8, 48, 107);
const MISSING: RGBColor = RGBColor(160, 160, 160);
const OUTLINE: RGBColor = RGBColor(217, 72, 15);

pub struct Heatmap {
    /// Where the cells meet along x, with both outer edges.
    pub(super) x_edges: Vec<f64>,
    /// Where the cells meet along y, with both outer edges.
    pub(super) y_edges: Vec<f64>,
    /// `[x, y]`, row-major.
    values: Vec<f64>,
    /// The magnitude at which the colours are saturated.
    pub limit: f64,
    colormap: Colormap,
    outlines: Option<Outlines>,
}

#[derive(Clone, Copy)]
enum Colormap {
    /// Runs from blue at `-limit` through white at 0 to red at `limit`.
    Diverging,
    /// Runs from white at 0 to dark blue at `limit`.
    Sequential,
}

/// Marks some of the cells.
struct Outlines {
    /// One entry for each value.
    is_outlined: Vec<bool>,
    /// What the legend says of the outlined cells.
    label: String,
}

impl Heatmap {
    /// Returns a map of values around 0, from the centres of its cells and `values` as `[x, y]`, row-major.
    pub fn new(x_centres: Vec<f64>, y_centres: Vec<f64>, values: Vec<f64>) -> Self {
        // The colours saturate at the 99th percentile, so that a few outliers do not wash out the rest.
        let mut magnitudes: Vec<f64> =
            values.iter().map(|value| value.abs()).filter(|&magnitude| magnitude < MAX_MAGNITUDE).collect();
        magnitudes.sort_by(f64::total_cmp);
        let percentile = magnitudes.get(magnitudes.len() * 99 / 100).copied();
        Self {
            x_edges: cell_edges(&x_centres),
            y_edges: cell_edges(&y_centres),
            values,
            limit: round_limit(percentile.unwrap_or(0.0)),
            colormap: Colormap::Diverging,
            outlines: None,
        }
    }

    /// Colours the map for values that are never negative, from 0 to the largest of them.
    pub fn sequential(self) -> Self {
        let max = self.values.iter().copied().fold(0.0, f64::max);
        Self { colormap: Colormap::Sequential, limit: round_limit(max), ..self }
    }

    /// Outlines the cells for which `is_outlined`, which is in the order of the values. `label` explains them.
    pub fn with_outlines(self, is_outlined: Vec<bool>, label: String) -> Self {
        Self { outlines: Some(Outlines { is_outlined, label }), ..self }
    }

    pub(super) fn draw(&self, area: &Area, chart: &mut Chart, axes: &Axes) -> DrawResult {
        // A cell is given by two opposite corners.
        let mut cells = Vec::new();
        for [left, right] in self.x_edges.array_windows() {
            for [bottom, top] in self.y_edges.array_windows() {
                cells.push([axes.point(*left, *bottom), axes.point(*right, *top)]);
            }
        }
        let fill = |value: f64| self.colormap.colour(value / self.limit).filled();
        chart.draw_series(cells.iter().zip(&self.values).map(|(&cell, &value)| Rectangle::new(cell, fill(value))))?;
        self.draw_colorbar(area)?;

        if let Some(Outlines { is_outlined, label }) = &self.outlines {
            const LEGEND_LEFT: i32 = HEADER_LEFT + 250;
            let outlined = cells.iter().zip(is_outlined).filter(|&(_, &is_outlined)| is_outlined);
            chart.draw_series(outlined.map(|(&cell, _)| outline(cell)))?;
            area.draw(&outline([(LEGEND_LEFT, LEGEND_TOP), (LEGEND_LEFT + 14, LEGEND_TOP + 11)]))?;
            area.draw_text(label, &label_style(), (LEGEND_LEFT + 22, LEGEND_TOP))?;
        }
        Ok(())
    }

    /// Draws the scale of colours above the chart, between the values at its two ends.
    fn draw_colorbar(&self, area: &Area) -> DrawResult {
        const NUM_STEPS: i32 = 20;
        const STEP_WIDTH: i32 = 6;
        const BAR_LEFT: i32 = HEADER_LEFT + 44;
        const BAR_RIGHT: i32 = BAR_LEFT + (NUM_STEPS + 1) * STEP_WIDTH;

        // The fraction of `limit` at a step of the bar.
        let fraction_at = |step: i32| match self.colormap {
            Colormap::Diverging => f64::from(2 * step - NUM_STEPS) / f64::from(NUM_STEPS),
            Colormap::Sequential => f64::from(step) / f64::from(NUM_STEPS),
        };
        area.draw_text(&format_tick(fraction_at(0) * self.limit), &label_style(), (HEADER_LEFT, LEGEND_TOP))?;
        for step in 0..=NUM_STEPS {
            let left = BAR_LEFT + step * STEP_WIDTH;
            let corners = [(left, LEGEND_TOP), (left + STEP_WIDTH, LEGEND_TOP + 11)];
            area.draw(&Rectangle::new(corners, self.colormap.colour(fraction_at(step)).filled()))?;
        }
        area.draw_text(&format_tick(self.limit), &label_style(), (BAR_RIGHT + 8, LEGEND_TOP))
    }
}

impl Colormap {
    /// Returns the colour of a value that is this `fraction` of the limit. NaN is grey.
    fn colour(self, fraction: f64) -> RGBColor {
        if fraction.is_nan() {
            return MISSING;
        }
        let saturated = match self {
            Self::Diverging if fraction < 0.0 => NEGATIVE,
            Self::Diverging => POSITIVE,
            Self::Sequential => SEQUENTIAL,
        };
        let saturation = fraction.abs().min(1.0);
        let blend = |from: u8, to: u8| (f64::from(from) + (f64::from(to) - f64::from(from)) * saturation) as u8;
        RGBColor(blend(NEUTRAL.0, saturated.0), blend(NEUTRAL.1, saturated.1), blend(NEUTRAL.2, saturated.2))
    }
}

/// Returns the outline of the rectangle with these opposite corners. It is a path, because the SVG backend of
/// `plotters` ignores the stroke width of a rectangle.
fn outline<C: Copy>([(x0, y0), (x1, y1)]: [(C, C); 2]) -> PathElement<(C, C)> {
    PathElement::new([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], OUTLINE.stroke_width(2))
}

/// Returns the edges of cells with these centres. They lie halfway between neighbours, and a lone cell is 1 wide.
fn cell_edges(centres: &[f64]) -> Vec<f64> {
    let (Some([first, second]), Some([second_last, last])) = (centres.first_chunk(), centres.last_chunk()) else {
        return centres.iter().flat_map(|centre| [centre - 0.5, centre + 0.5]).collect();
    };
    let mut edges = vec![first - (second - first) / 2.0];
    edges.extend(centres.array_windows().map(|&[a, b]| a.midpoint(b)));
    edges.push(last + (last - second_last) / 2.0);
    edges
}

/// Rounds a limit to two significant digits. A limit of about 0 becomes 1.
fn round_limit(limit: f64) -> f64 {
    if limit > 1e-12 { format!("{limit:.1e}").parse().unwrap_or(limit) } else { 1.0 }
}
