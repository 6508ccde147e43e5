//! Assembles the variables of a netCDF file into a record.

use std::path::Path;

use super::file::NetcdfFile;
use super::variable::{Dimension, NetcdfVariable};
use crate::physics::config::{VariableMapping, VariableSum};
use crate::physics::data::grid::{Grid, geopotential_in_kelvin};
use crate::physics::data::record::Record;
use crate::physics::data::series::Series;
use crate::physics::data::source::Source;
use crate::physics::statistics::{mean, mean_row, to_f32};
use crate::physics::units::Quantity;
use crate::util::error::{Error, Result};

/// The share by which a time step may differ from the median. Times that are stored as f32 days need that much.
const TIME_STEP_TOLERANCE: f64 = 0.01;

pub fn read(path: &Path, mapping: &VariableMapping) -> Result<Record> {
    let file = NetcdfFile::open(path)?;
    let times = file.required("time", &mapping.time, Quantity::Time)?;
    let dt_seconds = time_step(&times)?;
    let q = file.required("q", &mapping.q, Quantity::Water)?;
    let latent = file.required("latent", &mapping.latent, Quantity::Flux)?;
    let vertical = VerticalCoordinates::read(&file, mapping)?;
    let time = &times.dims[0];
    let layout = Layout::new(&q, time, vertical.level_dim(&q, &latent, time)?);
    let num_levels = layout.level.size;

    let mut q = layout.profiles(&q)?;
    let heat = HeatVariable::read(&file, mapping, path)?;
    let mut s = layout.profiles(&heat.variable)?;
    let order = vertical.level_order(&layout, &q)?;
    let surface_pressure = file.optional("surface_pressure", &mapping.surface_pressure, Quantity::Pressure)?;
    let grid = vertical.grid(&layout, order, surface_pressure.as_ref())?;
    order.make_lowest_first(&mut s, num_levels);
    order.make_lowest_first(&mut q, num_levels);
    if heat.is_temperature {
        temperature_to_static_energy(&mut s, &grid);
    }
    let states = concat_rows(&[s, q], num_levels);

    let read_advection = |key, mapped, quantity| -> Result<Vec<f64>> {
        let mut profiles = layout.profiles(&file.required(key, mapped, quantity)?)?;
        order.make_lowest_first(&mut profiles, num_levels);
        Ok(profiles)
    };
    let s_advection = read_advection("s_advection", &mapping.s_advection, Quantity::Heating)?;
    let q_advection = read_advection("q_advection", &mapping.q_advection, Quantity::Moistening)?;
    let advection = concat_rows(&[s_advection, q_advection], num_levels);

    let sensible = layout.fluxes(&file.required("sensible", &mapping.sensible, Quantity::Flux)?)?;
    let latent = layout.fluxes(&latent)?;
    let insolation = layout.fluxes(&file.required("insolation", &mapping.insolation, Quantity::Flux)?)?;
    let surface = concat_rows(&[sensible, latent, insolation], 1);
    let rain = match file.optional("rain", &mapping.rain, Quantity::Rain)? {
        Some(rain) => rain.broadcast_to(layout.surface_dims(), &[time])?,
        None => Vec::new(),
    };

    let mut series = Vec::new();
    for first_row in (0..states.len()).step_by(time.size) {
        let rows = first_row..first_row + time.size;
        series.push(Series {
            source: Source::default(),
            states: states[rows.clone()].to_vec(),
            advection: advection[rows.clone()].to_vec(),
            surface: surface[rows.clone()].to_vec(),
            rain: to_f32(rain.get(rows).unwrap_or_default()),
        });
    }
    Ok(Record { grid, dt_seconds, npz_window_steps: None, series })
}

