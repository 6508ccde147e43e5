//! Finds the levels of a netCDF file, and drops those that are wholly missing or underground.

use super::file::NetcdfFile;
use super::layout::Layout;
use super::variable::{Dimension, NetcdfVariable};
use crate::physics::config::MappingKey;
use crate::physics::data::grid::Grid;
use crate::physics::statistics::mean;
use crate::util::error::{Error, Result};

/// The variables that describe the levels. The pressure or the layer mass is there.
pub struct VerticalCoordinates<'a> {
    file: &'a NetcdfFile<'a>,
    layer_mass: Option<NetcdfVariable<'a>>,
    pressure: Option<NetcdfVariable<'a>>,
    surface_pressure: Option<NetcdfVariable<'a>>,
}

/// The levels that a record keeps.
pub struct Levels {
    pub grid: Grid,
    /// For each level of the file, its index in the grid, or `None` if it is dropped.
    pub grid_index: Vec<Option<usize>>,
}

/// In Pa.
struct SurfacePressure {
    mean: f64,
    lowest: f64,
}

impl<'a> VerticalCoordinates<'a> {
    pub fn find(file: &'a NetcdfFile<'a>) -> Result<Self> {
        let layer_mass = file.optional(MappingKey::LayerMass)?;
        let pressure = file.optional(MappingKey::Pressure)?;
        if layer_mass.is_none() && pressure.is_none() {
            return Err(file.missing_key_error(MappingKey::Pressure));
        }
        Ok(Self { file, layer_mass, pressure, surface_pressure: file.optional(MappingKey::SurfacePressure)? })
    }

    /// Returns the dimension of a one-dimensional coordinate, or else the only one that `profile` has and `flux` lacks.
    pub fn level_dim(
        &self,
        profile: &NetcdfVariable,
        flux: Option<&NetcdfVariable>,
        time: &Dimension,
    ) -> Result<Dimension> {
        let can_be_levels = |dim: &Dimension| dim.size > 1 && dim != time;
        let mut coordinates = [&self.layer_mass, &self.pressure].into_iter().flatten();
        if let Some(coordinate) = coordinates.find(|variable| variable.dims.len() == 1)
            && can_be_levels(&coordinate.dims[0])
        {
            return Ok(coordinate.dims[0].clone());
        }
        let is_candidate = |dim: &&Dimension| can_be_levels(dim) && !flux.is_some_and(|flux| flux.has_dim(dim));
        match profile.dims.iter().filter(is_candidate).collect::<Vec<_>>()[..] {
            [only] => Ok(only.clone()),
            _ => Err(Error::input(
                profile.location(),
                "it cannot be told which of its dimensions has the levels",
                "map `pressure` to a vertical coordinate with two levels or more",
            )),
        }
    }

