//! The commands and their flags.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

use super::init::Init;
use super::physics::Physics;
use super::routing::Routing;
use super::serve::Serve;
use crate::backend::{Hardware, Selected};
use crate::config::{Config, Precision};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::monitor::Monitor;
use crate::task::dispatch::{Dispatch, Experts};
use crate::task::{Split, Steering};

static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("{} on {}", env!("CARGO_PKG_VERSION"), Selected::describe()));

/// Specialises pretrained language models on the machine you already have.
#[derive(Parser)]
#[command(after_help = "Example:\n  temper init tickets.csv\n  temper train tickets.toml", name = "temper", version = VERSION.as_str())]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Threads to compute with; results do not depend on it [default: all cores]
    #[arg(long, global = true, value_name = "N", value_parser = value_parser!(u16).range(1..=1024), display_order = 100)]
    pub threads: Option<u16>,
    /// The card to compute on, as `temper doctor` numbers them [default: the first, or one for each rank]
    #[arg(long, global = true, value_name = "N", display_order = 100)]
    pub device: Option<usize>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Look at a file of data, and write a config that fits it
    #[command(after_help = "Example:\n  temper init tickets.csv\n  temper train tickets.toml")]
    Init(Init),
    /// Train an adapter, and compare it with the base model on the test rows
    #[command(after_help = "Example:\n  temper train configs/quickstart.toml --set train.steps=20 --out runs/short")]
    Train(Train),
    /// Score a model, an adapter or a file of predictions on a task
    #[command(after_help = "Example:\n  temper eval configs/quickstart.toml --adapter runs/quickstart")]
    Eval(Eval),
    /// Answer a prompt, or a file of prompts
    #[command(
        after_help = "Example:\n  temper generate --model HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'"
    )]
    Generate(Box<Generate>),
    /// Give the log-probability of each token of some texts
    #[command(
        after_help = "Example:\n  temper score --model HuggingFaceTB/SmolLM2-135M-Instruct --input texts.jsonl --json"
    )]
    Score(Score),
    /// Answer requests in OpenAI's HTTP interface, with one model and many adapters
    #[command(
        after_help = "Example:\n  temper serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter support=runs/quickstart"
    )]
    Serve(Serve),
    /// Describe a model, an adapter, a run or a config
    #[command(after_help = "Example:\n  temper inspect configs/quickstart.toml")]
    Inspect(Inspect),
    /// Write a model with its adapter for other tools
    #[command(after_help = "Example:\n  temper export --model MODEL --adapter runs/chat --format merged --out tuned")]
    Export(Export),
    /// Score and select the experts of a mixture-of-experts model
    #[command(subcommand, after_help = "Example:\n  temper routing score configs/esft.toml --out scored")]
    Routing(Routing),
    /// Combine experts with fixed weights into one
    #[command(after_help = "Example:\n  temper mix --model MODEL runs/topics=0.7 runs/reviews=0.3 --out blend")]
    Mix(Mix),
    /// Train the expert that picks among the others in a folder
    #[command(
        after_help = "Example:\n  temper classifier experts\n  temper generate --model MODEL --experts experts 'Great sound!'"
    )]
    Classifier(Classifier),
    /// Carry an expert over to another model of the same shape
    #[command(after_help = "Example:\n  temper transfer runs/topics --model OTHER_MODEL --out carried")]
    Transfer(Transfer),
    /// Convert an expert from the Transformer² reference code
    #[command(after_help = "Example:\n  temper import policy_params.pt --model MODEL --out imported")]
    Import(Import),
    /// Train, judge and export stable column physics for an atmospheric model
    #[command(subcommand, after_help = "Example:\n  temper physics train configs/physics.toml")]
    Physics(Physics),
    /// Check that this build computes correctly on this machine
    #[command(after_help = "Example:\n  temper doctor --device 1")]
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the completions for a shell
    #[command(after_help = "Example:\n  temper completions bash > ~/.local/share/bash-completion/completions/temper")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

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
        Ranks::arrange(self.tp.into(), self.pp.into(), format!("--tp {} --pp {}", self.tp, self.pp))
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
pub struct Train {
    #[command(flatten)]
    pub config: ConfigArguments,
    /// The run's folder [default: runs/<the config's name>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Go on from the folder's checkpoint
    #[arg(long)]
    pub resume: bool,
}

#[derive(Args)]
pub struct DispatchArguments {
    /// A folder of experts, of which the model picks one or none for each input
    #[arg(long, value_name = "DIR", conflicts_with = "adapter")]
    experts: Option<PathBuf>,
    /// How it picks [default: classifier if the folder has one, else prompt]
    #[arg(long, value_name = "HOW", requires = "experts")]
    #[arg(value_parser = one_of(&[("prompt", Dispatch::Prompt), ("classifier", Dispatch::Classifier)]))]
    dispatch: Option<Dispatch>,
}

