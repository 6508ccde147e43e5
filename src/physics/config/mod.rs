//! The keys of a physics config and their defaults. `docs/physics.md` explains each.

pub mod mapping;
mod yaml;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::mapping::Mapping;
use super::units::Quantity;
use crate::config::{ConfigFile, FORMAT_VERSION};
use crate::optim::Schedule;
use crate::util::error::Result;

pub const MANUAL: &str = "docs/physics.md";
/// What stands in place of a file for the simulated column.
pub const SYNTHETIC: &str = "synthetic";

/// What to train on and how: a TOML or YAML file, as described in `docs/physics.md`.
#[derive(Debug, Clone)]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) document: ConfigFile,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub format_version: Option<u64>,
    pub seed: u64,
    pub data: DataSettings,
    pub model: ModelSettings,
    pub train: TrainSettings,
    pub eval: EvalSettings,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataSettings {
    pub train: PathBuf,
    pub validation: Option<PathBuf>,
    pub test: Option<PathBuf>,
    pub validation_share: f64,
    pub test_share: f64,
    /// In states, so 2 is one step.
    pub window: usize,
    pub stride: usize,
    pub units: Units,
    pub variables: Mapping,
}

impl Default for DataSettings {
    fn default() -> Self {
        Self {
            train: PathBuf::new(),
            validation: None,
            test: None,
            validation_share: 0.15,
            test_share: 0.15,
            window: 20,
            stride: 1,
            units: Units::default(),
            variables: Mapping::default(),
        }
    }
}

/// Of an `.npz` that another program wrote.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Units {
    pub s: Option<String>,
    pub q: Option<String>,
}

/// Stored with every network, so a new key's default must leave the physics of older files as it is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelSettings {
    pub hidden: usize,
    pub skip: bool,
    pub normalization: Normalization,
    /// What an output of 1 stands for, in K/day and g/kg/day.
    pub output_scale: [f64; 2],
    /// How many of the lowest levels of `s` and of `q` the network sees.
    pub input_levels: Option<[usize; 2]>,
    pub relaxation_days: Option<f64>,
    pub limiter: Limiter,
    pub scheme: Scheme,
    pub substeps: usize,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self {
            hidden: 128,
            skip: true,
            normalization: Normalization::Variable,
            output_scale: [1.0, 1.0],
            input_levels: None,
            relaxation_days: None,
            limiter: Limiter::Conserving,
            scheme: Scheme::Split,
            substeps: 1,
        }
    }
}

/// What has a scale of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Normalization {
    Variable,
    Level,
}

