//! The variables of a netCDF file, in Temper's units and addressed by the names of their dimensions.

use std::fmt::Display;
use std::path::Path;

use netcdf_reader::NcFile;

use super::check_memory;
use crate::physics::config::mapping::{Sum, Term, arm_names};
use crate::physics::units::Quantity;
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::limits::{self, MAX_VARIABLE_VALUES};
use crate::util::panics::catch_panic;

/// netCDF fills what was never written with about 1e37.
const UNWRITTEN: f64 = 1e30;

/// A dimension's name and size.
pub type Axis = (String, usize);

pub struct File<'a> {
    path: &'a Path,
    file: NcFile,
    /// Which of ARM's sets of names it has.
    arm: Option<usize>,
}

pub struct Variable {
    /// For messages.
    pub place: String,
    pub axes: Vec<Axis>,
    pub values: Vec<f64>,
}

impl<'a> File<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let file = guarded(path.display(), || NcFile::open(path))?;
        let arm = (0..2).find(|&set| arm_names("s_advection")[set].iter().all(|name| file.variable(name).is_ok()));
        Ok(Self { path, file, arm })
    }

    /// What `key` of the mapping stands for, if the file has it.
    pub fn optional(&self, key: &str, given: &Option<Sum>, quantity: Quantity) -> Result<Option<Variable>> {
        let own = [key];
        let mut usual = self.arm.map(|set| arm_names(key)[set]).into_iter().chain([&own[..]]);
        let usual = usual.find(|names| !names.is_empty() && names.iter().all(|name| self.file.variable(name).is_ok()));
        let Sum(terms) = given.clone().unwrap_or(Sum::of(usual.unwrap_or_default()));
        let mut sum: Option<Variable> = None;
        for term in &terms {
            let variable = self.read(key, term, quantity)?;
            match &mut sum {
                None => sum = Some(variable),
                Some(sum) if sum.axes == variable.axes => {
                    sum.values.iter_mut().zip(variable.values).for_each(|(sum, value)| *sum += value);
                }
                Some(sum) => return Err(variable.misshapen(&sum.axes)),
            }
        }
        Ok(sum)
    }

    pub fn required(&self, key: &str, given: &Option<Sum>, quantity: Quantity) -> Result<Variable> {
        self.optional(key, given, quantity)?.ok_or_else(|| self.lacks(key))
    }

    pub fn lacks(&self, key: &str) -> Error {
        let remedy = format!("name one in the mapping, as `{key} = \"NAME\"`; {}", did_you_mean(key, &self.names()));
        Error::input(self.path.display(), format!("no variable is known to hold `{key}`"), remedy)
    }

    fn names(&self) -> Vec<&str> {
        self.file.variables().into_iter().flatten().map(|variable| variable.name()).collect()
    }

    fn read(&self, key: &str, Term { name, units, sign }: &Term, quantity: Quantity) -> Result<Variable> {
        let place = format!("{}, variable `{name}`", self.path.display());
        let Ok(variable) = self.file.variable(name) else {
            return Err(Error::input(place, "the file has no such variable", did_you_mean(name, &self.names())));
        };
        let units = units.clone().or_else(|| variable.attribute("units")?.value.as_string());
        let (factor, offset) = units.as_deref().and_then(|units| quantity.conversion(units)).ok_or_else(|| {
            let problem = units.map_or("it has no units".into(), |units| {
                format!("its units, {}, are not known as those of `{key}`", excerpt(&units))
            });
            let remedy = format!(
                "give them in the mapping, as `{key} = {{ name = \"{name}\", units = \"...\" }}`; they may be {}",
                quantity.examples()
            );
            Error::input(&place, problem, remedy)
        })?;
        if !variable.num_elements().is_ok_and(|count| (1..=MAX_VARIABLE_VALUES).contains(&count)) {
            let problem = format!("it is empty, or has more than {MAX_VARIABLE_VALUES} values");
            return Err(Error::input(place, problem, "use a file with some times and columns, but not so many"));
        }
        let packed = self.path.metadata().map_or(0, |metadata| metadata.len());
        limits::check_decompressed(&place, 4 * variable.num_elements().unwrap_or(0), packed)?;
        let count = variable.num_elements().unwrap_or(0) as f64;
        // `q` is the first profile that is read. Three more are as large, and each of their times has three rows.
        let (values, rows) = match variable.dimensions().iter().map(|axis| axis.size).filter(|&size| size > 1).min() {
            Some(levels) if key == "q" => (4.0 * count, 3.0 * count / levels as f64),
            _ => (count, 0.0),
        };
        check_memory(&place, values, rows)?;
        let axes = Vec::from_iter(variable.dimensions().iter().map(|axis| (axis.name.clone(), axis.size as usize)));
        let values = guarded(&place, || self.file.read_variable_unpacked_masked(name))?;
        if !values.shape().iter().eq(axes.iter().map(|(_, size)| size)) {
            return Err(Error::input(place, "it is not as long as its dimensions", "write the file again"));
        }
        if let Some(index) = values.iter().position(|value| value.is_nan() || value.abs() > UNWRITTEN) {
            let remedy = if key == "rain" {
                "leave it out with `rain = []`"
            } else {
                "fill the gap, or cut the file short of it"
            };
            return Err(Error::input(format!("{place}{}", position(&axes, index)), "the value is missing", remedy));
        }
        let sign = f64::from(sign.unwrap_or(1));
        Ok(Variable { place, axes, values: values.iter().map(|value| sign * value * factor + offset).collect() })
    }
}

