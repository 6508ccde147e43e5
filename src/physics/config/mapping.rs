//! `data.variables`: which variables of a netCDF file hold what, in which units and with which sign.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use toml::Value;

/// A key that is left out is looked up under ARM's name if the file follows ARM, and otherwise under the key itself.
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
    /// Multiplies the values: 1 or -1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sign: Option<i8>,
}

impl Term {
    /// Returns a term that takes the variable as the file describes it.
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), units: None, sign: None }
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
