//! Assembles the variables of a netCDF file into a record.

use std::path::Path;

use super::file::NetcdfFile;
use super::layout::Layout;
use super::levels::{Levels, VerticalCoordinates};
use super::timeline::Timeline;
use super::variable::NetcdfVariable;
use crate::physics::config::MappingKey;
use crate::physics::data::grid::geopotential_in_kelvin;
use crate::physics::data::memory::check_record_fits;
use crate::physics::data::read_options::ReadOptions;
use crate::physics::data::record::Record;
use crate::physics::data::rows::Rows;
use crate::physics::data::series::Series;
use crate::physics::statistics::mean;
use crate::physics::variables::{Flux, Variable};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

const MISSING_HELP: &str =
    "fill it in, or leave such times out with `data.skip_missing = true`, which for `prepare` is --skip-missing";

pub fn read(path: &Path, options: &ReadOptions, monitor: &dyn Monitor) -> Result<Record> {
    let file = NetcdfFile::open(path, &options.variables, monitor)?;
    let timeline = Timeline::read(&file.required(MappingKey::Time)?, monitor)?;
    let q = file.required(MappingKey::Q)?;
    let heat = HeatVariable::find(&file)?;
    let s_advection = file.required(MappingKey::SAdvection)?;
    let q_advection = file.required(MappingKey::QAdvection)?;
    let mut fluxes = Vec::new();
    for flux in Flux::ALL {
        fluxes.push(find_flux(&file, flux)?);
    }
    let vertical = VerticalCoordinates::find(&file)?;
    let level_dim = vertical.level_dim(&q, fluxes[Flux::Latent.index()].as_ref(), &timeline.dim)?;
    let layout = Layout::new(&q, &timeline.dim, &level_dim);
    let profiles = [&q, &heat.variable, &s_advection, &q_advection];
    for profile in profiles {
        layout.check_dims(profile, &[&layout.time, &layout.level])?;
    }
    let num_rows = layout.num_rows();
    let values_per_row = profiles.len() * level_dim.size + Flux::COUNT + 1;
    let num_columns = num_rows / timeline.dim.size;
    check_record_fits(q.location(), num_rows as f64 * values_per_row as f64, num_columns as f64)?;

    let levels = vertical.levels(&layout, &profiles, &q, options.network_grid.as_ref())?;
    let reader = Reader { layout: &layout, levels: &levels, skip_missing: options.skip_missing, monitor };
    let state_size = 2 * levels.grid.num_levels();
    let mut states = vec![0.0; num_rows * state_size];
    if heat.is_temperature {
        reader.read_temperature(&heat.variable, &mut states)?;
    } else {
        reader.read_half(&heat.variable, Variable::S, &mut states)?;
        check_is_static_energy(&heat.variable, &states, levels.grid.num_levels())?;
    }
    reader.read_half(&q, Variable::Q, &mut states)?;
    let mut advection = vec![0.0; num_rows * state_size];
    reader.read_half(&s_advection, Variable::S, &mut advection)?;
    reader.read_half(&q_advection, Variable::Q, &mut advection)?;
    let surface = reader.read_surface(&fluxes)?;
    let rain = match file.optional(MappingKey::Rain)? {
        Some(rain) => reader.read_rain(&rain)?,
        None => None,
    };

    // Until it is cut, this series has one column after the other.
    let all = Series::new(Rows::new(states, state_size), Rows::new(advection, state_size), surface, rain);
    let series = cut_into_series(&all, &timeline, path, monitor)?;
    Ok(Record::new(levels.grid, timeline.dt_seconds, series))
}

/// Returns `None` for a flux that the mapping says the file does not have.
fn find_flux<'a>(file: &'a NetcdfFile, flux: Flux) -> Result<Option<NetcdfVariable<'a>>> {
    let key = match flux {
        Flux::Sensible => MappingKey::Sensible,
        Flux::Latent => MappingKey::Latent,
        Flux::Insolation => MappingKey::Insolation,
    };
    if file.mapping.get(key).is_some() { file.optional(key) } else { file.required(key).map(Some) }
}

