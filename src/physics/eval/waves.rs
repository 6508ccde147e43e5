//! Linear stability: the growth rates of a linear response, alone and coupled to gravity waves.
//!
//! The coupling is that of Brenowitz, Beucler, Pritchard and Bretherton (2020): hydrostatic, between rigid lids,
//! undamped. For a horizontal wavenumber `k`, the anomalies of the vertical velocity `W` and of the state `x = (s, q)`
//! obey
//!
//! ```text
//! dW/dt = -k² A⁻¹ (g s / s₀)        where A W = d/dz[(1/ρ) d(ρW)/dz]
//! dx/dt = -(dx₀/dz) W + M x
//! ```

use std::f64::consts::TAU;

use faer::linalg::solvers::DenseSolveCore;
use faer::{Mat, Scale, c64};
use rayon::prelude::*;
use serde::Serialize;

use super::response::LinearResponse;
use crate::physics::constants::{GRAVITY, SECONDS_PER_DAY};
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic;

const NUM_WAVENUMBERS: usize = 100;
const LONGEST_WAVE_M: f64 = 4e7;
const SHORTEST_WAVE_M: f64 = 1e5;
/// The phase speed above which a mode counts as a travelling wave, in m/s.
pub const MIN_WAVE_SPEED: f64 = 5.0;

/// An eigenmode of the coupled system.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Mode {
    pub growth_per_day: f64,
    /// The phase speed, in m/s.
    pub speed: f64,
    pub wavelength_km: f64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Stability {
    /// The largest real part of the eigenvalues of `M`.
    pub column_growth_per_day: f64,
    /// The fastest-growing mode that travels.
    pub wave: Option<Mode>,
    /// The fastest-growing mode that does not travel.
    pub stationary: Option<Mode>,
    pub highest_speed: f64,
    /// The eigenvalues of `M`, per day.
    #[serde(skip)]
    pub eigenvalues: Vec<c64>,
    /// All modes, `[wavenumbers, 3 * levels]`.
    #[serde(skip)]
    pub modes: Vec<Mode>,
}

/// Returns the memory that [`LinearResponse::stability`] takes: each thread finds the eigenvalues of a matrix with
/// three rows for each level.
pub fn bytes_for_stability(num_levels: usize) -> f64 {
    let matrix_bytes = (3.0 * num_levels as f64).powi(2) * size_of::<f64>() as f64;
    3.0 * matrix_bytes * rayon::current_num_threads() as f64
}

impl LinearResponse {
    pub fn stability(&self) -> Result<Stability> {
        let system = CoupledSystem {
            response: self,
            inverse_operator: continuity_operator(&self.height, &self.density).partial_piv_lu().inverse(),
            base_gradient: vertical_gradient(&self.base_state, &self.height),
        };
        let by_wavenumber: Result<Vec<Vec<Mode>>> =
            (0..NUM_WAVENUMBERS).into_par_iter().map(|index| system.modes(wavenumber(index))).collect();
        let modes = by_wavenumber?.concat();
        let eigenvalues = eigenvalues(&self.jacobian)?;
        // Modes come in pairs that travel either way, so those of negative speed add nothing.
        Ok(Stability {
            column_growth_per_day: eigenvalues.iter().map(|value| value.re).fold(f64::MIN, f64::max),
            wave: fastest_growing(modes.iter().filter(|mode| mode.speed > MIN_WAVE_SPEED)),
            stationary: fastest_growing(modes.iter().filter(|mode| (0.0..=MIN_WAVE_SPEED).contains(&mode.speed))),
            highest_speed: modes.iter().map(|mode| mode.speed).fold(0.0, f64::max),
            eigenvalues,
            modes,
        })
    }
}

/// Returns one of the evenly spaced wavenumbers, in radians per m.
fn wavenumber(index: usize) -> f64 {
    let first = TAU / LONGEST_WAVE_M;
    let last = TAU / SHORTEST_WAVE_M;
    first + (last - first) * index as f64 / (NUM_WAVENUMBERS - 1) as f64
}

fn fastest_growing<'a>(modes: impl Iterator<Item = &'a Mode>) -> Option<Mode> {
    modes.copied().max_by(|a, b| a.growth_per_day.total_cmp(&b.growth_per_day))
}

/// The parts of the coupled system that do not depend on the wavenumber.
struct CoupledSystem<'a> {
    response: &'a LinearResponse,
    /// `A⁻¹`, `[levels, levels]`.
    inverse_operator: Mat<f64>,
    /// `dx₀/dz`, `[2 * levels]`.
    base_gradient: Vec<f64>,
}

impl CoupledSystem<'_> {
    fn modes(&self, k: f64) -> Result<Vec<Mode>> {
        let mut matrix = self.matrix(k);
        balance(&mut matrix, self.response.num_levels());
        let to_mode = |value: c64| Mode {
            growth_per_day: value.re,
            speed: value.im / SECONDS_PER_DAY / k,
            wavelength_km: TAU / k / 1e3,
        };
        Ok(eigenvalues(&matrix)?.into_iter().map(to_mode).collect())
    }

    /// Returns the `[3 * levels, 3 * levels]` matrix of the system, whose unknowns are `W` in m/day, `s` and `q`.
    fn matrix(&self, k: f64) -> Mat<f64> {
        let LinearResponse { jacobian, base_state, .. } = self.response;
        let levels = self.response.num_levels();
        let mut matrix = Mat::zeros(3 * levels, 3 * levels);
        // Buoyancy drives W.
        for row in 0..levels {
            for level in 0..levels {
                matrix[(row, levels + level)] =
                    -(k * SECONDS_PER_DAY).powi(2) * self.inverse_operator[(row, level)] * GRAVITY / base_state[level];
            }
        }
        // W advects the base state.
        for (entry, gradient) in self.base_gradient.iter().enumerate() {
            matrix[(levels + entry, entry % levels)] = -gradient;
        }
        // The physics responds to the state.
        matrix.submatrix_mut(levels, levels, 2 * levels, 2 * levels).copy_from(jacobian);
        matrix
    }
}

