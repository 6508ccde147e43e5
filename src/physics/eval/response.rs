//! The linear response function, `M = ∂f/∂x`, and what it does alone and coupled to gravity waves.
//!
//! The coupling is that of Brenowitz, Beucler, Pritchard and Bretherton (2020): hydrostatic, between rigid lids, undamped.

use std::f64::consts::TAU;

use burn::backend::Autodiff;
use burn::tensor::Tensor;
use faer::Mat;
use faer::linalg::solvers::DenseSolveCore;
use rayon::prelude::*;
use serde::Serialize;

use crate::backend::{TransformerOps, backward_with_grad, from_host, to_host};
use crate::physics::data::{SURFACE, lift, widened};
use crate::physics::network::Network;
use crate::physics::{DAY, GAS_CONSTANT, GRAVITY};
use crate::util::error::{Error, Result};
use crate::util::panics::catch_panic;

const WAVENUMBERS: usize = 100;
/// The longest and the shortest wave, in m.
const WAVELENGTHS: [f64; 2] = [4e7, 1e5];
/// The speed from which a mode counts as a wave, in m/s.
pub const PROPAGATING: f64 = 5.0;

/// A Jacobian, and the column about which it was taken, lowest level first.
#[derive(Debug, Clone)]
pub struct Response {
    /// Per day, in K and g/kg. A row is a tendency.
    pub matrix: Mat<f64>,
    /// In m.
    pub height: Vec<f64>,
    pub density: Vec<f64>,
    /// `s`, and then `q`.
    pub state: Vec<f64>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Mode {
    pub growth_per_day: f64,
    /// In m/s.
    pub speed: f64,
    pub wavelength_km: f64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Stability {
    /// The largest real part of the eigenvalues of `M`.
    pub column_growth_per_day: f64,
    /// The fastest-growing mode that travels, and the same for those that do not.
    pub wave: Option<Mode>,
    pub stationary: Option<Mode>,
    pub highest_speed: f64,
    /// Of `M`, as real and imaginary parts per day.
    #[serde(skip)]
    pub eigenvalues: Vec<[f64; 2]>,
    #[serde(skip)]
    pub modes: Vec<Mode>,
}

impl Response {
    /// At the training mean, by one backward pass through a copy of that state for each output. The limiter is left out.
    pub fn of<B: TransformerOps>(network: &Network<B>) -> Self {
        let (design, device, width) = (&network.design, &network.device, network.design.width());
        let copies: Tensor<Autodiff<B>, 2> = Tensor::zeros([width, width], device).require_grad();
        let tendencies = network.tendency(copies.clone(), Tensor::zeros([width, SURFACE], device));
        let identity = (0..width * width).map(|index| f32::from(index.is_multiple_of(width + 1))).collect();
        let gradients = backward_with_grad::<B>(tendencies, from_host(identity, width, device));
        let slopes = to_host(copies.grad(&gradients).expect("the tendencies depend on the state"));

        let state = Vec::from_iter(widened(&design.mean[..width]));
        let levels = design.grid.heights(|level, height| state[level] - lift(height));
        let densities = levels
            .iter()
            .zip(&design.grid.pressure)
            .map(|([_, temperature], pressure)| pressure / GAS_CONSTANT / temperature);
        Self {
            matrix: Mat::from_fn(width, width, |row, column| slopes[row * width + column].into()),
            height: levels.iter().map(|[height, _]| *height).collect(),
            density: densities.collect(),
            state,
        }
    }

    /// As if only this many of the lowest levels of `s` and of `q` were inputs.
    pub fn seeing(mut self, seen: [usize; 2]) -> Self {
        let levels = self.height.len();
        for column in (0..2 * levels).filter(|column| column % levels >= seen[column / levels]) {
            self.matrix.col_mut(column).fill(0.0);
        }
        self
    }

    pub fn stability(&self) -> Result<Stability> {
        let levels = self.height.len();
        let (inverse, slopes) = (self.continuity().partial_piv_lu().inverse(), self.slopes());
        let [first, last] = WAVELENGTHS.map(|length| TAU / length);
        let modes = (0..WAVENUMBERS).into_par_iter().map(|index| {
            let k = first + (last - first) * index as f64 / (WAVENUMBERS - 1) as f64;
            // The unknowns are the vertical velocity in m/day, `s` and `q`.
            let system = Mat::from_fn(3 * levels, 3 * levels, |row, column| match (row / levels, column / levels) {
                (0, 1) => -(k * DAY).powi(2) * inverse[(row, column - levels)] * GRAVITY / self.state[column - levels],
                (1.., 0) if row % levels == column => -slopes[row - levels],
                (1.., 1..) => self.matrix[(row - levels, column - levels)],
                _ => 0.0,
            });
            let mode =
                |[re, im]: [f64; 2]| Mode { growth_per_day: re, speed: im / DAY / k, wavelength_km: TAU / k / 1e3 };
            Ok(Vec::from_iter(eigenvalues(balanced(system))?.into_iter().map(mode)))
        });
        let (modes, eigenvalues) = (modes.collect::<Result<Vec<_>>>()?.concat(), eigenvalues(self.matrix.clone())?);
        let leading = |travels: bool| {
            let modes = modes.iter().filter(|mode| mode.speed >= 0.0 && (mode.speed > PROPAGATING) == travels);
            modes.copied().max_by(|a, b| a.growth_per_day.total_cmp(&b.growth_per_day))
        };
        Ok(Stability {
            column_growth_per_day: eigenvalues.iter().map(|[re, _]| *re).fold(f64::MIN, f64::max),
            wave: leading(true),
            stationary: leading(false),
            highest_speed: modes.iter().map(|mode| mode.speed).fold(0.0, f64::max),
            eigenvalues,
            modes,
        })
    }

    /// The matrix of `W ↦ d/dz[(1/ρ) d(ρW)/dz]`. Beyond each end lies a ghost level with the opposite `W`.
    fn continuity(&self) -> Mat<f64> {
        let levels = self.height.len();
        let [z, density] = [&self.height, &self.density].map(|inner| {
            [&[2.0 * inner[0] - inner[1]], &inner[..], &[2.0 * inner[levels - 1] - inner[levels - 2]]].concat()
        });
        let mut matrix = Mat::zeros(levels, levels);
        for own in 1..=levels {
            for other in [own - 1, own + 1] {
                let factor =
                    2.0 / (z[own + 1] - z[own - 1]) / (z[other] - z[own]).abs() / density[own].midpoint(density[other]);
                let (column, sign) = if (1..=levels).contains(&other) { (other, 1.0) } else { (own, -1.0) };
                matrix[(own - 1, column - 1)] += sign * factor * density[other];
                matrix[(own - 1, own - 1)] -= factor * density[own];
            }
        }
        matrix
    }

    /// Of the state against height: centred, and one-sided at the ends.
    fn slopes(&self) -> Vec<f64> {
        let levels = self.height.len();
        let slope = |profile: &[f64], level: usize| {
            let (below, above) = (level.saturating_sub(1), (level + 1).min(levels - 1));
            (profile[above] - profile[below]) / (self.height[above] - self.height[below])
        };
        self.state.chunks(levels).flat_map(|profile| (0..levels).map(move |level| slope(profile, level))).collect()
    }
}

/// The same eigenvalues from entries of like size: the velocities are scaled until they drive as much as they are driven.
fn balanced(mut system: Mat<f64>) -> Mat<f64> {
    let levels = system.nrows() / 3;
    let factor = (system.subrows(0, levels).norm_max() / system.subcols(0, levels).norm_max()).sqrt();
    if factor.is_normal() {
        system.subrows_mut(0, levels).row_iter_mut().for_each(|mut row| row *= faer::Scale(factor.recip()));
        system.subcols_mut(0, levels).col_iter_mut().for_each(|mut column| column *= faer::Scale(factor));
    }
    system
}

fn eigenvalues(matrix: Mat<f64>) -> Result<Vec<[f64; 2]>> {
    let found = matrix.is_all_finite().then(|| catch_panic(|| matrix.eigenvalues().ok())).flatten().flatten();
    let remedy = "check that the heights rise, and that the weights and the base state are finite";
    let found =
        found.ok_or_else(|| Error::failure("the linear response", "its eigenvalues cannot be found", remedy))?;
    Ok(found.into_iter().map(|value| [value.re, value.im]).collect())
}
