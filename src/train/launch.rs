//! From a config to a run of a language model. Everything is checked before the model is loaded.

use super::baseline::{Deployed, StartAdapter};
use super::course::Course;
use super::folder::RunFolder;
use super::footprint::of_training;
use super::identity::Identity;
use super::plan::Plan;
use super::run::Run;
use super::state::{Header, State};
use super::tuning::Tuning;
use super::{Start, Summary, ilql, selection, supervised};
use crate::adapter::AdapterKind;
use crate::adapter::critic::CriticSpec;
use crate::backend::Kernels;
use crate::config::{Config, Settings, TaskKind, TaskSettings, VERSION};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::memory::Estimate;
use crate::model::Architecture;
use crate::monitor::Monitor;
use crate::pretrained::{HEADS_UNUSED, ModelFiles};
use crate::task::{Assessors, Purpose, Split, Task};
use std::path::Path;
use std::time::Instant;

/// Validation rows that are answered during a run in which their replies pick nothing.
const GLANCED_ROWS: usize = 32;

pub fn train<B: Kernels>(
    config: &Config,
    out: &Path,
    start: Start,
    device: B::Device,
    monitor: &dyn Monitor,
) -> Result<Summary> {
    let started = Instant::now();
    let start = RunFolder::check(out, start)?;
    let checkpoint = (start == Start::Resume).then(|| RunFolder::checkpoint(out, monitor)).transpose()?;
    let saved = checkpoint.as_deref().map(Header::<Identity>::read).transpose()?.map(|header| header.identity);
    let config = &saved.as_ref().map_or_else(|| config.clone(), |saved| saved.resuming(config));
    config.warn_of_oddities(monitor);

    let has_fixed_splits = saved.as_ref().is_none_or(|saved| saved.has_fixed_splits);
    let start_adapter = match StartAdapter::load(config, out) {
        // A run that was stored without a copy of its start goes on without one, against the base model.
        Err(_) if !has_fixed_splits => None,
        loaded => loaded?,
    };
    let experts = Plan::experts(config, out, monitor)?;
    let mut seen = Task::seen_by(experts.iter().map(|(_, expert)| expert))?;
    seen.extend(start_adapter.as_ref().map(|start| start.seen.clone()).unwrap_or_default());
    let purpose = if has_fixed_splits { Purpose::Train { seen: &seen } } else { Purpose::ResumeSeeded };
    let task = Task::load_for(config, purpose, monitor)?;
    task.require(Split::Train)?;
    let TaskSettings { validation, shots, .. } = &task.settings;
    let is_new_start = start_adapter.is_some() && saved.is_none();
    if is_new_start && task.selection_split() == Split::Train && validation.is_none() && shots.is_none() {
        let problem = "`adapter.start` was trained on all the training rows, so none can be held out to judge the run";
        return Err(config.fault(
            "task.validation",
            problem,
            "set this key to a file of other rows, or add new training rows",
        ));
    }
    task.ready()?;

    // A resumed run keeps the day on which it began, or its prompts would change at midnight.
    let date = saved.as_ref().and_then(|saved| saved.settings.model.template_date.as_ref()?.parse().ok());
    let mut files = ModelFiles::of(config, date, monitor)?;
    files.ranks = ranks(config, &files.architecture)?;
    let earlier = start_adapter.as_ref().map(|start| &start.adapter).filter(|_| saved.is_none());
    if config.settings.adapter.start.is_some() {
        let of_run = saved.as_ref().and_then(|saved| saved.template.as_deref());
        files.tokenizer = files.tokenizer.inheriting(of_run.or_else(|| earlier?.manifest.chat_template.as_deref()));
    }
    // How the rows are opened follows from the rows alone.
    files.tokenizer.opens_with_start = false;
    let course = Course::new(&task, &files, monitor)?;
    let assessors = Assessors::new(&task, &files, monitor)?;
    let deployed = Deployed::of(start_adapter.as_ref(), &task, &files)?;
    let start_assessors = deployed.as_ref().map(|deployed| deployed.assessors(&files, monitor)).transpose()?;
    if task.settings.kind != TaskKind::Text {
        files.tokenizer.warn_if_plain(monitor);
    }
    let kept = saved.as_ref().and_then(|saved| saved.selection.as_ref());
    let given = selection::given(config, &files.architecture, kept, earlier)?;
    let mut plan = Plan::new(config, &files.architecture, experts)?;
    plan.critic = task.is_rated().then(|| ilql::critic(&task, &files)).transpose()?;
    let (loaded, scores, selection) = match given {
        None if config.settings.adapter.selects() => {
            let (model, scores, selection) = selection::measured::<B>(config, &course, &mut files, &device, monitor)?;
            (Some(model), Some(scores), Some(selection))
        }
        given => (None, None, given),
    };
    selection.into_iter().try_for_each(|selection| plan.select(selection, config))?;
    earlier.into_iter().try_for_each(|earlier| plan.start_from(earlier, config, &files.architecture))?;

    let (weights, storage) = files.weights(config.settings.model.precision, monitor)?;
    if files.critic.is_some() {
        monitor.warning(HEADS_UNUSED);
    }
    plan.take_tensors(&files.architecture);
    let settings = filled_in(&task, &files, &plan, &course);
    let needs = |recompute| {
        let estimate = Estimate::new::<B>(&files.architecture, storage);
        let estimate = if loaded.is_some() { estimate } else { estimate.loading(&files.ranks) };
        let estimate = of_training(estimate, &plan, &files, config, &course, recompute);
        let estimate = estimate.assessing(&assessors.selection, config).assessing(assessors.last(), config);
        estimate.check(&config.place("model.source")).map(|memory| (memory, recompute))
    };
    let (memory, recompute) = settings.train.recompute.map_or_else(|| needs(false).or_else(|_| needs(true)), needs)?;
    monitor.note(&format!(
        "Model    {} in {} on {}{}",
        files.source.name(),
        storage.name(),
        B::describe(),
        files.ranks.describe()
    ));
    announce(&task, &course, &plan, monitor);
    let beside = if loaded.is_some() { " beside the weights" } else { "" };
    monitor.note(&format!("Needs    {memory}{beside}{}", if recompute { ", recomputing each layer" } else { "" }));

    let model = loaded.map_or_else(|| files.load::<B>(weights, storage, device, monitor), Ok)?;
    let identity = Identity {
        settings,
        model: model.identity.fingerprint.clone().unwrap_or_default(),
        data: task.digest(),
        experts: plan.digest(),
        selection: plan.selection.clone(),
        template: model
            .tokenizer
            .foreign_template()
            .filter(|_| task.settings.kind != TaskKind::Text)
            .map(str::to_owned),
        backend: B::describe(),
        model_config: Some(files.config_digest(monitor)?),
        chat_format: (task.settings.kind != TaskKind::Text).then(|| files.template_digest()),
        tokenizer: Some(files.tokenizer.digest(&config.place("model.source"))?),
        has_fixed_splits,
        defaulted: defaulted(&task),
    };
    if task.is_rated() {
        ilql::warn_of_slow_targets(&identity.settings, monitor);
    }
    let (space, initial) = plan.realise(&model, identity.settings.seed, monitor)?;
    let (len, fixed) = (initial.len(), space.critic.as_ref().map_or(0, CriticSpec::target_len));
    let folder = RunFolder::open(out, start)?;
    let mut state = match checkpoint {
        None => {
            let base = space.base(len, &model.factors.originals)?;
            State::new(identity.clone(), course.start(initial, fixed), base, space.partition())
        }
        Some(checkpoint) => {
            drop(initial);
            State::resume(
                &checkpoint,
                identity.clone(),
                [len, len - fixed],
                space.partition(),
                &config.document,
                monitor,
            )?
        }
    };
    if start_adapter.is_some() {
        state.header.make_start_step_0();
    }
    seen.extend(task.seen());
    let tuning = Tuning {
        task: &task,
        identity,
        model,
        space,
        course,
        recompute,
        assessors,
        start: start_adapter.as_ref(),
        start_assessors,
        seen,
        scores,
        monitor,
    };
    Run::new(folder, state, started, monitor).finish(&tuning)
}

