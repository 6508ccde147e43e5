//! A trained network as a host model calls it: SI units in and out.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use burn::tensor::backend::Backend as BurnBackend;

use super::column::ColumnModel;
use super::config::Limiter;
use super::constants::{GRAMS_PER_KG, SECONDS_PER_DAY};
use super::factory::ModelFactory;
use super::network::mlp::MlpDefinition;
use super::network::{CustomNetwork, NetworkDefinition};
use super::spec::NetworkSpec;
use super::variables::Flux;
use crate::backend::{DefaultBackend, DeviceInfo, open_device, to_host};
use crate::train::backends::Backend;
use crate::util::error::{Error, Result};

/// The humidity that the limiter leaves in the host's own arithmetic, in kg/kg.
const MIN_HOST_HUMIDITY: f64 = 1e-15;

/// Column physics that is ready to be called. Any number of threads may share one.
pub struct Model {
    column_model: Box<dyn AnyColumnModel>,
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("levels", &self.spec().num_levels()).finish_non_exhaustive()
    }
}

/// The inputs for some columns. A profile has all levels of the first column, lowest first, then those of the next.
///
/// The state is the one after this step's advection, or the one before it if `model.scheme` was `euler`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Columns<'a> {
    /// The profiles of static energy over the heat capacity, in K.
    pub s: &'a [f64],
    /// The profiles of water, in kg/kg.
    pub q: &'a [f64],
    /// The upward sensible heat flux at the surface of each column, in W/m².
    pub sensible: &'a [f64],
    /// The upward latent heat flux at the surface of each column, in W/m².
    pub latent: &'a [f64],
    /// The sunlight at the top of each column, in W/m².
    pub insolation: &'a [f64],
}

/// What the physics does to [`Columns`], laid out as they are.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Tendencies {
    /// The tendency of static energy over the heat capacity, in K/s.
    pub s: Vec<f64>,
    /// The tendency of water, in kg/kg/s.
    pub q: Vec<f64>,
    /// The rain that closes each column's water budget, in kg/m²/s. It can be negative.
    pub rain: Vec<f64>,
}

impl Model {
    /// Loads the built-in network from a run's folder, an export, or the `physics.safetensors` in either.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        // This function is not generic, so that it is compiled with this crate and not with each that calls it.
        fn load_built_in(path: &Path) -> Result<Model> {
            Model::load_definition::<DefaultBackend>(path, &MlpDefinition)
        }
        load_built_in(path.as_ref())
    }

    /// Loads a custom network from a run's folder or the `physics.safetensors` in it, onto the backend of `network`.
    ///
    /// It is an error if the file holds a network of another name, or with other parameters.
    pub fn load_with_network<B: Backend>(path: impl AsRef<Path>, network: &CustomNetwork<B>) -> Result<Self> {
        Self::load_definition(path.as_ref(), network.definition.as_ref())
    }

    fn load_definition<B: DeviceInfo>(path: &Path, definition: &dyn NetworkDefinition<B>) -> Result<Self> {
        let (factory, parameters) = ModelFactory::load(path, definition, open_device::<B>()?)?;
        Ok(Self { column_model: Box::new(factory.model(&parameters)) })
    }

    fn spec(&self) -> &NetworkSpec {
        self.column_model.spec()
    }

    /// Returns the pressure of each level, lowest first, in Pa.
    pub fn pressure(&self) -> &[f64] {
        &self.spec().grid.pressure
    }

    /// Returns the mass of each layer, lowest first, in kg/m².
    pub fn layer_mass(&self) -> &[f64] {
        &self.spec().grid.mass
    }

    /// Returns the seconds between two calls of the network in training.
    pub fn time_step(&self) -> f64 {
        self.spec().dt_seconds / self.spec().settings.substeps as f64
    }

    /// Returns the tendencies for a step of this many `seconds`, within which the limiter keeps the humidity from
    /// turning negative. A column's result does not depend on the others.
    pub fn tendencies(&self, columns: Columns, seconds: f64) -> Result<Tendencies> {
        if !(1e-3..=1e7).contains(&seconds) {
            return Err(Error::input("the time step", format!("it is {seconds}"), "give it in seconds, above 0"));
        }
        let spec = self.spec();
        let num_levels = spec.num_levels();
        columns.check(num_levels)?;
        let mut result = Tendencies { s: Vec::new(), q: Vec::new(), rain: Vec::new() };
        if columns.num_columns() == 0 {
            return Ok(result);
        }

        // [columns, 2 * levels], in K/day and g/kg/day
        let tendencies = self.column_model.limited_tendencies(
            columns.states(num_levels),
            columns.surface(),
            seconds / SECONDS_PER_DAY,
        );
        for (tendency, &latent) in tendencies.chunks(spec.state_size()).zip(columns.latent) {
            let (heating, moistening) = tendency.split_at(num_levels);
            result.s.extend(heating.iter().map(|&rate| f64::from(rate) / SECONDS_PER_DAY));
            result.q.extend(moistening.iter().map(|&rate| f64::from(rate) / SECONDS_PER_DAY / GRAMS_PER_KG));
            result.rain.push(spec.grid.budget_rain(tendency, latent as f32) / SECONDS_PER_DAY);
        }
        if spec.settings.limiter != Limiter::Off {
            // The limiter works in f32, whose rounding could leave the host's f64 just below 0.
            for (rate, q) in result.q.iter_mut().zip(columns.q) {
                *rate = rate.max((MIN_HOST_HUMIDITY - q) / seconds);
            }
        }
        Ok(result)
    }
}

