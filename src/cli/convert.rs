//! `temper transfer` and `temper import`.

use std::path::PathBuf;

use clap::Args;

use super::flags::NewAdapterArgs;
use super::terminal::Terminal;
use crate::adapter::Adapter;
use crate::api::{self, ConvertOptions};
use crate::util::error::Result;

#[derive(Args)]
pub struct TransferArgs {
    /// An adapter folder or a run folder
    pub adapter: PathBuf,
    #[command(flatten)]
    pub new: NewAdapterArgs,
}

#[derive(Args)]
pub struct ImportArgs {
    /// A policy_params.pt or learnable_params.pt; no code in it is run
    pub file: PathBuf,
    #[command(flatten)]
    pub new: NewAdapterArgs,
}

pub fn run_transfer(arguments: &TransferArgs, terminal: &Terminal) -> Result<String> {
    let new = &arguments.new;
    let adapter = Adapter::load(&arguments.adapter)?;
    api::transfer(&new.model, adapter, &new.out, &ConvertOptions { description: new.description.clone() }, terminal)?;
    Ok(new.saved_message())
}

pub fn run_import(arguments: &ImportArgs, terminal: &Terminal) -> Result<String> {
    let ImportArgs { file, new } = arguments;
    api::import(&new.model, file, &new.out, &ConvertOptions { description: new.description.clone() }, terminal)?;
    Ok(new.saved_message())
}
