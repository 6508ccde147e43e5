//! Writes a config for the data, and checks every row against it.

use std::path::{Path, PathBuf};

use super::arguments::{InitArgs, as_argument};
use super::question::settle;
use super::report::{Report, format_columns};
use crate::cli::inspect::show_first_example;
use crate::cli::terminal::Terminal;
use crate::cli::text::{json_lines, shell_command};
use crate::config::Config;
use crate::init::{Outcome, Teacher, estimate_seconds, generate_config, sample_of};
use crate::pretrained::ModelFiles;
use crate::task::Task;
use crate::train::TeacherFiles;
use crate::util::error::{Error, Result};
use crate::util::files::write_atomically;
use crate::util::monitor::Monitor;

pub fn run(arguments: &InitArgs, terminal: &Terminal) -> Result<String> {
    let out = arguments.out.clone().unwrap_or_else(|| default_config_path(&arguments.data[0]));
    if out.exists() {
        return Err(Error::input(out.display(), "it already exists", "choose another file with --out"));
    }
    let report = match &arguments.data[..] {
        #[cfg(feature = "physics")]
        [record] if crate::init::is_physics_data(record) => init_physics(record, &out, terminal)?,
        _ => init_language_model(arguments, &out, terminal)?,
    };
    Ok(if arguments.json { json_lines(&[report]) } else { report.to_text() })
}

/// Names the config after the data, without any pattern, sheet or extension.
fn default_config_path(data: &Path) -> PathBuf {
    let data = if data.is_dir() { data.canonicalize().unwrap_or_default() } else { data.to_owned() };
    let name = data.file_prefix().unwrap_or_default().to_string_lossy();
    let name = if data.exists() {
        &name
    } else {
        name.split(['*', '?', '[']).next().unwrap_or_default().trim_end_matches(['-', '_'])
    };
    format!("{}.toml", if name.is_empty() { "task" } else { name }).into()
}

/// Returns how a config names a model. A folder gets its absolute path, since a config's paths are relative to it.
fn source_in_config(name_or_folder: &str) -> String {
    std::fs::canonicalize(name_or_folder).map_or(name_or_folder.to_owned(), |folder| folder.display().to_string())
}

fn init_language_model(arguments: &InitArgs, out: &Path, terminal: &Terminal) -> Result<Report> {
    let model = source_in_config(&arguments.model);
    // Only the tokenizer and the config are fetched, and a config can be written without them.
    let files = ModelFiles::open(&model, None, terminal);

    let mut teacher = None;
    let mut teacher_config = None;
    if let Some(source) = arguments.teacher.as_deref().map(source_in_config) {
        let teacher_files = TeacherFiles::open(&source, terminal)?;
        if let Ok(student) = &files {
            teacher_files.check_same_vocabulary(student, "--teacher")?;
        }
        teacher = Some(Teacher { source, prompt_format: teacher_files.prompt_format().cloned() });
        teacher_config = Some(teacher_files.model.config);
    }

    let mut options = arguments.options(teacher);
    let generated = loop {
        match generate_config(&options, out, &model, files.as_ref().ok(), terminal)? {
            Outcome::Clear(generated) => break generated,
            Outcome::Ambiguous(question) => options = settle(question, arguments)?,
        }
    };
    write_atomically(out, generated.text.as_bytes())?;

    // The config is kept even if the check fails, since the problem may be quicker to fix there than in the data.
    let note_misfit = |_: &Error| {
        terminal.note(&format!(
            "{}Wrote {}, but the data do not fit it yet.",
            format_columns(&generated.columns),
            out.display()
        ));
    };
    let config = Config::load(out, &[]).inspect_err(note_misfit)?;
    let task = Task::load(&config, terminal).inspect_err(note_misfit)?;
    let mut report = Report {
        config: as_argument(out),
        summary: generated.summary,
        config_text: generated.text,
        columns: generated.columns,
        labels: task.settings.labels.clone(),
        next_command: shell_command(&["train", &as_argument(out)]),
        ..Report::default()
    };
    let preview = files.and_then(|files| {
        let sample = sample_of(&task)?;
        report.example = Some(show_first_example(&sample, &files)?);
        report.estimated_seconds = Some(estimate_seconds(&task, &sample, &files, teacher_config.as_ref())?);
        Ok(())
    });
    if let Err(error) = preview {
        terminal
            .note(&format!("The model's view of a row, or the time of a run, cannot be shown: {}", error.headline()));
    }
    Ok(report)
}

#[cfg(feature = "physics")]
fn init_physics(record: &Path, out: &Path, terminal: &Terminal) -> Result<Report> {
    use crate::physics;

    let config_text = crate::init::physics_config(record, out)?;
    write_atomically(out, config_text.as_bytes())?;
    physics::Config::load(out, &[])
        .and_then(|config| {
            physics::data::Splits::load(&config.settings.data, None, terminal)?.check_window(&config.settings.data)
        })
        .inspect_err(|_| terminal.note(&format!("Wrote {}, but the data do not fit it yet.", out.display())))?;
    Ok(Report {
        config: as_argument(out),
        summary: "a record of atmospheric columns".to_owned(),
        config_text,
        next_command: shell_command(&["physics", "train", &as_argument(out)]),
        ..Report::default()
    })
}
