//! Measures whether a network is accurate, and whether it is stable.

pub mod budget;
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
pub use long_run::LongRun;
pub use report::{EvalReport, ForecastKind};
pub use save::EVALUATION_DIR;
