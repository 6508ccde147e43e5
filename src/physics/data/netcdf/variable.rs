//! Reads a variable, or a sum of variables, in Temper's units. It is read in slabs, so it need not fit in memory.

use std::fmt::Display;

use netcdf_reader::{NcFile, NcSliceInfo, NcSliceInfoElem};

use crate::physics::data::strides::unravel_index;
use crate::physics::units::Conversion;
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic;

/// Larger values count as missing, since netCDF fills what was never written with about 1e37.
const FILL_VALUE_THRESHOLD: f64 = 1e30;
/// The number of values that are read at once, unless one index of the outermost dimension has more.
const SLAB_VALUES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dimension {
    pub name: String,
    pub size: usize,
}

/// One variable of a file, and how its values are decoded.
#[derive(Clone)]
pub struct StoredVariable {
    pub name: String,
    /// The file and the variable's name, for messages.
    pub location: String,
    pub conversion: Conversion,
    pub is_packed: bool,
    /// The stored values that count as missing, beside those that the netCDF library masks.
    pub further_fill_values: Vec<f64>,
}

/// The sum of one or more variables with the same dimensions.
pub struct NetcdfVariable<'a> {
    pub file: &'a NcFile,
    pub dims: Vec<Dimension>,
    pub terms: Vec<StoredVariable>,
}

impl NetcdfVariable<'_> {
    pub fn location(&self) -> &str {
        &self.terms[0].location
    }

    pub fn has_dim(&self, dim: &Dimension) -> bool {
        self.dims.contains(dim)
    }

    pub fn shape_error(&self, expected: &[Dimension]) -> Error {
        let problem = format!("its dimensions are ({}), and should be ({})", describe(&self.dims), describe(expected));
        Error::input(self.location(), problem, "map another variable, or interpolate this one")
    }

    /// Calls `visit` with consecutive parts of the values, row-major. A missing value is NaN.
    pub fn for_each_slab(&self, mut visit: impl FnMut(&[f64])) -> Result<()> {
        let shape = shape(&self.dims);
        let Some(outer_dim) = shape.iter().position(|&size| size > 1) else {
            visit(&self.read_slab(None, 1)?);
            return Ok(());
        };
        let values_per_index: usize = shape[outer_dim + 1..].iter().product();
        let indices_per_slab = (SLAB_VALUES / values_per_index).max(1);
        let slice = |start: usize, end: usize| NcSliceInfoElem::Slice { start: start as u64, end: end as u64, step: 1 };
        for start in (0..shape[outer_dim]).step_by(indices_per_slab) {
            let end = (start + indices_per_slab).min(shape[outer_dim]);
            let mut selections: Vec<NcSliceInfoElem> = shape.iter().map(|&size| slice(0, size)).collect();
            selections[outer_dim] = slice(start, end);
            visit(&self.read_slab(Some(&NcSliceInfo { selections }), (end - start) * values_per_index)?);
        }
        Ok(())
    }

    /// Returns all values, row-major. A missing value is NaN.
    pub fn values(&self) -> Result<Vec<f64>> {
        let mut values = Vec::new();
        self.for_each_slab(|slab| values.extend_from_slice(slab))?;
        Ok(values)
    }

    /// Reads the `num_values` values of `selection`, or of the whole variable.
    fn read_slab(&self, selection: Option<&NcSliceInfo>, num_values: usize) -> Result<Vec<f64>> {
        let mut sums = vec![0.0; num_values];
        for (index, term) in self.terms.iter().enumerate() {
            let StoredVariable { name, location, conversion, is_packed, further_fill_values } = term;
            let mut values = call_reader(location, || match selection {
                Some(selection) => self.file.read_variable_slice_unpacked_masked(name, selection),
                None => self.file.read_variable_unpacked_masked(name),
            })?;
            if values.len() != num_values {
                return Err(Error::input(location, "it is not as long as its dimensions", "write the file again"));
            }
            if *is_packed && !further_fill_values.is_empty() {
                let stored = call_reader(location, || match selection {
                    Some(selection) => self.file.read_variable_slice_as_f64(name, selection),
                    None => self.file.read_variable_as_f64(name),
                })?;
                for (value, stored) in values.iter_mut().zip(stored) {
                    if further_fill_values.contains(&stored) {
                        *value = f64::NAN;
                    }
                }
            }
            for (sum, &value) in sums.iter_mut().zip(&values) {
                // A variable that is not packed stores its values as they are.
                let is_fill_value = !*is_packed && further_fill_values.contains(&value);
                let is_missing = is_fill_value || value.abs() > FILL_VALUE_THRESHOLD;
                let converted = if is_missing { f64::NAN } else { value * conversion.factor + conversion.offset };
                *sum = if index == 0 { converted } else { *sum + converted };
            }
        }
        Ok(sums)
    }

    /// Returns an error that names the first missing value for whose indices `counts` holds, if there is one.
    pub fn check_complete(&self, counts: impl Fn(&[usize]) -> bool, help: &str) -> Result<()> {
        let shape = shape(&self.dims);
        for term in &self.terms {
            let mut first_missing = None;
            let mut flat_index = 0;
            Self { file: self.file, dims: self.dims.clone(), terms: vec![term.clone()] }.for_each_slab(|slab| {
                for value in slab {
                    if value.is_nan() && first_missing.is_none() {
                        first_missing = Some(unravel_index(flat_index, &shape)).filter(|indices| counts(indices));
                    }
                    flat_index += 1;
                }
            })?;
            if let Some(indices) = first_missing {
                let location = term.location.clone() + &describe_position(&self.dims, &indices);
                return Err(Error::input(location, "the value is missing", help));
            }
        }
        Ok(())
    }
}

/// Calls the netCDF library, which answers some damaged files with a panic, and turns either failure into an error.
pub fn call_reader<T>(location: impl Display, read: impl FnOnce() -> netcdf_reader::Result<T>) -> Result<T> {
    let cause = match catch_panic(read) {
        Some(Ok(value)) => return Ok(value),
        Some(Err(cause)) => cause.to_string(),
        None => "it is damaged".to_owned(),
    };
    Err(Error::input(location, format!("cannot be read as netCDF: {cause}"), "give a whole netCDF or .npz file"))
}

pub fn shape(dims: &[Dimension]) -> Vec<usize> {
    dims.iter().map(|dim| dim.size).collect()
}

fn describe(dims: &[Dimension]) -> String {
    let parts: Vec<String> = dims.iter().map(|dim| format!("{} = {}", dim.name, dim.size)).collect();
    parts.join(", ")
}

/// Returns text such as " at time 3, lev 0", counted from 0. It is empty for a scalar.
fn describe_position(dims: &[Dimension], indices: &[usize]) -> String {
    if dims.is_empty() {
        return String::new();
    }
    let parts: Vec<String> = dims.iter().zip(indices).map(|(dim, index)| format!("{} {index}", dim.name)).collect();
    format!(" at {}", parts.join(", "))
}