/// Returns the time step in seconds, after checking that `times` has one dimension and rises evenly along it.
fn time_step(times: &NetcdfVariable) -> Result<f64> {
    let ([dim], [first, .., last]) = (&times.dims[..], &times.values[..]) else {
        let help = "map `time` to the time coordinate";
        return Err(Error::input(&times.location, "it is not a list of two times or more", help));
    };
    let steps: Vec<f64> = times.values.array_windows().map(|[before, after]| after - before).collect();
    let mut sorted = steps.clone();
    sorted.sort_by(f64::total_cmp);
    let median = sorted[(sorted.len() - 1) / 2];
    let is_uneven = |&step: &f64| step <= 0.0 || (step - median).abs() > TIME_STEP_TOLERANCE * median.abs();
    if let Some(index) = steps.iter().position(is_uneven) {
        return Err(Error::input(
            format!("{} at {} {}", times.location, dim.name, index + 1),
            format!("the times do not rise evenly: this step is {:.0} s, and most are {median:.0} s", steps[index]),
            "interpolate to even times, or cut the file at this place",
        ));
    }
    let mean_step = (last - first) / steps.len() as f64;
    let is_nearly_whole = (mean_step.round() / mean_step - 1.0).abs() < 1e-3;
    Ok(if is_nearly_whole { mean_step.round() } else { mean_step })
}

/// The order of dimensions that all variables are brought into: `[columns.., time, level]`.
struct Layout {
    dims: Vec<Dimension>,
    time: Dimension,
    level: Dimension,
}

impl Layout {
    /// Takes every dimension of `profile` but `time` and `level` to count columns.
    fn new(profile: &NetcdfVariable, time: &Dimension, level: &Dimension) -> Self {
        let column_dims = profile.dims.iter().filter(|&dim| dim != time && dim != level);
        Self { dims: column_dims.chain([time, level]).cloned().collect(), time: time.clone(), level: level.clone() }
    }

    /// Returns the dimensions `[columns.., time]`.
    fn surface_dims(&self) -> &[Dimension] {
        &self.dims[..self.dims.len() - 1]
    }

    /// Returns a variable that varies with time and level as `[columns, times, levels]`.
    fn profiles(&self, variable: &NetcdfVariable) -> Result<Vec<f64>> {
        variable.broadcast_to(&self.dims, &[&self.time, &self.level])
    }

    /// Returns a variable's mean over columns and times, `[levels]`.
    fn mean_profile(&self, variable: &NetcdfVariable) -> Result<Vec<f64>> {
        Ok(mean_row(&variable.broadcast_to(&self.dims, &[&self.level])?, self.level.size))
    }

    /// Returns a variable without levels as `[columns, times]`.
    fn fluxes(&self, variable: &NetcdfVariable) -> Result<Vec<f64>> {
        variable.broadcast_to(self.surface_dims(), &[])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LevelOrder {
    LowestFirst,
    TopFirst,
}

impl LevelOrder {
    /// Reorders `[.., levels]` values that stand in this order.
    fn make_lowest_first(self, profiles: &mut [f64], num_levels: usize) {
        if self == Self::TopFirst {
            for profile in profiles.chunks_mut(num_levels) {
                profile.reverse();
            }
        }
    }
}

/// The variables that describe the levels. At least one of them is there.
struct VerticalCoordinates {
    layer_mass: Option<NetcdfVariable>,
    pressure: Option<NetcdfVariable>,
}

impl VerticalCoordinates {
    fn read(file: &NetcdfFile, mapping: &VariableMapping) -> Result<Self> {
        let layer_mass = file.optional("layer_mass", &mapping.layer_mass, Quantity::Mass)?;
        let pressure = file.optional("pressure", &mapping.pressure, Quantity::Pressure)?;
        if layer_mass.is_none() && pressure.is_none() {
            return Err(file.missing_key_error("pressure"));
        }
        Ok(Self { layer_mass, pressure })
    }

    /// Returns the dimension of a one-dimensional coordinate, or else the only one that `profile` has and `flux` lacks.
    fn level_dim<'a>(
        &'a self,
        profile: &'a NetcdfVariable,
        flux: &NetcdfVariable,
        time: &Dimension,
    ) -> Result<&'a Dimension> {
        let can_be_levels = |dim: &Dimension| dim.size > 1 && dim != time;
        let mut coordinates = [&self.layer_mass, &self.pressure].into_iter().flatten();
        if let Some(coordinate) = coordinates.find(|variable| variable.dims.len() == 1)
            && can_be_levels(&coordinate.dims[0])
        {
            return Ok(&coordinate.dims[0]);
        }
        let candidates: Vec<&Dimension> =
            profile.dims.iter().filter(|dim| can_be_levels(dim) && !flux.has_dim(dim)).collect();
        match candidates[..] {
            [only] => Ok(only),
            _ => Err(Error::input(
                &profile.location,
                "it cannot be told which of its dimensions has the levels",
                "map `pressure` to a vertical coordinate with two levels or more",
            )),
        }
    }

