//! Makes the paths of a config absolute, so that they mean the same wherever the settings are saved.

use std::path::{Path, PathBuf};

use super::file::ConfigFile;
use super::settings::{ModelSettings, PLAIN_TEMPLATE, Settings, TaskSettings};
use crate::data::Source;

/// Resolves every path in `settings` against the file or the working directory, whichever set it.
pub fn make_absolute(settings: &mut Settings, file: &ConfigFile) {
    let Settings { model, task, adapter, method, .. } = settings;
    resolve_model_paths(model, file);
    resolve_task_paths(task, file);
    for folder in &mut adapter.experts {
        *folder = file.resolve_path("adapter.experts", folder);
    }
    file.resolve_optional_path("adapter.start", &mut adapter.start);
    file.resolve_optional_path("adapter.selection", &mut adapter.selection);
    file.resolve_optional_path("method.mask", &mut method.mask);
    if let Some(teacher) = &mut method.teacher {
        resolve_model_source("method.teacher", teacher, file);
    }
}

fn resolve_model_paths(model: &mut ModelSettings, file: &ConfigFile) {
    if model.template.as_deref() != Some(Path::new(PLAIN_TEMPLATE)) {
        file.resolve_optional_path("model.template", &mut model.template);
    }
    resolve_model_source("model.source", &mut model.source, file);
}

/// A source that neither exists nor looks like a path is a name on the Hugging Face Hub, and stays as it is.
fn resolve_model_source(key: &str, source: &mut String, file: &ConfigFile) {
    let folder = file.resolve_path(key, Path::new(source));
    if !source.is_empty() && (folder.exists() || source.starts_with(['.', '~'])) {
        *source = folder.display().to_string();
    }
}

fn resolve_task_paths(task: &mut TaskSettings, file: &ConfigFile) {
    resolve_source("task.train", &mut task.train, file);
    resolve_source("task.validation", &mut task.validation, file);
    resolve_source("task.test", &mut task.test, file);
    file.resolve_optional_path("task.schema", &mut task.schema);

    if let Some(directory) = &mut task.directory {
        *directory = file.resolve_path("task.directory", directory);
    } else if task.command.is_some() {
        task.directory = Some(file.resolve_path("task.command", Path::new(".")));
    }

    // Only the folder is resolved. Following the link would turn a virtual environment's Python into the system's.
    if let Some(python) = &mut task.python
        && let Some(folder) = python.parent()
        && !folder.as_os_str().is_empty()
        && let Some(name) = python.file_name()
    {
        *python = file.resolve_path("task.python", folder).join(name);
    }
}

/// Makes the paths of a split absolute. An empty path or list becomes `None`, which is how `--set` unsets a split.
fn resolve_source(key: &str, source: &mut Option<Source>, file: &ConfigFile) {
    // A link to a file is not followed, since the name tells the format and the shard, and the Hub's cache has links.
    let resolve = |path: &PathBuf| match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path != Path::new("~") => file.resolve_path(key, &folder.join(".")).join(name),
        _ => file.resolve_path(key, path),
    };
    *source = match source {
        Some(Source::One(path)) if !path.as_os_str().is_empty() => Some(Source::One(resolve(path))),
        Some(Source::List(paths)) if !paths.is_empty() => Some(Source::List(paths.iter().map(resolve).collect())),
        _ => None,
    };
}
