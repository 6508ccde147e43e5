//! The list of commands. Each has its flags in its own file.

use std::sync::LazyLock;

use clap::{Parser, Subcommand, value_parser};

use super::bench::BenchArgs;
use super::chat::ChatArgs;
use super::classifier::ClassifierArgs;
use super::compare::CompareArgs;
use super::convert::{ImportArgs, TransferArgs};
use super::doctor::DoctorArgs;
use super::eval::EvalArgs;
use super::export::ExportArgs;
use super::generate::GenerateArgs;
use super::init::InitArgs;
use super::inspect::InspectArgs;
use super::mix::MixArgs;
#[cfg(feature = "physics")]
use super::physics::Physics;
use super::predict::PredictArgs;
use super::routing::RoutingCommand;
use super::score::ScoreArgs;
#[cfg(feature = "serve")]
use super::serve::ServeArgs;
use super::sweep::SweepArgs;
use super::train::TrainArgs;
use crate::backend::{DefaultBackend, DeviceInfo};

static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("{} on {}", env!("CARGO_PKG_VERSION"), DefaultBackend::describe()));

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
    Init(InitArgs),
    /// Train an adapter, and compare it with the base model on the test rows
    #[command(after_help = "Example:\n  temper train configs/quickstart.toml --set train.steps=20 --out runs/short")]
    Train(TrainArgs),
    /// Answer every row of a file with a finished run, with probabilities for labels
    #[command(after_help = "Example:\n  temper predict runs/tickets new.csv --out labelled.csv")]
    Predict(PredictArgs),
    /// Put runs side by side on the same rows
    #[command(after_help = "Example:\n  temper compare runs/first runs/second")]
    Compare(CompareArgs),
    /// Train a grid of settings and seeds, and pick the best on validation rows
    #[command(after_help = "Example:\n  temper sweep tickets.toml --grid train.steps=1,200 --grid seed=0,1")]
    Sweep(SweepArgs),
    /// Score a model, an adapter or a file of predictions on a task
    #[command(after_help = "Example:\n  temper eval configs/quickstart.toml --adapter runs/quickstart")]
    Eval(EvalArgs),
    /// Answer a prompt, or a file of prompts
    #[command(
        after_help = "Example:\n  temper generate --model HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'"
    )]
    Generate(Box<GenerateArgs>),
    /// Talk with a model or an adapter in the terminal
    #[command(after_help = "Example:\n  temper chat --adapter runs/chat --compare")]
    Chat(ChatArgs),
    /// Give the log-probability of each token of some texts
    #[command(
        after_help = "Example:\n  temper score --model HuggingFaceTB/SmolLM2-135M-Instruct --input texts.jsonl --json"
    )]
    Score(ScoreArgs),
    /// Answer requests in OpenAI's HTTP interface, with one model and many adapters
    #[command(
        after_help = "Example:\n  temper serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter support=runs/quickstart"
    )]
    #[cfg(feature = "serve")]
    Serve(ServeArgs),
    /// Describe a model, an adapter, a run or a config
    #[command(after_help = "Example:\n  temper inspect configs/quickstart.toml")]
    Inspect(InspectArgs),
    /// Write a model with its adapter for other tools
    #[command(
        after_help = "Example:\n  temper export --model MODEL --adapter runs/chat --format merged --out tuned\n  temper export --adapter runs/chat --format gguf --quantize q8_0 --out tuned-gguf"
    )]
    Export(ExportArgs),
    /// Score and select the experts of a mixture-of-experts model
    #[command(subcommand, after_help = "Example:\n  temper routing score configs/esft.toml --out scored")]
    Routing(RoutingCommand),
    /// Combine experts with fixed weights into one
    #[command(after_help = "Example:\n  temper mix --model MODEL runs/topics=0.7 runs/reviews=0.3 --out blend")]
    Mix(MixArgs),
    /// Train the expert that picks among the others in a folder
    #[command(
        after_help = "Example:\n  temper classifier experts\n  temper generate --model MODEL --experts experts 'Great sound!'"
    )]
    Classifier(ClassifierArgs),
    /// Carry an expert over to another model of the same shape
    #[command(after_help = "Example:\n  temper transfer runs/topics --model OTHER_MODEL --out carried")]
    Transfer(TransferArgs),
    /// Convert an expert from the Transformer² reference code
    #[command(after_help = "Example:\n  temper import policy_params.pt --model MODEL --out imported")]
    Import(ImportArgs),
    /// Train, judge and export stable column physics for an atmospheric model
    #[command(subcommand, after_help = "Example:\n  temper physics train configs/physics.toml")]
    #[cfg(feature = "physics")]
    Physics(Physics),
    /// Check that this build computes correctly on this machine
    #[command(after_help = "Example:\n  temper doctor --device 1")]
    Doctor(DoctorArgs),
    /// Time generation and training on this machine, with random weights in a real model's shape
    #[command(after_help = "Example:\n  temper bench lora-step generate-32 --shape qwen3-0.6b")]
    Bench(BenchArgs),
    /// Print the completions for a shell
    #[command(after_help = "Example:\n  temper completions bash > ~/.local/share/bash-completion/completions/temper")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}