    /// Tells the order of the levels from the pressure, or else from the humidity `q`. Both fall with height.
    fn level_order(&self, layout: &Layout, q: &[f64]) -> Result<LevelOrder> {
        let profile = match &self.pressure {
            Some(pressure) => &layout.mean_profile(pressure)?,
            None => q,
        };
        let rises = profile[0] < profile[layout.level.size - 1];
        Ok(if rises { LevelOrder::TopFirst } else { LevelOrder::LowestFirst })
    }

    fn grid(&self, layout: &Layout, order: LevelOrder, surface_pressure: Option<&NetcdfVariable>) -> Result<Grid> {
        let read_profile = |variable: &Option<NetcdfVariable>, check: fn(&[f64], &str) -> Result<()>| {
            let Some(variable) = variable else { return Ok(None) };
            let mut profile = layout.mean_profile(variable)?;
            order.make_lowest_first(&mut profile, layout.level.size);
            check(&profile, &variable.location)?;
            Ok::<_, Error>(Some(profile))
        };
        let pressure = read_profile(&self.pressure, Grid::check_pressure)?;
        let mass = read_profile(&self.layer_mass, Grid::check_mass)?;
        match (mass, pressure) {
            (Some(mass), Some(pressure)) => Ok(Grid { mass, pressure }),
            (Some(mass), None) => Ok(Grid::from_mass(mass)),
            (None, Some(pressure)) => {
                let surface =
                    surface_pressure.map(|variable| mean_surface_pressure(variable, &pressure)).transpose()?;
                Ok(Grid::from_pressure(pressure, surface))
            }
            (None, None) => unreachable!("`read` requires one of the two"),
        }
    }
}

fn mean_surface_pressure(variable: &NetcdfVariable, level_pressures: &[f64]) -> Result<f64> {
    let surface = mean(&variable.values);
    let top = level_pressures[level_pressures.len() - 1];
    if !(top..2e5).contains(&surface) {
        let problem = format!("its mean, {surface} Pa, does not fit the levels");
        return Err(Error::input(&variable.location, problem, "check its units"));
    }
    Ok(surface)
}

/// The variable that gives `s`: the static energy itself, or else the temperature.
struct HeatVariable {
    variable: NetcdfVariable,
    is_temperature: bool,
}

impl HeatVariable {
    fn read(file: &NetcdfFile, mapping: &VariableMapping, path: &Path) -> Result<Self> {
        let is_mapped = |mapped: &Option<VariableSum>| mapped.as_ref().is_some_and(|sum| !sum.terms.is_empty());
        if is_mapped(&mapping.s) && is_mapped(&mapping.temperature) {
            let problem = "the mapping names both `s` and `temperature`";
            return Err(Error::input(path.display(), problem, "keep one of them"));
        }
        if !is_mapped(&mapping.temperature)
            && let Some(variable) = file.optional("s", &mapping.s, Quantity::Heat)?
        {
            return Ok(Self { variable, is_temperature: false });
        }
        match file.optional("temperature", &mapping.temperature, Quantity::Heat)? {
            Some(variable) => Ok(Self { variable, is_temperature: true }),
            None => Err(file.missing_key_error("s")),
        }
    }
}

/// Converts `[.., levels]` temperatures in place.
fn temperature_to_static_energy(profiles: &mut [f64], grid: &Grid) {
    for profile in profiles.chunks_mut(grid.num_levels()) {
        let levels = grid.hydrostatic_levels(|level, _| profile[level]);
        for (value, level) in profile.iter_mut().zip(levels) {
            *value += geopotential_in_kelvin(level.height);
        }
    }
}

/// Puts `[rows, width]` matrices side by side, and returns the rows of the result.
fn concat_rows(matrices: &[Vec<f64>], width: usize) -> Vec<Vec<f32>> {
    let row = |start: usize| {
        matrices.iter().flat_map(|matrix| &matrix[start..start + width]).map(|&value| value as f32).collect()
    };
    (0..matrices[0].len()).step_by(width).map(row).collect()
}
