//! `temper routing`: scoring and selecting the experts of a mixture-of-experts model without training them.

use std::path::{Path, PathBuf};

use clap::builder::TypedValueParser;
use clap::{Args, Subcommand, value_parser};

use super::flags::{ConfigArgs, one_of};
use super::terminal::Terminal;
use crate::adapter::esft;
use crate::api::{self, RoutingScores, SelectedExperts};
use crate::config::{Config, ExpertScore};
use crate::routing::{HEAT_MAP_FILE, SCORES_FILE};
use crate::util::error::Result;
use crate::util::files::check_output_dir_is_empty;

#[derive(Subcommand)]
pub enum RoutingCommand {
    /// Count where the model sends a task's training rows, and select as a run would
    #[command(after_help = "Example:\n  temper routing score configs/esft.toml --out scored")]
    Score {
        #[command(flatten)]
        config: ConfigArgs,
        /// A new folder for the scores, the selection and a heat map
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Select anew from saved scores, or from the routing logs of the ESFT code
    #[command(after_help = "Example:\n  temper routing select scored --by gate --threshold 0.25 --out wider")]
    Select(SelectArgs),
}

#[derive(Args)]
pub struct SelectArgs {
    /// A file of scores or its folder; with --per-token, a folder of logs
    scores: PathBuf,
    /// An expert's share of the choices, or the mean weight of its output
    #[arg(long, default_value = "token", value_parser = expert_score_parser())]
    by: ExpertScore,
    /// What a layer's selected scores add up to [default: 0.2 by token, 0.1 by gate]
    #[arg(long, value_name = "P", value_parser = above_zero)]
    threshold: Option<f64>,
    /// For logs: the experts that each token goes to
    #[arg(long, value_name = "K", requires = "experts", value_parser = value_parser!(u16).range(1..))]
    per_token: Option<u16>,
    /// For logs: the experts in a layer
    #[arg(long, value_name = "N", requires = "per_token", value_parser = value_parser!(u16).range(1..))]
    experts: Option<u16>,
    /// A new folder for the scores, the selection and a heat map
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

fn expert_score_parser() -> impl TypedValueParser<Value = ExpertScore> {
    one_of(&[("token", ExpertScore::Token), ("gate", ExpertScore::Gate)])
}

fn above_zero(text: &str) -> std::result::Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() && number > 0.0 => Ok(number),
        _ => Err("write a number above 0"),
    }
}

pub fn run(command: &RoutingCommand, terminal: &Terminal) -> Result<String> {
    let (RoutingCommand::Score { out, .. } | RoutingCommand::Select(SelectArgs { out, .. })) = command;
    // Saving checks this too, but only after the work.
    check_output_dir_is_empty(out)?;
    let selected = match command {
        RoutingCommand::Score { config, .. } => api::score_experts(&load_for_scoring(config)?, terminal)?,
        RoutingCommand::Select(arguments) => select(arguments)?,
    };
    selected.save(out)?;
    Ok(describe(&selected, out))
}

/// Loads the config as one whose experts are selected by their scores. The keys of scoring then count, whatever adapter
/// the config would train; otherwise loading drops them as unused.
fn load_for_scoring(arguments: &ConfigArgs) -> Result<Config> {
    let mut overrides = vec!["adapter.selection=", "adapter.start=", "adapter.targets=selected"];
    let config = arguments.load_with(&overrides)?;
    if config.settings.adapter.selects_experts() {
        return Ok(config);
    }
    // Full tuning and mixes have no `adapter.targets`, so they need another kind.
    overrides.push("adapter.kind=svf");
    arguments.load_with(&overrides)
}

fn select(arguments: &SelectArgs) -> Result<SelectedExperts> {
    let scores = match arguments.experts.zip(arguments.per_token) {
        Some((num_experts, top_k)) => RoutingScores::from_logs(&arguments.scores, num_experts.into(), top_k.into())?,
        None => RoutingScores::load(&arguments.scores)?,
    };
    scores.select(arguments.by, arguments.threshold)
}

fn describe(selected: &SelectedExperts, out: &Path) -> String {
    let tokens = selected.scores().num_tokens().map(|count| format!(", from {count} tokens")).unwrap_or_default();
    let files =
        format!("{} for `adapter.selection`, {SCORES_FILE} and the heat map {HEAT_MAP_FILE}", esft::CONFIG_FILE);
    format!("Selected {selected}{tokens}.\n{} has {files}.\n", out.display())
}
