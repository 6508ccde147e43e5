//! Step 0 of a run that continues an adapter. The run is judged against step 0, and keeps it unless it does better.

use std::path::Path;

use super::run_dir::START_ADAPTER_DIR;
use crate::adapter::{Adapter, PromptFormat};
use crate::config::Config;
use crate::pretrained::ModelFiles;
use crate::task::{RunEvaluators, SeenRows, Task, label_key};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// The adapter that `adapter.start` names.
pub struct StartAdapter {
    pub adapter: Adapter,
    /// The rows that it has learned from.
    pub seen: SeenRows,
}

impl StartAdapter {
    /// Loads the adapter of `adapter.start`, if that key is set.
    ///
    /// A run that is being resumed reads its own copy in `out`, so the original may have been moved or deleted.
    pub fn load(config: &Config, out: &Path) -> Result<Option<Self>> {
        let Some(original) = &config.settings.adapter.start else { return Ok(None) };
        let copy = out.join(START_ADAPTER_DIR);
        if let Some(seen) = SeenRows::read(&copy)? {
            return Ok(Some(Self { adapter: Adapter::load(copy)?, seen }));
        }
        let adapter = Adapter::load(original)?;
        let seen = Task::rows_seen_by([&adapter])?;
        Ok(Some(Self { adapter, seen }))
    }

    /// Saves the run's own copy in `out`, unless it has one. The seen rows are written last, and mark the copy as
    /// whole.
    pub fn save_copy(&self, out: &Path) -> Result<()> {
        let copy = out.join(START_ADAPTER_DIR);
        if copy.join(SeenRows::FILE).exists() {
            return Ok(());
        }
        self.adapter.save(&copy)?;
        self.seen.save(&copy)
    }
}

/// The run's task, prompted as step 0 is when it is deployed: as the start adapter was trained, or else as the adapter
/// that is merged into the model was.
pub struct DeployedBaseline<'a> {
    pub task: Task<'a>,
    /// The chat template that the start adapter was trained with, if that is not the model's own.
    chat_template: Option<String>,
}

impl<'a> DeployedBaseline<'a> {
    /// Returns the baseline, or `None` if step 0 is judged with the run's own prompt.
    ///
    /// That is so if step 0 has no other prompt, or if it was trained for another task: constrained to labels that no
    /// row has, it would lose to any run.
    pub fn for_run(start: Option<&StartAdapter>, task: &Task<'a>, files: &ModelFiles) -> Result<Option<Self>> {
        let manifest = start.map(|start| &start.adapter.manifest);
        let start_format = manifest.and_then(|manifest| manifest.prompt_format.if_recorded());
        let Some(deployed_format) = start_format.or(files.prompt_format.if_recorded()) else { return Ok(None) };
        let run_format = task.prompt_format();
        if is_for_another_task(deployed_format, &run_format) {
            return Ok(None);
        }
        let chat_template = manifest.and_then(|manifest| manifest.chat_template.clone());
        let has_same_template = deployed_format.raw || chat_template.as_deref() == files.tokenizer.template_override();
        if has_same_template && deployed_format.is_equivalent_to(&run_format) {
            return Ok(None);
        }
        Ok(Some(Self { task: task.with_prompt_format(deployed_format)?, chat_template }))
    }

    /// Returns evaluators that tokenise the task's rows with the baseline's own prompt and chat template.
    pub fn evaluators(&'a self, files: &ModelFiles, monitor: &dyn Monitor) -> Result<RunEvaluators<'a>> {
        // The model's files are opened again, since those of the run may have the run's `model.template`.
        let mut files = ModelFiles::open(&self.task.config.settings.model.source, Some(files.date), monitor)?;
        files.tokenizer = files.tokenizer.with_adapter_template(self.chat_template.as_deref());
        RunEvaluators::new(&self.task, &files, &())
    }
}

/// Returns whether either format has labels, and the two have none in common.
fn is_for_another_task(deployed: &PromptFormat, run: &PromptFormat) -> bool {
    if deployed.labels.is_empty() && run.labels.is_empty() {
        return false;
    }
    let run_keys: Vec<_> = run.labels.iter().map(|label| label_key(label)).collect();
    !deployed.labels.iter().any(|label| run_keys.contains(&label_key(label)))
}
