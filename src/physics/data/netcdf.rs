//! A record from a netCDF file. Every dimension but time and level counts columns.

use std::path::Path;

use super::variable::{Axis, File, Variable};
use super::{Grid, Record, Series, Source, lift, mean_row};
use crate::physics::config::mapping::{Mapping, Sum};
use crate::physics::units::Quantity;
use crate::util::error::{Error, Result};

/// By how much of itself a time step may vary. Times that are stored as f32 days need that much.
const JITTER: f64 = 0.01;

pub fn read(path: &Path, mapping: &Mapping) -> Result<Record> {
    let file = File::open(path)?;
    let times = file.required("time", &mapping.time, Quantity::Time)?;
    let (time, seconds) = time_step(&times)?;
    let q = file.required("q", &mapping.q, Quantity::Water)?;
    let latent = file.required("latent", &mapping.latent, Quantity::Flux)?;
    let mass = file.optional("layer_mass", &mapping.layer_mass, Quantity::Mass)?;
    let pressure = match mass {
        Some(_) => file.optional("pressure", &mapping.pressure, Quantity::Pressure)?,
        None => Some(file.required("pressure", &mapping.pressure, Quantity::Pressure)?),
    };
    let level = level_axis(mass.iter().chain(&pressure), &q, &latent, time)?;

    let mut axes = Vec::from_iter(q.axes.iter().filter(|&axis| axis != time && axis != level).cloned());
    axes.extend([time.clone(), level.clone()]);
    let (levels, flat) = (level.1, &axes[..axes.len() - 1]);
    let profiles = |variable: &Variable| variable.along(&axes, &[time, level]);
    let water = profiles(&q)?;
    let is_named = |given: &Option<Sum>| given.as_ref().is_some_and(|Sum(terms)| !terms.is_empty());
    if is_named(&mapping.s) && is_named(&mapping.temperature) {
        return Err(Error::input(path.display(), "the mapping names both `s` and `temperature`", "keep one of them"));
    }
    let s = if is_named(&mapping.temperature) { None } else { file.optional("s", &mapping.s, Quantity::Heat)? };
    let temperature =
        if s.is_none() { file.optional("temperature", &mapping.temperature, Quantity::Heat)? } else { None };
    let heat = profiles(s.as_ref().or(temperature.as_ref()).ok_or_else(|| file.lacks("s"))?)?;

    let mean_profile = |variable: &Variable| Ok(mean_row(&variable.along(&axes, &[level])?, levels));
    let pressures = pressure.as_ref().map(mean_profile).transpose()?;
    let is_top_first = match &pressures {
        Some(pressures) => pressures[0] < pressures[levels - 1],
        None => water[0] < water[levels - 1],
    };
    let upward = |mut values: Vec<f64>| {
        values.chunks_mut(levels).filter(|_| is_top_first).for_each(<[f64]>::reverse);
        values
    };
    let ground = file.optional("surface_pressure", &mapping.surface_pressure, Quantity::Pressure)?;
    let (pressures, masses) = (pressures.map(upward), mass.as_ref().map(mean_profile).transpose()?.map(upward));
    let grid = grid(pressure.as_ref().zip(pressures), mass.as_ref().zip(masses), ground.as_ref())?;

    let mut heat = upward(heat);
    for profile in heat.chunks_mut(levels).filter(|_| temperature.is_some()) {
        let heights = grid.heights(|level, _| profile[level]);
        profile.iter_mut().zip(heights).for_each(|(value, [height, _])| *value += lift(height));
    }
    let states = joined(&[heat, upward(water)], levels);
    let heating = profiles(&file.required("s_advection", &mapping.s_advection, Quantity::Heating)?)?;
    let moistening = profiles(&file.required("q_advection", &mapping.q_advection, Quantity::Moistening)?)?;
    let advection = joined(&[upward(heating), upward(moistening)], levels);
    let flux = |key, given| file.required(key, given, Quantity::Flux)?.along(flat, &[]);
    let fluxes =
        [flux("sensible", &mapping.sensible)?, latent.along(flat, &[])?, flux("insolation", &mapping.insolation)?];
    let surface = joined(&fluxes, 1);
    let rain =
        file.optional("rain", &mapping.rain, Quantity::Rain)?.map(|rain| rain.along(flat, &[time])).transpose()?;

    let series = (0..states.len()).step_by(time.1).map(|first| {
        let own = first..first + time.1;
        Series {
            source: Source::default(),
            states: states[own.clone()].to_vec(),
            advection: advection[own.clone()].to_vec(),
            surface: surface[own.clone()].to_vec(),
            rain: rain.iter().flat_map(|rain| &rain[own.clone()]).map(|&value| value as f32).collect(),
        }
    });
    Ok(Record { grid, seconds, window: None, series: series.collect() })
}

