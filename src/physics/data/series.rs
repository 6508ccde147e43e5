//! The time series of one column, positions within it, and the forcing of a time step.

use std::ops::Range;

use super::rows::Rows;
use super::source::Source;
use crate::physics::config::Scheme;
use crate::physics::statistics::Moments;

/// One column at evenly spaced times, without a gap. Its forcing is given at each state, or once for each step.
#[derive(Debug, Clone, PartialEq)]
pub struct Series {
    pub source: Source,
    /// The column of its file that it belongs to.
    pub column: usize,
    /// The index of its first state among the times of that column.
    pub first_time: usize,
    /// The states, `[steps + 1, 2 * levels]`.
    pub states: Rows,
    /// The advective tendencies per day, `[steps + 1 or steps, 2 * levels]`.
    pub advection: Rows,
    /// The surface forcing, `[steps + 1 or steps, 3]`.
    pub surface: Rows,
    /// The observed rain at each state in mm/day, `[steps + 1, 1]`, if the file has any.
    pub rain: Option<Rows>,
}

impl Series {
    /// Returns the series of the first column of a file, from its first time on.
    pub fn new(states: Rows, advection: Rows, surface: Rows, rain: Option<Rows>) -> Self {
        Self { source: Source::default(), column: 0, first_time: 0, states, advection, surface, rain }
    }

    pub fn num_steps(&self) -> usize {
        self.states.len() - 1
    }

    pub fn last_state(&self) -> &[f32] {
        &self.states[self.num_steps()]
    }

    /// Returns these time steps, with the states at both ends. No value is copied.
    pub fn slice(&self, steps: Range<usize>) -> Self {
        let slice_rows = |rows: &Rows| {
            // This is 1 for what is given at each state, and 0 for what is given once for each step.
            let extra_rows = rows.len() - self.num_steps();
            rows.slice(steps.start..steps.end + extra_rows)
        };
        Self {
            source: self.source.clone(),
            column: self.column,
            first_time: self.first_time + steps.start,
            states: slice_rows(&self.states),
            advection: slice_rows(&self.advection),
            surface: slice_rows(&self.surface),
            rain: self.rain.as_ref().map(slice_rows),
        }
    }

    /// Iterates over the start of each time step.
    pub fn step_starts(&self) -> impl Iterator<Item = WindowStart<'_>> + Clone {
        (0..self.num_steps()).map(|time| WindowStart { series: self, time })
    }

    /// Appends to `out` the forcing of step `time`, taken from `rows`: this series' advection or its surface forcing.
    fn push_forcing(&self, out: &mut Vec<f32>, rows: &Rows, time: usize, scheme: Scheme) {
        let is_given_at_states = rows.len() == self.states.len();
        if scheme == Scheme::Split && is_given_at_states {
            out.extend(average_rows(&rows[time], &rows[time + 1]));
        } else {
            out.extend_from_slice(&rows[time]);
        }
    }
}

/// Iterates over the entry-wise mean of two rows.
pub fn average_rows(first: &[f32], second: &[f32]) -> impl Iterator<Item = f32> {
    first.iter().zip(second).map(|(first, second)| (first + second) / 2.0)
}

/// The state of a series at which a window, or a single time step, starts.
#[derive(Debug, Clone, Copy)]
pub struct WindowStart<'a> {
    pub series: &'a Series,
    /// The index of that state.
    pub time: usize,
}

impl<'a> WindowStart<'a> {
    /// Returns the position `steps` later in the same series.
    pub fn after(self, steps: usize) -> Self {
        Self { time: self.time + steps, ..self }
    }

    pub fn state(self) -> &'a [f32] {
        &self.series.states[self.time]
    }

    /// Returns the observed rain averaged over the step that starts here, if the series has any.
    pub fn observed_rain(self) -> Option<f64> {
        let rain = self.series.rain.as_ref()?.values();
        Some(rain[self.time].midpoint(rain[self.time + 1]).into())
    }
}

/// Returns the state `lead` steps after each start, as a row-major `[starts, 2 * levels]` matrix.
pub fn stack_states(starts: &[WindowStart], lead: usize) -> Vec<f32> {
    let states: Vec<&[f32]> = starts.iter().map(|start| start.after(lead).state()).collect();
    states.concat()
}

/// What drives a batch of columns through one time step.
#[derive(Debug, Clone, Default)]
pub struct Forcing {
    /// The advective tendencies per day, row-major `[columns, 2 * levels]`.
    pub advection: Vec<f32>,
    /// The surface forcing, row-major `[columns, 3]`.
    pub surface: Vec<f32>,
}

impl Forcing {
    /// Collects the forcing of the time step that begins at each of `starts`.
    pub fn gather<'a>(starts: impl IntoIterator<Item = WindowStart<'a>>, scheme: Scheme) -> Self {
        let mut forcing = Self::default();
        let mut starts = starts.into_iter().peekable();
        let (num_starts, _) = starts.size_hint();
        if let Some(first) = starts.peek() {
            forcing.advection.reserve(num_starts * first.series.advection.width());
        }
        for WindowStart { series, time } in starts {
            series.push_forcing(&mut forcing.advection, &series.advection, time, scheme);
            series.push_forcing(&mut forcing.surface, &series.surface, time, scheme);
        }
        forcing
    }
}

/// The forcing of one column, averaged over several time steps.
pub struct MeanForcing {
    /// The advective tendencies per day, `[2 * levels]`.
    pub advection: Vec<f64>,
    /// The surface forcing, `[3]`.
    pub surface: Vec<f64>,
}

impl MeanForcing {
    /// Averages over the time steps that begin at `starts`, of which there is at least one.
    pub fn new(starts: &[WindowStart]) -> Self {
        let forcing = Forcing::gather(starts.iter().copied(), Scheme::Split);
        let mean = |values: &[f32]| Moments::from_rows(values.chunks(values.len() / starts.len())).mean;
        Self { advection: mean(&forcing.advection), surface: mean(&forcing.surface) }
    }
}

#[cfg(test)]
impl Series {
    /// Returns a series in which every value at a time is that entry of `values`.
    pub fn from_values(values: impl Iterator<Item = usize>) -> Self {
        let rows = Rows::new(values.map(|value| value as f32).collect(), 1);
        Self::new(rows.clone(), rows.clone(), rows.clone(), Some(rows))
    }
}
