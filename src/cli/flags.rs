//! Flags that several commands share.

use crate::config::{Config, Precision};
use crate::distributed::ParallelGroups;
use crate::task::dispatch::{AdapterRouter, DispatchMode};
use crate::task::{DecodingOverrides, Split};
use crate::util::error::Result;
use crate::util::monitor::Monitor;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args, value_parser};
use std::path::PathBuf;

#[derive(Args)]
#[command(next_help_heading = "A model over several ranks")]
pub struct Division {
    /// Divide each matrix among this many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    tp: u16,
    /// Divide the layers among this many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pp: u16,
}

impl Division {
    pub fn arrange(&self) -> Result<()> {
        ParallelGroups::init_model_parallel(
            self.tp.into(),
            self.pp.into(),
            format!("--tp {} --pp {}", self.tp, self.pp),
        )
    }
}

#[derive(Args)]
pub struct ConfigArguments {
    /// A TOML file
    pub config: PathBuf,
    /// Override a key of the config, such as train.steps=10
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl ConfigArguments {
    pub fn load(&self) -> Result<Config> {
        self.load_with(&[])
    }

    /// With `overrides` after the user's.
    pub fn load_with(&self, overrides: &[&str]) -> Result<Config> {
        Config::load(
            &self.config,
            &Vec::from_iter(self.set.iter().map(String::as_str).chain(overrides.iter().copied())),
        )
    }
}

#[derive(Args)]
pub struct AsTrained {
    /// Use an adapter with the system turn, prompt, labels, limits and temperature that it was trained with
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub as_trained: bool,
}

#[derive(Args)]
pub struct DispatchArguments {
    /// A folder of experts, of which the model picks one or none for each input
    #[arg(long, value_name = "DIR", conflicts_with = "adapter")]
    experts: Option<PathBuf>,
    /// How it picks; a small model does worse than chance by prompt [default: classifier]
    #[arg(long, value_name = "HOW", requires = "experts", value_parser = dispatch())]
    dispatch: Option<DispatchMode>,
}

impl DispatchArguments {
    pub fn load(&self, monitor: &dyn Monitor) -> Result<Option<AdapterRouter>> {
        let Some(folder) = &self.experts else { return Ok(None) };
        let experts = AdapterRouter::load(folder, self.dispatch, monitor)?;
        experts.check_can_route().map(|()| Some(experts))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling and steering")]
pub struct SteeringArguments {
    /// 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = within(0.0))]
    pub temperature: Option<f32>,
    /// Sample only from the K likeliest tokens; 0 is all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// How strongly the value heads of ILQL steer; several, as in 0,1,4, make a sweep [default: as saved with them]
    #[arg(long, value_name = "B", value_delimiter = ',', allow_hyphen_values = true, value_parser = within(-1e6))]
    pub beta: Vec<f32>,
    /// A JSON object that lists for a token those that may follow it
    #[arg(long, value_name = "FILE")]
    pub mask: Option<PathBuf>,
}

impl SteeringArguments {
    /// One for each beta.
    pub fn sweep(&self) -> Vec<DecodingOverrides> {
        let betas = self.beta.iter().copied().map(Some).chain(self.beta.is_empty().then_some(None));
        betas
            .map(|beta| DecodingOverrides {
                beta,
                temperature: self.temperature,
                top_k: self.top_k,
                mask: self.mask.clone(),
            })
            .collect()
    }

    pub fn is_given(&self) -> bool {
        self.temperature.is_some() || self.top_k.is_some() || !self.beta.is_empty() || self.mask.is_some()
    }
}

fn within(lowest: f32) -> impl Fn(&str) -> std::result::Result<f32, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| (lowest..=1e6).contains(number));
        number.ok_or_else(|| format!("write a number from {lowest} to a million"))
    }
}

#[derive(Args)]
pub struct ModelArguments {
    /// A Hugging Face name, a folder, or a checkpoint of trlX or NeMo
    #[arg(long)]
    pub model: String,
    /// An adapter folder, a run folder, or a folder of PEFT or ESFT
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// The weights' number format; auto keeps the checkpoint's values
    #[arg(long, value_name = "P", default_value = "auto")]
    #[arg(value_parser = precision())]
    pub precision: Precision,
}

/// A parser of named values that keeps `clap` out of the library's public types.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.iter().map(|(name, _)| name))
        .try_map(|given| values.iter().find(|(name, _)| *name == given).map(|(_, value)| *value).ok_or("unknown value"))
}

pub fn dispatch() -> impl TypedValueParser<Value = DispatchMode> {
    one_of(&[("prompt", DispatchMode::Prompt), ("classifier", DispatchMode::Classifier)])
}

pub fn split_parser() -> impl TypedValueParser<Value = Split> {
    one_of(&[("train", Split::Train), ("validation", Split::Validation), ("test", Split::Test)])
}

pub fn precision() -> impl TypedValueParser<Value = Precision> {
    one_of(&[("auto", Precision::Auto), ("f32", Precision::F32), ("bf16", Precision::Bf16), ("int8", Precision::Int8)])
}
