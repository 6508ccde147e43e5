//! A figure is a grid of panels, and a panel is a title, two axes and one plot.

use std::ops::Range;

use plotters::prelude::*;

use super::axis::{Axes, Axis};
use super::heatmap::Heatmap;
use super::series::{Marker, Series, draw_series};
use super::style::{Area, DrawResult, HEADER_LEFT, label_style, title_style};

/// The sizes are in pixels.
const FIGURE_WIDTH: u32 = 1040;
const DEFAULT_PANEL_HEIGHT: u32 = 340;
const GRID_COLOUR: RGBColor = RGBColor(232, 234, 238);
const AXIS_COLOUR: RGBColor = RGBColor(170, 174, 182);
/// The free space at each end of the data in a line or scatter plot, as a fraction of their range.
const SERIES_MARGIN: f64 = 0.03;

pub struct Figure {
    num_columns: usize,
    panel_height: u32,
    panels: Vec<Panel>,
}

pub struct Panel {
    title: String,
    axes: Axes,
    content: Content,
}

/// What a panel shows.
pub enum Content {
    Lines(Vec<Series>),
    #[cfg_attr(not(feature = "physics"), allow(dead_code))]
    Points(Vec<Series>),
    Heatmap(Heatmap),
}

impl Figure {
    /// Lays out `panels` row by row, with `num_columns` in each.
    pub fn new(num_columns: usize, panels: impl IntoIterator<Item = Panel>) -> Self {
        Self { num_columns, panel_height: DEFAULT_PANEL_HEIGHT, panels: panels.into_iter().collect() }
    }

    /// Sets the height of each panel, in pixels.
    pub fn with_panel_height(self, panel_height: u32) -> Self {
        Self { panel_height, ..self }
    }

    pub fn svg(&self) -> String {
        let mut svg = String::new();
        self.draw(&mut svg).expect("drawing into a string cannot fail");
        svg
    }

    fn draw(&self, svg: &mut String) -> DrawResult {
        let num_rows = self.panels.len().div_ceil(self.num_columns).max(1);
        let root =
            SVGBackend::with_string(svg, (FIGURE_WIDTH, self.panel_height * num_rows as u32)).into_drawing_area();
        root.fill(&WHITE)?;
        for (panel, area) in self.panels.iter().zip(root.split_evenly((num_rows, self.num_columns))) {
            panel.draw(&area)?;
        }
        root.present()
    }
}

impl Panel {
    pub fn new(title: impl Into<String>, x: Axis, y: Axis, content: Content) -> Self {
        Self { title: title.into(), axes: Axes { x, y }, content }
    }

    fn draw(&self, area: &Area) -> DrawResult {
        let Axes { x, y } = &self.axes;
        area.draw_text(&self.title, &title_style(), (HEADER_LEFT, 12))?;
        let mut chart = ChartBuilder::on(area)
            .margin(8)
            .margin_top(56)
            .margin_right(20)
            .x_label_area_size(42)
            .y_label_area_size(64)
            .build_cartesian_2d(self.x_range(), self.y_range())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID_COLOUR)
            .axis_style(AXIS_COLOUR)
            .label_style(label_style())
            .x_labels(x.max_ticks.unwrap_or(8))
            .y_labels(y.max_ticks.unwrap_or(7))
            .x_label_formatter(&|&coordinate| x.tick_label(coordinate))
            .y_label_formatter(&|&coordinate| y.tick_label(coordinate))
            .x_desc(&x.label)
            .y_desc(&y.label)
            .draw()?;

        match &self.content {
            Content::Lines(series) => draw_series(series, Marker::Line, area, &mut chart, &self.axes),
            Content::Points(series) => draw_series(series, Marker::Dots, area, &mut chart, &self.axes),
            Content::Heatmap(heatmap) => heatmap.draw(area, &mut chart, &self.axes),
        }
    }

    fn x_range(&self) -> Range<f64> {
        match &self.content {
            Content::Lines(all) | Content::Points(all) => {
                self.axes.x.range(all.iter().flat_map(|series| &series.points).map(|point| point.x), SERIES_MARGIN)
            }
            Content::Heatmap(heatmap) => self.axes.x.range(heatmap.x_edges.iter().copied(), 0.0),
        }
    }

    fn y_range(&self) -> Range<f64> {
        match &self.content {
            Content::Lines(all) | Content::Points(all) => {
                self.axes.y.range(all.iter().flat_map(|series| &series.points).map(|point| point.y), SERIES_MARGIN)
            }
            Content::Heatmap(heatmap) => self.axes.y.range(heatmap.y_edges.iter().copied(), 0.0),
        }
    }
}
