//! Maps the values of variables, whatever the order of their dimensions, to rows and levels.

use super::variable::{Dimension, NetcdfVariable, shape};
use crate::physics::data::strides::strided_offsets;
use crate::util::error::Result;

/// The order of dimensions that all variables are brought into: `[columns.., time, level]`. A *row* is one column at
/// one time.
pub struct Layout {
    /// The dimensions `[columns.., time]`.
    row_dims: Vec<Dimension>,
    pub time: Dimension,
    pub level: Dimension,
}

impl Layout {
    /// Takes every dimension of `profile` but `time` and `level` to count columns.
    pub fn new(profile: &NetcdfVariable, time: &Dimension, level: &Dimension) -> Self {
        let column_dims = profile.dims.iter().filter(|&dim| dim != time && dim != level);
        Self { row_dims: column_dims.chain([time]).cloned().collect(), time: time.clone(), level: level.clone() }
    }

    pub fn num_rows(&self) -> usize {
        self.row_dims.iter().fold(1, |count, dim| count.saturating_mul(dim.size))
    }

    /// Returns an error if `variable` lacks one of the `required` dimensions, or varies along one that it should not. It
    /// may vary with the level only if that is required.
    pub fn check_dims(&self, variable: &NetcdfVariable, required: &[&Dimension]) -> Result<()> {
        let mut allowed = self.row_dims.clone();
        if required.contains(&&self.level) {
            allowed.push(self.level.clone());
        }
        let is_extra = |(index, dim): (usize, &Dimension)| {
            dim.size > 1 && (!allowed.contains(dim) || variable.dims[..index].contains(dim))
        };
        if variable.dims.iter().enumerate().any(is_extra) || !required.iter().all(|dim| variable.has_dim(dim)) {
            return Err(variable.shape_error(&allowed));
        }
        Ok(())
    }

    /// Calls `visit(row, level, value)` for each value of a variable that passed [`Self::check_dims`]. A value is
    /// repeated for all rows along the dimensions that the variable lacks. A variable without levels has level 0.
    pub fn for_each_value(&self, variable: &NetcdfVariable, mut visit: impl FnMut(usize, usize, f64)) -> Result<()> {
        let offsets_along = |dims: &[Dimension], stride: &dyn Fn(&Dimension) -> usize| {
            strided_offsets(shape(dims), dims.iter().map(stride).collect())
        };
        let lacked: Vec<Dimension> = self.row_dims.iter().filter(|dim| !variable.has_dim(dim)).cloned().collect();
        let repeats: Vec<usize> = offsets_along(&lacked, &|dim| self.row_stride(dim)).collect();
        let mut rows = offsets_along(&variable.dims, &|dim| self.row_stride(dim));
        let mut levels = offsets_along(&variable.dims, &|dim| usize::from(*dim == self.level));
        variable.for_each_slab(|slab| {
            for ((&value, row), level) in slab.iter().zip(&mut rows).zip(&mut levels) {
                for repeat in &repeats {
                    visit(row + repeat, level, value);
                }
            }
        })
    }

    /// Returns the distance between neighbouring rows along `dim`, or 0 if it is no dimension of the rows.
    fn row_stride(&self, dim: &Dimension) -> usize {
        match self.row_dims.iter().position(|candidate| candidate == dim) {
            Some(position) => self.row_dims[position + 1..].iter().map(|dim| dim.size).product(),
            None => 0,
        }
    }

    /// Returns the mean of each level over the values that are not missing. It is NaN for a level that has none.
    pub fn mean_profile(&self, variable: &NetcdfVariable) -> Result<Vec<f64>> {
        self.check_dims(variable, &[&self.level])?;
        let mut sums = vec![0.0; self.level.size];
        let mut counts = vec![0.0; self.level.size];
        self.for_each_value(variable, |_, level, value| {
            if !value.is_nan() {
                sums[level] += value;
                counts[level] += 1.0;
            }
        })?;
        Ok(sums.iter().zip(counts).map(|(sum, count)| sum / count).collect())
    }

    /// Returns the number of rows in which each level is missing.
    pub fn count_missing(&self, profile: &NetcdfVariable) -> Result<Vec<usize>> {
        let mut counts = vec![0; self.level.size];
        self.for_each_value(profile, |_, level, value| counts[level] += usize::from(value.is_nan()))?;
        Ok(counts)
    }
}
