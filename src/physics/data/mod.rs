//! Records of columns: their files, their splits and their windows.
//!
//! A state is `s` in K on every level, lowest first, and then `q` in g/kg. Tendencies are per day.

mod grid;

mod netcdf;
pub mod npz;
mod seen;
mod source;
mod splits;
mod synthetic;

mod variable;

use std::ops::Range;
use std::path::Path;

pub use grid::{Grid, lift};
pub use seen::Seen;
pub use source::Source;
pub use splits::{Splits, split_file};

use super::DAY;
use super::config::{DataSettings, SYNTHETIC, Scheme};
use crate::util::available;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// Sensible heat flux, latent heat flux and insolation, in W/m².
pub const SURFACE: usize = 3;
pub const VARIABLES: [(&str, &str); 2] = [("s", "K"), ("q", "g/kg")];

#[derive(Debug, Clone)]
pub struct Record {
    pub grid: Grid,
    /// From one state to the next.
    pub seconds: f64,
    /// The steps in each of the file's windows, if it has such.
    pub window: Option<usize>,
    pub series: Vec<Series>,
}

/// One column without a gap. Its forcings are given at each state, or once for each step.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Series {
    pub source: Source,
    pub states: Vec<Vec<f32>>,
    pub advection: Vec<Vec<f32>>,
    pub surface: Vec<Vec<f32>>,
    /// Observed at each state, in mm/day. It may be empty.
    pub rain: Vec<f32>,
}

/// A series and the state at which something starts in it.
pub type Start<'a> = (&'a Series, usize);

/// What drives some columns through one step, row after row.
#[derive(Debug, Clone, Default)]
pub struct Forcing {
    pub advection: Vec<f32>,
    pub surface: Vec<f32>,
}

impl Forcing {
    pub fn of<'a>(steps: impl IntoIterator<Item = Start<'a>>, scheme: Scheme) -> Self {
        let mut forcing = Self::default();
        for (series, step) in steps {
            for (out, given) in [(&mut forcing.advection, &series.advection), (&mut forcing.surface, &series.surface)] {
                let is_averaged = scheme == Scheme::Split && given.len() == series.states.len();
                out.extend(given[step].iter().zip(&given[step + usize::from(is_averaged)]).map(|(a, b)| (a + b) / 2.0));
            }
        }
        forcing
    }
}

impl Series {
    pub fn steps(&self) -> usize {
        self.states.len() - 1
    }

    /// With the states at both ends of these steps.
    pub fn cut(&self, steps: Range<usize>) -> Self {
        let part = |all: &[Vec<f32>]| all[steps.start..steps.end + all.len() - self.steps()].to_vec();
        Self {
            source: self.source.clone(),
            states: part(&self.states),
            advection: part(&self.advection),
            surface: part(&self.surface),
            rain: self.rain.get(steps.start..=steps.end).unwrap_or_default().to_vec(),
        }
    }
}

impl Record {
    pub fn read(path: &Path, settings: &DataSettings, monitor: &dyn Monitor) -> Result<Self> {
        if path == Path::new(SYNTHETIC) {
            return Ok(synthetic::record());
        }
        let record = match npz::is_npz(path)? {
            true => npz::read(path, &settings.units, monitor)?,
            false => netcdf::read(path, &settings.variables)?,
        };
        record.check_sizes(path)?;
        Ok(record)
    }

