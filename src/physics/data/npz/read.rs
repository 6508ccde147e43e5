//! Reads the windows of an `.npz` file into a record.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::archive::{Archive, Array};
use super::stitch::stitch_windows;
use super::write::FORMAT_VERSION;
use crate::physics::config::NpzUnits;
use crate::physics::constants::SECONDS_PER_DAY;
use crate::physics::data::grid::Grid;
use crate::physics::data::record::Record;
use crate::physics::data::rows::Rows;
use crate::physics::data::series::Series;
use crate::physics::statistics::{Moments, mean_row};
use crate::physics::units::Quantity;
use crate::physics::variables::{Flux, PerVariable, Variable};
use crate::util::error::{Error, Result};
use crate::util::files::check_version;
use crate::util::monitor::Monitor;

/// Returns whether a file starts as a zip archive does.
pub fn is_npz(path: &Path) -> Result<bool> {
    let mut magic = Vec::new();
    File::open(path)
        .and_then(|file| file.take(2).read_to_end(&mut magic))
        .map_err(|cause| Error::reading(path, &cause))?;
    Ok(magic == b"PK")
}

pub fn read(path: &Path, units: &NpzUnits, monitor: &dyn Monitor) -> Result<Record> {
    let mut archive = Archive::open(path)?;
    archive.check_memory()?;
    // Only the files that Temper wrote have a version.
    let version = archive.optional("format_version")?;
    if let Some(version) = &version {
        check_version(path, version.values.first().map(|&version| version as u64), FORMAT_VERSION)?;
    }
    let initial = archive.required_scaled("initial", &[1.0])?;
    let (num_windows, state_size) = match initial.shape[..] {
        [num_windows @ (1..), state_size @ (4..)] if state_size.is_multiple_of(2) => (num_windows, state_size),
        _ => return Err(initial.shape_error("[windows, 2 x levels], with two levels or more")),
    };
    let num_levels = state_size / 2;
    let pressure = archive.optional("pressure")?;
    match &pressure {
        // Pressures show the order of the levels beyond doubt.
        Some(pressure) => {
            pressure.check_shape(&[num_levels])?;
            Grid::check_pressure(&pressure.values, &pressure.location)?;
        }
        None => check_lowest_level_first(&initial, num_levels)?,
    }
    let grid = read_grid(&archive.required("layer_mass")?, pressure, num_levels)?;
    let dt_seconds = read_time_step(&archive.required("dt_seconds")?)?;

    let units = match version {
        Some(_) => PerVariable { q: "kg/kg", ..guess_units(&initial, num_levels) },
        None => foreign_units(path, units, guess_units(&initial, num_levels), monitor),
    };
    drop(initial);
    let state_factors = conversion_factors(units, num_levels);
    let states = read_states(&mut archive, num_windows, &state_factors)?;
    let num_steps = states.len() / num_windows - 1;

    let mut read_forcing = |name, factors: &[f64]| {
        let array = archive.required_scaled(name, factors)?;
        let width = factors.len();
        if array.shape != [num_windows, num_steps, width] && array.shape != [num_windows, num_steps + 1, width] {
            return Err(array.shape_error(&format!("[{num_windows}, {num_steps} or {}, {width}]", num_steps + 1)));
        }
        Ok(Rows::new(array.values, width))
    };
    let tendency_factors: Vec<f64> = state_factors.iter().map(|factor| factor * SECONDS_PER_DAY).collect();
    let advection = read_forcing("advection", &tendency_factors)?;
    let surface = read_forcing("surface", &[1.0; Flux::COUNT])?;
    let rain = archive.optional_scaled("rain", &[SECONDS_PER_DAY])?;
    if let Some(rain) = &rain {
        rain.check_shape(&[num_windows, num_steps + 1])?;
    }
    let rain = rain.map(|rain| Rows::new(rain.values, 1));

    let mut windows = Vec::with_capacity(num_windows);
    for (window, source) in archive.sources(num_windows)?.into_iter().enumerate() {
        let cut = |rows: &Rows| {
            let rows_per_window = rows.len() / num_windows;
            rows.slice(window * rows_per_window..(window + 1) * rows_per_window)
        };
        let series = Series::new(cut(&states), cut(&advection), cut(&surface), rain.as_ref().map(cut));
        windows.push(Series { source, ..series });
    }
    let mut series = stitch_windows(windows);
    for (column, series) in series.iter_mut().enumerate() {
        series.column = column;
    }
    Ok(Record { npz_window_steps: Some(num_steps), ..Record::new(grid, dt_seconds, series) })
}