/// Returns `A`, the matrix of `W ↦ d/dz[(1/ρ) d(ρW)/dz]`. Beyond each end lies a ghost level with the opposite `W`.
fn continuity_operator(height: &[f64], density: &[f64]) -> Mat<f64> {
    let num_levels = height.len();
    let z = with_ghost_levels(height);
    let density = with_ghost_levels(density);
    let mut matrix = Mat::zeros(num_levels, num_levels);
    // These indices count the lower ghost level as 0.
    for level in 1..=num_levels {
        for neighbour in [level - 1, level + 1] {
            let interface_density = density[level].midpoint(density[neighbour]);
            let factor = 2.0 / (z[level + 1] - z[level - 1]) / (z[neighbour] - z[level]).abs() / interface_density;
            if (1..=num_levels).contains(&neighbour) {
                matrix[(level - 1, neighbour - 1)] += factor * density[neighbour];
            } else {
                matrix[(level - 1, level - 1)] -= factor * density[neighbour];
            }
            matrix[(level - 1, level - 1)] -= factor * density[level];
        }
    }
    matrix
}

/// Extends a profile linearly by one level at each end.
fn with_ghost_levels(profile: &[f64]) -> Vec<f64> {
    let last = profile.len() - 1;
    let below = 2.0 * profile[0] - profile[1];
    let above = 2.0 * profile[last] - profile[last - 1];
    [&[below], profile, &[above]].concat()
}

/// Differentiates each profile of a state with respect to height: centred, and one-sided at the ends.
fn vertical_gradient(state: &[f64], height: &[f64]) -> Vec<f64> {
    let num_levels = height.len();
    let mut gradient = Vec::new();
    for profile in state.chunks(num_levels) {
        for level in 0..num_levels {
            let below = level.saturating_sub(1);
            let above = (level + 1).min(num_levels - 1);
            gradient.push((profile[above] - profile[below]) / (height[above] - height[below]));
        }
    }
    gradient
}

/// Rescales `W` until it drives as much as it is driven. That keeps the eigenvalues, and gives entries of like size.
fn balance(matrix: &mut Mat<f64>, num_levels: usize) {
    let factor = (matrix.subrows(0, num_levels).norm_max() / matrix.subcols(0, num_levels).norm_max()).sqrt();
    if !factor.is_normal() {
        return;
    }
    for mut row in matrix.subrows_mut(0, num_levels).row_iter_mut() {
        row *= Scale(factor.recip());
    }
    for mut column in matrix.subcols_mut(0, num_levels).col_iter_mut() {
        column *= Scale(factor);
    }
}

pub fn eigenvalues(matrix: &Mat<f64>) -> Result<Vec<c64>> {
    if matrix.is_all_finite()
        && let Some(Ok(values)) = catch_panic(|| matrix.eigenvalues())
    {
        return Ok(values);
    }
    let help = "check that the heights rise, and that the weights and the base state are finite";
    Err(Error::failure("the linear response", "its eigenvalues cannot be found", help))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NUM_LEVELS: usize = 24;
    const DEPTH_M: f64 = 12_000.0;
    /// `ds/dz` at the surface, in K/m.
    const LAPSE_RATE: f64 = 1e-4;

    /// Returns a dry column of constant density and buoyancy frequency, without physics.
    fn stratified_column() -> LinearResponse {
        let height: Vec<f64> =
            (0..NUM_LEVELS).map(|level| (level as f64 + 0.5) * DEPTH_M / NUM_LEVELS as f64).collect();
        let s = height.iter().map(|z| 300.0 * (LAPSE_RATE * z / 300.0).exp());
        let base_state = s.chain([0.0; NUM_LEVELS]).collect();
        let jacobian = Mat::zeros(2 * NUM_LEVELS, 2 * NUM_LEVELS);
        LinearResponse { jacobian, height, density: vec![1.0; NUM_LEVELS], base_state }
    }

    #[test]
    fn without_physics_waves_are_neutral_and_have_their_theoretical_speed() {
        let stability = stratified_column().stability().unwrap();
        let expected = (GRAVITY * LAPSE_RATE / 300.0).sqrt() * DEPTH_M / std::f64::consts::PI;
        let speed = stability.highest_speed;
        assert!((speed / expected - 1.0).abs() < 2e-3, "{speed} against {expected}");
        assert!(stability.wave.unwrap().growth_per_day.abs() < 1e-9);
    }

    #[test]
    fn a_wave_grows_at_half_the_rate_of_s_since_half_its_energy_is_potential() {
        let mut response = stratified_column();
        for level in 0..NUM_LEVELS {
            response.jacobian[(level, level)] = 0.2;
        }
        let stability = response.stability().unwrap();
        assert!((stability.column_growth_per_day - 0.2).abs() < 1e-9);
        assert!((stability.wave.unwrap().growth_per_day - 0.1).abs() < 1e-6);
    }
}
