//! `eval`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::arguments::Eval;
use super::runs::change;
use super::terminal::Terminal;
use crate::adapter::Adapter;
use crate::api::{self, Evaluation};
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::task::{Assessment, Split, Task};

pub fn eval(arguments: &Eval, terminal: &Terminal) -> Result<String> {
    let config = arguments.config.load()?;
    if let Some(path) = arguments.outputs.as_ref().filter(|path| path.exists()) {
        return Err(Error::input(path.display(), "it already exists", "give --outputs a new file"));
    }
    let task = Task::load(&config, terminal)?;
    let split = arguments.split.unwrap_or(task.final_split());
    let against = arguments.against.as_ref().map(|path| Assessment::read(path, &task, task.require(split)?, terminal));
    let against = against.transpose()?;
    let assessment = match (&arguments.predictions, arguments.dispatch.load(terminal)?) {
        (Some(path), _) => api::assess_predictions(&task, split, path, terminal)?,
        (None, Some(experts)) => api::assess_dispatched(&task, &experts, split, terminal)?,
        (None, None) => {
            let adapter = arguments.adapter.as_ref().map(Adapter::load).transpose()?;
            api::assess_model(&task, adapter.as_ref(), split, terminal)?
        }
    };
    save(arguments, split, &assessment, terminal)?;

    let evaluation @ Evaluation { metric, score, n, metrics } = &Evaluation::of(&assessment);
    let (mut facts, mut text) = (json!(evaluation), format!("{metric} {score:.3} on {n} {split} rows\n"));
    if let Some(other) = against {
        let difference = assessment.against(&other);
        (facts["difference"], text) = (json!(difference), format!("{text}{}\n", change(&difference)));
    }
    text.extend(
        metrics.iter().filter(|(name, _)| *name != metric).map(|(name, value)| format!("  {name:<15}{value:>8.3}\n")),
    );
    let counts = assessment.experts();
    if !counts.is_empty() {
        let shares: Vec<String> = counts.iter().map(|(name, count)| format!("{name} {count}")).collect();
        (facts["experts"], text) = (json!(counts), format!("{text}experts chosen: {}\n", shares.join(", ")));
    }
    Ok(if arguments.json { format!("{facts}\n") } else { text })
}

/// To the file asked for, or else to a new one in `runs/`. Failing at the latter does not cost the user the score.
fn save(arguments: &Eval, split: Split, assessment: &Assessment, terminal: &Terminal) -> Result<()> {
    if let Some(path) = &arguments.outputs {
        return assessment.save(path);
    }
    let saved = claim(&arguments.config.config, split).and_then(|path| assessment.save(&path).map(|()| path));
    match saved {
        Ok(path) => terminal.note(&format!("The replies and their verdicts are in {}", path.display())),
        Err(error) => terminal.warning(&format!("the replies are not saved (--outputs names another file). {error}")),
    }
    Ok(())
}

/// Creates the first free file of a numbered series, so that evaluations side by side each get their own.
fn claim(config: &Path, split: Split) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let path = Path::new("runs")
            .join(format!("{}-{split}-{number}.jsonl", config.file_stem().unwrap_or_default().display()));
        match std::fs::create_dir_all("runs").map(|()| std::fs::File::create_new(&path)) {
            Ok(Ok(_)) => return Ok(path),
            Ok(Err(cause)) if cause.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
            Ok(Err(cause)) | Err(cause) => return Err(Error::writing(&path, &cause)),
        }
    }
}
