//! `mix`, `transfer` and `import`: adapters that are made without training.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::terminal::Terminal;
use crate::adapter::{Adapter, MixOptions, import};
use crate::api::Model;
use crate::checkpoint::pytorch;
use crate::config::Precision;
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::files::check_output_dir_is_empty;
use crate::util::monitor::Monitor;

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
    /// The expert whose system turn, prompt and labels the mix gets, or `none` [default: the heaviest's]
    #[arg(long, value_name = "EXPERT")]
    pub prompt_from: Option<PathBuf>,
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

pub fn mix(arguments: &Mix, terminal: &Terminal) -> Result<String> {
    let (folders, weights): (Vec<PathBuf>, Vec<Option<f32>>) = arguments.experts.iter().cloned().unzip();
    if weights.iter().any(Option::is_some) && weights.iter().any(Option::is_none) {
        return Err(Error::input(
            "EXPERT",
            "only some of the experts have a weight",
            "give one to each as in runs/a=0.7, or to none",
        ));
    }
    let weights: Vec<f32> = weights.iter().map(|weight| weight.unwrap_or(1.0 / folders.len() as f32)).collect();
    let experts = Adapter::load_named(folders.iter().map(Path::new))?;
    let lender = lender(arguments, &experts, &weights, terminal)?;
    make(&arguments.new, terminal, |model| {
        let mut adapter = model.mix(
            &experts,
            MixOptions { per_matrix: false, normalize: arguments.normalize },
            &weights,
            terminal,
        )?;
        if let Some(lender) = lender {
            adapter.manifest.usage.clone_from(&lender.manifest.usage);
            adapter.manifest.chat_template.clone_from(&lender.manifest.chat_template);
        }
        Ok(adapter)
    })
}

/// The expert whose way of prompting a mix takes over, if any.
fn lender<'a>(
    arguments: &Mix,
    experts: &'a [(String, Adapter)],
    weights: &[f32],
    terminal: &Terminal,
) -> Result<Option<&'a Adapter>> {
    let names = Vec::from_iter(experts.iter().map(|(name, _)| &name[..]));
    if let Some(asked) = &arguments.prompt_from {
        let is_asked = |&index: &usize| arguments.experts[index].0 == *asked || Path::new(names[index]) == asked;
        return match (0..experts.len()).find(is_asked) {
            Some(index) => Ok(Some(&experts[index].1)),
            None if asked == Path::new("none") => Ok(None),
            None => Err(Error::input(
                "--prompt-from",
                "it is none of the experts",
                did_you_mean(&asked.to_string_lossy(), &names),
            )),
        };
    }
    let mut ranked = Vec::from_iter((0..experts.len()).filter(|&index| weights[index] != 0.0));
    ranked.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
    let Some(&heaviest) = ranked.first() else { return Ok(None) };
    let first = &experts[heaviest].1.manifest;
    let differs = |&&index: &&usize| {
        let other = &experts[index].1.manifest;
        !other.usage.is_equivalent_to(&first.usage) || other.chat_template != first.chat_template
    };
    if let Some(&rival) = ranked.iter().find(differs) {
        let (name, rival_name) = (names[heaviest], names[rival]);
        if weights[rival] == weights[heaviest] {
            let problem =
                format!("{name} and {rival_name} weigh the same, and were trained with different prompts or labels");
            return Err(Error::input(
                "EXPERT",
                problem,
                "name the one whose prompt the mix gets with --prompt-from, or `none`",
            ));
        }
        terminal.note(&format!(
            "The mix gets the prompt and labels of {name}, which weighs most; --prompt-from names another"
        ));
    }
    Ok(Some(&experts[heaviest].1))
}

pub fn transfer(arguments: &Transfer, terminal: &Terminal) -> Result<String> {
    let mut adapter = Adapter::load(&arguments.adapter)?;
    if adapter.manifest.kind.is_dense() {
        let problem = "it replaces its model's tensors, and is no change that another could take";
        return Err(adapter.error(problem, "transfer an adapter of kind svf or lora"));
    }
    if adapter.value_heads.take().is_some() {
        terminal.warning("the value heads read the states of their own model, and are left out");
    }
    make(&arguments.new, terminal, |model| {
        let (own, other) = (&adapter.manifest.base_model, model.identity());
        let misfit = match (own.layers, other.layers) {
            (Some(own), Some(other)) if own != other => Some(format!("it has {other} layers, and not {own}")),
            _ => adapter.first_mismatch(&model.sites()).map(|name| format!("it has no matrix of the size of `{name}`")),
        };
        if let Some(misfit) = misfit {
            let remedy =
                "choose a model with as many layers and matrices of the same sizes, or train an expert for this one";
            return Err(adapter.error(format!("{} has another shape: {misfit}", other.source), remedy));
        }
        terminal.warning(
            "a transferred expert may do harm as well as good; compare it with the base model by `temper eval`",
        );
        adapter.manifest.made_from = Some(json!({ "transfer": own }));
        adapter.manifest.base_model = other.clone();
        Ok(adapter)
    })
}

pub fn import(arguments: &Import, terminal: &Terminal) -> Result<String> {
    let tensors = pytorch::read(&arguments.file)?;
    make(&arguments.new, terminal, |model| {
        let import::ImportedAdapters { sites, experts, weights } =
            import::match_tensors(&arguments.file, tensors, model.sites())?;
        let experts = experts
            .iter()
            .enumerate()
            .map(|(index, logits)| (index.to_string(), Adapter::from_flat(model.identity(), None, &sites, logits)));
        let mut experts: Vec<_> = experts.collect();
        let mut adapter = match weights {
            None => experts.swap_remove(0).1,
            Some(weights) => {
                terminal.warning("this is a combination of experts; Temper's mix of them differs from that of the reference code (docs/adaptation.md)");
                model.mix(
                    &experts,
                    MixOptions { per_matrix: weights.len() > experts.len(), normalize: true },
                    &weights,
                    terminal,
                )?
            }
        };
        adapter.manifest.made_from =
            Some(json!({ "import": arguments.file.file_name().unwrap_or_default().to_string_lossy() }));
        Ok(adapter)
    })
}

/// Saves what `build` makes of the model, in a folder that holds nothing yet.
fn make(new: &NewAdapter, terminal: &Terminal, build: impl FnOnce(&Model) -> Result<Adapter>) -> Result<String> {
    check_output_dir_is_empty(&new.out)?;
    let mut adapter = build(&Model::load(&new.model, Precision::Auto, terminal)?)?;
    adapter.manifest.description = new.description.clone().or(adapter.manifest.description);
    adapter.save(&new.out)?;
    Ok(format!("The adapter is in {}.\n", new.out.display()))
}