fn guarded<T>(place: impl Display, read: impl FnOnce() -> netcdf_reader::Result<T>) -> Result<T> {
    let cause = match catch_panic(read) {
        Some(Ok(found)) => return Ok(found),
        Some(Err(cause)) => cause.to_string(),
        None => "it is damaged".to_owned(),
    };
    Err(Error::input(place, format!("cannot be read as netCDF: {cause}"), "give a whole netCDF or .npz file"))
}

/// Such as " at time 3, lev 0", counted from 0.
fn position(axes: &[Axis], mut index: usize) -> String {
    let mut parts = Vec::new();
    for (name, size) in axes.iter().rev() {
        parts.insert(0, format!("{name} {}", index % size));
        index /= size;
    }
    if parts.is_empty() { String::new() } else { format!(" at {}", parts.join(", ")) }
}

impl Variable {
    pub fn has(&self, axis: &Axis) -> bool {
        self.axes.contains(axis)
    }

    pub fn misshapen(&self, wanted: &[Axis]) -> Error {
        let list =
            |axes: &[Axis]| Vec::from_iter(axes.iter().map(|(name, size)| format!("{name} = {size}"))).join(", ");
        let problem = format!("its dimensions are ({}), and should be ({})", list(&self.axes), list(wanted));
        Error::input(&self.place, problem, "map another variable, or interpolate this one")
    }

    /// Its values in the row-major order of `axes`, repeated along those that it lacks. It must have the `needed` ones.
    pub fn along(&self, axes: &[Axis], needed: &[&Axis]) -> Result<Vec<f64>> {
        let is_foreign = |axis: &Axis| axis.1 > 1 && !axes.contains(axis);
        if self.axes.iter().any(is_foreign) || !needed.iter().all(|axis| self.has(axis)) {
            return Err(self.misshapen(axes));
        }
        let mut offsets = vec![0];
        for axis in axes {
            let own = self.axes.iter().position(|own| own == axis);
            let stride = own.map_or(0, |own| self.axes[own + 1..].iter().map(|(_, size)| size).product());
            offsets = offsets.iter().flat_map(|offset| (0..axis.1).map(move |index| offset + index * stride)).collect();
        }
        Ok(offsets.into_iter().map(|offset| self.values[offset]).collect())
    }
}
