//! `routing`: scoring and selecting a sparse model's experts without training them.

use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};

use super::flags::{ConfigArguments, one_of};
use super::terminal::Terminal;
use crate::adapter::esft;
use crate::api;
use crate::config::ExpertScore;
use crate::routing::{ExpertScores, HEAT_MAP_FILE, SCORES_FILE};
use crate::util::error::Result;
use crate::util::files::check_output_dir_is_empty;

#[derive(Subcommand)]
pub enum Routing {
    /// Count where the model sends a task's training rows, and select as a run would
    #[command(after_help = "Example:\n  temper routing score configs/esft.toml --out scored")]
    Score {
        #[command(flatten)]
        config: ConfigArguments,
        /// A new folder for the scores, the selection and a heat map
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Select anew from saved scores, or from the routing logs of the ESFT code
    #[command(after_help = "Example:\n  temper routing select scored --by gate --threshold 0.25 --out wider")]
    Select(Select),
}

#[derive(Args)]
pub struct Select {
    /// A file of scores or its folder; with --per-token, a folder of logs
    scores: PathBuf,
    /// An expert's share of the choices, or the mean weight of its output
    #[arg(long, default_value = "token", value_parser = one_of(&[("token", ExpertScore::Token), ("gate", ExpertScore::Gate)]))]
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

fn above_zero(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0).ok_or("write a number above 0")
}

pub fn routing(command: &Routing, terminal: &Terminal) -> Result<String> {
    let (Routing::Score { out, .. } | Routing::Select(Select { out, .. })) = command;
    check_output_dir_is_empty(out)?;
    let (by, (scores, selection)) = match command {
        Routing::Score { config, .. } => {
            // The keys of scoring count here, whatever adapter the config would train.
            let overrides = ["adapter.selection=", "adapter.start=", "adapter.kind=svf", "adapter.targets=selected"];
            let config = config
                .load_with(&overrides[..if config.load()?.settings.adapter.selects_experts() { 2 } else { 4 }])?;
            (config.settings.adapter.score, api::score_experts(&config, terminal)?)
        }
        Routing::Select(Select { scores, by, threshold, per_token, experts, .. }) => {
            let scores = match experts.zip(*per_token) {
                Some((experts, chosen)) => ExpertScores::from_logs(scores, experts.into(), chosen.into())?,
                None => ExpertScores::read(scores)?,
            };
            let selection = scores.select(*by, threshold.unwrap_or(by.default_threshold()));
            (*by, (scores, selection))
        }
    };
    scores.save(out, by, &selection)?;
    let tokens = scores.tokens.map(|tokens| format!(", from {tokens} tokens")).unwrap_or_default();
    let files =
        format!("{} for `adapter.selection`, {SCORES_FILE} and the heat map {HEAT_MAP_FILE}", esft::CONFIG_FILE);
    Ok(format!("Selected {}{tokens}.\n{} has {files}.\n", selection.describe(), out.display()))
}
