//! A trained network as a host model calls it: SI units in and out.

use std::fmt;
use std::path::Path;

use super::DAY;
use super::config::Limiter;
use super::data::SURFACE;
use super::spec::NetworkSpec;

use super::network::Network;
use crate::backend::{DefaultBackend, open_device, to_host};
use crate::util::error::{Error, Result};

/// Column physics that is ready to be called. Any number of threads may share one.
pub struct Model(Network<DefaultBackend>);

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("levels", &self.0.design.num_levels()).finish_non_exhaustive()
    }
}

/// The inputs for some columns. A profile has all levels of the first column, lowest first, then those of the next.
///
/// The state is the one after this step's advection, or the one before it if `model.scheme` was `euler`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Columns<'a> {
    /// Static energy over the heat capacity, in K.
    pub s: &'a [f64],
    /// Water, in kg/kg.
    pub q: &'a [f64],
    /// The upward sensible heat flux at the surface of each column, in W/m².
    pub sensible: &'a [f64],
    /// The upward latent heat flux, in W/m².
    pub latent: &'a [f64],
    /// The sunlight at the top of the atmosphere, in W/m².
    pub insolation: &'a [f64],
}

impl<'a> Columns<'a> {
    /// From the fields, in their order.
    pub fn new(s: &'a [f64], q: &'a [f64], sensible: &'a [f64], latent: &'a [f64], insolation: &'a [f64]) -> Self {
        Self { s, q, sensible, latent, insolation }
    }
}

/// What the physics does to [`Columns`], in their order.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Tendencies {
    /// In K/s.
    pub s: Vec<f64>,
    /// In kg/kg/s.
    pub q: Vec<f64>,
    /// From each column's water budget, in kg/m²/s. It can be negative.
    pub rain: Vec<f64>,
}

impl Model {
    /// From a run's folder, an export, or the `physics.safetensors` in either.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (design, parameters) = NetworkSpec::load(path.as_ref())?;
        Ok(Self(Network::new(&design, &parameters, false, &open_device::<DefaultBackend>()?)))
    }

    /// Of each level, lowest first, in Pa.
    pub fn pressure(&self) -> &[f64] {
        &self.0.design.grid.pressure
    }

    /// Of each layer, lowest first, in kg/m².
    pub fn layer_mass(&self) -> &[f64] {
        &self.0.design.grid.mass
    }

    /// The seconds between two calls in training.
    pub fn time_step(&self) -> f64 {
        self.0.design.dt_seconds / self.0.design.settings.substeps as f64
    }

    /// The tendencies for a step of this many `seconds`, within which the limiter keeps the humidity from turning negative.
    /// A column's result does not depend on the others.
    pub fn tendencies(&self, columns: Columns, seconds: f64) -> Result<Tendencies> {
        let (network, levels, count) = (&self.0, self.0.design.num_levels(), columns.sensible.len());
        if !(1e-3..=1e7).contains(&seconds) {
            return Err(Error::input("the time step", format!("it is {seconds}"), "give it in seconds, above 0"));
        }
        let Columns { s, q, sensible, latent, insolation } = columns;
        check("s", s, [count, levels], [100.0, 5000.0], "K")?;
        check("q", q, [count, levels], [-0.1, 0.1], "kg/kg")?;
        let fluxes = [("sensible", sensible), ("latent", latent), ("insolation", insolation)];
        fluxes.iter().try_for_each(|(name, values)| check(name, values, [count, 1], [-1e5, 1e5], "W/m2"))?;
        let mut found = Tendencies { s: Vec::new(), q: Vec::new(), rain: Vec::new() };
        if count == 0 {
            return Ok(found);
        }

        let states = s
            .chunks(levels)
            .zip(q.chunks(levels))
            .flat_map(|(s, q)| s.iter().copied().chain(q.iter().map(|q| q * 1e3)));
        let states = network.states(states.map(|value| value as f32).collect());
        let surface = (0..count * SURFACE).map(|index| fluxes[index % SURFACE].1[index / SURFACE] as f32);
        let tendencies = network.tendency::<DefaultBackend>(states.clone(), network.surface(surface.collect()));
        let (tendencies, _) = network.limit::<DefaultBackend>(tendencies, states, seconds / DAY);
        for ((tendency, &latent), q) in to_host(tendencies).chunks(2 * levels).zip(latent).zip(q.chunks(levels)) {
            found.s.extend(tendency[..levels].iter().map(|&value| f64::from(value) / DAY));
            // The limiter works in f32, whose rounding could leave the host's f64 just below 0.
            let floor =
                |q: f64| if network.design.settings.limiter == Limiter::Off { f64::MIN } else { (1e-15 - q) / seconds };
            found.q.extend(
                tendency[levels..].iter().zip(q).map(|(&value, &q)| (f64::from(value) / DAY / 1e3).max(floor(q))),
            );
            found.rain.push(network.design.grid.rain(tendency, latent as f32) / DAY);
        }
        Ok(found)
    }
}

fn check(name: &str, values: &[f64], [columns, levels]: [usize; 2], [low, high]: [f64; 2], units: &str) -> Result<()> {
    if values.len() != columns * levels {
        let problem = format!("it has {} values, and {columns} columns need {}", values.len(), columns * levels);
        return Err(Error::input(
            format!("`{name}`"),
            problem,
            "give every input for the same columns, on the model's levels",
        ));
    }
    values.iter().position(|value| !(low..=high).contains(value)).map_or(Ok(()), |index| {
        let level = if levels > 1 { format!(", level {} from below", index % levels) } else { String::new() };
        Err(Error::input(
            format!("`{name}` in column {}{level}, counting from 0", index / levels),
            format!("{} is outside {low} to {high}", values[index]),
            format!("give it in {units}, and check the layout of the array"),
        ))
    })
}
