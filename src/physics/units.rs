//! Parses units as netCDF files write them, and converts them to the units that Temper computes in.

use super::constants::{GRAMS_PER_KG, HEAT_CAPACITY, LATENT_HEAT, SECONDS_PER_DAY, WATER_DENSITY};

/// What a variable measures. Each quantity has one unit within Temper.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quantity {
    /// Time, in seconds.
    Time,
    /// Pressure, in Pa.
    Pressure,
    /// The mass of a layer, in kg/m².
    Mass,
    /// Temperature, or static energy divided by the heat capacity, in K.
    Heat,
    /// Humidity, in g/kg.
    Water,
    /// A tendency of heat, in K/day.
    Heating,
    /// A tendency of humidity, in g/kg/day.
    Moistening,
    /// An energy flux, in W/m².
    Flux,
    /// Precipitation, in mm/day.
    Rain,
}

/// The map `value * factor + offset` from a file's unit to Temper's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Conversion {
    pub factor: f64,
    pub offset: f64,
}

/// The exponents of the SI base units.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Dimension {
    kg: i32,
    m: i32,
    s: i32,
    kelvin: i32,
}

const DIMENSIONLESS: Dimension = Dimension { kg: 0, m: 0, s: 0, kelvin: 0 };
const MASS: Dimension = Dimension { kg: 1, ..DIMENSIONLESS };
const LENGTH: Dimension = Dimension { m: 1, ..DIMENSIONLESS };
const TIME: Dimension = Dimension { s: 1, ..DIMENSIONLESS };
const TEMPERATURE: Dimension = Dimension { kelvin: 1, ..DIMENSIONLESS };
const ENERGY: Dimension = Dimension { kg: 1, m: 2, s: -2, kelvin: 0 };
const PRESSURE: Dimension = Dimension { kg: 1, m: -1, s: -2, kelvin: 0 };
const MASS_PER_AREA: Dimension = Dimension { kg: 1, m: -2, ..DIMENSIONLESS };
const ENERGY_PER_AREA: Dimension = Dimension { m: 0, ..ENERGY };
const ENERGY_PER_MASS: Dimension = Dimension { kg: 0, ..ENERGY };

impl Dimension {
    const fn per_second(self) -> Self {
        Self { s: self.s - 1, ..self }
    }

    /// Returns the dimension of `self * other^power`.
    fn times(self, other: Self, power: i32) -> Self {
        let add = |exponent: i32, other: i32| other.saturating_mul(power).saturating_add(exponent);
        Self {
            kg: add(self.kg, other.kg),
            m: add(self.m, other.m),
            s: add(self.s, other.s),
            kelvin: add(self.kelvin, other.kelvin),
        }
    }
}

/// A multiple of a product of SI base units.
#[derive(Clone, Copy)]
struct Unit {
    size: f64,
    dimension: Dimension,
}

const CELSIUS_SYMBOLS: [&str; 7] = ["c", "°c", "degc", "deg_c", "degree_c", "degree_celsius", "celsius"];
const ZERO_CELSIUS: f64 = 273.15;

impl Unit {
    /// Looks up a symbol or a singular name in lower case.
    fn from_symbol(symbol: &str) -> Option<Self> {
        let unit = |size, dimension| Some(Self { size, dimension });
        match symbol {
            "1" | "fraction" | "dimensionless" => unit(1.0, DIMENSIONLESS),
            "kg" | "kilogram" => unit(1.0, MASS),
            "g" | "gram" => unit(1e-3, MASS),
            "m" | "meter" | "metre" => unit(1.0, LENGTH),
            "cm" => unit(1e-2, LENGTH),
            "mm" => unit(1e-3, LENGTH),
            "s" | "sec" | "second" => unit(1.0, TIME),
            // xarray may write times in these.
            "millisecond" => unit(1e-3, TIME),
            "microsecond" => unit(1e-6, TIME),
            "nanosecond" => unit(1e-9, TIME),
            "min" | "minute" => unit(60.0, TIME),
            "h" | "hr" | "hour" => unit(3600.0, TIME),
            "d" | "day" => unit(SECONDS_PER_DAY, TIME),
            "k" | "kelvin" | "degk" | "deg_k" | "degree_k" | "degrees_k" => unit(1.0, TEMPERATURE),
            _ if CELSIUS_SYMBOLS.contains(&symbol) => unit(1.0, TEMPERATURE),
            "j" => unit(1.0, ENERGY),
            "kj" => unit(1e3, ENERGY),
            "w" | "watt" => unit(1.0, ENERGY.per_second()),
            "pa" | "pascal" => unit(1.0, PRESSURE),
            // Older ARM files write hP.
            "hpa" | "hp" | "mb" | "mbar" | "millibar" => unit(100.0, PRESSURE),
            "kpa" => unit(1e3, PRESSURE),
            _ => None,
        }
    }

    /// Parses `w/m2`, `w m-2`, `w m**-2` and `w/m^2` alike. A slash divides by everything up to the next slash.
    fn parse(text: &str) -> Option<Self> {
        let text = text.replace(['⁻', '−'], "-").replace('¹', "1").replace('²', "2");
        let text = text.replace("**", "").replace(['^', '(', ')'], "").replace(" per ", "/");
        let mut product = Self { size: 1.0, dimension: DIMENSIONLESS };
        for (index, group) in text.split('/').enumerate() {
            let terms: Vec<&str> = group.split([' ', '.', '*', '·']).filter(|term| !term.is_empty()).collect();
            if terms.is_empty() {
                return None;
            }
            for term in terms {
                let (unit, power) = Self::parse_term(term)?;
                let power = if index > 0 { -power } else { power };
                product.size *= unit.size.powi(power);
                product.dimension = product.dimension.times(unit.dimension, power);
            }
        }
        product.size.is_normal().then_some(product)
    }

