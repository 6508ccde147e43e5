//! Reads a record from a netCDF file. Every dimension but time and level counts columns.

mod cf;
mod file;
mod layout;
mod levels;
mod naming;
mod read;
mod template;
mod timeline;
mod variable;

pub use read::read;
pub use template::MappingTemplate;
