//! A column's levels, lowest first.

use serde::{Deserialize, Serialize};

use crate::physics::{DAY, GAS_CONSTANT, GRAVITY, HEAT_CAPACITY, LATENT_HEAT};
use crate::util::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// Of each layer, in kg/m². A level under the ground has none.
    pub mass: Vec<f64>,
    /// In Pa.
    pub pressure: Vec<f64>,
}

impl Grid {
    /// Layers meet halfway between the levels, and the lowest ends at the `surface`. It takes two levels or more.
    pub fn from_pressure(pressure: Vec<f64>, surface: Option<f64>) -> Self {
        let beyond = |near: f64, far: f64| near + (near - far) / 2.0;
        let surface = surface.unwrap_or(beyond(pressure[0], pressure[1]));
        let top = beyond(pressure[pressure.len() - 1], pressure[pressure.len() - 2]).max(0.0);
        let inner = pressure.windows(2).map(|pair| pair[0].midpoint(pair[1]));
        let edges = Vec::from_iter([surface].into_iter().chain(inner).chain([top]).map(|edge| edge.min(surface)));
        Self { mass: edges.windows(2).map(|pair| (pair[0] - pair[1]) / GRAVITY).collect(), pressure }
    }

    /// With pressures guessed from a surface at 1000 hPa, or at the column's own weight if that is more.
    pub fn from_mass(mass: Vec<f64>) -> Self {
        let mut edge = (mass.iter().sum::<f64>() * GRAVITY * 1.001).max(1e5);
        let pressure = mass.iter().map(|mass| {
            edge -= mass * GRAVITY;
            edge + mass * GRAVITY / 2.0
        });
        Self { pressure: pressure.collect(), mass }
    }

    pub fn check_mass(mass: &[f64], place: &str) -> Result<()> {
        let total: f64 = mass.iter().sum();
        let problem = match mass.iter().position(|&mass| mass < 0.0) {
            Some(level) => format!("level {level} has a negative mass"),
            None if total > 0.0 && total < 1e6 => return Ok(()),
            None => format!("the layers weigh {total} kg/m2 together"),
        };
        Err(Error::input(place, problem, "give each layer's thickness in Pa, divided by gravity"))
    }

    pub fn check_pressure(values: &[f64], place: &str) -> Result<()> {
        let problem = match values.windows(2).position(|pair| pair[1] >= pair[0] || pair[1] <= 0.0 || pair[0] > 2e5) {
            Some(level) => format!("{} Pa is followed by {} Pa, going up", values[level], values[level + 1]),
            None if values[0] < 2000.0 => format!("the lowest level is at {} Pa, which looks like hPa", values[0]),
            None => return Ok(()),
        };
        Err(Error::input(place, problem, "check its units, and sort the levels by pressure"))
    }

    pub fn levels(&self) -> usize {
        self.mass.len()
    }

    /// Whether states on one can stand for states on the other. Masses may differ, as the surface pressure does.
    pub fn matches(&self, other: &Self) -> bool {
        self.levels() == other.levels()
            && self.pressure.iter().zip(&other.pressure).all(|(a, b)| (a - b).abs() < 2500.0)
    }

    /// The mass-weighted sum of a profile.
    pub fn integral(&self, profile: impl IntoIterator<Item = f64>) -> f64 {
        self.mass.iter().zip(profile).map(|(mass, value)| mass * value).sum()
    }

    pub fn mean(&self, profile: impl IntoIterator<Item = f64>) -> f64 {
        self.integral(profile) / self.mass.iter().sum::<f64>()
    }

    /// In mm/day: what evaporates and does not moisten the column.
    pub fn rain(&self, tendency: &[f32], latent: f32) -> f64 {
        DAY * f64::from(latent) / LATENT_HEAT
            - self.integral(tendency[self.levels()..].iter().map(|&value| value.into())) / 1e3
    }

    /// Each level's hydrostatic height over the lowest, with its temperature, which `temperature` gives from the level and
    /// its height.
    pub fn heights(&self, temperature: impl Fn(usize, f64) -> f64) -> Vec<[f64; 2]> {
        let mut levels = vec![[0.0, temperature(0, 0.0)]];
        for (level, pair) in (1..).zip(self.pressure.windows(2)) {
            let ([below, lower], depth) = (levels[level - 1], GAS_CONSTANT / GRAVITY * (pair[0] / pair[1]).ln());
            let height = (0..8).fold(below, |height, _| below + depth * lower.midpoint(temperature(level, height)));
            levels.push([height, temperature(level, height)]);
        }
        levels
    }
}

/// What a height adds to the static energy, in K.
pub fn lift(height: f64) -> f64 {
    GRAVITY / HEAT_CAPACITY * height
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_end_at_the_surface() {
        let grid = Grid::from_pressure(vec![1015e2, 990e2, 965e2], Some(1000e2));
        assert_eq!(Vec::from_iter(grid.mass.iter().map(|mass| (mass * GRAVITY).round())), [0.0, 2250.0, 2500.0]);
    }

    #[test]
    fn an_isothermal_column_has_its_scale_height() {
        let grid = Grid::from_pressure(vec![1e5, 1e5 / std::f64::consts::E], None);
        assert!((grid.heights(|_, _| 250.0)[1][0] - 287.0 * 250.0 / 9.81).abs() < 1e-6);
    }
}
