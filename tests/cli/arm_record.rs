//! Made-up netCDF records, for the tests of column physics.

use netcdf_writer::{NcAttrValue, NcFileBuilder, NcWriteOptions};

use super::*;

pub const NUM_LEVELS: u32 = 3;
pub const MISSING: f64 = -9999.0;

pub struct Variable {
    pub name: &'static str,
    pub dims: Vec<&'static str>,
    pub units: &'static str,
    pub values: Vec<f64>,
    /// Further attributes, by name.
    pub attributes: Vec<(&'static str, &'static str)>,
    /// Whether it is stored as short integers, in hundredths.
    pub is_packed: bool,
}

impl Variable {
    pub fn multiply(&mut self, factor: f64) {
        for value in &mut self.values {
            *value *= factor;
        }
    }
}

/// A record under ARM's names, on the levels 300, 600 and 900 hPa.
pub struct ArmRecord {
    num_times: u32,
    variables: Vec<Variable>,
    pub title: &'static str,
}

impl ArmRecord {
    /// Returns a record whose values are easy to recognise, and whose budgets do not close.
    pub fn new(num_times: u32) -> Self {
        let mut record = Self { num_times, variables: Vec::new(), title: "made up" };
        record.set("time_offset", &["time"], "seconds", |index| 10_800.0 * index);
        record.set("lev", &["lev"], "mb", |index| 300.0 + 300.0 * index);
        record.set("s", &["time", "lev"], "K", |index| 330.0 - 15.0 * (index % 3.0) + index.sin());
        record.set("T", &["time", "lev"], "degC", |_| -23.15);
        record.set("q", &["time", "lev"], "g/kg", |index| 2.0 + 5.0 * (index % 3.0) + index.cos());
        for name in ["s_adv_h", "s_adv_v"] {
            record.set(name, &["time", "lev"], "K/hour", |_| 0.09);
        }
        for name in ["q_adv_h", "q_adv_v"] {
            record.set(name, &["time", "lev"], "g/kg/hour", |_| 0.01);
        }
        for name in ["SH", "LH", "sw_dn_toa"] {
            record.set(name, &["time"], "W/m2", |index| 9.0 * index);
        }
        record
    }

    /// Returns a record in which the flow brings the water for the rain, and takes its heat away. `phase` makes it differ
    /// from other such records.
    pub fn balanced(num_times: u32, phase: f64) -> Self {
        const COLUMN_MASS: f64 = 90_000.0 / 9.81;
        const WATTS_PER_RAIN: f64 = 2.51e6 / 86_400.0;
        const RADIATION: f64 = -100.0;
        let rain = move |time: f64| 12.0 + 11.0 * (time / 7.0 + phase).sin();
        let latent = |time: f64| 130.0 + 30.0 * (time / 3.0).cos();
        let time_of = |index: f64| (index / 3.0).floor();

        let mut record = Self::new(num_times);
        let ripple = move |index: f64| 0.1 * (index + phase).sin();
        record.set("s", &["time", "lev"], "K", |index| 330.0 - 15.0 * (index % 3.0) + ripple(index));
        record.set("q", &["time", "lev"], "g/kg", |index| 2.0 + 5.0 * (index % 3.0) + ripple(2.0 * index));
        record.set("prec_srf", &["time"], "mm/day", rain);
        record.set("LH", &["time"], "W/m2", latent);
        record.set("SH", &["time"], "W/m2", |time| 0.1 * latent(time));
        record.set("sw_dn_toa", &["time"], "W/m2", |time| 400.0 + 400.0 * (0.785 * time).sin());
        for name in ["s_adv_h", "s_adv_v"] {
            record.set(name, &["time", "lev"], "W/kg", |index| {
                let time = time_of(index);
                -(WATTS_PER_RAIN * rain(time) + 0.1 * latent(time) + RADIATION) / COLUMN_MASS / 2.0
            });
        }
        for name in ["q_adv_h", "q_adv_v"] {
            record.set(name, &["time", "lev"], "kg/kg/day", |index| {
                (rain(time_of(index)) - latent(time_of(index)) / WATTS_PER_RAIN) / COLUMN_MASS / 2.0
            });
        }
        record
    }

    /// Adds or replaces a variable, whose values are a function of their flat index.
    pub fn set(
        &mut self,
        name: &'static str,
        dims: &[&'static str],
        units: &'static str,
        value_at: impl Fn(f64) -> f64,
    ) {
        let count = dims.iter().map(|&dim| if dim == "time" { self.num_times } else { NUM_LEVELS }).product();
        let values = (0..count).map(|index| value_at(f64::from(index))).collect();
        self.variables.retain(|variable| variable.name != name);
        self.variables.push(Variable {
            name,
            dims: dims.to_vec(),
            units,
            values,
            attributes: Vec::new(),
            is_packed: false,
        });
    }

    pub fn edit(mut self, name: &str, change: impl FnOnce(&mut Variable)) -> Self {
        change(self.variables.iter_mut().find(|variable| variable.name == name).unwrap());
        self
    }

    /// Writes `record.cdf`.
    pub fn write(self, dir: &TestDir) {
        self.write_as(dir, "record.cdf");
    }

    pub fn write_as(self, dir: &TestDir, file_name: &str) {
        let mut file = NcFileBuilder::new();
        file.add_attribute("title", NcAttrValue::Chars(self.title.into())).unwrap();
        let mut dim_ids = std::collections::HashMap::new();
        for (name, size) in [("time", self.num_times), ("lev", NUM_LEVELS), ("ilev", NUM_LEVELS + 1)] {
            dim_ids.insert(name, file.add_dimension(name, size.into()).unwrap());
        }
        for Variable { name, dims, units, values, attributes, is_packed } in self.variables {
            let dims: Vec<_> = dims.iter().map(|dim| dim_ids[dim]).collect();
            let id =
                if is_packed { file.add_variable::<i16>(name, &dims) } else { file.add_variable::<f64>(name, &dims) };
            let id = id.unwrap();
            for (attribute, text) in [("units", units)].into_iter().chain(attributes) {
                file.add_variable_attribute(id, attribute, NcAttrValue::Chars(text.into())).unwrap();
            }
            if is_packed {
                file.add_variable_attribute(id, "scale_factor", NcAttrValue::Doubles(vec![0.01])).unwrap();
                let hundredths: Vec<i16> = values.iter().map(|value| (100.0 * value).round() as i16).collect();
                file.write_variable(id, &hundredths).unwrap();
            } else {
                file.add_variable_attribute(id, "missing_value", NcAttrValue::Doubles(vec![MISSING])).unwrap();
                file.write_variable(id, &values).unwrap();
            }
        }
        let (_format, bytes) = file.to_vec(NcWriteOptions::classic()).unwrap();
        dir.write(file_name, bytes);
    }
}
