//! A toy tropical column, so that training can be tried without data. It is no observation and no credible model.
//!
//! Waves of rising and sinking air drive it. Its physics cools the air, mixes the surface fluxes into the lowest
//! layers, and rains out what the column holds beyond a threshold, which heats the middle levels.

use std::f64::consts::{PI, TAU};

use rand::RngExt;

use super::{Grid, Record, Series, Source};
use crate::physics::{DAY, HEAT_CAPACITY, LATENT_HEAT};
use crate::util::random::stream;

const LEVELS: usize = 34;
const COLUMNS: usize = 4;
const STEPS: usize = 480;
/// Steps that are dropped while the column settles.
const SPIN_UP: usize = 80;
const SECONDS: f64 = 10_800.0;
/// The parts into which a step is divided.
const PARTS: usize = 6;

struct Column {
    grid: Grid,
    /// From 0 at the surface to 1 at the top.
    heights: Vec<f64>,
    /// The state that radiation and mixing restore.
    rest: Vec<f64>,
    /// Each wave's period in days, and its phase.
    waves: [[f64; 2]; 4],
}

pub fn record() -> Record {
    let heights = Vec::from_iter((0..LEVELS).map(|level| (level as f64 + 0.5) / LEVELS as f64));
    let grid = Grid::from_pressure(heights.iter().map(|height| 1e5 - 9e4 * height).collect(), None);
    let s = heights.iter().map(|height| 299.0 + 42.0 * height + 22.0 * height.powi(8));
    let rest = Vec::from_iter(s.chain(heights.iter().map(|height| 17.0 * (1.0 - height).powf(2.6) + 0.02)));
    let series = (0..COLUMNS as u64).map(|source| {
        let mut random = stream(0, "synthetic column", &[source]);
        let waves =
            [1.7, 3.1, 5.3, 11.0].map(|days| [days * random.random_range(0.8..1.25), random.random_range(0.0..TAU)]);
        Column { grid: grid.clone(), heights: heights.clone(), rest: rest.clone(), waves }
            .simulate(Source::Number(source as i64))
    });
    Record { series: series.collect(), grid, seconds: SECONDS, window: None }
}

impl Column {
    fn simulate(&self, source: Source) -> Series {
        let (mut series, mut state) = (Series { source, ..Series::default() }, self.rest.clone());
        let narrowed = |values: &[f64]| Vec::from_iter(values.iter().map(|&value| value as f32));
        let days = SECONDS / DAY / PARTS as f64;
        for part in 0..=(SPIN_UP + STEPS) * PARTS {
            let (advection, surface) = self.forcing(part as f64 * days);
            let (physics, rain) = self.physics(&state, surface);
            if part.is_multiple_of(PARTS) && part >= SPIN_UP * PARTS {
                series.states.push(narrowed(&state));
                series.advection.push(narrowed(&advection));
                series.surface.push(narrowed(&surface));
                series.rain.push(rain as f32);
            }
            for ((value, advection), physics) in state.iter_mut().zip(advection).zip(physics) {
                *value = (*value + days * (advection + physics)).max(0.0);
            }
        }
        series
    }

    fn forcing(&self, day: f64) -> (Vec<f64>, [f64; 3]) {
        let [a, b, c, d] = self.waves.map(|[period, phase]| (TAU * day / period + phase).sin());
        let ascent = |height: f64| (0.5 + 0.5 * (a + c + d)) * (PI * height).sin() + 0.4 * b * (TAU * height).sin();
        let cooling = self.heights.iter().map(|&height| -4.0 * ascent(height));
        let moistening = self.heights.iter().map(|&height| 3.6 * (1.0 - height).powf(1.6) * ascent(height));
        let sun = 1300.0 * (-(TAU * day).cos()).max(0.0);
        (cooling.chain(moistening).collect(), [12.0 + 0.01 * sun + 4.0 * b, 110.0 + 0.02 * sun + 30.0 * c, sun])
    }

    /// The tendencies, and the rain in mm/day.
    fn physics(&self, state: &[f64], [sensible, latent, sun]: [f64; 3]) -> (Vec<f64>, f64) {
        let spread = |shape: &dyn Fn(usize) -> f64| {
            let total = self.grid.integral((0..LEVELS).map(shape));
            Vec::from_iter((0..LEVELS).map(|level| shape(level) / total))
        };
        let excess = |index: usize| state[index] - self.rest[index];
        let water = self.grid.integral((LEVELS..2 * LEVELS).map(excess)) / 1e3;
        let rain = 2.5 * water.max(0.0);
        let low = spread(&|level| (-8.0 * self.heights[level]).exp());
        let (middle, moist) =
            (spread(&|level| (PI * self.heights[level]).sin()), spread(&|level| state[LEVELS + level]));
        let heating = (0..LEVELS).map(|level| {
            let gained = (DAY * sensible * low[level] + LATENT_HEAT * rain * middle[level]) / HEAT_CAPACITY;
            gained - 1.4 + 8e-4 * sun - excess(level) / 4.0
        });
        let moistening = (0..LEVELS).map(|level| {
            let mixed = (1e3 * water * moist[level] - excess(LEVELS + level)) / 2.0;
            1e3 * (DAY * latent / LATENT_HEAT * low[level] - rain * moist[level]) + mixed
        });
        (heating.chain(moistening).collect(), rain)
    }
}
