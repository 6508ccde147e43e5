//! Which variables of a netCDF file hold what, in which units and with which sign.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use toml::Value;

/// Keys that are left out are taken from ARM's names if the file has those, and else from the key's own name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mapping {
    pub time: Option<Sum>,
    pub pressure: Option<Sum>,
    pub surface_pressure: Option<Sum>,
    pub layer_mass: Option<Sum>,
    pub s: Option<Sum>,
    pub temperature: Option<Sum>,
    pub q: Option<Sum>,
    pub s_advection: Option<Sum>,
    pub q_advection: Option<Sum>,
    pub sensible: Option<Sum>,
    pub latent: Option<Sum>,
    pub insolation: Option<Sum>,
    pub rain: Option<Sum>,
}

/// Variables that are added up. It is written as a name, a table or a list of those; an empty list is no variable.
#[derive(Debug, Clone, Serialize)]
pub struct Sum(pub Vec<Term>);

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Term {
    pub name: String,
    /// In place of the variable's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub units: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sign: Option<i8>,
}

impl Sum {
    pub fn of(names: &[&str]) -> Self {
        Self(names.iter().map(|&name| Term { name: name.to_owned(), units: None, sign: None }).collect())
    }
}

impl<'de> Deserialize<'de> for Sum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let term = |value| match value {
            Value::String(name) => Ok(Term { name, units: None, sign: None }),
            Value::Table(table) => match table.try_into::<Term>() {
                Ok(Term { sign: Some(sign), .. }) if ![-1, 1].contains(&sign) => {
                    Err(D::Error::custom("a sign is 1 or -1"))
                }
                term => term.map_err(|cause| D::Error::custom(cause.message())),
            },
            _ => Err(D::Error::custom("expected a name, a table with `name`, or a list of those")),
        };
        match Value::deserialize(deserializer)? {
            Value::Array(terms) => terms.into_iter().map(term).collect::<Result<_, _>>().map(Self),
            value => Ok(Self(vec![term(value)?])),
        }
    }
}

/// The names in ARM's variational analyses: those of today, and those of the 1990s' campaigns.
pub fn arm_names(key: &str) -> [&'static [&'static str]; 2] {
    match key {
        "time" => [&["time_offset"]; 2],
        "pressure" => [&["lev"]; 2],
        "surface_pressure" => [&["p_srf_aver"], &["Area_Mean_Ps"]],
        "s" => [&["s"]; 2],
        "q" => [&["q"], &["H2O_Mixing_Ratio"]],
        "s_advection" => [&["s_adv_h", "s_adv_v"], &["Horizontal_s_Advec", "Vertical_s_Advec"]],
        "q_advection" => [&["q_adv_h", "q_adv_v"], &["Horizontal_q_Advec", "Vertical_q_Advec"]],
        "sensible" => [&["SH"]; 2],
        "latent" => [&["LH"]; 2],
        "insolation" => [&["sw_dn_toa"], &["TOA_Ins"]],
        "rain" => [&["prec_srf"], &["Prec"]],
        _ => [&[]; 2],
    }
}