/// The keys that the run's config lists as defaults. If the rows changed the task's kind, the limits on replies came from the
/// kind that was asked for, and would not follow from the one that is saved.
fn defaulted(task: &Task) -> Vec<&'static str> {
    let mut keys = task.config.defaulted.clone();
    if task.settings.kind != task.config.settings.task.kind {
        keys.retain(|key| !["task.stop", "task.max_new_tokens"].contains(key));
    }
    keys
}

/// As `train.ep_size` has them.
fn ranks(config: &Config, architecture: &Architecture) -> Result<Ranks> {
    let (Settings { train, adapter, .. }, key) = (&config.settings, "train.ep_size");
    if train.ep_size == 1 {
        return Ok(Ranks::current());
    }
    let experts = architecture.require_sparse(config.place(key))?.router.experts;
    if train.ep_size > experts {
        return Err(config.fault(key, format!("a layer has only {experts} experts"), "make it at most that"));
    }
    if adapter.kind == AdapterKind::Mix {
        return Err(config.fault(key, "the weights of a mix cannot be divided by expert", "remove the key"));
    }
    Ranks::with_experts(train.ep_size, config.place(key))
}

fn announce(task: &Task, course: &Course, plan: &Plan, monitor: &dyn Monitor) {
    let rows = Split::ALL.map(|split| format!("{} {split}", task.examples(split).len()));
    monitor.note(&format!("Data     {} rows", rows.join(", ")));
    if let Course::Supervised(packs, _) = course {
        monitor.note(&format!("Learns   from {}", supervised::describe(packs)));
    }
    plan.selection.iter().for_each(|selection| monitor.note(&format!("Selects  {}", selection.describe())));
    monitor.note(&format!("Adapter  {}", plan.describe()));
}

/// The settings with nothing left to a default that depends on the data, the model or the day.
fn filled_in(task: &Task, files: &ModelFiles, plan: &Plan, course: &Course) -> Settings {
    let mut settings =
        Settings { format_version: Some(VERSION), task: task.settings.clone(), ..task.config.settings.clone() };
    let Settings { model, adapter, method, train, .. } = &mut settings;
    model.template_date = files.tokenizer.template.uses_date().then(|| files.date.to_string());
    // A full tuning of some layers leaves the embedding and the head alone, so there all layers are not no layers.
    if matches!(adapter.kind, AdapterKind::Svf | AdapterKind::Lora) {
        adapter.layers.insert(plan.sites.iter().map(|site| site.layer).collect()).dedup();
    }
    method.fill_in(task.settings.kind);
    if let Some(CriticSpec { width, decoding, .. }) = &plan.critic {
        method.head_size = Some(*width);
        method.beta.get_or_insert(decoding.beta.into());
        method.top_k = Some(decoding.top_k.unwrap_or(0));
    }
    if let Some(epochs) = train.epochs {
        train.steps = course.order(train).steps_in(epochs);
    }
    train.metric = Some(task.metric());
    if task.is_supervised() && task.metric().is_teacher_forced() {
        train.generate_rows.get_or_insert(GLANCED_ROWS);
    }
    settings
}