/// A [`ColumnModel`] on any backend.
trait AnyColumnModel: Send + Sync {
    fn spec(&self) -> &NetworkSpec;

    /// Returns the tendencies after the limiter. All arrays are row-major, with a row for each column.
    fn limited_tendencies(&self, states: Vec<f32>, surface: Vec<f32>, dt_days: f64) -> Vec<f32>;
}

impl<B: BurnBackend> AnyColumnModel for ColumnModel<B> {
    fn spec(&self) -> &NetworkSpec {
        &self.spec
    }

    fn limited_tendencies(&self, states: Vec<f32>, surface: Vec<f32>, dt_days: f64) -> Vec<f32> {
        let states = self.to_anomalies(states);
        let tendencies = self.tendency(states.clone(), self.to_surface_anomalies(surface));
        let (_, physics) = self.apply(tendencies, states, dt_days);
        to_host(physics.tendency())
    }
}

impl<'a> Columns<'a> {
    /// Takes the fields in their order.
    pub fn new(s: &'a [f64], q: &'a [f64], sensible: &'a [f64], latent: &'a [f64], insolation: &'a [f64]) -> Self {
        Self { s, q, sensible, latent, insolation }
    }

    fn num_columns(&self) -> usize {
        self.sensible.len()
    }

    fn flux(&self, flux: Flux) -> &[f64] {
        match flux {
            Flux::Sensible => self.sensible,
            Flux::Latent => self.latent,
            Flux::Insolation => self.insolation,
        }
    }

    /// Returns the states in K and g/kg, `[columns, 2 * levels]`.
    fn states(&self, num_levels: usize) -> Vec<f32> {
        let mut states = Vec::with_capacity(self.s.len() + self.q.len());
        for (s, q) in self.s.chunks(num_levels).zip(self.q.chunks(num_levels)) {
            states.extend(s.iter().map(|&s| s as f32));
            states.extend(q.iter().map(|q| (q * GRAMS_PER_KG) as f32));
        }
        states
    }

    /// Returns the surface forcing, `[columns, 3]`.
    fn surface(&self) -> Vec<f32> {
        (0..self.num_columns()).flat_map(|column| Flux::ALL.map(|flux| self.flux(flux)[column] as f32)).collect()
    }

    /// Returns an error if an array has the wrong length, or a value that cannot be in its units.
    fn check(&self, num_levels: usize) -> Result<()> {
        let num_columns = self.num_columns();
        InputArray { name: "s", values: self.s, num_levels, plausible: 100.0..=5000.0, units: "K" }
            .check(num_columns)?;
        InputArray { name: "q", values: self.q, num_levels, plausible: -0.1..=0.1, units: "kg/kg" }
            .check(num_columns)?;
        for flux in Flux::ALL {
            let values = self.flux(flux);
            InputArray { name: flux.name(), values, num_levels: 1, plausible: -1e5..=1e5, units: Flux::UNITS }
                .check(num_columns)?;
        }
        Ok(())
    }
}

/// One `[columns, levels]` field of [`Columns`], with the values that it can have.
struct InputArray<'a> {
    name: &'static str,
    values: &'a [f64],
    num_levels: usize,
    plausible: RangeInclusive<f64>,
    units: &'static str,
}

impl InputArray<'_> {
    fn check(self, num_columns: usize) -> Result<()> {
        let Self { name, values, num_levels, plausible, units } = self;
        let expected_len = num_columns * num_levels;
        if values.len() != expected_len {
            return Err(Error::input(
                format!("`{name}`"),
                format!("it has {} values, and {num_columns} columns need {expected_len}", values.len()),
                "give every input for the same columns, on the model's levels",
            ));
        }
        let Some(index) = values.iter().position(|value| !plausible.contains(value)) else { return Ok(()) };
        let level = if num_levels > 1 { format!(", level {} from below", index % num_levels) } else { String::new() };
        Err(Error::input(
            format!("`{name}` in column {}{level}, counting from 0", index / num_levels),
            format!("{} is outside {} to {}", values[index], plausible.start(), plausible.end()),
            format!("give it in {units}, and check the layout of the array"),
        ))
    }
}
