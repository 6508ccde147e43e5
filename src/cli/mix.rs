//! `temper mix`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::flags::NewAdapterArgs;
use super::terminal::Terminal;
use crate::api::{self, MixOptions, PromptSource, WeightedAdapter};
use crate::util::error::{Error, Result};

#[derive(Args)]
pub struct MixArgs {
    /// Adapter or run folders, each with a weight; without any, all weigh the same and add up to 1
    #[arg(required = true, value_name = "EXPERT[=WEIGHT]", value_parser = parse_part)]
    pub experts: Vec<MixPart>,
    /// Divide the weights by the sum of their sizes
    #[arg(long)]
    pub normalize: bool,
    /// The expert whose system turn, prompt and labels the mix gets, or `none` [default: the heaviest's]
    #[arg(long, value_name = "EXPERT")]
    pub prompt_from: Option<PathBuf>,
    #[command(flatten)]
    pub new: NewAdapterArgs,
}

/// One `EXPERT[=WEIGHT]`.
#[derive(Clone)]
pub struct MixPart {
    folder: PathBuf,
    weight: Option<f32>,
}

fn parse_part(text: &str) -> std::result::Result<MixPart, &'static str> {
    match text.rsplit_once('=') {
        // A folder's own name may have a `=` in it.
        Some((folder, weight)) if !Path::new(text).exists() => match weight.parse::<f32>() {
            Ok(weight) if weight.abs() <= WeightedAdapter::MAX_WEIGHT => {
                Ok(MixPart { folder: folder.into(), weight: Some(weight) })
            }
            _ => Err("write the weight as a number within a million of 0, as in runs/a=0.7"),
        },
        _ => Ok(MixPart { folder: text.into(), weight: None }),
    }
}

pub fn run(arguments: &MixArgs, terminal: &Terminal) -> Result<String> {
    let parts = &arguments.experts;
    let num_weighted = parts.iter().filter(|part| part.weight.is_some()).count();
    if num_weighted != 0 && num_weighted != parts.len() {
        let help = "give one to each as in runs/a=0.7, or to none";
        return Err(Error::input("EXPERT", "only some of the experts have a weight", help));
    }
    let equal_weight = 1.0 / parts.len() as f32;
    let adapters: Vec<_> =
        parts.iter().map(|part| WeightedAdapter::new(&part.folder, part.weight.unwrap_or(equal_weight))).collect();

    let new = &arguments.new;
    let options = MixOptions {
        normalize: arguments.normalize,
        prompt_from: prompt_source(arguments),
        description: new.description.clone(),
    };
    api::mix(&new.model, &adapters, &new.out, &options, terminal)?;
    Ok(new.saved_message())
}

/// Reads `--prompt-from`, where `none` is a keyword unless an adapter has that name.
fn prompt_source(arguments: &MixArgs) -> PromptSource {
    let is_named_none = |part: &MixPart| part.folder.ends_with("none") || part.folder.ends_with("none/adapter");
    match &arguments.prompt_from {
        None => PromptSource::Heaviest,
        Some(given) if given == Path::new("none") && !arguments.experts.iter().any(is_named_none) => PromptSource::None,
        Some(given) => PromptSource::Adapter(given.clone()),
    }
}
