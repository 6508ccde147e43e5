//! Training the classifier that dispatch uses to pick an adapter.

use std::path::{Path, PathBuf};

use super::trainer::train;
use crate::adapter::CLASSIFIER;
use crate::config::{Config, RUN_CONFIG};
use crate::train::run_dir::RunDir;
use crate::train::{Start, Summary, classifier};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The options of [`train_classifier`].
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ClassifierOptions {
    /// A file of rows with inputs that no adapter is for. `None` uses some everyday requests. A resumed run keeps the
    /// rows that it began with.
    pub other: Option<PathBuf>,
    /// Overrides of keys of the classifier's config, such as `train.steps=100`.
    pub overrides: Vec<String>,
}

/// A finished run of [`train_classifier`].
#[derive(Debug)]
#[non_exhaustive]
pub struct ClassifierRun {
    /// The run's folder, which is `classifier` in the folder of the adapters.
    pub folder: PathBuf,
    /// The config that was generated for the run, with the overrides.
    pub config: Config,
    /// The classifier's accuracy, against that of the base model.
    pub summary: Summary,
}

/// Trains an adapter that picks among the others in `folder`, from the inputs that they were trained on.
///
/// `folder` holds the whole run folder of each adapter. The new run goes to its subfolder `classifier`, where
/// [`AdapterSet::load`](crate::AdapterSet::load) finds it. A classifier there that picks among other adapters is
/// replaced.
///
/// ```no_run
/// use temper::{ClassifierOptions, Start};
///
/// let mut options = ClassifierOptions::default();
/// options.overrides.push("train.steps=100".into());
/// let run = temper::train_classifier("experts", Start::New, &options, &())?;
/// println!("accuracy {:.3}", run.summary.tuned.score);
/// # Ok::<(), temper::Error>(())
/// ```
pub fn train_classifier(
    folder: impl AsRef<Path>,
    start: Start,
    options: &ClassifierOptions,
    monitor: &dyn Monitor,
) -> Result<ClassifierRun> {
    train_in(folder.as_ref(), start, options, monitor)
}

fn train_in(folder: &Path, start: Start, options: &ClassifierOptions, monitor: &dyn Monitor) -> Result<ClassifierRun> {
    let run_dir = folder.join(CLASSIFIER);
    if start != Start::Resume && classifier::is_outdated(folder)? {
        set_aside(&run_dir, monitor)?;
    }
    // A run that was killed before its first checkpoint has not begun, and starts anew whether or not it is resumed.
    let has_begun = RunDir::check(&run_dir, Start::New).is_err();
    let config_path = match start {
        Start::New if has_begun => {
            let help = "go on with it with --resume, or remove it";
            return Err(Error::input(run_dir.display(), "a classifier already exists here", help));
        }
        Start::Resume | Start::ResumeOrNew if has_begun => run_dir.join(RUN_CONFIG),
        Start::New | Start::ResumeOrNew => classifier::prepare(folder, options.other.as_deref(), monitor)?,
        Start::Resume if run_dir.exists() => classifier::config_path(folder),
        Start::Resume => {
            return Err(Error::input(run_dir.display(), "there is no run here to resume", "leave out --resume"));
        }
    };
    let overrides: Vec<&str> = options.overrides.iter().map(String::as_str).collect();
    let config = Config::load(config_path, &overrides)?;
    let summary = train(&config, &run_dir, start, monitor)?;
    Ok(ClassifierRun { folder: run_dir, config, summary })
}

/// Moves a classifier for other adapters to a hidden folder beside it, where it replaces any earlier one.
fn set_aside(run_dir: &Path, monitor: &dyn Monitor) -> Result<()> {
    let previous = run_dir.with_file_name(format!(".{CLASSIFIER}-previous"));
    let write_error = |cause| Error::writing(&previous, &cause);
    if previous.exists() {
        std::fs::remove_dir_all(&previous).map_err(write_error)?;
    }
    std::fs::rename(run_dir, &previous).map_err(write_error)?;
    monitor.note(&format!(
        "The experts have changed, so a new classifier is trained; the old one is in {}",
        previous.display()
    ));
    Ok(())
}
