//! The adapter that a run continues. It is the run's step 0: what the run is judged against, and keeps unless it does better.

use std::path::Path;

use super::folder::START;
use crate::adapter::Adapter;
use crate::config::Config;
use crate::error::Result;
use crate::monitor::Monitor;
use crate::pretrained::ModelFiles;
use crate::task::{Assessors, SeenRows, Task};

pub struct StartAdapter {
    pub adapter: Adapter,
    /// The rows that it has learned from.
    pub seen: SeenRows,
}

impl StartAdapter {
    /// That of `adapter.start`. A run that is being resumed has its own copy in `out`, so the original may have gone.
    pub fn load(config: &Config, out: &Path) -> Result<Option<Self>> {
        let Some(original) = &config.settings.adapter.start else { return Ok(None) };
        let copy = out.join(START);
        if let Some(seen) = SeenRows::read(&copy)? {
            return Ok(Some(Self { adapter: Adapter::load(copy)?, seen }));
        }
        let adapter = Adapter::load(original)?;
        Ok(Some(Self { seen: Task::seen_by([&adapter])?, adapter }))
    }

    /// Makes that copy. Its record of rows comes last, and so marks it as whole.
    pub fn save_copy(&self, out: &Path) -> Result<()> {
        let copy = out.join(START);
        if copy.join(SeenRows::FILE).exists() {
            return Ok(());
        }
        self.adapter.save(&copy)?;
        self.seen.save(&copy)
    }

    /// The run's `task` as this adapter was prompted, if that differs from how the run prompts.
    pub fn own_task<'a>(&self, task: &Task<'a>, files: &ModelFiles) -> Result<Option<Task<'a>>> {
        let Some(usage) = self.adapter.manifest.usage.if_recorded() else { return Ok(None) };
        let has_same_template = self.adapter.manifest.chat_template.as_deref() == files.tokenizer.foreign_template();
        if usage.prompts_like(&task.usage()) && (has_same_template || usage.raw) {
            return Ok(None);
        }
        task.prompted_as(usage).map(Some)
    }

    /// For [`Self::own_task`], with the adapter's own chat template.
    pub fn assessors<'a>(
        &self,
        task: &'a Task<'a>,
        files: &ModelFiles,
        monitor: &dyn Monitor,
    ) -> Result<Assessors<'a>> {
        let mut files = ModelFiles::open(&task.config.settings.model.source, Some(files.date), monitor)?;
        files.tokenizer = files.tokenizer.inheriting(self.adapter.manifest.chat_template.as_deref());
        Assessors::new(task, &files, &())
    }
}