fn time_step(times: &Variable) -> Result<(&Axis, f64)> {
    let ([axis], [first, .., last]) = (&times.axes[..], &times.values[..]) else {
        return Err(Error::input(
            &times.place,
            "it is not a list of two times or more",
            "map `time` to the time coordinate",
        ));
    };
    let steps = Vec::from_iter(times.values.windows(2).map(|pair| pair[1] - pair[0]));
    let mut sorted = steps.clone();
    sorted.sort_by(f64::total_cmp);
    let usual = sorted[(sorted.len() - 1) / 2];
    if let Some(index) = steps.iter().position(|&step| step <= 0.0 || (step - usual).abs() > JITTER * usual.abs()) {
        return Err(Error::input(
            format!("{} at {} {}", times.place, axis.0, index + 1),
            format!("the times do not rise evenly: this step is {:.0} s, and most are {usual:.0} s", steps[index]),
            "interpolate to even times, or cut the file at this place",
        ));
    }
    let mean = (last - first) / steps.len() as f64;
    Ok((axis, if (mean.round() / mean - 1.0).abs() < 1e-3 { mean.round() } else { mean }))
}

/// That of a vertical coordinate, or else the one that a profile has and a surface flux lacks.
fn level_axis<'a>(
    mut coordinates: impl Iterator<Item = &'a Variable>,
    profile: &'a Variable,
    flux: &Variable,
    time: &Axis,
) -> Result<&'a Axis> {
    let own = coordinates.find(|variable| variable.axes.len() == 1).map(|variable| &variable.axes[0]);
    let others = Vec::from_iter(profile.axes.iter().filter(|&axis| axis.1 > 1 && axis != time && !flux.has(axis)));
    match (own.filter(|&axis| axis.1 > 1 && axis != time), &others[..]) {
        (Some(axis), _) | (None, &[axis]) => Ok(axis),
        _ => Err(Error::input(
            &profile.place,
            "it cannot be told which of its dimensions has the levels",
            "map `pressure` to a vertical coordinate with two levels or more",
        )),
    }
}

/// From each variable with its mean profile, lowest level first. One of the two is there.
fn grid(
    pressure: Option<(&Variable, Vec<f64>)>,
    mass: Option<(&Variable, Vec<f64>)>,
    ground: Option<&Variable>,
) -> Result<Grid> {
    pressure.iter().try_for_each(|(variable, values)| Grid::check_pressure(values, &variable.place))?;
    let pressure = pressure.map(|(_, values)| values);
    if let Some((variable, mass)) = mass {
        Grid::check_mass(&mass, &variable.place)?;
        return Ok(
            pressure.map_or_else(|| Grid::from_mass(mass.clone()), |pressure| Grid { mass: mass.clone(), pressure })
        );
    }
    let (pressure, surface) = (pressure.unwrap_or_default(), ground.map(|ground| mean_row(&ground.values, 1)[0]));
    if let Some((ground, surface)) = ground.zip(surface)
        && !(pressure[pressure.len() - 1]..2e5).contains(&surface)
    {
        return Err(Error::input(
            &ground.place,
            format!("its mean, {surface} Pa, does not fit the levels"),
            "check its units",
        ));
    }
    Ok(Grid::from_pressure(pressure, surface))
}

/// Rows that have `width` values of each of `parts` in turn.
fn joined(parts: &[Vec<f64>], width: usize) -> Vec<Vec<f32>> {
    let row =
        |first: usize| parts.iter().flat_map(|part| &part[first..first + width]).map(|&value| value as f32).collect();
    (0..parts[0].len()).step_by(width).map(row).collect()
}
