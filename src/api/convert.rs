//! Adapters from elsewhere: from another model of the same shape, or from the reference code of Transformer².

use std::path::Path;

use serde_json::json;

use super::model::Model;
use super::new_adapter::{load_model, save, weighted_sum};
use crate::adapter::import::{ImportedAdapters, match_tensors};
use crate::adapter::{Adapter, MixWeighting, NamedAdapter};
use crate::checkpoint::pytorch;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The options of [`transfer`] and [`import`].
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// What the new adapter is good at, for dispatch. `None` keeps the description of a transferred adapter.
    pub description: Option<String>,
}

/// Carries an SVF adapter or a LoRA over to `model`, saves it to `out`, a new or empty folder, and returns it.
///
/// `model` is a source as [`Model::load`] takes it. It must have as many layers as the adapter's own model, and
/// matrices of the same sizes. Value heads are left out. A transferred adapter may do harm as well as good, so evaluate
/// it.
///
/// ```no_run
/// use temper::{Adapter, ConvertOptions};
///
/// let adapter = Adapter::load("runs/topics")?;
/// let carried = temper::transfer("HuggingFaceTB/SmolLM2-135M", adapter, "carried", &ConvertOptions::default(), &())?;
/// # Ok::<(), temper::Error>(())
/// ```
pub fn transfer(
    model: &str,
    adapter: Adapter,
    out: impl AsRef<Path>,
    options: &ConvertOptions,
    monitor: &dyn Monitor,
) -> Result<Adapter> {
    transfer_to(model, adapter, out.as_ref(), options, monitor)
}

fn transfer_to(
    source: &str,
    mut adapter: Adapter,
    out: &Path,
    options: &ConvertOptions,
    monitor: &dyn Monitor,
) -> Result<Adapter> {
    adapter.require_built_in()?;
    adapter
        .refuse_classification_head("carried to another model", "train it again, with that model as `model.source`")?;
    if adapter.manifest.kind.is_dense() {
        let problem = "it replaces its model's tensors, and is no change that another could take";
        return Err(adapter.error(problem, "transfer an adapter of kind svf or lora"));
    }
    if adapter.value_heads.take().is_some() {
        monitor.warning("the value heads read the states of their own model, and are left out");
    }
    let model = load_model(source, out, monitor)?;
    let new_base = &model.pretrained.identity;
    if let Some(mismatch) = shape_mismatch(&adapter, &model) {
        let help = "choose a model with as many layers and matrices of the same sizes, or train an expert for this one";
        return Err(adapter.error(format!("{} has another shape: {mismatch}", new_base.source), help));
    }
    monitor
        .warning("a transferred expert may do harm as well as good; compare it with the base model by `temper eval`");
    adapter.manifest.made_from = Some(json!({ "transfer": adapter.manifest.base_model }));
    adapter.manifest.base_model = new_base.clone();
    adapter.manifest.calibration = None;
    save(adapter, options.description.as_deref(), out)
}

/// Describes the first way in which `model` differs in shape from the model that `adapter` was trained on.
fn shape_mismatch(adapter: &Adapter, model: &Model) -> Option<String> {
    if let Some(expected) = adapter.manifest.base_model.layers
        && let Some(found) = model.pretrained.identity.layers
        && found != expected
    {
        return Some(format!("it has {found} layers, and not {expected}"));
    }
    let name = adapter.first_mismatch(&model.target_modules())?;
    Some(format!("it has no matrix of the size of `{name}`"))
}

/// Converts an SVF expert that the reference code of Transformer² trained for `model`, saves it to `out`, a new or
/// empty folder, and returns it.
///
/// `model` is a source as [`Model::load`] takes it. `file` is a `policy_params.pt` or a `learnable_params.pt`, and no
/// code in it is run.
///
/// ```no_run
/// use temper::ConvertOptions;
///
/// let model = "meta-llama/Meta-Llama-3-8B-Instruct";
/// let adapter = temper::import(model, "policy_params.pt", "imported", &ConvertOptions::default(), &())?;
/// # Ok::<(), temper::Error>(())
/// ```
pub fn import(
    model: &str,
    file: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &ConvertOptions,
    monitor: &dyn Monitor,
) -> Result<Adapter> {
    import_to(model, file.as_ref(), out.as_ref(), options, monitor)
}

fn import_to(
    source: &str,
    file: &Path,
    out: &Path,
    options: &ConvertOptions,
    monitor: &dyn Monitor,
) -> Result<Adapter> {
    let tensors = pytorch::read_flat_f32(file)?;
    let model = load_model(source, out, monitor)?;
    let ImportedAdapters { modules, logits, weights } = match_tensors(file, tensors, model.target_modules())?;
    let to_adapter = |logits: &[f32]| Adapter::from_flat(&model.pretrained.identity, None, &modules, logits);
    let mut adapter = match weights {
        None => to_adapter(&logits[0]),
        Some(weights) => {
            monitor.warning(
                "this is a combination of experts; Temper's mix of them differs from that of the reference code \
                 (docs/guides/combining-adapters.md)",
            );
            let named_adapters: Vec<NamedAdapter> = logits
                .iter()
                .enumerate()
                .map(|(index, logits)| NamedAdapter { name: index.to_string(), adapter: to_adapter(logits) })
                .collect();
            let weighting = MixWeighting { per_matrix: weights.len() > logits.len(), normalize: true };
            weighted_sum(&model, &named_adapters, &weights, weighting, monitor)?
        }
    };
    adapter.manifest.made_from = Some(json!({ "import": file.file_name().unwrap_or_default().to_string_lossy() }));
    save(adapter, options.description.as_deref(), out)
}
