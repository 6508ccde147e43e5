//! `temper classifier`.

use std::path::PathBuf;

use clap::Args;

use super::terminal::Terminal;
use super::text::format_summary;
use super::train::{start_mode, suggest_generate_command};
use crate::api::{self, AdapterSet, ClassifierOptions};
use crate::task::dispatch::DispatchMode;
use crate::util::error::Result;

#[derive(Args)]
pub struct ClassifierArgs {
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

pub fn run(arguments: &ClassifierArgs, terminal: &Terminal) -> Result<String> {
    let folder = &arguments.experts;
    let options = ClassifierOptions { other: arguments.other.clone(), overrides: arguments.set.clone() };
    terminal.catch_interrupts();
    let run = api::train_classifier(folder, start_mode(arguments.resume), &options, terminal)?;

    let command = suggest_generate_command(&run.config, "--experts", folder);
    let verdict = match AdapterSet::load(folder, DispatchMode::Classifier, &())?.check_dispatch() {
        Ok(()) => format!("Dispatch now uses {}. Try it:\n\n  {command}", run.folder.display()),
        Err(error) => format!("Dispatch will not use {error}"),
    };
    Ok(format!("\n{}\n{verdict}\n", format_summary(&run.summary)))
}
