//! A toy tropical column, so that training can be tried without data. It is no observation and no credible model.
//!
//! Waves of rising and sinking air drive it. Its physics cools the air, mixes the surface fluxes into the lowest
//! layers, and rains out what the column holds beyond a threshold, which heats the middle levels.

use std::f64::consts::{PI, TAU};

use rand::RngExt;

use super::grid::Grid;
use super::record::Record;
use super::rows::Rows;
use super::series::Series;
use super::source::Source;
use crate::physics::constants::{GRAMS_PER_KG, HEAT_CAPACITY, LATENT_HEAT, SECONDS_PER_DAY};
use crate::physics::statistics::to_f32;
use crate::physics::variables::{Flux, Variable};
use crate::util::random::stream;

const NUM_COLUMNS: u64 = 4;
const NUM_STEPS: usize = 480;
/// The steps that are dropped while the column settles.
const SPIN_UP_STEPS: usize = 80;
const DT_SECONDS: f64 = 10_800.0;
const SUBSTEPS: usize = 6;
/// The typical periods of the forcing waves. Each column varies them at random.
const WAVE_PERIODS_DAYS: [f64; 4] = [1.7, 3.1, 5.3, 11.0];

/// Simulates the synthetic record, which is always the same for a number of levels.
pub fn simulate(num_levels: usize) -> Record {
    let heights: Vec<f64> = (0..num_levels).map(|level| (level as f64 + 0.5) / num_levels as f64).collect();
    let grid = Grid::from_pressure(heights.iter().map(|height| 1e5 - 9e4 * height).collect(), None);
    let s = heights.iter().map(|height| 299.0 + 42.0 * height + 22.0 * height.powi(8));
    let q = heights.iter().map(|height| 17.0 * (1.0 - height).powf(2.6) + 0.02);
    let reference_state: Vec<f64> = s.chain(q).collect();

    let mut series = Vec::new();
    for index in 0..NUM_COLUMNS {
        let mut rng = stream(0, "synthetic column", &[index]);
        let waves = WAVE_PERIODS_DAYS
            .map(|days| Wave { period_days: days * rng.random_range(0.8..1.25), phase: rng.random_range(0.0..TAU) });
        let column = ToyColumn { grid: &grid, heights: &heights, reference_state: &reference_state, waves };
        series.push(column.simulate(Source::Number(index as i64)));
    }
    Record::new(grid, DT_SECONDS, series)
}

#[derive(Clone, Copy)]
struct Wave {
    period_days: f64,
    phase: f64,
}

struct ToyColumn<'a> {
    grid: &'a Grid,
    /// The height of each level, from 0 at the surface to 1 at the top.
    heights: &'a [f64],
    /// The state that radiation and mixing restore.
    reference_state: &'a [f64],
    waves: [Wave; 4],
}

/// The forcing at one instant. The advection is per day, and the fluxes are in W/m².
struct ToyForcing {
    advection: Vec<f64>,
    sensible: f64,
    latent: f64,
    insolation: f64,
}

/// What the physics does at one instant, per day.
struct ToyPhysics {
    tendency: Vec<f64>,
    rain_mm: f64,
}

impl ToyColumn<'_> {
    fn simulate(&self, source: Source) -> Series {
        let mut states = Vec::new();
        let mut advection = Vec::new();
        let mut surface = Vec::new();
        let mut rain = Vec::new();
        let mut state = self.reference_state.to_vec();
        let substep_days = DT_SECONDS / SECONDS_PER_DAY / SUBSTEPS as f64;
        for substep in 0..=(SPIN_UP_STEPS + NUM_STEPS) * SUBSTEPS {
            let forcing = self.forcing(substep as f64 * substep_days);
            let physics = self.physics(&state, &forcing);
            if substep.is_multiple_of(SUBSTEPS) && substep >= SPIN_UP_STEPS * SUBSTEPS {
                states.extend(to_f32(&state));
                advection.extend(to_f32(&forcing.advection));
                surface.extend(to_f32(&[forcing.sensible, forcing.latent, forcing.insolation]));
                rain.push(physics.rain_mm as f32);
            }
            for ((value, advection), tendency) in state.iter_mut().zip(forcing.advection).zip(physics.tendency) {
                *value = (*value + substep_days * (advection + tendency)).max(0.0);
            }
        }
        let series = Series::new(
            Rows::new(states, state.len()),
            Rows::new(advection, state.len()),
            Rows::new(surface, Flux::COUNT),
            Some(Rows::new(rain, 1)),
        );
        Series { source, ..series }
    }

    fn forcing(&self, day: f64) -> ToyForcing {
        let [wave1, wave2, wave3, wave4] = self.waves.map(|wave| (TAU * day / wave.period_days + wave.phase).sin());
        let ascent = |height: f64| {
            (0.5 + 0.5 * (wave1 + wave3 + wave4)) * (PI * height).sin() + 0.4 * wave2 * (TAU * height).sin()
        };
        let cooling = self.heights.iter().map(|&height| -4.0 * ascent(height));
        let moistening = self.heights.iter().map(|&height| 3.6 * (1.0 - height).powf(1.6) * ascent(height));
        let insolation = 1300.0 * (-(TAU * day).cos()).max(0.0);
        ToyForcing {
            advection: cooling.chain(moistening).collect(),
            sensible: 12.0 + 0.01 * insolation + 4.0 * wave2,
            latent: 110.0 + 0.02 * insolation + 30.0 * wave3,
            insolation,
        }
    }

    fn physics(&self, state: &[f64], forcing: &ToyForcing) -> ToyPhysics {
        let num_levels = self.grid.num_levels();
        let anomaly: Vec<f64> = state.iter().zip(self.reference_state).map(|(value, rest)| value - rest).collect();
        let (s_anomaly, q_anomaly) = anomaly.split_at(num_levels);
        let excess_water_mm = self.grid.integral(q_anomaly.iter().copied()) / GRAMS_PER_KG;
        let rain_mm = 2.5 * excess_water_mm.max(0.0);

        // These profiles spread a column total over the levels.
        let low = self.unit_profile(self.heights.iter().map(|height| (-8.0 * height).exp()).collect());
        let middle = self.unit_profile(self.heights.iter().map(|height| (PI * height).sin()).collect());
        let moist = self.unit_profile(state[Variable::Q.range(num_levels)].to_vec());

        let heating = (0..num_levels).map(|level| {
            let energy = SECONDS_PER_DAY * forcing.sensible * low[level] + LATENT_HEAT * rain_mm * middle[level];
            energy / HEAT_CAPACITY - 1.4 + 8e-4 * forcing.insolation - s_anomaly[level] / 4.0
        });
        let evaporation_mm = SECONDS_PER_DAY * forcing.latent / LATENT_HEAT;
        let moistening = (0..num_levels).map(|level| {
            let mixing = (GRAMS_PER_KG * excess_water_mm * moist[level] - q_anomaly[level]) / 2.0;
            GRAMS_PER_KG * (evaporation_mm * low[level] - rain_mm * moist[level]) + mixing
        });
        ToyPhysics { tendency: heating.chain(moistening).collect(), rain_mm }
    }

    /// Scales a profile so that its mass-weighted sum is 1.
    fn unit_profile(&self, profile: Vec<f64>) -> Vec<f64> {
        let total = self.grid.integral(profile.iter().copied());
        profile.into_iter().map(|value| value / total).collect()
    }
}
