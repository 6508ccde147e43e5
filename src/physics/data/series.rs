//! The time series of one column, positions within it, and the forcing of a time step.

use std::ops::Range;

use super::source::Source;
use crate::physics::config::Scheme;

/// One column at evenly spaced times, without a gap. Its forcing is given at each state, or once for each step.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Series {
    pub source: Source,
    /// The states, `[steps + 1][2 * levels]`.
    pub states: Vec<Vec<f32>>,
    /// The advective tendencies per day, `[steps + 1 or steps][2 * levels]`.
    pub advection: Vec<Vec<f32>>,
    /// The surface forcing, `[steps + 1 or steps][3]`.
    pub surface: Vec<Vec<f32>>,
    /// The observed rain at each state, in mm/day. It is empty if the file has none.
    pub rain: Vec<f32>,
}

impl Series {
    pub fn num_steps(&self) -> usize {
        self.states.len() - 1
    }

    /// Returns a copy of these time steps, with the states at both ends.
    pub fn slice(&self, steps: Range<usize>) -> Self {
        let slice_rows = |rows: &[Vec<f32>]| {
            // This is 1 for what is given at each state, and 0 for what is given once for each step.
            let extra_rows = rows.len() - self.num_steps();
            rows[steps.start..steps.end + extra_rows].to_vec()
        };
        Self {
            source: self.source.clone(),
            states: slice_rows(&self.states),
            advection: slice_rows(&self.advection),
            surface: slice_rows(&self.surface),
            rain: self.rain.get(steps.start..=steps.end).unwrap_or_default().to_vec(),
        }
    }

    /// Iterates over the start of each time step.
    pub fn step_starts(&self) -> impl Iterator<Item = WindowStart<'_>> {
        (0..self.num_steps()).map(|time| WindowStart { series: self, time })
    }

    /// Appends to `out` the forcing of step `time`, taken from `rows`: this series' advection or its surface forcing.
    fn push_forcing(&self, out: &mut Vec<f32>, rows: &[Vec<f32>], time: usize, scheme: Scheme) {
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
        for WindowStart { series, time } in starts {
            series.push_forcing(&mut forcing.advection, &series.advection, time, scheme);
            series.push_forcing(&mut forcing.surface, &series.surface, time, scheme);
        }
        forcing
    }
}
