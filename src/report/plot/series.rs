//! Line plots and scatter plots.

use std::collections::HashSet;

use plotters::prelude::*;

use super::axis::Axes;
use super::style::{Area, Chart, DrawResult, HEADER_LEFT, LEGEND_TOP, MAX_MAGNITUDE, label_style};

/// The palette of Okabe and Ito, whose colours most colour-blind readers tell apart.
const PALETTE: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(120, 120, 120),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

/// Points that share a colour and an entry in the legend.
pub struct Series {
    label: String,
    pub(super) points: Vec<Point>,
}

pub(super) struct Point {
    pub x: f64,
    pub y: f64,
}

impl Series {
    /// Takes points as `[x, y]`, and leaves out those that are huge or NaN. An empty `label` gets no entry in the
    /// legend.
    pub fn new(label: &str, points: impl IntoIterator<Item = [f64; 2]>) -> Self {
        let points = points
            .into_iter()
            .map(|[x, y]| Point { x, y })
            .filter(|point| point.x.abs() < MAX_MAGNITUDE && point.y.abs() < MAX_MAGNITUDE);
        Self { label: label.to_owned(), points: points.collect() }
    }

    fn draw_line(&self, chart: &mut Chart, axes: &Axes, colour: RGBColor) -> DrawResult {
        let points = self.points.iter().map(|point| axes.point(point.x, point.y));
        chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
        Ok(())
    }

    fn draw_dots(&self, chart: &mut Chart, axes: &Axes, colour: RGBColor) -> DrawResult {
        let radius = if self.points.len() > 200 { 2 } else { 4 };
        // Each pixel gets at most one dot, which keeps the file small.
        let mut used_pixels = HashSet::new();
        let mut dots = Vec::new();
        for point in &self.points {
            let centre = axes.point(point.x, point.y);
            if used_pixels.insert(chart.backend_coord(&centre)) {
                dots.push(Circle::new(centre, radius, colour.mix(0.7).filled()));
            }
        }
        chart.draw_series(dots)?;
        Ok(())
    }
}

/// How the points of a series are shown.
#[derive(Clone, Copy)]
pub(super) enum Marker {
    /// A series of a single point still gets a dot.
    Line,
    Dots,
}

/// Draws each series in a colour of its own, with a legend above the chart.
pub(super) fn draw_series(all: &[Series], marker: Marker, area: &Area, chart: &mut Chart, axes: &Axes) -> DrawResult {
    let mut legend_left = HEADER_LEFT;
    for (series, &colour) in all.iter().zip(PALETTE.iter().cycle()) {
        match marker {
            Marker::Line if series.points.len() > 1 => series.draw_line(chart, axes, colour)?,
            _ => series.draw_dots(chart, axes, colour)?,
        }
        if !series.label.is_empty() {
            let swatch = [(legend_left, LEGEND_TOP + 3), (legend_left + 14, LEGEND_TOP + 7)];
            area.draw(&Rectangle::new(swatch, colour.filled()))?;
            area.draw_text(&series.label, &label_style(), (legend_left + 19, LEGEND_TOP))?;
            // No font is at hand to measure, so a character is taken to be 6.5 pixels wide.
            let label_width = 13 * series.label.chars().count() as i32 / 2;
            legend_left += 34 + label_width;
        }
    }
    Ok(())
}
