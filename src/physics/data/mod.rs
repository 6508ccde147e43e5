//! Records of atmospheric columns: their files, their splits and their training windows.

mod fingerprint;
mod grid;
mod memory;
mod netcdf;
pub mod npz;
mod prepare;
mod read;
mod record;
mod seen;
mod series;
mod source;
mod splits;
mod strides;
mod synthetic;
mod time_split;

pub use grid::{Grid, geopotential_in_kelvin};
pub use prepare::write_prepared;
pub use record::Record;
pub use seen::SeenSteps;
pub use series::{Forcing, WindowStart, stack_states};
pub use source::Source;
pub use splits::{Splits, split_file};
