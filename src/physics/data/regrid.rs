//! Brings records onto common levels and a common time step.

use std::path::Path;

use super::grid::Grid;
use super::record::Record;
use super::rows::Rows;
use super::series::{MeanForcing, Series};
use crate::physics::statistics::{Moments, to_f32};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The share of the first record's mass that the common levels must hold.
const MIN_COMMON_MASS_SHARE: f64 = 0.75;
/// The share by which two time steps may differ, and still count as the same.
const TIME_STEP_TOLERANCE: f64 = 1e-3;

/// The levels and the time step on which a network works.
#[derive(Debug, Clone)]
pub struct Resolution {
    pub grid: Grid,
    pub dt_seconds: f64,
}

impl Resolution {
    /// Returns the levels of the first record that all records span, and the longest of their time steps.
    pub fn common(records: &[(&Path, &Record)]) -> Result<Self> {
        let (first_path, first) = records[0];
        let mut kept: Vec<usize> = (0..first.grid.num_levels()).collect();
        for (path, record) in &records[1..] {
            kept.retain(|&level| record.grid.spans(first.grid.pressure[level]));
            let kept_mass: f64 = kept.iter().map(|&level| first.grid.mass[level]).sum();
            if kept.len() < 2 || kept_mass < MIN_COMMON_MASS_SHARE * first.grid.mass.iter().sum::<f64>() {
                let problem = format!(
                    "it has {}, and {} has {}, so they have too little of the column in common",
                    record.grid.describe(),
                    first_path.display(),
                    first.grid.describe()
                );
                return Err(Error::input(path.display(), problem, "train on them in separate runs"));
            }
        }
        let pressure = kept.iter().map(|&level| first.grid.pressure[level]).collect();
        let mut mass: Vec<f64> = kept.iter().map(|&level| first.grid.mass[level]).collect();
        // The lowest layer reaches down to the surface.
        mass[0] += first.grid.mass[..kept[0]].iter().sum::<f64>();

        let mut dt_seconds = first.dt_seconds;
        for (_, record) in records {
            if record.dt_seconds > dt_seconds * (1.0 + TIME_STEP_TOLERANCE) {
                dt_seconds = record.dt_seconds;
            }
        }
        Ok(Self { grid: Grid { mass, pressure }, dt_seconds })
    }

    /// Brings the `record` that was read from `path` to this resolution, and tells the user what that changes.
    pub fn apply(&self, mut record: Record, path: &Path, monitor: &dyn Monitor) -> Result<Record> {
        let file = path.display();
        let Self { grid, dt_seconds } = self;
        let ratio = dt_seconds / record.dt_seconds;
        if (ratio / ratio.round() - 1.0).abs() > TIME_STEP_TOLERANCE {
            let problem = format!(
                "its time step is {} s, and the network's {dt_seconds} s is no multiple of that",
                record.dt_seconds
            );
            let help = "interpolate it in time; a run that lists it in `data.test` trains at the longest step of all its files";
            return Err(Error::input(file, problem, help));
        }
        let steps_per_step = ratio.round() as usize;
        if steps_per_step > 1 {
            monitor.note(&format!("Steps    {file}: {steps_per_step} steps are joined into each of {dt_seconds} s"));
            record.series.retain(|series| series.num_steps() >= steps_per_step);
            if record.series.is_empty() {
                return Err(Error::input(file, format!("no series is as long as {dt_seconds} s"), "leave it out"));
            }
            for series in &mut record.series {
                *series = coarsen(series, steps_per_step);
            }
            record.npz_window_steps = record.npz_window_steps.map(|steps| steps.div_ceil(steps_per_step));
            record.dt_seconds = *dt_seconds;
        }

        if record.grid.has_same_levels(grid) {
            return Ok(record);
        }
        if !grid.pressure.iter().all(|&pressure| record.grid.spans(pressure)) {
            let problem = format!("its {} do not span the network's {}", record.grid.describe(), grid.describe());
            let help =
                "list it in `data.test` when you train, so that the network gets only the levels that all files span";
            return Err(Error::input(file, problem, help));
        }
        monitor.note(&format!("Levels   {file}: {} are interpolated to {}", record.grid.describe(), grid.describe()));
        let neighbours: Vec<Neighbours> =
            grid.pressure.iter().map(|&pressure| Neighbours::find(&record.grid, pressure)).collect();
        for series in &mut record.series {
            series.states = interpolate(&series.states, &neighbours);
            series.advection = interpolate(&series.advection, &neighbours);
        }
        record.grid = grid.clone();
        Ok(record)
    }
}

