//! A data set: time series of columns on one grid, with one time step.

use std::collections::BTreeMap;

use super::grid::Grid;
use super::series::{Series, WindowStart};
use super::source::Source;
use crate::physics::constants::SECONDS_PER_DAY;
use crate::physics::variables::Flux;

#[derive(Debug, Clone)]
pub struct Record {
    pub grid: Grid,
    /// The time from one state to the next.
    pub dt_seconds: f64,
    /// The number of steps in each window of an `.npz` file. Other files have no windows.
    pub npz_window_steps: Option<usize>,
    /// Whether it joins several files, each of which is then one source.
    pub is_joined: bool,
    pub series: Vec<Series>,
}

impl Record {
    pub fn new(grid: Grid, dt_seconds: f64, series: Vec<Series>) -> Self {
        Self { grid, dt_seconds, npz_window_steps: None, is_joined: false, series }
    }

    /// Returns a record like this one, with other series.
    pub fn with_series(&self, series: Vec<Series>) -> Self {
        let Self { dt_seconds, npz_window_steps, is_joined, .. } = *self;
        Self { grid: self.grid.clone(), dt_seconds, npz_window_steps, is_joined, series }
    }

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

    /// Returns the number of time steps in the longest window that every one of the joined files has.
    pub fn max_window_steps(&self) -> usize {
        self.shortest_file().map_or_else(|| self.max_series_steps(), |(_, num_steps)| num_steps)
    }

    /// Returns the one of the joined files whose longest series is the shortest, with the time steps of that series.
    pub fn shortest_file(&self) -> Option<(&Source, usize)> {
        if !self.is_joined {
            return None;
        }
        let mut longest_by_source: BTreeMap<&Source, usize> = BTreeMap::new();
        for series in &self.series {
            let longest = longest_by_source.entry(&series.source).or_default();
            *longest = series.num_steps().max(*longest);
        }
        longest_by_source.into_iter().min_by_key(|&(_, num_steps)| num_steps)
    }

    /// Returns the memory that the values take.
    pub fn num_bytes(&self) -> usize {
        let series_bytes = |series: &Series| {
            let Series { states, advection, surface, .. } = series;
            size_of::<Series>()
                + [states, advection, surface].map(|rows| size_of_val(rows.values())).iter().sum::<usize>()
        };
        self.series.iter().map(series_bytes).sum()
    }

    /// Iterates over the values of one surface flux, series after series.
    pub fn flux_values(&self, flux: Flux) -> impl Iterator<Item = f32> {
        self.series.iter().flat_map(|series| series.surface.iter()).map(move |row| row[flux.index()])
    }

    /// Iterates over the start of each time step, series after series.
    pub fn step_starts(&self) -> impl Iterator<Item = WindowStart<'_>> + Clone {
        self.series.iter().flat_map(Series::step_starts)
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
}
