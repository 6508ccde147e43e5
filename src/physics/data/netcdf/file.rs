//! Finds the variables that the keys of `data.variables` stand for, and reads them in Temper's units.

use std::fmt::Display;
use std::path::Path;

use netcdf_reader::{NcFile, NcVariable};

use super::arm::ArmNaming;
use super::variable::{Dimension, NetcdfVariable, shape};
use crate::physics::config::{Term, VariableSum};
use crate::physics::data::memory::check_record_fits;
use crate::physics::data::strides::unravel_index;
use crate::physics::units::{Conversion, Quantity};
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::limits::{self, MAX_VARIABLE_VALUES};
use crate::util::panics::catch_panic;

/// Larger values count as missing, since netCDF fills what was never written with about 1e37.
const FILL_VALUE_THRESHOLD: f64 = 1e30;

pub struct NetcdfFile<'a> {
    path: &'a Path,
    file: NcFile,
    /// The ARM names that the file follows, if any.
    arm_naming: Option<ArmNaming>,
}

impl<'a> NetcdfFile<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let file = call_reader(path.display(), || NcFile::open(path))?;
        let arm_naming = ArmNaming::ALL.into_iter().find(|naming| has_all(&file, naming.variables("s_advection")));
        Ok(Self { path, file, arm_naming })
    }

    /// Reads what `key` stands for: the variables in `mapped`, or else those that the file has under a default name.
    pub fn optional(
        &self,
        key: &str,
        mapped: &Option<VariableSum>,
        quantity: Quantity,
    ) -> Result<Option<NetcdfVariable>> {
        let terms = match mapped {
            Some(sum) => sum.terms.clone(),
            None => self.default_terms(key),
        };
        let Some((first, others)) = terms.split_first() else { return Ok(None) };
        let mut sum = self.read_term(key, first, quantity)?;
        for term in others {
            let variable = self.read_term(key, term, quantity)?;
            if variable.dims != sum.dims {
                return Err(variable.shape_error(&sum.dims));
            }
            for (total, value) in sum.values.iter_mut().zip(variable.values) {
                *total += value;
            }
        }
        Ok(Some(sum))
    }

    /// Reads what `key` stands for as [`Self::optional`] does, and returns an error if the file does not have it.
    pub fn required(&self, key: &str, mapped: &Option<VariableSum>, quantity: Quantity) -> Result<NetcdfVariable> {
        self.optional(key, mapped, quantity)?.ok_or_else(|| self.missing_key_error(key))
    }

    pub fn missing_key_error(&self, key: &str) -> Error {
        let help = format!("name one in the mapping, as `{key} = \"NAME\"`; {}", did_you_mean(key, &self.names()));
        Error::input(self.path.display(), format!("no variable is known to hold `{key}`"), help)
    }

    /// Returns ARM's variables for `key` if the file has them, or else the variable that is named `key`, or else none.
    fn default_terms(&self, key: &str) -> Vec<Term> {
        let arm_names = self.arm_naming.map(|naming| naming.variables(key)).unwrap_or_default();
        if !arm_names.is_empty() && has_all(&self.file, arm_names) {
            arm_names.iter().map(|name| Term::named(name)).collect()
        } else if has_all(&self.file, &[key]) {
            vec![Term::named(key)]
        } else {
            Vec::new()
        }
    }

    fn names(&self) -> Vec<&str> {
        self.file.variables().unwrap_or_default().iter().map(|variable| variable.name()).collect()
    }

    fn read_term(&self, key: &str, term: &Term, quantity: Quantity) -> Result<NetcdfVariable> {
        let name = &term.name;
        let location = format!("{}, variable `{name}`", self.path.display());
        let Ok(header) = self.file.variable(name) else {
            return Err(Error::input(location, "the file has no such variable", did_you_mean(name, &self.names())));
        };
        let Conversion { factor, offset } = unit_conversion(key, term, header, quantity, &location)?;
        self.check_size(key, header, &location)?;

        let dims: Vec<Dimension> = header
            .dimensions()
            .iter()
            .map(|dim| Dimension { name: dim.name.clone(), size: dim.size as usize })
            .collect();
        let values = call_reader(&location, || self.file.read_variable_unpacked_masked(name))?;
        if values.shape() != shape(&dims) {
            return Err(Error::input(location, "it is not as long as its dimensions", "write the file again"));
        }
        if let Some(index) = values.iter().position(|value| value.is_nan() || value.abs() > FILL_VALUE_THRESHOLD) {
            let help = if key == "rain" {
                "leave it out with `rain = []`"
            } else {
                "fill the gap, or cut the file short of it"
            };
            return Err(Error::input(location + &describe_position(&dims, index), "the value is missing", help));
        }
        let sign = f64::from(term.sign.unwrap_or(1));
        let values = values.iter().map(|value| sign * value * factor + offset).collect();
        Ok(NetcdfVariable { location, dims, values })
    }

    /// Returns an error if a variable is empty or, going by its header, too large to read.
    fn check_size(&self, key: &str, header: &NcVariable, location: &str) -> Result<()> {
        let Ok(num_values @ 1..=MAX_VARIABLE_VALUES) = header.num_elements() else {
            let problem = format!("it is empty, or has more than {MAX_VARIABLE_VALUES} values");
            return Err(Error::input(location, problem, "use a file with some times and columns, but not so many"));
        };
        let file_bytes = self.path.metadata().map_or(0, |metadata| metadata.len());
        limits::check_decompressed(location, 4 * num_values, file_bytes)?;

        let num_values = num_values as f64;
        let smallest_dim = header.dimensions().iter().map(|dim| dim.size).filter(|&size| size > 1).min();
        match smallest_dim {
            // `q` is the first profile that is read. Three more are as large, and each of their times has three rows.
            Some(num_levels) if key == "q" => {
                check_record_fits(location, 4.0 * num_values, 3.0 * num_values / num_levels as f64)
            }
            _ => check_record_fits(location, num_values, 0.0),
        }
    }
}

