//! The subcommands of `temper physics` and their flags.

use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, Subcommand, value_parser};

use crate::cli::flags::split_parser;
use crate::cli::train::TrainArgs;
use crate::physics::variables::PerVariable;
use crate::task::Split;

#[derive(Subcommand)]
pub enum Physics {
    /// Cut a netCDF or .npz record into training windows, split by time
    #[command(after_help = "Example:\n  temper physics prepare twpice.cdf --window 20 --out data/twpice")]
    Prepare(PrepareArgs),
    /// Train a network through rollouts, and evaluate it
    #[command(after_help = "Example:\n  temper physics train configs/physics.toml --set data.train=twpice.cdf")]
    Train(TrainArgs),
    /// Judge a network's accuracy and stability, with plots
    #[command(after_help = "Example:\n  temper physics eval runs/physics --set eval.long_run=10000")]
    Eval(EvalArgs),
    /// Couple a published Jacobian to gravity waves
    #[command(after_help = "Example:\n  temper physics waves nn_NNAll_20.json --input-levels 19,15")]
    Waves(WavesArgs),
    /// Write a network with its declarations for C and Fortran
    #[command(after_help = "Example:\n  temper physics export runs/physics --out exported")]
    Export(ExportArgs),
}

#[derive(Args)]
pub struct PrepareArgs {
    /// A netCDF or .npz file, or `synthetic` for the simulated column
    pub input: PathBuf,
    /// A new folder for train.npz, validation.npz and test.npz
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// A TOML file with the names, units, signs and scales of the variables; for an unknown file, one is written
    #[arg(long, value_name = "FILE")]
    pub mapping: Option<PathBuf>,
    /// The units of s and q in an .npz of another program, such as K,g/kg [default: told by their size]
    #[arg(long, value_name = "S,Q", value_parser = per_variable::<String>)]
    pub units: Option<PerVariable<String>>,
    /// The states in a window
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u16).range(2..=10_000))]
    pub window: u16,
    /// The steps from one window to the next
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub stride: u16,
    /// The share of the time that validates
    #[arg(long, value_name = "SHARE", default_value_t = 0.15)]
    pub validation_share: f64,
    /// The share of the time that tests, at the end
    #[arg(long, value_name = "SHARE", default_value_t = 0.15)]
    pub test_share: f64,
    /// Leave out the times at which a value is missing, in place of stopping
    #[arg(long)]
    pub skip_missing: bool,
    /// Do not check that the heat and water budgets close
    #[arg(long)]
    pub no_budget_check: bool,
    /// Compress the arrays
    #[arg(long)]
    pub compress: bool,
    /// Write 64-bit numbers
    #[arg(long)]
    pub f64: bool,
    /// Leave the initial state out of `target`, and give each step its mean forcing
    #[arg(long)]
    pub per_step: bool,
}

#[derive(Args)]
pub struct EvalArgs {
    /// A run's folder, or a config together with --model
    pub run: PathBuf,
    /// A run, an export or a physics.safetensors [default: the run's own, or a config's paths.checkpoint]
    #[arg(long, value_name = "PATH")]
    pub model: Option<PathBuf>,
    /// Override a key of the config, such as eval.leads=64 or data.test=other.nc
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The data to judge on [default: the last of train, validation and test that there is]
    #[arg(long, value_parser = split_parser())]
    pub split: Option<Split>,
    /// A new folder for the plots and files [default: the next free evaluation-N beside the config]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct WavesArgs {
    /// A JSON file in uwnet's layout
    pub jacobian: PathBuf,
    /// Keep only this many of the lowest inputs of s and of q
    #[arg(long, value_name = "S,Q", value_parser = per_variable::<usize>)]
    pub input_levels: Option<PerVariable<usize>>,
    /// Draw the spectra in this new SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ExportArgs {
    /// A run's folder
    pub run: PathBuf,
    /// A new folder
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

/// Parses a value for `s` and one for `q`, such as `19,15`.
fn per_variable<T: FromStr>(text: &str) -> Result<PerVariable<T>, &'static str> {
    const HELP: &str = "write one value for s and one for q, with a comma between them";
    let (s, q) = text.split_once(',').ok_or(HELP)?;
    let parse = |value: &str| value.trim().parse().map_err(|_| HELP);
    Ok(PerVariable { s: parse(s)?, q: parse(q)? })
}
