//! Grids of plots as SVG: lines, points and coloured fields.

use std::collections::HashSet;

use plotters::coord::Shift;
use plotters::prelude::*;

const WIDTH: u32 = 1040;
const PANEL_HEIGHT: u32 = 340;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(60, 64, 72);
/// Okabe and Ito's, which most colour-blind readers tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(120, 120, 120),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];
/// Values beyond this size are not drawn.
const HUGE: f64 = 1e29;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub struct Figure {
    columns: usize,
    panels: Vec<Panel>,
}

pub struct Panel {
    title: String,
    axes: [Axis; 2],
    content: Content,
}

pub enum Content {
    Lines(Vec<Series>),
    Points(Vec<Series>),
    Heatmap(Heatmap),
}

pub struct Series {
    label: String,
    points: Vec<[f64; 2]>,
}

/// Values around 0 on a grid, from blue to red.
pub struct Heatmap {
    /// Where the cells meet, along x and along y.
    edges: [Vec<f64>; 2],
    /// For each x, those of all y.
    values: Vec<f64>,
    /// The size at which the colours are full.
    pub limit: f64,
}

pub struct Axis {
    label: String,
    /// -1 if it runs backwards.
    sign: f64,
    is_whole: bool,
    included: Vec<f64>,
}

impl Axis {
    pub fn new(label: &str) -> Self {
        Self { label: label.to_owned(), sign: 1.0, is_whole: false, included: Vec::new() }
    }

    pub fn reversed(self) -> Self {
        Self { sign: -1.0, ..self }
    }

    /// With only whole numbers marked.
    pub fn integer_ticks(self) -> Self {
        Self { is_whole: true, ..self }
    }

    pub fn including(mut self, value: f64) -> Self {
        self.included.push(value);
        self
    }

    fn range(&self, values: impl Iterator<Item = f64>, margin: f64) -> std::ops::Range<f64> {
        let values = values.chain(self.included.iter().copied()).map(|value| self.sign * value);
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        let (low, high) = if low > high { (0.0, 1.0) } else { (low, high) };
        let margin =
            if high - low > 1e-9 * high.abs().max(1e-9) { margin * (high - low) } else { high.abs().max(1.0) / 2.0 };
        low - margin..high + margin
    }

    fn mark(&self, value: f64) -> String {
        if self.is_whole && (value - value.round()).abs() > 1e-9 { String::new() } else { number(self.sign * value) }
    }
}

/// With as few digits as a mark needs.
fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    match rounded.abs() {
        size if size < 1e-15 => "0".to_owned(),
        1e-3..1e6 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}

impl Series {
    pub fn new(label: &str, points: impl IntoIterator<Item = [f64; 2]>) -> Self {
        let points = points.into_iter().filter(|point| point.iter().all(|value| value.abs() < HUGE));
        Self { label: label.to_owned(), points: points.collect() }
    }
}

impl Heatmap {
    /// From the centres of its cells.
    pub fn new(x: Vec<f64>, y: Vec<f64>, values: Vec<f64>) -> Self {
        let edges = [x, y].map(|centres| match centres[..] {
            [first, second, ..] => {
                let [.., before, last] = centres[..] else { return centres };
                let inner = centres.windows(2).map(|pair| pair[0].midpoint(pair[1]));
                [first - (second - first) / 2.0]
                    .into_iter()
                    .chain(inner)
                    .chain([last + (last - before) / 2.0])
                    .collect()
            }
            _ => centres.iter().flat_map(|centre| [centre - 0.5, centre + 0.5]).collect(),
        });
        // A few outliers may not wash out the rest.
        let mut sizes = Vec::from_iter(values.iter().map(|value| value.abs()).filter(|&size| size < HUGE));
        sizes.sort_by(f64::total_cmp);
        let limit = sizes.get(sizes.len() * 99 / 100).filter(|&&size| size > 1e-12).unwrap_or(&1.0);
        Self { edges, values, limit: format!("{limit:.1e}").parse().unwrap_or(*limit) }
    }
}

/// Blue at -1, white at 0, red at 1, and grey for what is not a number.
fn shade(share: f64) -> RGBColor {
    if share.is_nan() {
        return RGBColor(160, 160, 160);
    }
    let full = if share < 0.0 { [33.0, 102.0, 172.0] } else { [178.0, 24.0, 43.0] };
    let [red, green, blue] = full.map(|full: f64| (250.0 + (full - 250.0) * share.abs().min(1.0)) as u8);
    RGBColor(red, green, blue)
}

