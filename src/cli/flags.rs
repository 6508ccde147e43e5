//! Flags that several commands share.
//!
//! The doc comment of a field is its line in `--help`.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args, value_parser};
use serde_json::{Map, Value};

use crate::adapter::Adapter;
use crate::api::AdapterSet;
use crate::config::{Config, Precision};
use crate::distributed::ParallelGroups;
use crate::generate::{JsonSchema, read_schema};
use crate::task::dispatch::DispatchMode;
use crate::task::{DecodingOverrides, Split};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

const PRECISIONS: &[(&str, Precision)] = &[
    ("auto", Precision::Auto),
    ("f32", Precision::F32),
    ("bf16", Precision::Bf16),
    ("int8", Precision::Int8),
    ("int4", Precision::Int4),
];

#[derive(Args)]
#[command(next_help_heading = "A model over several ranks")]
pub struct ParallelismArgs {
    /// Divide each matrix among this many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    tp: u16,
    /// Divide the layers among this many ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pp: u16,
}

impl ParallelismArgs {
    /// Divides the ranks into groups for tensor parallelism and pipeline parallelism.
    pub fn init(&self) -> Result<()> {
        let location = format!("--tp {} --pp {}", self.tp, self.pp);
        ParallelGroups::init_model_parallel(self.tp.into(), self.pp.into(), location)
    }
}

#[derive(Args)]
pub struct ConfigArgs {
    /// A TOML file
    pub config: PathBuf,
    /// Override a key of the config, such as train.steps=10
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl ConfigArgs {
    pub fn load(&self) -> Result<Config> {
        self.load_with(&[])
    }

    /// Loads the config with `extra_overrides` after the user's.
    pub fn load_with(&self, extra_overrides: &[&str]) -> Result<Config> {
        let mut overrides: Vec<&str> = self.set.iter().map(String::as_str).collect();
        overrides.extend(extra_overrides);
        Config::load(&self.config, &overrides)
    }
}

#[derive(Args)]
pub struct AsTrainedArgs {
    /// Use an adapter with the system turn, prompt, labels, limits and temperature that it was trained with
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub as_trained: bool,
}

#[derive(Args)]
pub struct ReplyFormatArgs {
    /// A JSON schema that every reply keeps to
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// A variable for the chat template, such as enable_thinking=false; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_template_variable)]
    template_variable: Vec<(String, Value)>,
}

impl ReplyFormatArgs {
    /// Reads the schema, and checks it before any model is loaded.
    pub fn read_schema(&self) -> Result<Option<Value>> {
        let Some(path) = &self.schema else { return Ok(None) };
        let schema = read_schema(path)?;
        JsonSchema::new(schema.clone(), &path.display())?;
        Ok(Some(schema))
    }