/// The variable that gives `s`: the static energy itself, or else the temperature.
struct HeatVariable<'a> {
    variable: NetcdfVariable<'a>,
    is_temperature: bool,
}

impl<'a> HeatVariable<'a> {
    fn find(file: &'a NetcdfFile) -> Result<Self> {
        let is_mapped = |key| file.mapping.get(key).is_some_and(|terms| !terms.is_empty());
        if is_mapped(MappingKey::S) && is_mapped(MappingKey::Temperature) {
            let problem = "the mapping names both `s` and `temperature`";
            return Err(Error::input(file.path.display(), problem, "keep one of them"));
        }
        if !is_mapped(MappingKey::Temperature)
            && let Some(variable) = file.optional(MappingKey::S)?
        {
            return Ok(Self { variable, is_temperature: false });
        }
        match file.optional(MappingKey::Temperature)? {
            Some(variable) => Ok(Self { variable, is_temperature: true }),
            None => Err(file.missing_key_error(MappingKey::S)),
        }
    }
}

/// Refuses a temperature that is given as `s`. `states` are `[rows, 2 * levels]`.
fn check_is_static_energy(variable: &NetcdfVariable, states: &[f32], num_levels: usize) -> Result<()> {
    /// Static energy rises with height, except in a shallow layer over hot ground. In K.
    const MAX_FALL: f64 = 10.0;
    let mut falls = Vec::new();
    for state in states.chunks(2 * num_levels) {
        let lowest_aloft = state[1..num_levels].iter().copied().fold(f32::NAN, f32::min);
        let fall = state[0] - lowest_aloft;
        if !fall.is_nan() {
            falls.push(f64::from(fall));
        }
    }
    if !falls.is_empty() && mean(&falls) > MAX_FALL {
        let problem = format!("it falls by {:.0} K with height, as a temperature does and `s` does not", mean(&falls));
        return Err(Error::input(
            variable.location(),
            problem,
            "in the mapping, name it as `temperature` and not as `s`",
        ));
    }
    Ok(())
}

/// Reads variables into the rows of a record. A missing value that is not refused becomes NaN.
struct Reader<'a> {
    layout: &'a Layout,
    levels: &'a Levels,
    skip_missing: bool,
    monitor: &'a dyn Monitor,
}

