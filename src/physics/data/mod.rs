//! Records of atmospheric columns: their files, their splits and their training windows.

mod budget_check;
mod fingerprint;
mod grid;
mod inputs;
mod memory;
mod netcdf;
pub mod npz;
mod prepare;
mod read;
mod read_options;
mod record;
mod regrid;
mod rows;
mod seen;
mod series;
mod source;
mod splits;
mod strides;
mod synthetic;
mod time_split;

pub use grid::{Grid, geopotential_in_kelvin};
pub use inputs::split_file;
pub use netcdf::MappingTemplate;
pub use prepare::write_prepared;
#[cfg(test)]
pub use read_options::ReadOptions;
pub use record::Record;
pub use regrid::Resolution;
pub use rows::Rows;
pub use seen::SeenSteps;
pub use series::{Forcing, Series, WindowStart, stack_states};
pub use source::Source;
pub use splits::Splits;
