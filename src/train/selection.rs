//! Which experts of a sparse model a run adapts: those of a file or of an earlier adapter, or those that its rows use most.

use super::course::Course;
use crate::adapter::Adapter;
use crate::adapter::esft::Selection;
use crate::backend::Kernels;
use crate::config::{AdapterSettings, Config, Settings};
use crate::error::Result;
use crate::generate::SCORED_TOGETHER;
use crate::memory::Estimate;
use crate::model::Architecture;
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::routing::Scores;
use crate::task::Task;

/// The selection, if it is known without scoring. A resumed run has `saved` its own.
pub fn given(
    config: &Config,
    architecture: &Architecture,
    saved: Option<&Selection>,
    earlier: Option<&Adapter>,
) -> Result<Option<Selection>> {
    let Settings { adapter, method, .. } = &config.settings;
    if method.balance > 0.0 {
        architecture.require_sparse(config.place("method.balance"))?;
    }
    if !adapter.selects() {
        return Ok(None);
    }
    let sparse = architecture.require_sparse(config.place(if adapter.kind.is_dense() {
        "adapter.kind"
    } else {
        "adapter.targets"
    }))?;
    if adapter.shared_experts == Some(true) && sparse.shared_width.is_none() {
        return Err(config.fault("adapter.shared_experts", "this model has no shared experts", "remove the key"));
    }
    let (selection, place) = match (saved, &adapter.selection, earlier) {
        (Some(saved), ..) => (Some(saved.clone()), config.place("model.source")),
        (_, Some(path), _) => (Some(Selection::read(path)?), path.display().to_string()),
        (.., earlier) => (earlier.map(|earlier| architecture.selection_of(earlier)), config.place("adapter.start")),
    };
    let selection = selection.map(|selection| with_flags(selection, adapter));
    selection.iter().try_for_each(|selection| architecture.check_selection(selection, &place))?;
    Ok(selection)
}

fn with_flags(selection: Selection, adapter: &AdapterSettings) -> Selection {
    Selection {
        shared_experts: adapter.shared_experts.unwrap_or(selection.shared_experts),
        non_expert_modules: adapter.kind.is_dense()
            && adapter.non_expert_modules.unwrap_or(selection.non_expert_modules),
        ..selection
    }
}

/// Loads the model, and scores and selects its experts on the training rows.
pub(super) fn measured<B: Kernels>(
    config: &Config,
    course: &Course,
    files: &mut ModelFiles,
    device: &B::Device,
    monitor: &dyn Monitor,
) -> Result<(Pretrained<B>, Scores, Selection)> {
    let (Settings { model, adapter, seed, .. }, place) = (&config.settings, config.place("model.source"));
    let (weights, storage) = files.weights(model.precision, monitor)?;
    Estimate::new::<B>(&files.architecture, storage)
        .loading(&files.ranks)
        .scoring(course.longest()[0].max(SCORED_TOGETHER))
        .check(&place)?;
    let model = files.load::<B>(weights, storage, device.clone(), monitor)?;
    let scores = Scores::measure(&model.decoder, course.texts(), adapter.score_tokens, *seed, monitor)?;
    let selection = scores.select(adapter.score, adapter.threshold.unwrap_or(adapter.score.usual_threshold()));
    Ok((model, scores, with_flags(selection, adapter)))
}

/// The scores and the selection that a run of `config` would begin with.
pub fn score<B: Kernels>(config: &Config, device: &B::Device, monitor: &dyn Monitor) -> Result<(Scores, Selection)> {
    let (task, mut files) = (Task::load(config, monitor)?, ModelFiles::of(config, None, monitor)?);
    files.architecture.require_sparse(config.place("model.source"))?;
    given(config, &files.architecture, None, None)?;
    let course = Course::new(&task, &files, monitor)?;
    measured::<B>(config, &course, &mut files, device, monitor).map(|(_, scores, selection)| (scores, selection))
}