fn has_all(file: &NcFile, names: &[&str]) -> bool {
    names.iter().all(|name| file.variable(name).is_ok())
}

/// Returns the conversion from the units in the mapping, or else from those in the variable's `units` attribute.
fn unit_conversion(
    key: &str,
    term: &Term,
    header: &NcVariable,
    quantity: Quantity,
    location: &str,
) -> Result<Conversion> {
    let units = term.units.clone().or_else(|| header.attribute("units")?.value.as_string());
    let problem = match units {
        None => "it has no units".to_owned(),
        Some(units) => match quantity.conversion(&units) {
            Some(conversion) => return Ok(conversion),
            None => format!("its units, {}, are not known as those of `{key}`", excerpt(&units)),
        },
    };
    let help = format!(
        "give them in the mapping, as `{key} = {{ name = \"{}\", units = \"...\" }}`; they may be {}",
        term.name,
        quantity.example_units()
    );
    Err(Error::input(location, problem, help))
}

/// Calls the netCDF library, which answers some damaged files with a panic, and turns either failure into an error.
fn call_reader<T>(location: impl Display, read: impl FnOnce() -> netcdf_reader::Result<T>) -> Result<T> {
    let cause = match catch_panic(read) {
        Some(Ok(value)) => return Ok(value),
        Some(Err(cause)) => cause.to_string(),
        None => "it is damaged".to_owned(),
    };
    Err(Error::input(location, format!("cannot be read as netCDF: {cause}"), "give a whole netCDF or .npz file"))
}

/// Returns text such as " at time 3, lev 0", counted from 0. It is empty for a scalar.
fn describe_position(dims: &[Dimension], flat_index: usize) -> String {
    if dims.is_empty() {
        return String::new();
    }
    let indices = unravel_index(flat_index, &shape(dims));
    let parts: Vec<String> = dims.iter().zip(indices).map(|(dim, index)| format!("{} {index}", dim.name)).collect();
    format!(" at {}", parts.join(", "))
}