/// What keeps the humidity from turning negative.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limiter {
    Off,
    Floor,
    /// The floor, and the air cools by the latent heat of the water that it adds.
    Conserving,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scheme {
    /// Advection first, with the step's mean forcing. The network sees its result.
    Split,
    /// Both from the state and the forcing at the step's start.
    Euler,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossMode {
    #[serde(alias = "paper")]
    Mad,
    Mse,
    Uwnet,
    RawMad,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrainSettings {
    pub steps: usize,
    pub epochs: Option<f64>,
    pub batch_size: usize,
    pub learning_rate: f64,
    pub schedule: Schedule,
    pub warmup_steps: usize,
    pub max_grad_norm: f64,
    pub loss: LossMode,
    pub l2: f64,
    pub noise: f64,
    pub eval_every: usize,
    pub patience: Option<usize>,
    pub checkpoint_every: usize,
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            steps: 600,
            epochs: None,
            batch_size: 200,
            learning_rate: 0.01,
            schedule: Schedule::Constant,
            warmup_steps: 0,
            max_grad_norm: 1.0,
            loss: LossMode::Mad,
            l2: 0.0,
            noise: 0.0,
            eval_every: 50,
            patience: None,
            checkpoint_every: 50,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EvalSettings {
    pub leads: usize,
    /// The steps of a long run.
    pub long_run: usize,
    /// How far it may stray from the training mean, in K and g/kg.
    pub bounds: [f64; 2],
}

impl Default for EvalSettings {
    fn default() -> Self {
        Self { leads: 20, long_run: 1000, bounds: [25.0, 25.0] }
    }
}

impl Config {
    /// Reads a file and applies `overrides` of the form `train.steps=10`.
    ///
    /// Paths in the file are relative to it, and those in overrides to the working directory.
    pub fn load(path: impl AsRef<Path>, overrides: &[&str]) -> Result<Self> {
        let path = path.as_ref();
        let (mut document, text) = ConfigFile::open(path, MANUAL)?;
        let is_yaml =
            path.extension().is_some_and(|end| ["yaml", "yml"].iter().any(|name| end.eq_ignore_ascii_case(name)));
        let mut table = if is_yaml { yaml::table(path, &text, &mut document)? } else { document.parse_toml(&text)? };
        document.apply_overrides(&mut table, overrides)?;
        let mut settings: Settings = document.deserialize(&mut table)?;
        document.check_ranges(settings.ranges())?;

        let DataSettings { train, validation, test, .. } = &mut settings.data;
        if train != Path::new(SYNTHETIC) {
            *train = document.resolve_path("data.train", train);
        }
        document.resolve_optional_path("data.validation", validation);
        document.resolve_optional_path("data.test", test);
        settings.format_version = Some(FORMAT_VERSION);
        Ok(Self { settings, document })
    }
}

/// Whether a value is one that its key may have, with the key and those values.
type Range = (&'static str, bool, &'static str);

fn is_positive(value: f64) -> bool {
    (1e-12..=1e6).contains(&value)
}

impl DataSettings {
    pub fn ranges(&self) -> [Range; 7] {
        let knows = |quantity: Quantity, units: &Option<String>| {
            units.as_ref().is_none_or(|units| quantity.conversion(units).is_some_and(|(_, offset)| offset == 0.0))
        };
        [
            (
                "data.train",
                !self.train.as_os_str().is_empty(),
                "a netCDF or .npz file, a prepared folder, or \"synthetic\"",
            ),
            ("data.test_share", (0.0..1.0).contains(&self.test_share), "at least 0 and below 1"),
            (
                "data.validation_share",
                (0.0..1.0 - self.test_share).contains(&self.validation_share),
                "at least 0, and below 1 together with the test share",
            ),
            ("data.window", (2..=10_000).contains(&self.window), "between 2 and 10000 states"),
            ("data.stride", self.stride > 0, "at least 1"),
            ("data.units.s", knows(Quantity::Heat, &self.units.s), "K or J/kg"),
            ("data.units.q", knows(Quantity::Water, &self.units.q), "g/kg or kg/kg"),
        ]
    }
}

impl ModelSettings {
    pub fn ranges(&self) -> [Range; 4] {
        [
            ("model.hidden", (1..=16_384).contains(&self.hidden), "between 1 and 16384"),
            ("model.output_scale", self.output_scale.into_iter().all(is_positive), "two numbers above 0"),
            ("model.relaxation_days", self.relaxation_days.is_none_or(is_positive), "above 0"),
            ("model.substeps", (1..=1000).contains(&self.substeps), "between 1 and 1000"),
        ]
    }
}

impl Settings {
    fn ranges(&self) -> impl Iterator<Item = Range> {
        let Self { format_version, data, model, train, eval, .. } = self;
        let is_moderate = |value: f64| (0.0..=1e6).contains(&value);
        let own = [
            ("format_version", format_version.is_none_or(|version| version == FORMAT_VERSION), "1"),
            ("train.epochs", train.epochs.is_none_or(is_positive), "above 0 and at most a million"),
            ("train.batch_size", train.batch_size > 0, "at least 1"),
            ("train.learning_rate", is_positive(train.learning_rate), "above 0"),
            ("train.max_grad_norm", is_moderate(train.max_grad_norm), "above 0, or 0 for no clipping"),
            ("train.l2", is_moderate(train.l2), "0 or more"),
            ("train.noise", is_moderate(train.noise), "0 or more"),
            ("train.patience", train.patience != Some(0), "at least 1"),
            ("eval.leads", eval.leads > 0, "at least 1"),
            ("eval.long_run", (1..=1_000_000).contains(&eval.long_run), "between 1 and a million"),
            ("eval.bounds", eval.bounds.into_iter().all(is_positive), "two numbers above 0"),
        ];
        data.ranges().into_iter().chain(model.ranges()).chain(own)
    }
}
