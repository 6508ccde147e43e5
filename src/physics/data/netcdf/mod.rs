//! Reads a record from a netCDF file. Every dimension but time and level counts columns.

mod arm;
mod file;
mod read;
mod variable;

pub use read::read;