impl Reader<'_> {
    /// Calls `store(row, level of the grid, value)` for each value on a level that is kept.
    fn read_profiles(&self, profile: &NetcdfVariable, mut store: impl FnMut(usize, usize, f64)) -> Result<()> {
        let grid_index = &self.levels.grid_index;
        let mut is_complete = true;
        self.layout.for_each_value(profile, |row, file_level, value| {
            if let Some(level) = grid_index[file_level] {
                is_complete &= !value.is_nan();
                store(row, level, value);
            }
        })?;
        if is_complete || self.skip_missing {
            return Ok(());
        }
        let level_dim = profile.dims.iter().position(|dim| *dim == self.layout.level).expect("a profile has levels");
        profile.check_complete(|indices| grid_index[indices[level_dim]].is_some(), MISSING_HELP)
    }

    /// Reads `profile` into the half of `out`, `[rows, 2 * levels]`, that belongs to `variable`.
    fn read_half(&self, profile: &NetcdfVariable, variable: Variable, out: &mut [f32]) -> Result<()> {
        let num_levels = self.levels.grid.num_levels();
        let first_entry = variable.range(num_levels).start;
        self.read_profiles(profile, |row, level, value| out[row * 2 * num_levels + first_entry + level] = value as f32)
    }

    /// Reads `temperature`, and stores the static energy that it gives in `states`, `[rows, 2 * levels]`.
    fn read_temperature(&self, temperature: &NetcdfVariable, states: &mut [f32]) -> Result<()> {
        let grid = &self.levels.grid;
        let num_levels = grid.num_levels();
        let mut profiles = vec![0.0; states.len() / 2];
        self.read_profiles(temperature, |row, level, value| profiles[row * num_levels + level] = value)?;
        for (state, profile) in states.chunks_mut(2 * num_levels).zip(profiles.chunks(num_levels)) {
            for (s, level) in state.iter_mut().zip(grid.hydrostatic_levels(|level, _| profile[level])) {
                *s = (level.temperature + geopotential_in_kelvin(level.height)) as f32;
            }
        }
        Ok(())
    }

    /// Returns the value of each row, or `None` if the variable has no value at all.
    fn read_scalars(&self, variable: &NetcdfVariable, missing_help: &str) -> Result<Option<Vec<f32>>> {
        let mut values = vec![0.0; self.layout.num_rows()];
        self.layout.for_each_value(variable, |row, _, value| values[row] = value as f32)?;
        if values.iter().all(|value| value.is_nan()) {
            return Ok(None);
        }
        if !self.skip_missing && values.iter().any(|value| value.is_nan()) {
            variable.check_complete(|_| true, missing_help)?;
        }
        Ok(Some(values))
    }

    /// Returns the surface forcing, `[rows, 3]`. A flux that the file does not have is 0.
    fn read_surface(&self, fluxes: &[Option<NetcdfVariable>]) -> Result<Rows> {
        let mut surface = vec![0.0; self.layout.num_rows() * Flux::COUNT];
        for (flux, variable) in Flux::ALL.into_iter().zip(fluxes) {
            let Some(variable) = variable else { continue };
            self.layout.check_dims(variable, &[])?;
            let Some(values) = self.read_scalars(variable, MISSING_HELP)? else {
                let key = flux.name();
                let location = variable.location();
                self.monitor.warning(&format!(
                    "{location} has no values, so the network goes without `{key}`. Map another variable, or `{key} = []`."
                ));
                continue;
            };
            for (row, value) in surface.chunks_mut(Flux::COUNT).zip(values) {
                row[flux.index()] = value;
            }
        }
        Ok(Rows::new(surface, Flux::COUNT))
    }

    fn read_rain(&self, rain: &NetcdfVariable) -> Result<Option<Rows>> {
        self.layout.check_dims(rain, &[&self.layout.time])?;
        let values = self.read_scalars(rain, "leave it out with `rain = []`")?;
        if values.is_none() {
            self.monitor.note(&format!("Missing  {}: it has no values, and is left out", rain.location()));
        }
        Ok(values.map(|values| Rows::new(values, 1)))
    }
}

/// Cuts `all`, which has one column after the other, at the ends of columns, at gaps and at missing values.
fn cut_into_series(all: &Series, timeline: &Timeline, path: &Path, monitor: &dyn Monitor) -> Result<Vec<Series>> {
    let num_times = timeline.dim.size;
    let num_rows = all.states.len();
    let mut is_complete = vec![true; num_rows];
    for rows in [&all.states, &all.advection, &all.surface].into_iter().chain(&all.rain) {
        for (is_complete, row) in is_complete.iter_mut().zip(rows.iter()) {
            *is_complete &= !row.iter().any(|value| value.is_nan());
        }
    }

    let mut series = Vec::new();
    for (column, is_complete) in is_complete.chunks(num_times).enumerate() {
        for segment in &timeline.segments {
            let mut first_time = segment.start;
            for run in is_complete[segment.clone()].split(|&is_complete| !is_complete) {
                if run.len() > 1 {
                    let first_row = column * num_times + first_time;
                    series.push(Series { column, first_time, ..all.slice(first_row..first_row + run.len() - 1) });
                }
                first_time += run.len() + 1;
            }
        }
    }
    if series.is_empty() {
        let problem = "no two times in a row have all their values";
        return Err(Error::input(path.display(), problem, "fill in the missing values, or map other variables"));
    }
    let num_skipped = is_complete.iter().filter(|&&is_complete| !is_complete).count();
    if num_skipped > 0 {
        monitor.note(&format!(
            "Gaps     {}: a value is missing in {num_skipped} of {num_rows} states; no window crosses one of those",
            path.display()
        ));
    }
    Ok(series)
}
