//! Step 0 of a run that continues an adapter: what the run is judged against, and keeps unless it does better.

use std::path::Path;

use super::run_dir::START_ADAPTER_DIR;
use crate::adapter::Adapter;
use crate::config::Config;
use crate::pretrained::ModelFiles;
use crate::task::{RunEvaluators, SeenRows, Task, label_key};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

pub struct StartAdapter {
    pub adapter: Adapter,
    /// The rows that it has learned from.
    pub seen: SeenRows,
}

impl StartAdapter {
    /// That of `adapter.start`. A run that is being resumed has its own copy in `out`, so the original may have gone.
    pub fn load(config: &Config, out: &Path) -> Result<Option<Self>> {
        let Some(original) = &config.settings.adapter.start else { return Ok(None) };
        let copy = out.join(START_ADAPTER_DIR);
        if let Some(seen) = SeenRows::read(&copy)? {
            return Ok(Some(Self { adapter: Adapter::load(copy)?, seen }));
        }
        let adapter = Adapter::load(original)?;
        Ok(Some(Self { seen: Task::rows_seen_by([&adapter])?, adapter }))
    }

    /// Makes that copy. Its record of rows comes last, and so marks it as whole.
    pub fn save_copy(&self, out: &Path) -> Result<()> {
        let copy = out.join(START_ADAPTER_DIR);
        if copy.join(SeenRows::FILE).exists() {
            return Ok(());
        }
        self.adapter.save(&copy)?;
        self.seen.save(&copy)
    }
}

/// How step 0 is prompted when it is deployed: as its start adapter was trained, or else the adapter that is merged into its model.
pub struct DeployedBaseline<'a> {
    pub task: Task<'a>,
    chat_template: Option<String>,
}

impl<'a> DeployedBaseline<'a> {
    /// `None` if step 0 is judged with the run's own prompt. That is so if it has no other, or if it was trained for another task:
    /// held to labels that no row has, it would lose to any run.
    pub fn for_run(start: Option<&StartAdapter>, task: &Task<'a>, files: &ModelFiles) -> Result<Option<Self>> {
        let manifest = start.map(|start| &start.adapter.manifest);
        let of_start = manifest.and_then(|manifest| manifest.usage.if_recorded());
        let Some(usage) = of_start.or(files.usage.if_recorded()) else { return Ok(None) };
        let (own, chat_template) = (task.prompt_format(), manifest.and_then(|manifest| manifest.chat_template.clone()));
        let has_labels = !usage.labels.is_empty() || !own.labels.is_empty();
        let shares_a_label =
            usage.labels.iter().any(|label| own.labels.iter().any(|own| label_key(own) == label_key(label)));
        let has_same_template = chat_template.as_deref() == files.tokenizer.template_override() || usage.raw;
        if (has_labels && !shares_a_label) || (usage.is_equivalent_to(&own) && has_same_template) {
            return Ok(None);
        }
        Ok(Some(Self { task: task.with_prompt_format(usage)?, chat_template }))
    }

    pub fn evaluators(&'a self, files: &ModelFiles, monitor: &dyn Monitor) -> Result<RunEvaluators<'a>> {
        let mut files = ModelFiles::open(&self.task.config.settings.model.source, Some(files.date), monitor)?;
        files.tokenizer = files.tokenizer.with_adapter_template(self.chat_template.as_deref());
        RunEvaluators::new(&self.task, &files, &())
    }
}
