//! An array whose dimensions have names.

use crate::physics::data::strides::to_row_major;
use crate::util::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dimension {
    pub name: String,
    pub size: usize,
}

/// A netCDF variable in Temper's units, with no value missing.
pub struct NetcdfVariable {
    /// The file and the variable's name, for error messages.
    pub location: String,
    pub dims: Vec<Dimension>,
    /// The values, row-major.
    pub values: Vec<f64>,
}

impl NetcdfVariable {
    pub fn has_dim(&self, dim: &Dimension) -> bool {
        self.dims.contains(dim)
    }

    pub fn shape_error(&self, expected: &[Dimension]) -> Error {
        let problem = format!("its dimensions are ({}), and should be ({})", describe(&self.dims), describe(expected));
        Error::input(&self.location, problem, "map another variable, or interpolate this one")
    }

    /// Returns the values in the row-major order of `dims`, repeated along those that the variable lacks.
    ///
    /// It is an error if the variable lacks one of the `required` dimensions, or varies along one that is not in
    /// `dims`.
    pub fn broadcast_to(&self, dims: &[Dimension], required: &[&Dimension]) -> Result<Vec<f64>> {
        let has_extra_dim = self.dims.iter().any(|dim| dim.size > 1 && !dims.contains(dim));
        if has_extra_dim || !required.iter().all(|dim| self.has_dim(dim)) {
            return Err(self.shape_error(dims));
        }
        let strides: Vec<usize> = dims.iter().map(|dim| self.stride(dim)).collect();
        Ok(to_row_major(&self.values, &shape(dims), &strides))
    }

    /// Returns the distance between neighbouring values along `dim`, or 0 if the variable lacks it.
    fn stride(&self, dim: &Dimension) -> usize {
        match self.dims.iter().position(|candidate| candidate == dim) {
            Some(position) => self.dims[position + 1..].iter().map(|dim| dim.size).product(),
            None => 0,
        }
    }
}

pub fn shape(dims: &[Dimension]) -> Vec<usize> {
    dims.iter().map(|dim| dim.size).collect()
}

fn describe(dims: &[Dimension]) -> String {
    let parts: Vec<String> = dims.iter().map(|dim| format!("{} = {}", dim.name, dim.size)).collect();
    parts.join(", ")
}
