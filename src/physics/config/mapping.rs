//! `data.variables`: which variables of a netCDF file hold what, in which units and with which sign.

use std::path::Path;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use toml::Value;

use crate::config::ConfigFile;
use crate::physics::units::Quantity;
use crate::util::error;

/// A key that is left out is looked up under the names that Temper knows, under the key itself, and by `standard_name`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VariableMapping {
    pub time: Option<VariableSum>,
    pub pressure: Option<VariableSum>,
    pub surface_pressure: Option<VariableSum>,
    pub layer_mass: Option<VariableSum>,
    pub s: Option<VariableSum>,
    pub temperature: Option<VariableSum>,
    pub q: Option<VariableSum>,
    pub s_advection: Option<VariableSum>,
    pub q_advection: Option<VariableSum>,
    pub sensible: Option<VariableSum>,
    pub latent: Option<VariableSum>,
    pub insolation: Option<VariableSum>,
    pub rain: Option<VariableSum>,
}

impl VariableMapping {
    /// Reads a mapping from a TOML file of its own.
    pub fn load(path: &Path) -> error::Result<Self> {
        let (mut file, text) = ConfigFile::open(path, "docs/reference/physics-data.md")?;
        let mut table = file.parse_toml(&text)?;
        file.deserialize(&mut table)
    }

    /// Returns the variables that `key` is mapped to, or `None` if it is left out.
    pub fn get(&self, key: MappingKey) -> Option<&[Term]> {
        let sum = match key {
            MappingKey::Time => &self.time,
            MappingKey::Pressure => &self.pressure,
            MappingKey::SurfacePressure => &self.surface_pressure,
            MappingKey::LayerMass => &self.layer_mass,
            MappingKey::S => &self.s,
            MappingKey::Temperature => &self.temperature,
            MappingKey::Q => &self.q,
            MappingKey::SAdvection => &self.s_advection,
            MappingKey::QAdvection => &self.q_advection,
            MappingKey::Sensible => &self.sensible,
            MappingKey::Latent => &self.latent,
            MappingKey::Insolation => &self.insolation,
            MappingKey::Rain => &self.rain,
        };
        sum.as_ref().map(|sum| &sum.terms[..])
    }
}

/// One of the keys of a [`VariableMapping`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MappingKey {
    Time,
    Pressure,
    SurfacePressure,
    LayerMass,
    S,
    Temperature,
    Q,
    SAdvection,
    QAdvection,
    Sensible,
    Latent,
    Insolation,
    Rain,
}

impl MappingKey {
    pub const ALL: [Self; 13] = [
        Self::Time,
        Self::Pressure,
        Self::SurfacePressure,
        Self::LayerMass,
        Self::S,
        Self::Temperature,
        Self::Q,
        Self::SAdvection,
        Self::QAdvection,
        Self::Sensible,
        Self::Latent,
        Self::Insolation,
        Self::Rain,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Time => "time",
            Self::Pressure => "pressure",
            Self::SurfacePressure => "surface_pressure",
            Self::LayerMass => "layer_mass",
            Self::S => "s",
            Self::Temperature => "temperature",
            Self::Q => "q",
            Self::SAdvection => "s_advection",
            Self::QAdvection => "q_advection",
            Self::Sensible => "sensible",
            Self::Latent => "latent",
            Self::Insolation => "insolation",
            Self::Rain => "rain",
        }
    }

    pub fn quantity(self) -> Quantity {
        match self {
            Self::Time => Quantity::Time,
            Self::Pressure | Self::SurfacePressure => Quantity::Pressure,
            Self::LayerMass => Quantity::Mass,
            Self::S | Self::Temperature => Quantity::Heat,
            Self::Q => Quantity::Water,
            Self::SAdvection => Quantity::Heating,
            Self::QAdvection => Quantity::Moistening,
            Self::Sensible | Self::Latent | Self::Insolation => Quantity::Flux,
            Self::Rain => Quantity::Rain,
        }
    }
}

/// Variables that are added up. It is written as a name, a table or a list of those; an empty list is no variable.
#[derive(Debug, Clone, Serialize)]
#[serde(transparent)]
pub struct VariableSum {
    pub terms: Vec<Term>,
}

/// One variable in a [`VariableSum`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Term {
    pub name: String,
    /// Overrides the variable's `units` attribute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub units: Option<String>,
    /// Multiplies the values: 1 or -1. It overrides the direction that the variable's attributes state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sign: Option<i8>,
    /// Multiplies the values before their units are converted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
}

impl Term {
    /// Returns a term that takes the variable as the file describes it.
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), units: None, sign: None, scale: None }
    }

    fn from_toml(value: Value) -> Result<Self, String> {
        let term: Self = match value {
            Value::String(name) => Self::named(&name),
            Value::Table(table) => table.try_into().map_err(|cause| cause.message().to_owned())?,
            _ => return Err("expected a name, a table with `name`, or a list of those".to_owned()),
        };
        if !matches!(term.sign, None | Some(-1 | 1)) {
            return Err("a sign is 1 or -1".to_owned());
        }
        if term.scale.is_some_and(|scale| !scale.is_normal()) {
            return Err("a scale is a number other than 0".to_owned());
        }
        Ok(term)
    }
}

impl<'de> Deserialize<'de> for VariableSum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let values = match Value::deserialize(deserializer)? {
            Value::Array(values) => values,
            value => vec![value],
        };
        let terms = values.into_iter().map(Term::from_toml).collect::<Result<_, _>>().map_err(D::Error::custom)?;
        Ok(Self { terms })
    }
}
