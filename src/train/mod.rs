//! Training: everything is checked first, and then one loop owns steps, validation, checkpoints and the final test.

pub mod classifier;
pub mod folder;
pub mod objective;
mod plan;
mod population;
mod reinforce;
mod run;
pub mod state;

use std::path::Path;
use std::time::Instant;

use folder::{CHECKPOINT, RunFolder};
pub use folder::{Start, Summary};
use plan::Plan;
use run::Run;
use state::{Header, Identity, State};

use crate::adapter::{AdapterKind, Site, Space};
use crate::backend::{self, Kernels, Storage};
use crate::config::{Config, Fitness, MethodKind, Settings, VERSION};
use crate::error::Result;
use crate::generate::Sampling;
use crate::memory::Estimate;
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::search::Position;
use crate::task::{Exam, Split, Task};

/// What a method is given for one step.
struct Lesson<'a, B: Kernels> {
    model: &'a Pretrained<B>,
    space: &'a Space<B>,
    exam: &'a Exam<'a>,
    rows: &'a [usize],
    settings: &'a Settings,
    /// Counted from 1.
    step: usize,
}

/// What it tells of that step.
struct Step {
    /// For `metrics.jsonl`, which leaves out those that are null.
    statistics: serde_json::Value,
    status: String,
    /// If the rewards did not vary: what happened, and what to try.
    diagnosis: Option<String>,
}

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
    config.warn_of_unused_keys(monitor);
    let task = Task::load(config, monitor)?;
    task.require(Split::Train)?;
    task.ready()?;

    // A resumed run keeps the day on which it began, or its prompts would change at midnight.
    let date = config
        .template_date()
        .or(saved.as_ref().and_then(|saved| saved.settings.model.template_date.as_ref()?.parse().ok()));
    let files = ModelFiles::open(&config.settings.model.source, date, monitor)?;
    let plan = Plan::new(config, &files.architecture, out, monitor)?;
    let settings = filled_in(&task, &files, &plan.sites);
    let search = population::search(&settings);
    let temperature = if search.is_some() { 0.0 } else { settings.method.temperature() as f32 };
    let mut rollouts = Exam::new(&task, Split::Train, &files, Sampling { temperature, ..Sampling::default() })?;
    rollouts.rules.with_log_probs = settings.method.tie_break;
    if settings.method.fitness == Fitness::Likelihood {
        rollouts.add_references(&files)?;
    }
    let validation = Exam::new(&task, Split::Validation, &files, Sampling::default())?;
    let test = Exam::new(&task, task.final_split(), &files, Sampling::default())?;
    files.tokenizer.template.warn_if_plain(monitor);

    let (weights, storage) = files.weights(settings.model.precision, monitor)?;
    let memory = estimate::<B>(&files, storage, &plan, &settings, [&rollouts, &validation, &test])
        .check(&config.place("model.source"))?;
    monitor.note(&format!("Model    {} in {} on {}", files.source.name(), storage.name(), backend::describe()));
    monitor.note(&format!(
        "Data     {} rows",
        Split::ALL.map(|split| format!("{} {split}", task.examples(split).len())).join(", ")
    ));
    monitor.note(&format!("Adapter  {}", plan.describe()));
    monitor.note(&format!("Needs    {memory}"));

    let model = files.load::<B>(weights, storage, device, monitor)?;
    let identity = Identity {
        settings,
        model: model.identity.fingerprint.clone(),
        data: task.digest(),
        experts: plan.digest(),
        backend: backend::describe(),
    };
    if let Some(saved) = saved.filter(|saved| saved.backend != identity.backend) {
        monitor.warning(&format!(
            "the run began on {}, so its bits will differ from those of an unbroken run",
            saved.backend
        ));
    }
    let (space, initial) = plan.realise(&model, identity.settings.seed, monitor)?;
    let folder = RunFolder::open(out, start)?;
    let state = match (start, search) {
        (Start::New, Some(search)) => State::new(identity, search.start(initial)),
        (Start::New, None) => State::new(identity, Position::new(initial)),
        (Start::Resume, _) => State::resume(&folder.file(CHECKPOINT), identity, initial.len(), config)?,
    };
    let earlier_seconds = state.header.seconds;
    Run { task: &task, model, space, rollouts, validation, test, folder, state, started, earlier_seconds, monitor }
        .finish()
}

fn estimate<'a, B: Kernels>(
    files: &'a ModelFiles,
    storage: Storage,
    plan: &Plan,
    settings: &Settings,
    [rollouts, validation, test]: [&Exam; 3],
) -> Estimate<'a> {
    let Settings { method, train, .. } = settings;
    let is_search = method.kind != MethodKind::Reinforce;
    let each = if is_search { method.population } else { method.samples } as f64;
    let replies = train.batch_size.min(rollouts.examples.len()) as f64 * each;
    let pass = (replies * rollouts.longest() as f64).min(train.micro_batch_tokens.max(rollouts.longest()) as f64);
    // The state and a gradient are about eight vectors. A candidate is one, and another in the overlay.
    let copies = 8.0 + if is_search { 2.0 * each } else { 0.0 };
    let estimate = Estimate::new::<B>(&files.architecture, storage)
        .loading()
        .adapting(plan.stretched())
        .holding(copies * plan.size());
    let estimate = if is_search { estimate.scoring(pass as usize) } else { estimate.training(pass, &plan.sites) };
    let exams =
        [(replies, rollouts), (validation.examples.len() as f64, validation), (test.examples.len() as f64, test)];
    exams.iter().fold(estimate, |estimate, (count, exam)| estimate.generating(*count, exam.longest()))
}

/// The settings with nothing left to a default that depends on the data, the model or the day.
fn filled_in(task: &Task, files: &ModelFiles, sites: &[Site]) -> Settings {
    let mut settings =
        Settings { format_version: Some(VERSION), task: task.settings.clone(), ..task.config.settings.clone() };
    settings.model.template_date = files.tokenizer.template.uses_date().then(|| files.date.to_string());
    let mut layers: Vec<usize> = sites.iter().map(|site| site.layer).collect();
    layers.dedup();
    settings.adapter.layers = (settings.adapter.kind != AdapterKind::Mix).then_some(layers);
    settings.method.temperature = Some(settings.method.temperature());
    settings.method.baseline = Some(settings.method.baseline());
    settings.method.entropy = Some(settings.method.entropy(settings.task.kind));
    settings
}
