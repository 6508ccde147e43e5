//! Units as netCDF files write them, and the factors that bring them to Temper's own.

use crate::physics::{DAY, HEAT_CAPACITY, WATER_DENSITY};

/// What a variable measures. Each has one unit within Temper.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quantity {
    /// Seconds.
    Time,
    /// Pa.
    Pressure,
    /// kg/m².
    Mass,
    /// K. Static energy is divided by the heat capacity.
    Heat,
    /// g/kg.
    Water,
    /// K/day.
    Heating,
    /// g/kg/day.
    Moistening,
    /// W/m².
    Flux,
    /// mm/day.
    Rain,
}

/// The powers of kg, m, s and K.
type Dimension = [i32; 4];

const ENERGY: Dimension = [1, 2, -2, 0];
const SYMBOLS: [(&[&str], f64, Dimension); 18] = [
    (&["1", "fraction", "dimensionless"], 1.0, [0; 4]),
    (&["kg", "kilogram"], 1.0, [1, 0, 0, 0]),
    (&["g", "gram"], 1e-3, [1, 0, 0, 0]),
    (&["m", "meter", "metre"], 1.0, [0, 1, 0, 0]),
    (&["cm"], 1e-2, [0, 1, 0, 0]),
    (&["mm"], 1e-3, [0, 1, 0, 0]),
    (&["s", "sec", "second"], 1.0, [0, 0, 1, 0]),
    (&["min", "minute"], 60.0, [0, 0, 1, 0]),
    (&["h", "hr", "hour"], 3600.0, [0, 0, 1, 0]),
    (&["d", "day"], DAY, [0, 0, 1, 0]),
    (&["k", "kelvin", "degk", "deg_k", "degree_k", "degrees_k"], 1.0, [0, 0, 0, 1]),
    (&CELSIUS, 1.0, [0, 0, 0, 1]),
    (&["j"], 1.0, ENERGY),
    (&["kj"], 1e3, ENERGY),
    (&["w", "watt"], 1.0, [1, 2, -3, 0]),
    (&["pa", "pascal"], 1.0, [1, -1, -2, 0]),
    // Older ARM files write hP.
    (&["hpa", "hp", "mb", "mbar", "millibar"], 100.0, [1, -1, -2, 0]),
    (&["kpa"], 1e3, [1, -1, -2, 0]),
];
const CELSIUS: [&str; 7] = ["c", "°c", "degc", "deg_c", "degree_c", "degree_celsius", "celsius"];

impl Quantity {
    /// The factor and then the offset that convert a value in `units`, if those can measure this quantity.
    pub fn conversion(self, units: &str) -> Option<(f64, f64)> {
        let units = units.trim_matches([' ', '\0']).to_lowercase();
        let (size, dimension) = parse(units.split(" since").next()?)?;
        let factor = match (self, dimension) {
            (Self::Time, [0, 0, 1, 0])
            | (Self::Pressure, [1, -1, -2, 0])
            | (Self::Mass, [1, -2, 0, 0])
            | (Self::Heat, [0, 0, 0, 1])
            | (Self::Flux, [1, 0, -3, 0]) => 1.0,
            (Self::Heat, [0, 2, -2, 0]) => 1.0 / HEAT_CAPACITY,
            (Self::Water, [0, 0, 0, 0]) => 1e3,
            (Self::Heating, [0, 0, -1, 1]) | (Self::Rain, [1, -2, -1, 0]) => DAY,
            (Self::Heating, [0, 2, -3, 0]) => DAY / HEAT_CAPACITY,
            (Self::Moistening, [0, 0, -1, 0]) => 1e3 * DAY,
            (Self::Rain, [0, 1, -1, 0]) => WATER_DENSITY * DAY,
            _ => return None,
        };
        Some((size * factor, if CELSIUS.contains(&&units[..]) { 273.15 } else { 0.0 }))
    }

    pub fn examples(self) -> &'static str {
        match self {
            Self::Time => "seconds, hours or days",
            Self::Pressure => "Pa or hPa",
            Self::Mass => "kg/m2",
            Self::Heat => "K or J/kg",
            Self::Water => "g/kg or kg/kg",
            Self::Heating => "K/day, K s-1 or W/kg",
            Self::Moistening => "g/kg/day or kg kg-1 s-1",
            Self::Flux => "W/m2",
            Self::Rain => "mm/day, m/s or kg m-2 s-1",
        }
    }
}

/// Reads `W/m2`, `W m-2`, `W m**-2` and `W/m^2` alike. A slash divides by all up to the next one.
fn parse(units: &str) -> Option<(f64, Dimension)> {
    let units = units.replace("**", "").replace(['^', '(', ')'], "").replace('²', "2").replace(" per ", "/");
    let (mut size, mut dimension) = (1.0, [0; 4]);
    for (index, part) in units.split('/').enumerate() {
        let terms = Vec::from_iter(part.split([' ', '.', '*']).filter(|term| !term.is_empty()));
        terms.first()?;
        for term in terms {
            let cut = term.find(|c: char| c == '-' || c.is_ascii_digit()).filter(|&cut| cut > 0);
            let (symbol, power) = term.split_at(cut.unwrap_or(term.len()));
            let power = if power.is_empty() { 1 } else { i32::from(power.parse::<i8>().ok()?) };
            let power = if index > 0 { -power } else { power };
            let singular = symbol.strip_suffix('s').filter(|rest| rest.len() > 1).unwrap_or(symbol);
            let (_, factor, own) =
                SYMBOLS.iter().find(|(names, ..)| names.contains(&symbol) || names.contains(&singular))?;
            size *= factor.powi(power);
            dimension
                .iter_mut()
                .zip(own)
                .for_each(|(total, own)| *total = own.saturating_mul(power).saturating_add(*total));
        }
    }
    size.is_normal().then_some((size, dimension))
}

#[cfg(test)]
mod tests {
    use super::Quantity::*;

    #[test]
    fn units_are_read_in_their_usual_spellings() {
        for (quantity, units, factor) in [
            (Time, "days since 1970-1-1 0", 86400.0),
            (Pressure, "hP", 100.0),
            (Heat, "m2 s-2", 1.0 / 1004.0),
            (Heat, "kJ/kg", 1000.0 / 1004.0),
            (Water, "1", 1000.0),
            (Water, "g kg^-1", 1.0),
            (Heating, "K/hour", 24.0),
            (Heating, "degC/day", 1.0),
            (Heating, "W/kg", 86400.0 / 1004.0),
            (Moistening, "g/kg/hour", 24.0),
            (Moistening, "kg kg**-1 s**-1", 8.64e7),
            (Moistening, "g/(kg day)", 1.0),
            (Flux, "W m-2", 1.0),
            (Rain, "mm/hr", 24.0),
            (Rain, "kg/m2/s", 86400.0),
        ] {
            let (found, offset) = quantity.conversion(units).expect(units);
            assert!((found / factor - 1.0).abs() < 1e-12 && offset == 0.0, "{units}: {found}");
        }
        assert_eq!(Heat.conversion("degC"), Some((1.0, 273.15)));
        for units in ["", "%", "K", "kg/", "furlongs", "kg999", "ms"] {
            assert_eq!(Water.conversion(units).or(Time.conversion(units)), None, "{units}");
        }
    }
}
