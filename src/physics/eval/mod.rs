//! Measures whether a network is accurate, and whether it is stable.

mod bootstrap;
pub mod budget;
pub mod comparison;
pub mod figures;
pub mod forecast;
mod html;
pub mod jacobian;
mod long_run;
mod netcdf;
mod report;
pub mod response;
mod save;
pub mod waves;

pub use html::html_sections;
pub use long_run::{LongRun, has_growing_mode};
pub use report::EvalReport;
pub use save::EVALUATION_DIR;