    pub fn template_variables(&self) -> Map<String, Value> {
        self.template_variable.iter().cloned().collect()
    }
}

/// Parses `NAME=VALUE`. A value that is not JSON is a text.
fn parse_template_variable(text: &str) -> std::result::Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, as in enable_thinking=false")?;
    if ["True", "False"].contains(&value) {
        return Err("write true or false in lower case");
    }
    Ok((name.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

#[derive(Args)]
pub struct DispatchArgs {
    /// A folder of experts, of which the model picks one or none for each input
    #[arg(long, value_name = "DIR", conflicts_with = "adapter")]
    experts: Option<PathBuf>,
    /// How it picks; a small model does worse than chance by prompt [default: classifier]
    #[arg(long, value_name = "HOW", requires = "experts", value_parser = dispatch_parser())]
    dispatch: Option<DispatchMode>,
}

impl DispatchArgs {
    /// Loads the adapters of `--experts`, if it is given, and checks that dispatch can pick among them.
    pub fn load(&self, monitor: &dyn Monitor) -> Result<Option<AdapterSet>> {
        let Some(folder) = &self.experts else { return Ok(None) };
        let adapters = AdapterSet::load(folder, self.dispatch.unwrap_or(DispatchMode::Classifier), monitor)?;
        adapters.check_dispatch()?;
        Ok(Some(adapters))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling and steering")]
pub struct SteeringArgs {
    /// 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = number_from(0.0))]
    pub temperature: Option<f32>,
    /// Sample only from the K likeliest tokens; 0 is all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// How strongly the value heads of ILQL steer; several, as in 0,1,4, make a sweep [default: as saved with them]
    #[arg(long, value_name = "B", value_delimiter = ',', allow_hyphen_values = true, value_parser = number_from(-1e6))]
    pub beta: Vec<f32>,
    /// A JSON object that lists for a token those that may follow it
    #[arg(long, value_name = "FILE")]
    pub mask: Option<PathBuf>,
}

impl SteeringArgs {
    /// Returns the settings for each beta, or one set of settings if no beta is given.
    pub fn sweep(&self) -> Vec<DecodingOverrides> {
        let with_beta = |beta| DecodingOverrides {
            beta,
            temperature: self.temperature,
            top_k: self.top_k,
            mask: self.mask.clone(),
        };
        if self.beta.is_empty() {
            return vec![with_beta(None)];
        }
        self.beta.iter().map(|&beta| with_beta(Some(beta))).collect()
    }

    /// Returns whether any of these flags is given.
    pub fn is_given(&self) -> bool {
        self.temperature.is_some() || self.top_k.is_some() || !self.beta.is_empty() || self.mask.is_some()
    }
}

/// Returns a parser of a number from `lowest` to a million.
fn number_from(lowest: f32) -> impl Fn(&str) -> std::result::Result<f32, String> + Clone {
    move |text| match text.trim().parse() {
        Ok(number) if (lowest..=1e6).contains(&number) => Ok(number),
        _ => Err(format!("write a number from {lowest} to a million")),
    }
}

#[derive(Args)]
pub struct ModelArgs {
    /// A Hugging Face name, a folder, or a checkpoint of trlX or NeMo [default: the adapter's own]
    #[arg(long)]
    pub model: Option<String>,
    /// An adapter folder, a run folder, or a folder of PEFT or ESFT
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// The weights' number format; auto keeps the checkpoint's values [default: the adapter's int8 or int4, or auto]
    #[arg(long, value_name = "P", value_parser = precision_parser())]
    pub precision: Option<Precision>,
}

impl ModelArgs {
    pub fn load_adapter(&self) -> Result<Option<Adapter>> {
        self.adapter.as_ref().map(Adapter::load).transpose()
    }
}

/// Returns the `given` precision. Without one it is int8 or int4 if all `adapters` were trained on that, and else auto.
pub fn precision_for<'a>(given: Option<Precision>, adapters: impl IntoIterator<Item = &'a Adapter>) -> Precision {
    let mut quantizations = adapters.into_iter().map(Adapter::quantization);
    let first = quantizations.next().flatten();
    let shared = first.filter(|_| quantizations.all(|other| other == first));
    given.or(shared.map(Precision::of)).unwrap_or(Precision::Auto)
}

#[derive(Args)]
pub struct KvCacheArgs {
    /// The memory for the sequences that are generated together [default: 1.5, or half of a GPU's free memory]
    #[arg(long, value_name = "GB", value_parser = parse_gigabytes)]
    pub kv_cache_gb: Option<f64>,
}

fn parse_gigabytes(text: &str) -> std::result::Result<f64, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(gigabytes) if gigabytes.is_finite() && gigabytes > 0.0 => Ok(gigabytes),
        _ => Err("write a number above 0"),
    }
}

#[derive(Args)]
pub struct NewAdapterArgs {
    /// A Hugging Face name or a folder: the model that the new adapter is for
    #[arg(long)]
    pub model: String,
    /// A new folder for it
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// What it is good at, for dispatch
    #[arg(long, value_name = "TEXT")]
    pub description: Option<String>,
}

impl NewAdapterArgs {
    /// Returns the line that tells where the new adapter has been saved.
    pub fn saved_message(&self) -> String {
        format!("The adapter is in {}.\n", self.out.display())
    }
}

/// Returns a parser of `(name, value)` pairs. Unlike a derived `ValueEnum`, it keeps `clap` out of the library's public
/// types.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let value_of = |given: String| match values.iter().find(|(name, _)| *name == given) {
        Some((_, value)) => Ok(*value),
        None => Err("unknown value"),
    };
    PossibleValuesParser::new(values.iter().map(|(name, _)| name)).try_map(value_of)
}

pub fn dispatch_parser() -> impl TypedValueParser<Value = DispatchMode> {
    one_of(&[("prompt", DispatchMode::Prompt), ("classifier", DispatchMode::Classifier)])
}

pub fn split_parser() -> impl TypedValueParser<Value = Split> {
    one_of(&[("train", Split::Train), ("validation", Split::Validation), ("test", Split::Test)])
}

pub fn precision_parser() -> impl TypedValueParser<Value = Precision> {
    one_of(PRECISIONS)
}

/// Returns the value of `--precision` that asks for `precision`.
pub fn precision_name(precision: Precision) -> &'static str {
    let (name, _) = PRECISIONS.iter().find(|(_, listed)| *listed == precision).expect("every precision has a name");
    name
}
