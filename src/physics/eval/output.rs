//! The fields of an evaluation, as classic netCDF.

use std::collections::HashMap;
use std::path::Path;

use netcdf_writer::{DimensionId, NcAttrValue, NcFileBuilder, NcWriteOptions};

use super::EvalReport;
use crate::physics::data::{VARIABLES, widened};
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;

type Written<T = ()> = netcdf_writer::Result<T>;

struct File {
    builder: NcFileBuilder,
    dimensions: HashMap<&'static str, DimensionId>,
}

impl File {
    fn dimension(&mut self, name: &'static str, size: usize) -> Written {
        self.dimensions.insert(name, self.builder.add_dimension(name, size as u64)?);
        Ok(())
    }

    fn add(&mut self, name: &str, axes: &[&str], units: &str, values: impl Iterator<Item = f64>) -> Written {
        let axes = Vec::from_iter(axes.iter().map(|axis| self.dimensions[axis]));
        let variable = self.builder.add_variable::<f64>(name, &axes)?;
        self.builder.add_variable_attribute(variable, "units", NcAttrValue::Chars(units.to_owned()))?;
        self.builder.write_variable(variable, &Vec::from_iter(values))
    }

    fn coordinate(&mut self, name: &'static str, units: &str, values: impl ExactSizeIterator<Item = f64>) -> Written {
        self.dimension(name, values.len())?;
        self.add(name, &[name], units, values)
    }
}

pub fn write(findings: &EvalReport, version: u64, path: &Path) -> Result<()> {
    let bytes = encode(findings, version).map_err(|cause| Error::writing(path, &std::io::Error::other(cause)))?;
    write_atomically(path, &bytes)
}

fn encode(findings: &EvalReport, version: u64) -> Written<Vec<u8>> {
    let EvalReport { design, forecasts, one_step, stability, response, section, .. } = findings;
    let (levels, days) = (design.num_levels(), design.days());
    let mut file = File { builder: NcFileBuilder::new(), dimensions: HashMap::new() };
    file.builder.add_attribute("format_version", NcAttrValue::Ints(vec![version as i32]))?;
    file.builder.add_attribute("split", NcAttrValue::Chars(findings.split.to_string()))?;
    for name in ["level", "input_level"] {
        file.coordinate(name, "hPa", design.grid.pressure.iter().map(|pressure| pressure / 100.0))?;
    }
    file.add("layer_mass", &["level"], "kg m-2", design.grid.mass.iter().copied())?;
    file.coordinate("lead", "days", (0..findings.leads).map(|lead| (lead + 1) as f64 * days))?;
    file.coordinate("time", "days", (0..section[0].len()).map(|step| step as f64 * days))?;
    let runs =
        [("long_run", "long_run_time", &findings.long_run), ("steady_run", "steady_run_time", &findings.steady_run)];
    runs.iter().try_for_each(|(_, time, run)| file.coordinate(time, "days", run.kept.iter().map(|(day, _)| *day)))?;

    for (variable, (name, units)) in VARIABLES.into_iter().enumerate() {
        let own = variable * levels..(variable + 1) * levels;
        file.add(&format!("{name}_mean"), &["level"], units, widened(&design.mean[own.clone()]))?;
        file.add(&format!("{name}_r2"), &["level"], "1", one_step.r2_by_level[own.clone()].iter().copied())?;
        for (kind, forecast) in forecasts {
            for (measure, values) in [("error", &forecast.error), ("bias", &forecast.bias)] {
                file.add(
                    &format!("{name}_{measure}_{kind}"),
                    &["lead"],
                    units,
                    values.iter().map(|pair| pair[variable]),
                )?;
            }
        }
        for (kind, states) in ["observed", "network"].iter().zip(section) {
            let values = states.iter().flat_map(|state| widened(&state[own.clone()]));
            file.add(&format!("{name}_{kind}"), &["time", "level"], units, values)?;
        }
        for (kind, time, run) in runs {
            let values = run.kept.iter().flat_map(|(_, state)| widened(&state[own.clone()]));
            file.add(&format!("{name}_departure_{kind}"), &[time, "level"], units, values)?;
        }
        for (input, (input_name, input_units)) in VARIABLES.into_iter().enumerate() {
            let block = own
                .clone()
                .flat_map(|row| (0..levels).map(move |level| response.matrix[(row, input * levels + level)]));
            let units = format!("({units}/day)/({input_units})");
            file.add(&format!("response_{name}_to_{input_name}"), &["level", "input_level"], &units, block)?;
        }
    }

    file.dimension("step", one_step.rain[0].values.len())?;
    for rain in &one_step.rain {
        file.add(&format!("rain_{}", rain.name), &["step"], "mm/day", rain.values.iter().copied())?;
    }
    file.dimension("eigenvalue", 2 * levels)?;
    for (part, name) in ["eigenvalue_real", "eigenvalue_imaginary"].into_iter().enumerate() {
        file.add(name, &["eigenvalue"], "1/day", stability.eigenvalues.iter().map(|value| value[part]))?;
    }
    file.coordinate("wavelength", "km", stability.modes.chunks(3 * levels).map(|modes| modes[0].wavelength_km))?;
    file.dimension("mode", 3 * levels)?;
    file.add("wave_growth", &["wavelength", "mode"], "1/day", stability.modes.iter().map(|mode| mode.growth_per_day))?;
    file.add("wave_speed", &["wavelength", "mode"], "m/s", stability.modes.iter().map(|mode| mode.speed))?;
    Ok(file.builder.to_vec(NcWriteOptions::offset64())?.1)
}
