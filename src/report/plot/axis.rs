//! The axes of a panel: their ranges and the labels of their ticks.

use std::ops::Range;

pub struct Axis {
    pub(super) label: String,
    is_reversed: bool,
    has_integer_ticks: bool,
    /// The most ticks that the axis gets, or `None` for the default.
    pub(super) max_ticks: Option<usize>,
    /// Values that the range covers, whatever the data.
    included: Vec<f64>,
}

/// The two axes of a panel.
pub(super) struct Axes {
    pub x: Axis,
    pub y: Axis,
}

impl Axes {
    /// Returns the chart's coordinates of a point of the data.
    pub fn point(&self, x: f64, y: f64) -> (f64, f64) {
        (self.x.oriented(x), self.y.oriented(y))
    }
}

impl Axis {
    pub fn new(label: &str) -> Self {
        Self {
            label: label.to_owned(),
            is_reversed: false,
            has_integer_ticks: false,
            max_ticks: None,
            included: Vec::new(),
        }
    }

    /// Makes the axis run from high values to low ones.
    pub fn reversed(self) -> Self {
        Self { is_reversed: true, ..self }
    }

    /// Labels only the ticks at whole numbers.
    pub fn integer_ticks(self) -> Self {
        Self { has_integer_ticks: true, ..self }
    }

    pub fn with_max_ticks(self, max_ticks: usize) -> Self {
        Self { max_ticks: Some(max_ticks), ..self }
    }

    /// Extends the range to `value`, if the data do not reach it.
    #[cfg_attr(not(feature = "physics"), allow(dead_code))]
    pub fn including(mut self, value: f64) -> Self {
        self.included.push(value);
        self
    }

    /// Returns the range in the chart's coordinates that covers `values`, with `margin` of its length added at each
    /// end.
    pub(super) fn range(&self, values: impl Iterator<Item = f64>, margin: f64) -> Range<f64> {
        let mut low = f64::MAX;
        let mut high = f64::MIN;
        for value in values.chain(self.included.iter().copied()) {
            low = low.min(self.oriented(value));
            high = high.max(self.oriented(value));
        }
        if low > high {
            // There are no values.
            low = 0.0;
            high = 1.0;
        }
        let has_extent = high - low > 1e-9 * high.abs().max(1e-9);
        let padding = if has_extent { margin * (high - low) } else { high.abs().max(1.0) / 2.0 };
        low - padding..high + padding
    }

    /// Returns the label of the tick at one of the chart's coordinates.
    pub(super) fn tick_label(&self, coordinate: f64) -> String {
        if self.has_integer_ticks && (coordinate - coordinate.round()).abs() > 1e-9 {
            return String::new();
        }
        format_tick(self.oriented(coordinate))
    }

    /// Converts between a value of the data and the chart's coordinate, which is its negative on a reversed axis.
    fn oriented(&self, value: f64) -> f64 {
        if self.is_reversed { -value } else { value }
    }
}

/// Formats a number with as few digits as it needs, and at most five significant ones.
pub(super) fn format_tick(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    match rounded.abs() {
        magnitude if magnitude < 1e-15 => "0".to_owned(),
        1e-3..1e6 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}
