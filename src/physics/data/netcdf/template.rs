//! A mapping for the user to fill in, for a file whose variables Temper does not know.

use std::fmt::Write;
use std::path::Path;

use netcdf_reader::NcVariable;

use super::cf::text_attribute;
use super::file::NetcdfFile;
use crate::physics::config::{MappingKey, VariableMapping};
use crate::util::error::{Error, Result};

const HEADER: &str = "\
# A mapping from Temper's names to the variables of a netCDF file, which are listed at the end.
# Fill in the keys that have \"?\", and remove their `#`. docs/reference/physics-data.md has the details.
#
#   q = \"NAME\"                             one variable
#   s_advection = [\"NAME\", \"NAME\"]         a sum
#   latent = { name = \"NAME\", sign = -1 }  with another `sign`, `scale` or `units`
#   insolation = []                        a flux that the file does not have
";

pub struct MappingTemplate {
    /// The content of the TOML file.
    pub text: String,
    /// Why the file cannot be read without a mapping.
    pub cause: Error,
}

impl MappingTemplate {
    /// Returns a template for the netCDF file at `path`, or `None` if all that a record needs is found without one.
    pub fn new(path: &Path) -> Result<Option<Self>> {
        let no_mapping = VariableMapping::default();
        let file = NetcdfFile::open(path, &no_mapping, &())?;
        let is_found = |key| !file.terms(key).is_empty();
        let is_lacking = |&key: &MappingKey| match key {
            MappingKey::SurfacePressure | MappingKey::LayerMass | MappingKey::Temperature | MappingKey::Rain => false,
            MappingKey::Pressure => !is_found(key) && !is_found(MappingKey::LayerMass),
            MappingKey::S => !is_found(key) && !is_found(MappingKey::Temperature),
            _ => !is_found(key),
        };
        let Some(lacking) = MappingKey::ALL.into_iter().find(is_lacking) else { return Ok(None) };

        let mut text = HEADER.to_owned();
        for key in MappingKey::ALL {
            // A mapping may name only one of the two.
            if key != MappingKey::Temperature || !is_found(MappingKey::S) {
                text += &key_lines(&file, key);
            }
        }
        text += "\n# The variables of the file:\n#\n";
        for header in file.headers() {
            text += &comment(&format!("  {}", describe_variable(header)));
        }
        Ok(Some(Self { text, cause: file.missing_key_error(lacking) }))
    }
}

/// Returns the key with its meaning: filled in if its variables were found, and otherwise commented out.
fn key_lines(file: &NetcdfFile, key: MappingKey) -> String {
    let mut lines = format!("\n{}", comment(meaning(key)));
    let names: Vec<toml::Value> = file.terms(key).into_iter().map(|term| term.name.into()).collect();
    let key_name = key.name();
    match &names[..] {
        [] => {
            let candidates = file.candidates(key);
            if !candidates.is_empty() {
                lines += &comment(&format!("These have suitable units: {}", candidates.join(", ")));
            }
            lines + &comment(&format!("{key_name} = \"?\""))
        }
        [only] => format!("{lines}{key_name} = {only}\n"),
        _ => format!("{lines}{key_name} = {}\n", toml::Value::Array(names)),
    }
}

fn meaning(key: MappingKey) -> &'static str {
    match key {
        MappingKey::Time => "The times.",
        MappingKey::Pressure => "The pressure of the levels.",
        MappingKey::SurfacePressure => "Optional: the surface pressure, by which levels underground are dropped.",
        MappingKey::LayerMass => "Optional: the mass of each layer.",
        MappingKey::S => "The static energy. If the file has none, give `temperature` in its place.",
        MappingKey::Temperature => "The air temperature, not the potential one. Leave it out if you give `s`.",
        MappingKey::Q => "The specific humidity, or the mixing ratio of water.",
        MappingKey::SAdvection => {
            "The warming by the large-scale flow, with its adiabatic term. v·∇s needs `sign = -1`."
        }
        MappingKey::QAdvection => "The moistening by the large-scale flow. v·∇q needs `sign = -1`.",
        MappingKey::Sensible => "The sensible heat flux at the surface, positive upward.",
        MappingKey::Latent => "The latent heat flux at the surface, or the evaporation, positive upward.",
        MappingKey::Insolation => "The sunlight that reaches the top of the atmosphere.",
        MappingKey::Rain => "Optional: the observed rain, which sharpens the check of the budgets.",
    }
}

/// Returns text such as `q(time, lev) [g/kg]: water vapour mixing ratio`.
fn describe_variable(header: &NcVariable) -> String {
    let dims: Vec<&str> = header.dimensions().iter().map(|dim| dim.name.as_str()).collect();
    let units = text_attribute(header, "units").unwrap_or("no units".to_owned());
    let mut line = format!("{}({}) [{units}]", header.name(), dims.join(", "));
    let mut separator = ':';
    for attribute in ["long_name", "description", "standard_name"] {
        if let Some(text) = text_attribute(header, attribute) {
            let _ = write!(line, "{separator} {text}");
            separator = ';';
        }
    }
    line
}

/// Returns `text` as a comment of one line, so that nothing in a file's attributes can become a key.
fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}