/// The two levels between which a pressure lies.
struct Neighbours {
    lower_level: usize,
    /// The weight of the level above, for an interpolation that is linear in the logarithm of pressure.
    upper_weight: f32,
}

impl Neighbours {
    fn find(grid: &Grid, pressure: f64) -> Self {
        let num_below = grid.pressure.partition_point(|&level_pressure| level_pressure >= pressure);
        let lower_level = num_below.clamp(1, grid.num_levels() - 1) - 1;
        let lower = grid.pressure[lower_level];
        let upper = grid.pressure[lower_level + 1];
        let upper_weight = (lower / pressure).ln() / (lower / upper).ln();
        Self { lower_level, upper_weight: upper_weight.clamp(0.0, 1.0) as f32 }
    }
}

/// Interpolates both profiles of each row, `[times, 2 * levels]`, to the levels of `neighbours`.
fn interpolate(rows: &Rows, neighbours: &[Neighbours]) -> Rows {
    let width = 2 * neighbours.len();
    let mut values = Vec::with_capacity(rows.len() * width);
    for profile in rows.values().chunks(rows.width() / 2) {
        for &Neighbours { lower_level, upper_weight } in neighbours {
            values.push((1.0 - upper_weight) * profile[lower_level] + upper_weight * profile[lower_level + 1]);
        }
    }
    Rows::new(values, width)
}

/// Keeps every `factor`-th state, and gives each new step the mean forcing of the steps that it joins.
fn coarsen(series: &Series, factor: usize) -> Series {
    let num_steps = series.num_steps() / factor;
    let mut advection = Vec::new();
    let mut surface = Vec::new();
    let starts: Vec<_> = series.step_starts().collect();
    for joined in starts.chunks_exact(factor) {
        let forcing = MeanForcing::new(joined);
        advection.extend(to_f32(&forcing.advection));
        surface.extend(to_f32(&forcing.surface));
    }
    let kept_times = || (0..=num_steps).map(|step| step * factor);
    let states = kept_times().flat_map(|time| &series.states[time]).copied().collect();
    let rain = series.rain.as_ref().map(|rain| {
        let around = |time: usize| rain.slice(time.saturating_sub(factor / 2)..(time + factor / 2 + 1).min(rain.len()));
        Rows::new(kept_times().flat_map(|time| to_f32(&Moments::from_rows(around(time).iter()).mean)).collect(), 1)
    });
    Series {
        source: series.source.clone(),
        column: series.column,
        first_time: series.first_time / factor,
        states: Rows::new(states, series.states.width()),
        advection: Rows::new(advection, series.advection.width()),
        surface: Rows::new(surface, series.surface.width()),
        rain,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_joined_step_has_the_mean_forcing_of_its_parts() {
        let coarse = coarsen(&Series::from_values([0, 4, 0, 8, 4, 100].into_iter()), 2);
        assert_eq!(coarse.states.values(), [0.0, 0.0, 4.0]);
        assert_eq!(coarse.advection.values(), [2.0, 5.0]);
    }

    #[test]
    fn a_profile_that_is_linear_in_log_pressure_is_interpolated_exactly() {
        let grid = Grid::from_pressure(vec![800e2, 400e2, 100e2], None);
        let neighbours = [810e2, 400e2, 200e2].map(|pressure| Neighbours::find(&grid, pressure));
        let rows = Rows::new(vec![0.0, 1.0, 3.0, 30.0, 20.0, 0.0], 6);
        assert_eq!(interpolate(&rows, &neighbours).values(), [0.0, 1.0, 2.0, 30.0, 20.0, 10.0]);
    }
}
