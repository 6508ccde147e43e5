//! Writes the files of an evaluation.

use std::path::Path;

use super::figures::Plot;
use super::netcdf;
use super::report::EvalReport;
use crate::util::error::Result;
use crate::util::files::{write_atomically, write_json};

/// The folder within a run that holds its final evaluation.
pub const EVALUATION_DIR: &str = "evaluation";

impl EvalReport {
    /// Writes the numbers as JSON, the fields as netCDF, and the plots as SVG.
    pub fn save(&self, dir: &Path) -> Result<()> {
        write_json(&dir.join("evaluation.json"), self)?;
        netcdf::write(self, &dir.join("evaluation.nc"))?;
        for plot in Plot::ALL {
            write_atomically(&dir.join(plot.file_name()), plot.figure(self).svg().as_bytes())?;
        }
        Ok(())
    }
}
