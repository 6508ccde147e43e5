//! Combining SVF adapters with fixed weights into one.

use std::path::{Path, PathBuf};

use super::new_adapter::{load_model, save, weighted_sum};
use crate::adapter::{Adapter, MixWeighting, NamedAdapter};
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::monitor::Monitor;

/// One of the adapters that [`mix`] combines.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct WeightedAdapter {
    /// An adapter folder or a run folder. The mix records its weight under the folder's name.
    pub folder: PathBuf,
    /// The factor on the adapter's change to the model. It may be 0 or negative.
    pub weight: f32,
}

impl WeightedAdapter {
    /// The largest absolute value of a weight.
    pub(crate) const MAX_WEIGHT: f32 = 1e6;

    /// Pairs an adapter folder or a run folder with its weight.
    pub fn new(folder: impl Into<PathBuf>, weight: f32) -> Self {
        Self { folder: folder.into(), weight }
    }
}

/// Which adapter gives a mix its chat template, system turn, prompt and labels.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub enum PromptSource {
    /// The adapter with the highest weight does. It is an error if two that were prompted differently share that
    /// weight.
    #[default]
    Heaviest,
    /// The adapter with this folder, or with this name, does.
    Adapter(PathBuf),
    /// None does, and the mix is prompted as the base model is.
    None,
}

/// The options of [`mix`].
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct MixOptions {
    /// Whether the weights are divided by the sum of their absolute values.
    pub normalize: bool,
    /// Which adapter's way of prompting the mix takes over.
    pub prompt_from: PromptSource,
    /// What the mix is good at, for dispatch.
    pub description: Option<String>,
}

/// Combines SVF adapters of `model` into one, saves it to `out`, a new or empty folder, and returns it.
///
/// `model` is a source as [`Model::load`](crate::Model::load) takes it. The mix stands alone, and no longer needs its
/// parts.
///
/// ```no_run
/// use temper::{MixOptions, WeightedAdapter};
///
/// let parts = [WeightedAdapter::new("runs/topics", 0.7), WeightedAdapter::new("runs/reviews", 0.3)];
/// let blend = temper::mix("HuggingFaceTB/SmolLM2-135M-Instruct", &parts, "blend", &MixOptions::default(), &())?;
/// # Ok::<(), temper::Error>(())
/// ```
#[doc(alias = "add_weighted_adapter")]
pub fn mix(
    model: &str,
    adapters: &[WeightedAdapter],
    out: impl AsRef<Path>,
    options: &MixOptions,
    monitor: &dyn Monitor,
) -> Result<Adapter> {
    mix_to(model, adapters, out.as_ref(), options, monitor)
}

fn mix_to(
    source: &str,
    parts: &[WeightedAdapter],
    out: &Path,
    options: &MixOptions,
    monitor: &dyn Monitor,
) -> Result<Adapter> {
    check_weights(parts)?;
    let named_adapters = Adapter::load_named(parts.iter().map(|part| part.folder.as_path()))?;
    let mut loaded = Vec::new();
    for (part, NamedAdapter { name, adapter }) in parts.iter().zip(&named_adapters) {
        loaded.push(LoadedPart { name, folder: &part.folder, weight: part.weight, adapter });
    }
    let prompt_source = match &options.prompt_from {
        PromptSource::Heaviest => heaviest(&loaded, monitor)?,
        PromptSource::Adapter(wanted) => Some(find(&loaded, wanted)?),
        PromptSource::None => None,
    };

    let model = load_model(source, out, monitor)?;
    let weights: Vec<f32> = parts.iter().map(|part| part.weight).collect();
    let weighting = MixWeighting { per_matrix: false, normalize: options.normalize };
    let mut mixed = weighted_sum(&model, &named_adapters, &weights, weighting, monitor)?;
    if let Some(prompt_source) = prompt_source {
        mixed.manifest.prompt_format.clone_from(&prompt_source.manifest.prompt_format);
        mixed.manifest.chat_template.clone_from(&prompt_source.manifest.chat_template);
    }
    save(mixed, options.description.as_deref(), out)
}

fn check_weights(parts: &[WeightedAdapter]) -> Result<()> {
    if parts.is_empty() {
        return Err(Error::input("the mix", "it has no adapters", "give at least one"));
    }
    for part in parts {
        if part.weight.is_nan() || part.weight.abs() > WeightedAdapter::MAX_WEIGHT {
            let help = "make it a number within a million of 0";
            return Err(Error::input(part.folder.display(), "its weight is out of range", help));
        }
    }
    Ok(())
}

/// A [`WeightedAdapter`] that has been read.
struct LoadedPart<'a> {
    name: &'a str,
    folder: &'a Path,
    weight: f32,
    adapter: &'a Adapter,
}

/// Returns the adapter whose folder or name is `wanted`.
fn find<'a>(parts: &[LoadedPart<'a>], wanted: &Path) -> Result<&'a Adapter> {
    if let Some(part) = parts.iter().find(|part| part.folder == wanted || Path::new(part.name) == wanted) {
        return Ok(part.adapter);
    }
    let names: Vec<&str> = parts.iter().map(|part| part.name).collect();
    Err(Error::input("--prompt-from", "it is none of the experts", did_you_mean(&wanted.to_string_lossy(), &names)))
}

/// Returns the adapter with the highest weight among those whose weight is not 0.
fn heaviest<'a>(parts: &[LoadedPart<'a>], monitor: &dyn Monitor) -> Result<Option<&'a Adapter>> {
    let mut ranked: Vec<&LoadedPart> = parts.iter().filter(|part| part.weight != 0.0).collect();
    ranked.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    let Some(first) = ranked.first() else { return Ok(None) };

    if let Some(rival) = ranked.iter().find(|part| !are_prompted_alike(part.adapter, first.adapter)) {
        if rival.weight == first.weight {
            let problem = format!(
                "{} and {} weigh the same, and were trained with different prompts or labels",
                first.name, rival.name
            );
            let help = "name the one whose prompt the mix gets with --prompt-from, or `none`";
            return Err(Error::input("EXPERT", problem, help));
        }
        monitor.note(&format!(
            "The mix gets the prompt and labels of {}, which weighs most; --prompt-from names another",
            first.name
        ));
    }
    Ok(Some(first.adapter))
}

fn are_prompted_alike(a: &Adapter, b: &Adapter) -> bool {
    a.manifest.prompt_format.is_equivalent_to(&b.manifest.prompt_format)
        && a.manifest.chat_template == b.manifest.chat_template
}
