//! Step 0 of a run that continues an adapter. The run is judged against step 0, and keeps it unless it does better.

use std::collections::HashSet;
use std::path::Path;

use super::run_dir::START_ADAPTER_DIR;
use crate::adapter::{Adapter, PromptFormat};
use crate::config::Config;
use crate::pretrained::ModelFiles;
use crate::task::{KeptRows, RunEvaluators, SeenRows, Task, label_key};
use crate::util::error::{Result, excerpt};
use crate::util::monitor::Monitor;

/// The adapter that `adapter.start` names.
pub struct StartAdapter {
    pub adapter: Adapter,
    /// The rows that it has learned from.
    pub seen: SeenRows,
    /// The sample of those rows that its run's folder keeps.
    pub kept: Option<KeptRows>,
}

impl StartAdapter {
    /// Loads the adapter of `adapter.start`, if that key is set.
    ///
    /// A run that is being resumed reads its own copy in `out`, so the original may have been moved or deleted.
    pub fn load(config: &Config, out: &Path) -> Result<Option<Self>> {
        let Some(original) = &config.settings.adapter.start else { return Ok(None) };
        let copy = out.join(START_ADAPTER_DIR);
        if let Some(seen) = SeenRows::read(&copy)? {
            return Ok(Some(Self { kept: KeptRows::read(&copy)?, adapter: Adapter::load(copy)?, seen }));
        }
        let adapter = Adapter::load(original)?;
        let seen = Task::rows_seen_by([&adapter])?;
        let kept = match SeenRows::run_dir_of(adapter.folder()) {
            Some(run_dir) => KeptRows::read(&run_dir)?,
            None => None,
        };
        Ok(Some(Self { adapter, seen, kept }))
    }

    pub fn lacks_a_label_of(&self, task: &Task) -> bool {
        !missing_labels(task.labels(), self.adapter.manifest.prompt_format.all_labels()).is_empty()
    }

    /// Warns if the run goes on with the adapter's task, but without some of its labels.
    pub fn warn_of_lost_labels(&self, task: &Task, monitor: &dyn Monitor) {
        let own_labels = self.adapter.manifest.prompt_format.all_labels();
        let lost = missing_labels(own_labels, task.labels());
        if !lost.is_empty() && lost.len() < own_labels.len() && task.config.settings.task.labels.is_none() {
            monitor.warning(&format!(
                "no row has the labels {} of `adapter.start`, so the new adapter will not give them; add such rows, or \
                 start from a whole run folder that has its {}",
                excerpt(&lost.join(", ")),
                KeptRows::FILE
            ));
        }
    }

    /// Saves the run's own copy in `out`, unless it has one. The seen rows are written last, and mark the copy as
    /// whole.
    pub fn save_copy(&self, out: &Path) -> Result<()> {
        let copy = out.join(START_ADAPTER_DIR);
        if copy.join(SeenRows::FILE).exists() {
            return Ok(());
        }
        self.adapter.save(&copy)?;
        if let Some(kept) = &self.kept {
            kept.save(&copy)?;
        }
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
    let has_labels = deployed.label_mode().is_some() || run.label_mode().is_some();
    has_labels && missing_labels(deployed.all_labels(), run.all_labels()).len() == deployed.all_labels().len()
}

/// Returns the `labels` that are not among `others`, in any spelling.
fn missing_labels<'a>(labels: &'a [String], others: &[String]) -> Vec<&'a str> {
    let other_keys: HashSet<String> = others.iter().map(|label| label_key(label)).collect();
    labels.iter().map(String::as_str).filter(|label| !other_keys.contains(&label_key(label))).collect()
}