    /// Chooses the levels on which all `profiles` have values, and that lie above the ground. `q` is one of them.
    ///
    /// If a trained network has all of those with values, as `network_grid` says, those underground are kept for it.
    pub fn levels(
        &self,
        layout: &Layout,
        profiles: &[&NetcdfVariable],
        q: &NetcdfVariable,
        network_grid: Option<&Grid>,
    ) -> Result<Levels> {
        let mean_profile =
            |variable: &Option<NetcdfVariable>| variable.as_ref().map(|v| layout.mean_profile(v)).transpose();
        let pressure = mean_profile(&self.pressure)?;
        let mass = mean_profile(&self.layer_mass)?;
        let mut num_missing = vec![0; layout.level.size];
        for profile in profiles {
            let counts = layout.count_missing(profile)?;
            if counts.iter().filter(|&&count| count < layout.num_rows()).count() < 2 {
                profile.check_complete(|_| true, "map a variable that has values on two levels or more")?;
            }
            for (most, count) in num_missing.iter_mut().zip(counts) {
                *most = count.max(*most);
            }
        }

        let has_coordinates =
            |level: usize| [&pressure, &mass].into_iter().flatten().all(|means| !means[level].is_nan());
        let (mut kept, missing): (Vec<usize>, Vec<usize>) =
            (0..layout.level.size).partition(|&level| num_missing[level] < layout.num_rows() && has_coordinates(level));
        self.note_dropped(&missing, pressure.as_deref(), "wholly missing");
        self.check_enough(&kept)?;
        // The pressure and the humidity both fall with height.
        let falling = match &pressure {
            Some(pressure) => pressure.clone(),
            None => layout.mean_profile(q)?,
        };
        if falling[kept[0]] < falling[kept[kept.len() - 1]] {
            kept.reverse();
        }
        let select =
            |profile: &[f64], kept: &[usize]| -> Vec<f64> { kept.iter().map(|&level| profile[level]).collect() };

        let mut surface = None;
        if let (Some(pressure), Some(variable)) = (&pressure, &self.pressure) {
            let level_pressures = select(pressure, &kept);
            Grid::check_pressure(&level_pressures, variable.location())?;
            surface = self.read_surface_pressure(&level_pressures)?;
            let is_networks = network_grid.is_some_and(|grid| grid.pressure == level_pressures);
            if let Some(SurfacePressure { mean, lowest }) = surface
                && !is_networks
            {
                // A level that the surface crosses now and then counts as underground if the file leaves it out then.
                let is_underground =
                    |&level: &usize| pressure[level] > mean || (pressure[level] > lowest && num_missing[level] > 0);
                let underground: Vec<usize> = kept.extract_if(.., |level| is_underground(level)).collect();
                self.note_dropped(&underground, Some(pressure), "underground");
                self.check_enough(&kept)?;
            }
        }
        let mass = mass.map(|mass| select(&mass, &kept));
        if let (Some(mass), Some(variable)) = (&mass, &self.layer_mass) {
            Grid::check_mass(mass, variable.location())?;
        }
        let grid = match (mass, pressure.map(|pressure| select(&pressure, &kept))) {
            (Some(mass), Some(pressure)) => Grid { mass, pressure },
            (Some(mass), None) => Grid::from_mass(mass),
            (None, Some(pressure)) => Grid::from_pressure(pressure, surface.map(|surface| surface.mean)),
            (None, None) => unreachable!("`find` requires one of the two"),
        };
        let mut grid_index = vec![None; layout.level.size];
        for (index, &level) in kept.iter().enumerate() {
            grid_index[level] = Some(index);
        }
        Ok(Levels { grid, grid_index })
    }

    /// Returns `None` if the file has no value of it.
    fn read_surface_pressure(&self, level_pressures: &[f64]) -> Result<Option<SurfacePressure>> {
        let Some(variable) = &self.surface_pressure else { return Ok(None) };
        let mut values = variable.values()?;
        values.retain(|value| !value.is_nan());
        if values.is_empty() {
            self.file.monitor.note(&format!("Missing  {}: it has no values, and is left out", variable.location()));
            return Ok(None);
        }
        let top = level_pressures[level_pressures.len() - 1];
        if let Some(misfit) = values.iter().find(|value| !(top..2e5).contains(*value)) {
            let problem = format!("a surface at {misfit} Pa does not fit the levels");
            let help = "check its units, and that missing values are declared as such";
            return Err(Error::input(variable.location(), problem, help));
        }
        Ok(Some(SurfacePressure { mean: mean(&values), lowest: values.into_iter().fold(f64::INFINITY, f64::min) }))
    }

    fn check_enough(&self, kept: &[usize]) -> Result<()> {
        if kept.len() >= 2 {
            return Ok(());
        }
        let problem = "fewer than two levels above the ground have values in all variables";
        Err(Error::input(self.file.path.display(), problem, "check the mapping, and the units of the pressures"))
    }

    fn note_dropped(&self, levels: &[usize], pressure: Option<&[f64]>, reason: &str) {
        let describe = |&level: &usize| match pressure {
            Some(pressure) if !pressure[level].is_nan() => format!("{:.0} hPa", pressure[level] / 100.0),
            _ => format!("index {level}"),
        };
        let places: Vec<String> = levels.iter().map(describe).collect();
        let subject = match levels.len() {
            0 => return,
            1 => "the level",
            _ => "the levels",
        };
        let file = self.file.path.display();
        self.file.monitor.note(&format!("Levels   {file}: dropped {subject} at {}, {reason}", places.join(", ")));
    }
}
