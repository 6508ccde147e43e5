//! Reads a record from any supported source, and checks that its values are physically plausible.

use std::ops::{Range, RangeInclusive};
use std::path::Path;

use super::read_options::ReadOptions;
use super::record::Record;
use super::rows::Rows;
use super::series::Series;
use super::{netcdf, npz, synthetic};
use crate::physics::config::synthetic_levels;
use crate::physics::variables::{Flux, Variable};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

impl Record {
    /// Reads a netCDF or `.npz` file, or simulates the synthetic column if `path` names that.
    pub fn read(path: &Path, options: &ReadOptions, monitor: &dyn Monitor) -> Result<Self> {
        if let Some(num_levels) = synthetic_levels(path) {
            return Ok(synthetic::simulate(num_levels));
        }
        let record = if npz::is_npz(path)? {
            npz::read(path, &options.units, monitor)?
        } else {
            netcdf::read(path, options, monitor)?
        };
        for series in &record.series {
            for field in fields(series, record.grid.num_levels()) {
                field.check_plausible(path, series)?;
            }
        }
        Ok(record)
    }
}

/// One physical field of a series, with the values that it can have.
struct Field<'a> {
    name: &'static str,
    units: &'static str,
    /// A row for each time.
    rows: &'a Rows,
    /// The entries of a row that hold the field.
    entries: Range<usize>,
    plausible: RangeInclusive<f32>,
}

fn fields(series: &Series, num_levels: usize) -> Vec<Field<'_>> {
    let Series { states, advection, surface, .. } = series;
    let s = Variable::S.range(num_levels);
    let q = Variable::Q.range(num_levels);
    let mut fields = vec![
        Field { name: "s", units: "K", rows: states, entries: s.clone(), plausible: 100.0..=5000.0 },
        Field { name: "q", units: "g/kg", rows: states, entries: q.clone(), plausible: -1.0..=100.0 },
        Field { name: "s_advection", units: "K/day", rows: advection, entries: s, plausible: -1e4..=1e4 },
        Field { name: "q_advection", units: "g/kg/day", rows: advection, entries: q, plausible: -1e4..=1e4 },
    ];
    fields.extend(Flux::ALL.map(|flux| Field {
        name: flux.name(),
        units: Flux::UNITS,
        rows: surface,
        entries: flux.index()..flux.index() + 1,
        plausible: -5000.0..=5000.0,
    }));
    fields
}

impl Field<'_> {
    /// Catches units that a file states wrongly, and fill values that it does not declare.
    fn check_plausible(&self, path: &Path, series: &Series) -> Result<()> {
        let column = series.column;
        let Self { name, units, plausible, .. } = self;
        for (time, row) in (series.first_time..).zip(self.rows.iter()) {
            let values = &row[self.entries.clone()];
            if let Some(index) = values.iter().position(|value| !plausible.contains(value)) {
                let level = if values.len() > 1 { format!(", level {index} from below") } else { String::new() };
                return Err(Error::input(
                    format!("{}, `{name}` in column {column} at time {time}{level}", path.display()),
                    format!("{} {units} is outside {} to {}", values[index], plausible.start(), plausible.end()),
                    "check the variable's units and scale, and that missing values are declared as such",
                ));
            }
        }
        Ok(())
    }
}
