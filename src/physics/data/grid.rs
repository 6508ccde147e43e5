//! The vertical grid of a column, lowest level first.

use serde::{Deserialize, Serialize};

use crate::physics::constants::{GAS_CONSTANT, GRAMS_PER_KG, GRAVITY, HEAT_CAPACITY, LATENT_HEAT, SECONDS_PER_DAY};
use crate::physics::statistics::to_f64;
use crate::physics::variables::Variable;
use crate::util::error::{Error, Result};

/// Two levels count as the same if their pressures differ by less than this share, or by less than
/// [`MIN_PRESSURE_TOLERANCE`]. Levels that follow the terrain move that much with the surface pressure.
const RELATIVE_PRESSURE_TOLERANCE: f64 = 0.02;
/// In Pa.
const MIN_PRESSURE_TOLERANCE: f64 = 100.0;
/// The fixed-point iterations that find a level's height, on which its temperature may depend.
const HEIGHT_ITERATIONS: usize = 8;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// The mass of each layer, in kg/m². A level under the ground has none.
    pub mass: Vec<f64>,
    /// The pressure of each level, in Pa.
    pub pressure: Vec<f64>,
}

/// One level of a column in hydrostatic balance.
#[derive(Debug, Clone, Copy)]
pub struct HydrostaticLevel {
    /// The height over the lowest level, in m.
    pub height: f64,
    /// The temperature, in K.
    pub temperature: f64,
}

impl Grid {
    /// Builds a grid of two levels or more. Layers meet halfway between the levels, and the lowest ends at the surface.
    pub fn from_pressure(pressure: Vec<f64>, surface_pressure: Option<f64>) -> Self {
        let half_level_beyond = |outer: f64, inner: f64| outer + (outer - inner) / 2.0;
        let last = pressure.len() - 1;
        let surface = surface_pressure.unwrap_or(half_level_beyond(pressure[0], pressure[1]));
        let top = half_level_beyond(pressure[last], pressure[last - 1]).max(0.0);

        let mut interfaces = vec![surface];
        interfaces.extend(pressure.array_windows().map(|&[lower, upper]| lower.midpoint(upper).min(surface)));
        interfaces.push(top.min(surface));
        let mass = interfaces.array_windows().map(|[lower, upper]| (lower - upper) / GRAVITY).collect();
        Self { mass, pressure }
    }

    /// Builds a grid whose pressures are guessed from a surface at 1000 hPa, or at the column's weight if that is more.
    pub fn from_mass(mass: Vec<f64>) -> Self {
        let mut interface = (mass.iter().sum::<f64>() * GRAVITY * 1.001).max(1e5);
        let mut pressure = Vec::new();
        for layer_mass in &mass {
            let thickness = layer_mass * GRAVITY;
            interface -= thickness;
            pressure.push(interface + thickness / 2.0);
        }
        Self { mass, pressure }
    }

    /// Returns an error at `location` unless `mass` can be the layer masses of a column.
    pub fn check_mass(mass: &[f64], location: &str) -> Result<()> {
        let total: f64 = mass.iter().sum();
        let problem = match mass.iter().position(|&mass| mass < 0.0) {
            Some(level) => format!("level {level} has a negative mass"),
            None if total > 0.0 && total < 1e6 => return Ok(()),
            None => format!("the layers weigh {total} kg/m2 together"),
        };
        Err(Error::input(location, problem, "give each layer's thickness in Pa, divided by gravity"))
    }

    /// Returns an error at `location` unless `pressure` is in Pa and falls from each level to the next.
    pub fn check_pressure(pressure: &[f64], location: &str) -> Result<()> {
        let invalid_pair =
            pressure.array_windows().find(|&&[lower, upper]| upper >= lower || upper <= 0.0 || lower > 2e5);
        let problem = match invalid_pair {
            Some([lower, upper]) => format!("{lower} Pa is followed by {upper} Pa, going up"),
            None if pressure[0] < 2000.0 => format!("the lowest level is at {} Pa, which looks like hPa", pressure[0]),
            None => return Ok(()),
        };
        Err(Error::input(location, problem, "check its units, and sort the levels by pressure"))
    }