    /// Catches units that a file states wrongly, and placeholders that it does not declare.
    fn check_sizes(&self, path: &Path) -> Result<()> {
        let levels = self.grid.levels();
        for (column, series) in self.series.iter().enumerate() {
            for (name, units, rows, part, [low, high]) in [
                ("s", "K", &series.states, 0..levels, [100.0, 5000.0]),
                ("q", "g/kg", &series.states, levels..2 * levels, [-1.0, 100.0]),
                ("s_advection", "K/day", &series.advection, 0..levels, [-1e4, 1e4]),
                ("q_advection", "g/kg/day", &series.advection, levels..2 * levels, [-1e4, 1e4]),
                ("sensible", "W/m2", &series.surface, 0..1, [-5000.0, 5000.0]),
                ("latent", "W/m2", &series.surface, 1..2, [-5000.0, 5000.0]),
                ("insolation", "W/m2", &series.surface, 2..3, [-5000.0, 5000.0]),
            ] {
                for (time, row) in rows.iter().enumerate() {
                    let values = &row[part.clone()];
                    if let Some(index) = values.iter().position(|value| !(low..=high).contains(value)) {
                        let level =
                            if values.len() > 1 { format!(", level {index} from below") } else { String::new() };
                        return Err(Error::input(
                            format!("{}, `{name}` in column {column} at time {time}{level}", path.display()),
                            format!("{} {units} is outside {low} to {high}", values[index]),
                            "check the variable's units, and that missing values are declared as such",
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    pub fn days(&self) -> f64 {
        self.seconds / DAY
    }

    /// Of all series together.
    pub fn steps(&self) -> usize {
        self.series.iter().map(Series::steps).sum()
    }

    pub fn longest(&self) -> usize {
        self.series.iter().map(Series::steps).max().unwrap_or(0)
    }

    /// Every `stride`-th place from which this many steps follow.
    pub fn windows(&self, steps: usize, stride: usize) -> Vec<Start<'_>> {
        let starts = |series: &Series| (0..series.states.len().saturating_sub(steps)).step_by(stride);
        self.series.iter().flat_map(|series| starts(series).map(move |start| (series, start))).collect()
    }

    pub fn describe(&self) -> String {
        let steps = self.steps();
        match self.series.len() {
            0 | 1 => format!("{steps} steps"),
            series => format!("{steps} steps in {series} series"),
        }
    }

    /// Refuses what was made for other levels or another time step.
    pub fn check_fits(&self, grid: &Grid, seconds: f64, place: &str, other: &str) -> Result<()> {
        let problem = if self.grid.levels() != grid.levels() {
            format!("it has {} levels, and {other} has {}", self.grid.levels(), grid.levels())
        } else if !self.grid.matches(grid) {
            format!("its levels lie at other pressures than those of {other}")
        } else if (self.seconds / seconds - 1.0).abs() > 1e-3 {
            format!("its time step is {} s, and that of {other} is {seconds} s", self.seconds)
        } else {
            return Ok(());
        };
        Err(Error::input(place, problem, "interpolate it to the same levels and times"))
    }
}

/// Refuses a file whose variables have so many `values` that the record which is made of them cannot fit in memory.
/// They make up about this many `rows`.
fn check_memory(place: &str, values: f64, rows: f64) -> Result<()> {
    // Each value is read as an f64 and copied while it is brought into order. Each row is an allocation of its own.
    let bytes = 22.0 * values + 120.0 * rows;
    let work = format!("reading a record of {values:.0} values");
    available::check(place, work, bytes, "use a file with fewer times or columns")
}

/// The mean and the variance of each entry of some rows.
pub fn moments<'a>(rows: impl Iterator<Item = &'a Vec<f32>> + Clone) -> [Vec<f64>; 2] {
    let (count, width) = (rows.clone().count() as f64, rows.clone().next().map_or(0, Vec::len));
    let average = |term: &dyn Fn(usize, f64) -> f64| {
        let mut sums = vec![0.0; width];
        for row in rows.clone() {
            sums.iter_mut().zip(row).enumerate().for_each(|(index, (sum, &value))| *sum += term(index, value.into()));
        }
        Vec::from_iter(sums.into_iter().map(|sum| sum / count))
    };
    let mean = average(&|_, value| value);
    let variance = average(&|index, value| (value - mean[index]).powi(2));
    [mean, variance]
}

pub fn widened(values: &[f32]) -> impl Iterator<Item = f64> + Clone {
    values.iter().copied().map(f64::from)
}

fn mean_row(values: &[f64], width: usize) -> Vec<f64> {
    let rows = (values.len() / width) as f64;
    (0..width).map(|index| values[index..].iter().step_by(width).sum::<f64>() / rows).collect()
}