impl DispatchArguments {
    pub fn load(&self, monitor: &dyn Monitor) -> Result<Option<Experts>> {
        self.experts.as_ref().map(|folder| Experts::load(folder, self.dispatch, monitor)).transpose()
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
    pub fn sweep(&self) -> Vec<Steering> {
        let betas = self.beta.iter().copied().map(Some).chain(self.beta.is_empty().then_some(None));
        betas
            .map(|beta| Steering { beta, temperature: self.temperature, top_k: self.top_k, mask: self.mask.clone() })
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
pub struct Eval {
    #[command(flatten)]
    pub config: ConfigArguments,
    /// An adapter folder, a run folder, or a folder of PEFT or ESFT
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    #[command(flatten)]
    pub dispatch: DispatchArguments,
    /// The rows to score [default: test, or validation if there is none]
    #[arg(long, value_parser = split())]
    pub split: Option<Split>,
    /// Grade the `text` of this file's rows, in the split's order, and load no model
    #[arg(long, value_name = "FILE", conflicts_with_all = ["adapter", "experts"])]
    pub predictions: Option<PathBuf>,
    /// Save every reply with its verdict to this new file, as JSON lines [default: a new file in runs/]
    #[arg(long, value_name = "FILE")]
    pub outputs: Option<PathBuf>,
    /// Compare with the saved outputs of another evaluation on the same rows
    #[arg(long, value_name = "FILE")]
    pub against: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub steering: SteeringArguments,
    #[command(flatten)]
    pub division: Division,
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

#[derive(Args)]
pub struct Generate {
    #[command(flatten)]
    pub model: ModelArguments,
    #[command(flatten)]
    pub dispatch: DispatchArguments,
    /// The user's turn
    #[arg(required_unless_present = "input", conflicts_with = "input")]
    pub prompt: Option<String>,
    /// Rows with `prompt` or `messages`
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "as_trained"])]
    pub raw: bool,
    /// Use the system turn, prompt, prefill, labels, limits and temperature that the adapter was trained with
    #[arg(long)]
    pub as_trained: bool,
    /// A system turn for conversations that have none
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// The start of the reply
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prefill: Option<String>,
    /// Allow only these replies; repeat it for each
    #[arg(long, value_name = "LABEL", allow_hyphen_values = true, conflicts_with_all = ["stop", "min_new_tokens", "max_new_tokens"])]
    pub choice: Vec<String>,
    /// End a reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// The most tokens in a reply [default: 256]
    #[arg(long, value_name = "N")]
    pub max_new_tokens: Option<usize>,
    /// Forbid end tokens until a reply has this many
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub min_new_tokens: usize,
    /// Print one JSON line for each reply
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub steering: SteeringArguments,
    /// Sample only from the likeliest tokens that reach this probability
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// The seed of the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub division: Division,
}

#[derive(Args)]
pub struct Score {
    #[command(flatten)]
    pub model: ModelArguments,
    /// Rows with `text`
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// Print one JSON line for each row
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub division: Division,
}

#[derive(Args)]
pub struct Inspect {
    /// A config file, a run or adapter folder, a model folder or a Hugging Face name
    pub path: PathBuf,
    /// Override a key of a config
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// How many of a config's examples to show
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub examples: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(mut_arg("precision", |arg| arg.help("The number format of a merged model; auto is f32 if there is an adapter")))]
pub struct Export {
    #[command(flatten)]
    pub model: ModelArguments,
    /// What to write
    #[arg(long)]
    pub format: Format,
    /// A new folder for it
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Cut an SVF expert to a LoRA of this rank [default: as high as is exact]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub rank: Option<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// A complete Hugging Face folder
    Merged,
    /// A LoRA that PEFT loads
    Peft,
    /// Trained experts, as the ESFT code loads them
    Esft,
}

#[derive(Args)]
pub struct NewAdapter {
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

#[derive(Args)]
pub struct Mix {
    /// Adapter or run folders, each with a weight; without any, all weigh the same and add up to 1
    #[arg(required = true, value_name = "EXPERT[=WEIGHT]", value_parser = weighted)]
    pub experts: Vec<(PathBuf, Option<f32>)>,
    /// Divide the weights by the sum of their sizes
    #[arg(long)]
    pub normalize: bool,
    #[command(flatten)]
    pub new: NewAdapter,
}

fn weighted(text: &str) -> std::result::Result<(PathBuf, Option<f32>), &'static str> {
    match text.rsplit_once('=').filter(|_| !Path::new(text).exists()) {
        None => Ok((text.into(), None)),
        Some((folder, weight)) => match weight.parse::<f32>() {
            Ok(weight) if weight.abs() <= 1e6 => Ok((folder.into(), Some(weight))),
            _ => Err("write the weight as a number within a million of 0, as in runs/a=0.7"),
        },
    }
}

#[derive(Args)]
pub struct Classifier {
    /// A folder with the run folder of each expert; the new run goes to its `classifier`
    pub experts: PathBuf,
    /// Rows with inputs that no expert is for [default: some everyday requests]
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    pub other: Option<PathBuf>,
    /// Override a key of the classifier's config, such as train.steps=100
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Go on from the classifier's checkpoint
    #[arg(long)]
    pub resume: bool,
}

#[derive(Args)]
pub struct Transfer {
    /// An adapter folder or a run folder
    pub adapter: PathBuf,
    #[command(flatten)]
    pub new: NewAdapter,
}

#[derive(Args)]
pub struct Import {
    /// A policy_params.pt or learnable_params.pt; no code in it is run
    pub file: PathBuf,
    #[command(flatten)]
    pub new: NewAdapter,
}

/// A parser of named values that keeps `clap` out of the library's public types.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.iter().map(|(name, _)| name))
        .try_map(|given| values.iter().find(|(name, _)| *name == given).map(|(_, value)| *value).ok_or("unknown value"))
}

pub fn split() -> impl TypedValueParser<Value = Split> {
    one_of(&[("train", Split::Train), ("validation", Split::Validation), ("test", Split::Test)])
}

pub fn precision() -> impl TypedValueParser<Value = Precision> {
    one_of(&[("auto", Precision::Auto), ("f32", Precision::F32), ("bf16", Precision::Bf16), ("int8", Precision::Int8)])
}