/// Returns the states of all windows, `[windows * (steps + 1), 2 * levels]`, multiplied entry by entry with `factors`.
fn read_states(archive: &mut Archive, num_windows: usize, factors: &[f64]) -> Result<Rows> {
    let state_size = factors.len();
    let initial = archive.required_scaled("initial", factors)?;
    let target = archive.required_scaled("target", factors)?;
    let num_targets = match target.shape[..] {
        [windows, times @ (1..), size] if windows == num_windows && size == state_size => times,
        _ => return Err(target.shape_error(&format!("[{num_windows}, times, {state_size}]"))),
    };
    let windows = || initial.values.chunks(state_size).zip(target.values.chunks(num_targets * state_size));
    if num_targets > 1 && windows().all(|(state, targets)| starts_with(targets, state)) {
        return Ok(Rows::new(target.values, state_size));
    }
    let mut states = Vec::with_capacity(initial.values.len() + target.values.len());
    for (state, targets) in windows() {
        states.extend_from_slice(state);
        states.extend_from_slice(targets);
    }
    Ok(Rows::new(states, state_size))
}

/// Returns whether `targets` begin with `state`. One of the two may have been rounded to f32 in the file.
fn starts_with(targets: &[f32], state: &[f32]) -> bool {
    state.iter().zip(targets).all(|(value, target)| (value - target).abs() <= 2.0 * f32::EPSILON * value.abs())
}

fn check_lowest_level_first(initial: &Array<f32>, num_levels: usize) -> Result<()> {
    let mean_state = Moments::from_rows(initial.values.chunks(2 * num_levels)).mean;
    let (s, q) = mean_state.split_at(num_levels);
    let last = num_levels - 1;
    if s[0] > s[last] && q[0] < q[last] {
        return Err(Error::input(
            &initial.location,
            "s falls and q rises from the first level to the last, so the levels run from the top down",
            "reverse them in every array, so that the lowest comes first",
        ));
    }
    Ok(())
}

fn read_grid(layer_mass: &Array, pressure: Option<Array>, num_levels: usize) -> Result<Grid> {
    let has_levels_last = layer_mass.shape.last().is_some_and(|&size| size == num_levels || size == 2 * num_levels);
    if layer_mass.values.is_empty() || !has_levels_last {
        return Err(layer_mass.shape_error(&format!("[{num_levels}] or [1, {num_levels}]")));
    }
    let mass = mean_row(&layer_mass.values, num_levels);
    Grid::check_mass(&mass, &layer_mass.location)?;
    Ok(match pressure {
        Some(pressure) => Grid { mass, pressure: pressure.values },
        None => Grid::from_mass(mass),
    })
}

fn read_time_step(array: &Array) -> Result<f64> {
    match array.values[..] {
        [dt_seconds @ 1e-3..=1e7] => Ok(dt_seconds),
        _ => Err(Error::input(&array.location, "it is not one time step above 0", "save a number such as 10800")),
    }
}

/// Guesses the units, which the layout does not state: no atmosphere has 5000 K, or under 0.1 g/kg everywhere.
fn guess_units(initial: &Array<f32>, num_levels: usize) -> PerVariable<&'static str> {
    let largest = |variable: Variable| {
        let states = initial.values.chunks(2 * num_levels);
        states.flat_map(|state| &state[variable.range(num_levels)]).copied().fold(0.0, f32::max)
    };
    PerVariable {
        s: if largest(Variable::S) > 5000.0 { "J/kg" } else { "K" },
        q: if largest(Variable::Q) < 0.1 { "kg/kg" } else { "g/kg" },
    }
}

/// Returns the units of a file that another program wrote, and tells the user if one of them is a guess.
fn foreign_units<'a>(
    path: &Path,
    configured: &'a NpzUnits,
    guessed: PerVariable<&'a str>,
    monitor: &dyn Monitor,
) -> PerVariable<&'a str> {
    let s = configured.s.as_deref().unwrap_or(guessed.s);
    let q = configured.q.as_deref().unwrap_or(guessed.q);
    if configured.s.is_none() || configured.q.is_none() {
        let path = path.display();
        monitor
            .note(&format!("Units    {path} is taken to have s in {s} and q in {q}; `data.units` can say otherwise"));
    }
    PerVariable { s, q }
}

/// Returns the factor from `units` to K and g/kg for each entry of a state.
fn conversion_factors(units: PerVariable<&str>, num_levels: usize) -> Vec<f64> {
    let factor = |quantity: Quantity, units| quantity.conversion(units).map_or(1.0, |conversion| conversion.factor);
    [vec![factor(Quantity::Heat, units.s); num_levels], vec![factor(Quantity::Water, units.q); num_levels]].concat()
}
