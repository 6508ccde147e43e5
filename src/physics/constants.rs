//! Physical constants, with the values of Brenowitz and Bretherton's code.

pub const SECONDS_PER_DAY: f64 = 86_400.0;
pub const GRAMS_PER_KG: f64 = 1e3;
/// The acceleration of gravity, in m/s².
pub const GRAVITY: f64 = 9.81;
/// The specific heat of dry air at constant pressure, in J/kg/K.
pub const HEAT_CAPACITY: f64 = 1004.0;
/// The gas constant of dry air, in J/kg/K.
pub const GAS_CONSTANT: f64 = 287.0;
/// The latent heat of vaporisation, in J/kg.
pub const LATENT_HEAT: f64 = 2.51e6;
/// The density of liquid water, in kg/m³.
pub const WATER_DENSITY: f64 = 1000.0;