    /// Parses a term such as `m-2` or `hours` into its unit and its power.
    fn parse_term(term: &str) -> Option<(Self, i32)> {
        let (symbol, power) = match term.find(|c: char| c == '-' || c.is_ascii_digit()) {
            Some(start @ 1..) => (&term[..start], term[start..].parse::<i8>().ok()?),
            _ => (term, 1),
        };
        // `ms` is not the plural of `m`.
        let singular = symbol.strip_suffix('s').filter(|rest| rest.len() > 1).unwrap_or(symbol);
        let unit = Self::from_symbol(symbol).or_else(|| Self::from_symbol(singular))?;
        Some((unit, power.into()))
    }
}

impl Quantity {
    /// Returns the conversion from `units` to Temper's unit, or `None` if `units` cannot measure this quantity.
    pub fn conversion(self, units: &str) -> Option<Conversion> {
        let units = units.trim_matches([' ', '\0']).to_lowercase();
        let without_epoch = units.split(" since").next()?;
        let unit = Unit::parse(without_epoch)?;
        let factor = unit.size * self.factor_from_si(unit.dimension)?;
        let offset = if CELSIUS_SYMBOLS.contains(&units.as_str()) { ZERO_CELSIUS } else { 0.0 };
        Some(Conversion { factor, offset })
    }

    /// Returns the factor from the SI unit of `dimension` to Temper's unit for this quantity.
    fn factor_from_si(self, dimension: Dimension) -> Option<f64> {
        match self {
            Self::Time if dimension == TIME => Some(1.0),
            Self::Pressure if dimension == PRESSURE => Some(1.0),
            Self::Mass if dimension == MASS_PER_AREA => Some(1.0),
            Self::Heat if dimension == TEMPERATURE => Some(1.0),
            Self::Heat if dimension == ENERGY_PER_MASS => Some(1.0 / HEAT_CAPACITY),
            Self::Water if dimension == DIMENSIONLESS => Some(GRAMS_PER_KG),
            Self::Heating if dimension == TEMPERATURE.per_second() => Some(SECONDS_PER_DAY),
            Self::Heating if dimension == ENERGY_PER_MASS.per_second() => Some(SECONDS_PER_DAY / HEAT_CAPACITY),
            Self::Moistening if dimension == DIMENSIONLESS.per_second() => Some(GRAMS_PER_KG * SECONDS_PER_DAY),
            Self::Flux if dimension == ENERGY_PER_AREA.per_second() => Some(1.0),
            // Budget analyses give a heat flux as the water that it would evaporate.
            Self::Flux if dimension == MASS_PER_AREA.per_second() => Some(LATENT_HEAT),
            Self::Flux if dimension == LENGTH.per_second() => Some(WATER_DENSITY * LATENT_HEAT),
            Self::Rain if dimension == MASS_PER_AREA.per_second() => Some(SECONDS_PER_DAY),
            Self::Rain if dimension == LENGTH.per_second() => Some(WATER_DENSITY * SECONDS_PER_DAY),
            _ => None,
        }
    }

    /// Returns some units that can measure this quantity, for error messages.
    pub fn example_units(self) -> &'static str {
        match self {
            Self::Time => "seconds, hours or days",
            Self::Pressure => "Pa or hPa",
            Self::Mass => "kg/m2",
            Self::Heat => "K or J/kg",
            Self::Water => "g/kg or kg/kg",
            Self::Heating => "K/day, K s-1 or W/kg",
            Self::Moistening => "g/kg/day or kg kg-1 s-1",
            Self::Flux => "W/m2, or mm/day of evaporation",
            Self::Rain => "mm/day, m/s or kg m-2 s-1",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Conversion;
    use super::Quantity::*;

    #[test]
    fn units_are_parsed_in_their_usual_spellings() {
        for (quantity, units, expected) in [
            (Time, "days since 1970-1-1 0", 86400.0),
            (Time, "nanoseconds since 2006-01-17", 1e-9),
            (Pressure, "hP", 100.0),
            (Flux, "W m⁻²", 1.0),
            (Heating, "K·d⁻¹", 1.0),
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
            (Flux, "mm/day", 2.51e6 / 86400.0),
            (Moistening, "g/(kg*s)", 86400.0),
            (Rain, "mm/hr", 24.0),
            (Rain, "kg/m2/s", 86400.0),
        ] {
            let Conversion { factor, offset } = quantity.conversion(units).expect(units);
            assert!((factor / expected - 1.0).abs() < 1e-12, "{units}: {factor}");
            assert_eq!(offset, 0.0, "{units}");
        }
        assert_eq!(Heat.conversion("degC"), Some(Conversion { factor: 1.0, offset: 273.15 }));
    }

    #[test]
    fn unknown_and_unsuitable_units_are_rejected() {
        for units in ["", "%", "K", "kg/", "furlongs", "kg999", "ms"] {
            assert_eq!(Water.conversion(units), None, "{units}");
            assert_eq!(Time.conversion(units), None, "{units}");
        }
    }
}