impl Figure {
    pub fn new(columns: usize, panels: impl IntoIterator<Item = Panel>) -> Self {
        Self { columns, panels: panels.into_iter().collect() }
    }

    pub fn svg(&self) -> String {
        let (mut svg, rows) = (String::new(), self.panels.len().div_ceil(self.columns).max(1));
        let root = SVGBackend::with_string(&mut svg, (WIDTH, PANEL_HEIGHT * rows as u32)).into_drawing_area();
        let drawn = root.fill(&WHITE).and_then(|()| {
            self.panels
                .iter()
                .zip(root.split_evenly((rows, self.columns)))
                .try_for_each(|(panel, area)| panel.draw(&area))
        });
        drawn.and_then(|()| root.present()).expect("drawing into a string cannot fail");
        drop(root);
        svg
    }
}

impl Panel {
    pub fn new(title: impl Into<String>, x: Axis, y: Axis, content: Content) -> Self {
        Self { title: title.into(), axes: [x, y], content }
    }

    fn draw(&self, area: &Area) -> Drawn {
        let ([x, y], text) = (&self.axes, |size: u32| (FONT, size).into_font().color(&INK));
        let range = |side: usize| match &self.content {
            Content::Heatmap(field) => self.axes[side].range(field.edges[side].iter().copied(), 0.0),
            Content::Lines(lines) | Content::Points(lines) => {
                self.axes[side].range(lines.iter().flat_map(|line| &line.points).map(|point| point[side]), 0.03)
            }
        };
        area.draw_text(&self.title, &(FONT, 18, FontStyle::Bold).into_font().color(&INK), (72, 12))?;
        let mut chart = ChartBuilder::on(area)
            .margin(8)
            .margin_top(56)
            .margin_right(20)
            .x_label_area_size(42)
            .y_label_area_size(64)
            .build_cartesian_2d(range(0), range(1))?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(232, 234, 238))
            .axis_style(RGBColor(170, 174, 182))
            .label_style(text(14))
            .x_labels(8)
            .y_labels(7)
            .x_label_formatter(&|&value| x.mark(value))
            .y_label_formatter(&|&value| y.mark(value))
            .x_desc(&x.label)
            .y_desc(&y.label)
            .draw()?;

        let place = |[a, b]: [f64; 2]| (x.sign * a, y.sign * b);
        let (Content::Lines(lines) | Content::Points(lines)) = &self.content else {
            let Content::Heatmap(Heatmap { edges: [across, up], values, limit }) = &self.content else { return Ok(()) };
            let cells =
                across.windows(2).flat_map(|a| up.windows(2).map(move |b| [place([a[0], b[0]]), place([a[1], b[1]])]));
            chart.draw_series(
                cells.zip(values).map(|(corners, value)| Rectangle::new(corners, shade(value / limit).filled())),
            )?;
            area.draw_text(&number(-limit), &text(14), (72, 36))?;
            for step in 0..21 {
                let colour = shade(f64::from(step - 10) / 10.0).filled();
                area.draw(&Rectangle::new([(116 + 6 * step, 36), (122 + 6 * step, 47)], colour))?;
            }
            return area.draw_text(&number(*limit), &text(14), (250, 36));
        };
        let mut left = 72;
        for (line, colour) in lines.iter().zip(COLOURS.iter().cycle()) {
            let points = line.points.iter().copied().map(place);
            if matches!(self.content, Content::Lines(_)) && line.points.len() > 1 {
                chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
            } else {
                let (mut taken, radius) = (HashSet::new(), if line.points.len() > 200 { 2 } else { 4 });
                let points = Vec::from_iter(points.filter(|point| taken.insert(chart.backend_coord(point))));
                chart.draw_series(
                    points.into_iter().map(|point| Circle::new(point, radius, colour.mix(0.7).filled())),
                )?;
            }
            if !line.label.is_empty() {
                area.draw(&Rectangle::new([(left, 39), (left + 14, 43)], colour.filled()))?;
                area.draw_text(&line.label, &text(14), (left + 19, 36))?;
                left += 34 + 13 * line.label.chars().count() as i32 / 2;
            }
        }
        Ok(())
    }
}