    pub fn num_levels(&self) -> usize {
        self.mass.len()
    }

    pub fn pressure_hpa(&self) -> Vec<f64> {
        self.pressure.iter().map(|pressure| pressure / 100.0).collect()
    }

    /// Returns whether states on this grid can stand for states on `other`. The masses may differ, as the surface
    /// pressure does.
    pub fn has_same_levels(&self, other: &Self) -> bool {
        self.num_levels() == other.num_levels()
            && self.pressure.iter().zip(&other.pressure).all(|(&a, &b)| is_same_pressure(a, b))
    }

    /// Returns whether `pressure` lies between the lowest and the highest level, or counts as one of those two.
    pub fn spans(&self, pressure: f64) -> bool {
        let nearest = pressure.min(self.pressure[0]).max(self.pressure[self.num_levels() - 1]);
        is_same_pressure(nearest, pressure)
    }

    /// Describes the levels, as in "35 levels from 965 to 115 hPa".
    pub fn describe(&self) -> String {
        let hpa = self.pressure_hpa();
        format!("{} levels from {:.0} to {:.0} hPa", hpa.len(), hpa[0], hpa[hpa.len() - 1])
    }

    /// Returns the mass-weighted sum of a profile.
    pub fn integral(&self, profile: impl IntoIterator<Item = f64>) -> f64 {
        self.mass.iter().zip(profile).map(|(mass, value)| mass * value).sum()
    }

    /// Returns the mass-weighted mean of a profile.
    pub fn mean(&self, profile: impl IntoIterator<Item = f64>) -> f64 {
        self.integral(profile) / self.mass.iter().sum::<f64>()
    }

    /// Returns the rain in mm/day that closes the water budget: evaporation less the moistening of the column.
    pub fn budget_rain(&self, tendency: &[f32], latent_heat_flux: f32) -> f64 {
        let evaporation = SECONDS_PER_DAY * f64::from(latent_heat_flux) / LATENT_HEAT;
        let moistening = self.integral(to_f64(&tendency[Variable::Q.range(self.num_levels())])) / GRAMS_PER_KG;
        evaporation - moistening
    }

    /// Integrates the hypsometric equation upwards, given the temperature as `temperature_at(level, height)`.
    pub fn hydrostatic_levels(&self, temperature_at: impl Fn(usize, f64) -> f64) -> Vec<HydrostaticLevel> {
        let mut levels = vec![HydrostaticLevel { height: 0.0, temperature: temperature_at(0, 0.0) }];
        for level in 1..self.pressure.len() {
            let below = levels[level - 1];
            let depth_per_kelvin = GAS_CONSTANT / GRAVITY * (self.pressure[level - 1] / self.pressure[level]).ln();
            let mut height = below.height;
            for _ in 0..HEIGHT_ITERATIONS {
                height = below.height + depth_per_kelvin * below.temperature.midpoint(temperature_at(level, height));
            }
            levels.push(HydrostaticLevel { height, temperature: temperature_at(level, height) });
        }
        levels
    }
}

fn is_same_pressure(a: f64, b: f64) -> bool {
    (a - b).abs() < (RELATIVE_PRESSURE_TOLERANCE * a.max(b)).max(MIN_PRESSURE_TOLERANCE)
}

/// Returns `g z / cp`: the static energy `s` at `height` less the temperature there.
pub fn geopotential_in_kelvin(height: f64) -> f64 {
    GRAVITY / HEAT_CAPACITY * height
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_end_at_the_surface() {
        let grid = Grid::from_pressure(vec![1015e2, 990e2, 965e2], Some(1000e2));
        let thicknesses: Vec<f64> = grid.mass.iter().map(|mass| (mass * GRAVITY).round()).collect();
        assert_eq!(thicknesses, [0.0, 2250.0, 2500.0]);
    }

    #[test]
    fn an_isothermal_column_has_its_scale_height() {
        let grid = Grid::from_pressure(vec![1e5, 1e5 / std::f64::consts::E], None);
        let levels = grid.hydrostatic_levels(|_, _| 250.0);
        assert!((levels[1].height - 287.0 * 250.0 / 9.81).abs() < 1e-6);
    }
}
