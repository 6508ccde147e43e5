//! `temper sweep`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::flags::ConfigArgs;
use super::terminal::Terminal;
use super::text::{format_summary, format_table, json_lines, printable};
use crate::api::{self, GridAxis, Sweep, SweepOptions};
use crate::task::Split;
use crate::util::error::Result;

#[derive(Args)]
pub struct SweepArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// A key with the values to try, such as train.learning_rate=0.01,0.03 or seed=0,1,2; may be repeated
    #[arg(long, required = true, num_args = 1.., value_name = "KEY=VALUE,VALUE", value_parser = GridAxis::parse)]
    grid: Vec<GridAxis>,
    /// The folder of the runs; a sweep that is there goes on [default: runs/<the config's name>-sweep]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &SweepArgs, terminal: &Terminal) -> Result<String> {
    let ConfigArgs { config, set } = &arguments.config;
    let default_out = || Path::new("runs").join(format!("{}-sweep", config.file_stem().unwrap_or_default().display()));
    let out = arguments.out.clone().unwrap_or_else(default_out);
    let options = SweepOptions { grid: arguments.grid.clone(), overrides: set.clone() };
    terminal.catch_interrupts();
    let sweep = api::sweep(config, &options, &out, terminal)?;
    Ok(if arguments.json { json_lines(&[sweep]) } else { format_sweep(&sweep) })
}

fn format_sweep(Sweep { metric, candidates, best, summary }: &Sweep) -> String {
    let format_score = |score: Option<f64>| score.map_or("diverged".to_owned(), |score| format!("{score:.3}"));
    let has_seeds = candidates[0].runs.len() > 1;
    let mut header: Vec<String> = candidates[0].settings.keys().cloned().collect();
    header.push(metric.clone());
    header.extend(has_seeds.then(|| "by seed".to_owned()));
    let mut rows = vec![header];
    for candidate in candidates {
        let by_seed: Vec<String> = candidate.runs.iter().map(|run| format_score(run.validation)).collect();
        let mut row: Vec<String> = candidate.settings.values().cloned().collect();
        row.push(format_score(candidate.validation));
        row.extend(has_seeds.then(|| by_seed.join(" ")));
        rows.push(row);
    }
    let mut text = format!("\nOn validation rows, the best first:\n\n{}\n", format_table(&rows));
    text += &printable(&format!("The best run is {}.\n\n", best.display()));
    text += &format_summary(summary);
    if summary.split != Split::Test {
        text += "These rows also picked among the runs, so the score is too good. Give `task.test` others.\n";
    }
    text
}
