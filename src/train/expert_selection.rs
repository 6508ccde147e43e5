//! Which experts of a sparse model a run adapts: those of a file, those of an earlier adapter, or those that its rows
//! use most.

use super::train_data::TrainData;
use crate::adapter::Adapter;
use crate::adapter::esft::ExpertSelection;
use crate::backend::TransformerOps;
use crate::config::{AdapterSettings, Config, Settings};
use crate::generate::SCORE_BATCH_TOKENS;
use crate::memory::MemoryEstimate;
use crate::model::ModelConfig;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::routing::ExpertScores;
use crate::task::Task;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Checks the keys that need a sparse model, and returns the selection if it is known without scoring. A resumed run
/// has `saved` its own, and a run that continues an adapter takes that of `start`.
pub fn given(
    config: &Config,
    model_config: &ModelConfig,
    saved: Option<&ExpertSelection>,
    start: Option<&Adapter>,
) -> Result<Option<ExpertSelection>> {
    let Settings { adapter, method, .. } = &config.settings;
    if method.balance > 0.0 {
        model_config.require_moe(config.location("method.balance"))?;
    }
    if !adapter.selects_experts() {
        return Ok(None);
    }
    let selecting_key = if adapter.kind.is_dense() { "adapter.kind" } else { "adapter.targets" };
    let moe = model_config.require_moe(config.location(selecting_key))?;
    let esft = adapter.esft_config();
    if esft.shared_experts == Some(true) && moe.shared_intermediate_size.is_none() {
        return Err(config.error("adapter.shared_experts", "this model has no shared experts", "remove the key"));
    }
    let (selection, location) = if let Some(saved) = saved {
        (saved.clone(), config.location("model.source"))
    } else if let Some(path) = &esft.selection {
        (ExpertSelection::read(path)?, path.display().to_string())
    } else if let Some(start) = start {
        (model_config.selection_of(start), config.location("adapter.start"))
    } else {
        return Ok(None);
    };
    let selection = with_config_flags(selection, adapter);
    model_config.check_selection(&selection, &location)?;
    Ok(Some(selection))
}

fn with_config_flags(selection: ExpertSelection, adapter: &AdapterSettings) -> ExpertSelection {
    let esft = adapter.esft_config();
    ExpertSelection {
        shared_experts: esft.shared_experts.unwrap_or(selection.shared_experts),
        non_expert_modules: adapter.kind.is_dense() && esft.non_expert_modules.unwrap_or(selection.non_expert_modules),
        ..selection
    }
}

/// A selection that was made by running the model, with that model, so that it need not be loaded again.
pub(super) struct MeasuredSelection<B: TransformerOps> {
    pub model: Pretrained<B>,
    pub scores: ExpertScores,
    pub selection: ExpertSelection,
}

/// Loads the model, and scores and selects its experts on the training rows.
pub(super) fn measure<B: TransformerOps>(
    config: &Config,
    data: &TrainData,
    files: &mut ModelFiles,
    device: &B::Device,
    monitor: &dyn Monitor,
) -> Result<MeasuredSelection<B>> {
    let settings = &config.settings;
    let (weights, dtype) = files.open_weights(settings.model.precision, monitor)?;
    MemoryEstimate::new::<B>(&files.config, dtype, files.limits, B::profile(device))
        .with_model_weights(&files.ranks)
        .with_scoring(data.max_sequence_length().max(SCORE_BATCH_TOKENS))
        .check(&config.location("model.source"))?;
    let model = files.load::<B>(weights, dtype, device.clone(), monitor)?;
    let esft = settings.adapter.esft_config();
    let scores = ExpertScores::measure(&model.decoder, data.known_tokens(), esft.score_tokens, settings.seed, monitor)?;
    let selection = with_config_flags(scores.select(esft.score, esft.threshold), &settings.adapter);
    Ok(MeasuredSelection { model, scores, selection })
}

/// Returns the scores and the selection that a run of `config` would begin with.
pub fn score<B: TransformerOps>(
    config: &Config,
    device: &B::Device,
    monitor: &dyn Monitor,
) -> Result<(ExpertScores, ExpertSelection)> {
    let task = Task::load(config, monitor)?;
    let mut files = ModelFiles::for_config(config, None, monitor)?;
    files.config.require_moe(config.location("model.source"))?;
    given(config, &files.config, None, None)?;
    let data = TrainData::new(&task, &files, monitor)?;
    let measured = measure::<B>(config, &data, &mut files, device, monitor)?;
    Ok((measured.scores, measured.selection))
}
