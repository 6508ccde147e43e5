//! Writes the fields of an evaluation as classic netCDF.

use std::collections::HashMap;
use std::path::Path;

use netcdf_writer::{DimensionId, NcAttrValue, NcFileBuilder, NcWriteOptions};

use super::long_run::LongRun;
use super::report::EvalReport;
use super::waves::Stability;
use crate::physics::statistics::to_f64;
use crate::physics::variables::Variable;
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;

pub fn write(report: &EvalReport, path: &Path) -> Result<()> {
    let bytes = encode(report).map_err(|cause| Error::writing(path, &std::io::Error::other(cause)))?;
    write_atomically(path, &bytes)
}

fn encode(report: &EvalReport) -> netcdf_writer::Result<Vec<u8>> {
    let mut file = Dataset { builder: NcFileBuilder::new(), dimensions: HashMap::new() };
    file.builder.add_attribute("format_version", NcAttrValue::Ints(vec![report.format_version as i32]))?;
    file.builder.add_attribute("split", NcAttrValue::Chars(report.split.to_string()))?;
    add_coordinates(&mut file, report)?;
    for variable in Variable::ALL {
        add_fields(&mut file, report, variable)?;
    }
    file.add_dimension("step", report.one_step.rain[0].values.len())?;
    for rain in &report.one_step.rain {
        file.add_variable(&format!("rain_{}", rain.name), &["step"], "mm/day", rain.values.iter().copied())?;
    }
    add_spectra(&mut file, &report.stability, report.spec.num_levels())?;
    let (_format, bytes) = file.builder.to_vec(NcWriteOptions::offset64())?;
    Ok(bytes)
}

fn long_runs(report: &EvalReport) -> [(&'static str, &LongRun); 2] {
    [("long_run", &report.long_run), ("steady_run", &report.steady_run)]
}

fn add_coordinates(file: &mut Dataset, report: &EvalReport) -> netcdf_writer::Result<()> {
    let grid = &report.spec.grid;
    let to_days = |steps: usize| steps as f64 * report.spec.dt_days();
    file.add_coordinate("level", "hPa", grid.pressure_hpa())?;
    file.add_coordinate("input_level", "hPa", grid.pressure_hpa())?;
    file.add_variable("layer_mass", &["level"], "kg m-2", grid.mass.iter().copied())?;
    file.add_coordinate("lead", "days", (1..=report.num_leads).map(to_days).collect())?;
    file.add_coordinate("time", "days", (0..report.free_run.observed.len()).map(to_days).collect())?;
    for (run_name, run) in long_runs(report) {
        let days = run.snapshots.iter().map(|snapshot| snapshot.day).collect();
        file.add_coordinate(&format!("{run_name}_time"), "days", days)?;
    }
    Ok(())
}

/// Adds everything that is measured for each of `s` and `q`.
fn add_fields(file: &mut Dataset, report: &EvalReport, variable: Variable) -> netcdf_writer::Result<()> {
    let name = variable.name();
    let units = variable.units();
    let num_levels = report.spec.num_levels();
    let entries = || variable.range(num_levels);

    file.add_variable(&format!("{name}_mean"), &["level"], units, to_f64(&report.spec.state_mean()[entries()]))?;
    file.add_variable(&format!("{name}_r2"), &["level"], "1", report.one_step.r2_by_level[entries()].iter().copied())?;
    for (kind, forecast) in &report.forecasts {
        for (measure, by_lead) in [("error", &forecast.error), ("bias", &forecast.bias)] {
            let values = by_lead.iter().map(|value| value[variable]);
            file.add_variable(&format!("{name}_{measure}_{}", kind.name()), &["lead"], units, values)?;
        }
    }
    for (origin, states) in [("observed", &report.free_run.observed), ("network", &report.free_run.predicted)] {
        let values = states.iter().flat_map(|state| to_f64(&state[entries()]));
        file.add_variable(&format!("{name}_{origin}"), &["time", "level"], units, values)?;
    }
    for (run_name, run) in long_runs(report) {
        let values = run.snapshots.iter().flat_map(|snapshot| to_f64(&snapshot.anomaly[entries()]));
        let time = format!("{run_name}_time");
        file.add_variable(&format!("{name}_departure_{run_name}"), &[&time, "level"], units, values)?;
    }
    for input in Variable::ALL {
        let mut block = Vec::new();
        for level in 0..num_levels {
            block.extend((0..num_levels).map(|input_level| report.response.entry(variable, level, input, input_level)));
        }
        let units = format!("({units}/day)/({})", input.units());
        file.add_variable(&format!("response_{name}_to_{}", input.name()), &["level", "input_level"], &units, block)?;
    }
    Ok(())
}

fn add_spectra(file: &mut Dataset, stability: &Stability, num_levels: usize) -> netcdf_writer::Result<()> {
    let Stability { eigenvalues, modes, .. } = stability;
    file.add_dimension("eigenvalue", eigenvalues.len())?;
    file.add_variable("eigenvalue_real", &["eigenvalue"], "1/day", eigenvalues.iter().map(|value| value.re))?;
    file.add_variable("eigenvalue_imaginary", &["eigenvalue"], "1/day", eigenvalues.iter().map(|value| value.im))?;

    let modes_per_wavelength = 3 * num_levels;
    let wavelengths = modes.iter().step_by(modes_per_wavelength).map(|mode| mode.wavelength_km).collect();
    file.add_coordinate("wavelength", "km", wavelengths)?;
    file.add_dimension("mode", modes_per_wavelength)?;
    file.add_variable("wave_growth", &["wavelength", "mode"], "1/day", modes.iter().map(|mode| mode.growth_per_day))?;
    file.add_variable("wave_speed", &["wavelength", "mode"], "m/s", modes.iter().map(|mode| mode.speed))
}

/// A netCDF file under construction, whose dimensions are addressed by name.
struct Dataset {
    builder: NcFileBuilder,
    dimensions: HashMap<String, DimensionId>,
}

impl Dataset {
    fn add_dimension(&mut self, name: &str, size: usize) -> netcdf_writer::Result<()> {
        let id = self.builder.add_dimension(name, size as u64)?;
        self.dimensions.insert(name.to_owned(), id);
        Ok(())
    }

    fn add_variable(
        &mut self,
        name: &str,
        dimensions: &[&str],
        units: &str,
        values: impl IntoIterator<Item = f64>,
    ) -> netcdf_writer::Result<()> {
        let ids: Vec<DimensionId> = dimensions.iter().map(|&dimension| self.dimensions[dimension]).collect();
        let variable = self.builder.add_variable::<f64>(name, &ids)?;
        self.builder.add_variable_attribute(variable, "units", NcAttrValue::Chars(units.to_owned()))?;
        let values: Vec<f64> = values.into_iter().collect();
        self.builder.write_variable(variable, &values)
    }

    /// Adds a dimension together with the variable of the same name.
    fn add_coordinate(&mut self, name: &str, units: &str, values: Vec<f64>) -> netcdf_writer::Result<()> {
        self.add_dimension(name, values.len())?;
        self.add_variable(name, &[name], units, values)
    }
}
