//! A data set: time series of columns on one grid, with one time step.

use super::grid::Grid;
use super::series::{Series, WindowStart};
use crate::physics::constants::SECONDS_PER_DAY;
use crate::util::error::{Error, Result};

#[derive(Debug, Clone)]
pub struct Record {
    pub grid: Grid,
    /// The time from one state to the next.
    pub dt_seconds: f64,
    /// The number of steps in each window of an `.npz` file. Other files have no windows.
    pub npz_window_steps: Option<usize>,
    pub series: Vec<Series>,
}

impl Record {
    pub fn dt_days(&self) -> f64 {
        self.dt_seconds / SECONDS_PER_DAY
    }

    /// Returns the number of time steps in all series together.
    pub fn num_steps(&self) -> usize {
        self.series.iter().map(Series::num_steps).sum()
    }

    /// Returns the number of time steps in the longest series.
    pub fn max_series_steps(&self) -> usize {
        self.series.iter().map(Series::num_steps).max().unwrap_or(0)
    }

    /// Returns every `stride`-th start of a window of `num_steps` time steps, series after series.
    pub fn windows(&self, num_steps: usize, stride: usize) -> Vec<WindowStart<'_>> {
        let mut starts = Vec::new();
        for series in &self.series {
            let num_starts = series.states.len().saturating_sub(num_steps);
            starts.extend((0..num_starts).step_by(stride).map(|time| WindowStart { series, time }));
        }
        starts
    }

    pub fn describe(&self) -> String {
        let num_steps = self.num_steps();
        match self.series.len() {
            0 | 1 => format!("{num_steps} steps"),
            num_series => format!("{num_steps} steps in {num_series} series"),
        }
    }

    /// Returns an error at `location` unless this record has the levels and the time step of what `other` names.
    pub fn check_compatible(&self, grid: &Grid, dt_seconds: f64, location: &str, other: &str) -> Result<()> {
        let problem = if self.grid.num_levels() != grid.num_levels() {
            format!("it has {} levels, and {other} has {}", self.grid.num_levels(), grid.num_levels())
        } else if !self.grid.has_same_levels(grid) {
            format!("its levels lie at other pressures than those of {other}")
        } else if (self.dt_seconds / dt_seconds - 1.0).abs() > 1e-3 {
            format!("its time step is {} s, and that of {other} is {dt_seconds} s", self.dt_seconds)
        } else {
            return Ok(());
        };
        Err(Error::input(location, problem, "interpolate it to the same levels and times"))
    }
}
