//! Training: everything is checked first, and then one loop owns steps, validation, checkpoints and the final test.

mod adam;
pub mod folder;
pub mod objective;
mod reinforce;
mod run;
pub mod state;

use std::path::Path;
use std::time::Instant;

use folder::{CHECKPOINT, RunFolder};
pub use folder::{Score, Start, Summary};
use run::Run;
use state::{Header, Identity, State};

use crate::adapter::Site;
use crate::backend::{self, Kernels};
use crate::config::{Config, Settings, VERSION};
use crate::error::Result;
use crate::generate::Sampling;
use crate::memory::Estimate;
use crate::model::Architecture;
use crate::monitor::Monitor;
use crate::pretrained::ModelFiles;
use crate::task::{Exam, Split, Task};

pub fn train<B: Kernels>(
    config: &Config,
    out: &Path,
    start: Start,
    device: B::Device,
    monitor: &dyn Monitor,
) -> Result<Summary> {
    let started = Instant::now();
    RunFolder::check(out, start)?;
    let saved = (start == Start::Resume)
        .then(|| Header::read(&out.join(CHECKPOINT)))
        .transpose()?
        .map(|header| header.identity);
    let task = Task::load(config, monitor)?;
    task.require(Split::Train)?;

    // A resumed run keeps the day on which it began, or its prompts would change at midnight.
    let date = config
        .template_date()
        .or(saved.as_ref().and_then(|saved| saved.settings.model.template_date.as_ref()?.parse().ok()));
    let files = ModelFiles::open(&config.settings.model.source, date, monitor)?;
    let sites = chosen_sites(config, &files.architecture)?;
    let settings = filled_in(&task, &files, &sites);
    let sampling = Sampling { temperature: settings.method.temperature() as f32, ..Sampling::default() };
    let rollouts = Exam::new(&task, Split::Train, &files, sampling)?;
    let validation = Exam::new(&task, Split::Validation, &files, Sampling::default())?;
    let test = Exam::new(&task, task.final_split(), &files, Sampling::default())?;
    files.tokenizer.template.warn_if_plain(monitor);

    let (weights, storage) = files.weights(settings.model.precision, monitor)?;
    let replies = settings.train.batch_size.min(rollouts.examples.len()) as f64 * settings.method.samples as f64;
    let pass =
        (replies * rollouts.longest() as f64).min(settings.train.micro_batch_tokens.max(rollouts.longest()) as f64);
    let estimate = Estimate::new::<B>(&files.architecture, storage).loading().adapting(&sites).training(pass, &sites);
    let exams =
        [(replies, &rollouts), (validation.examples.len() as f64, &validation), (test.examples.len() as f64, &test)];
    let estimate = exams.iter().fold(estimate, |estimate, (count, exam)| estimate.generating(*count, exam.longest()));
    let memory = estimate.check(&config.place("model.source"))?;
    let len = sites.iter().map(Site::rank).sum();
    monitor.note(&format!("Model    {} in {} on {}", files.source.name(), storage.name(), backend::describe()));
    monitor.note(&format!(
        "Data     {} rows",
        Split::ALL.map(|split| format!("{} {split}", task.examples(split).len())).join(", ")
    ));
    monitor.note(&format!("Adapter  {len} singular values of {} matrices", sites.len()));
    monitor.note(&format!("Needs    {memory}"));

    let model = files.load::<B>(weights, storage, device, monitor)?;
    let identity = Identity {
        settings,
        model: model.identity.fingerprint.clone(),
        data: task.digest(),
        backend: backend::describe(),
    };
    if let Some(saved) = saved.filter(|saved| saved.backend != identity.backend) {
        monitor.warning(&format!(
            "the run began on {}, so its bits will differ from those of an unbroken run",
            saved.backend
        ));
    }
    let folder = RunFolder::open(out, start)?;
    let state = match start {
        Start::New => State::new(identity, len),
        Start::Resume => State::resume(&folder.file(CHECKPOINT), identity, len, config)?,
    };
    let earlier_seconds = state.header.seconds;
    Run { task: &task, model, sites, rollouts, validation, test, folder, state, started, earlier_seconds, monitor }
        .finish()
}

fn chosen_sites(config: &Config, architecture: &Architecture) -> Result<Vec<Site>> {
    let (adapter, count) = (&config.settings.adapter, architecture.layers());
    if let Some(layer) = adapter.layers.iter().flatten().find(|&&layer| layer >= count) {
        return Err(config.fault(
            "adapter.layers",
            format!("the model has no layer {layer}"),
            format!("choose layers from 0 to {}", count - 1),
        ));
    }
    let in_chosen_layer = |site: &Site| adapter.layers.as_ref().is_none_or(|layers| layers.contains(&site.layer));
    Ok(architecture.sites().filter(|site| adapter.targets.include(site) && in_chosen_layer(site)).collect())
}

/// The settings with nothing left to a default that depends on the data, the model or the day.
fn filled_in(task: &Task, files: &ModelFiles, sites: &[Site]) -> Settings {
    let mut settings =
        Settings { format_version: Some(VERSION), task: task.settings.clone(), ..task.config.settings.clone() };
    settings.model.template_date = files.tokenizer.template.uses_date().then(|| files.date.to_string());
    let mut layers: Vec<usize> = sites.iter().map(|site| site.layer).collect();
    layers.dedup();
    settings.adapter.layers = Some(layers);
    settings.method.temperature = Some(settings.method.temperature());
    settings.method.baseline = Some(settings.method.baseline());
    settings.method.entropy = Some(settings.method.entropy(settings.task.kind));
    settings
}
