//! From a config to a run of a language model. Everything that can be is checked before the weights are loaded.

use std::path::Path;
use std::time::Instant;

use super::adapter_plan::{AdapterPlan, InitializedAdapter};
use super::checkpoint::{Checkpoint, CheckpointHeader};
use super::extensions::Extensions;
use super::lm_identity::LmIdentity;
use super::lm_task::LmTraining;
use super::mix_components::load_mix_components;
use super::optimization::{Optimization, built_in_objective};
use super::run_dir::{RunDir, Start};
use super::run_plan::RunPlan;
use super::start_adapter::{DeployedBaseline, StartAdapter};
use super::summary::Summary;
use super::teacher_setup::load_teacher;
use super::train_data::TrainData;
use super::train_loop::TrainLoop;
use super::{expert_selection, ilql_setup};
use crate::adapter::{Adapter, AdapterKind};
use crate::backend::TransformerOps;
use crate::config::{Config, MethodConfig, Settings, TaskKind};
use crate::distributed::ParallelGroups;
use crate::model::ModelConfig;
use crate::pretrained::{ModelFiles, VALUE_HEADS_UNUSED};
use crate::task::{LoadPurpose, RunEvaluators, Split, Task};
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// Trains the adapter that `config` describes, and writes the run to `out`.
pub fn train<B: TransformerOps>(
    config: &Config,
    extensions: Extensions<B>,
    out: &Path,
    start: Start,
    device: B::Device,
    monitor: &dyn Monitor,
) -> Result<Summary> {
    let started = Instant::now();

    // The run's folder, and the checkpoint that it resumes.
    let start = RunDir::check(out, start)?;
    let mut checkpoint_path = None;
    let mut saved: Option<LmIdentity> = None;
    if start == Start::Resume {
        let path = RunDir::latest_checkpoint(out, monitor)?;
        let identity = CheckpointHeader::read(&path)?.identity;
        extensions.check_resumes(&identity, out)?;
        checkpoint_path = Some(path);
        saved = Some(identity);
    }
    let config = &saved.as_ref().map_or_else(|| config.clone(), |saved| saved.resuming(config));
    extensions.check_config(config)?;
    config.emit_warnings(monitor);
    extensions.warn_of_replaced_keys(config, monitor);

    // The adapters that it builds on, and the task's rows.
    let has_fixed_splits = saved.as_ref().is_none_or(|saved| saved.has_fixed_splits);
    let start_adapter = match StartAdapter::load(config, out) {
        // A run that was stored without a copy of its start goes on without one, against the base model.
        Err(_) if !has_fixed_splits => None,
        loaded => loaded?,
    };
    // A resumed run takes its parameters from the checkpoint.
    let initial_adapter = if saved.is_none() { start_adapter.as_ref().map(|start| &start.adapter) } else { None };
    let mix_components = load_mix_components(config, out, monitor)?;
    let mut seen = Task::rows_seen_by(mix_components.iter().map(|component| &component.adapter))?;
    if let Some(start_adapter) = &start_adapter {
        seen.extend(start_adapter.seen.clone());
    }
    let kept = start_adapter.as_ref().and_then(|start| start.kept.as_ref());
    let purpose = if has_fixed_splits { LoadPurpose::Train { seen: &seen, kept } } else { LoadPurpose::ResumeSeeded };
    let task = Task::load_for(config, purpose, monitor)?;
    task.require_examples(Split::Train)?;
    if initial_adapter.is_some() {
        check_rows_are_held_out(&task)?;
    }
    if let Some(start_adapter) = &start_adapter {
        start_adapter.warn_of_lost_labels(&task, monitor);
    }
    task.start_grader()?;

    // The model's small files, and everything that is tokenised.
    let mut files = open_model_files(config, saved.as_ref(), initial_adapter, monitor)?;
    let data = TrainData::new(&task, &files, monitor)?;
    let evaluators = RunEvaluators::new(&task, &files, monitor)?;
    let baseline = DeployedBaseline::for_run(start_adapter.as_ref(), &task, &files)?;
    let start_evaluators = baseline.as_ref().map(|baseline| baseline.evaluators(&files, monitor)).transpose()?;
    let uses_template = task.settings.kind != TaskKind::Text;
    if uses_template {
        files.tokenizer.warn_if_plain(monitor);
    }

    // The adapter's plan. Selecting experts by their scores is the one thing that loads the model early.
    let saved_selection = saved.as_ref().and_then(|saved| saved.selection.as_ref());
    let mut selection = expert_selection::given(config, &files.config, saved_selection, initial_adapter)?;
    let custom_definition = extensions.adapter.as_ref().map(|custom| custom.definition.clone());
    let mut plan = AdapterPlan::new(config, &files.config, mix_components, custom_definition)?;
    if let MethodConfig::Ilql(ilql) = config.settings.method_config() {
        plan.value_heads = Some(ilql_setup::value_heads_config(&ilql, &task, &files)?);
    }
    if let TrainData::Labelled(texts) = &data {
        plan.add_classification_head(texts.head.clone())?;
    }
    let mut loaded_model = None;
    let mut expert_scores = None;
    if selection.is_none() && config.settings.adapter.selects_experts() {
        let measured = expert_selection::measure::<B>(config, &data, &mut files, &device, monitor)?;
        loaded_model = Some(measured.model);
        expert_scores = Some(measured.scores);
        selection = Some(measured.selection);
    }
    if let Some(selection) = selection {
        plan.select_experts(selection)?;
    }
    if let Some(initial_adapter) = initial_adapter {
        plan.continue_from(initial_adapter, &files.config)?;
    }

    // The memory check, and then the weights.
    let max_length = data.max_sequence_length().max(evaluators.max_sequence_length());
    let teacher = load_teacher::<B>(&task, &files, max_length, &device, monitor)?;
    let (weights, dtype) = files.open_weights(config.settings.model.precision, monitor)?;
    if files.value_heads.is_some() {
        monitor.warning(VALUE_HEADS_UNUSED);
    }
    plan.choose_replaced_tensors(&files.config);
    let run_plan =
        RunPlan { task: &task, files: &files, adapter: &plan, data: &data, dtype, is_loaded: loaded_model.is_some() };
    let memory = run_plan.plan_memory::<B>(&[&evaluators.selection, evaluators.final_split()], B::profile(&device))?;
    let settings = run_plan.resolved_settings(&memory);
    run_plan.announce::<B>(extensions.objective_name(), &memory, monitor);
    let mut model = match loaded_model {
        Some(model) => model,
        None => files.load::<B>(weights, dtype, device, monitor)?,
    };
    model.decoder.limits.loss_chunk_tokens = Some(memory.loss_chunk_tokens);
    model.teacher = teacher;
    model.custom_adapters.extend(extensions.adapter.clone());

    let identity = LmIdentity {
        settings,
        model: model.identity.fingerprint.clone().unwrap_or_default(),
        data: task.digest(),
        experts: plan.components_digest(),
        selection: plan.selection.clone(),
        template: if uses_template { model.tokenizer.template_override().map(str::to_owned) } else { None },
        backend: B::describe(),
        model_config: Some(files.config_digest(monitor)?),
        chat_format: uses_template.then(|| files.template_digest()),
        tokenizer: Some(files.tokenizer.digest(&config.location("model.source"))?),
        has_fixed_splits,
        custom_objective: extensions.objective_name(),
        custom_adapter: extensions.adapter_name(),
        teacher: model.teacher.as_ref().map(|teacher| teacher.digest.clone()),
        defaulted_keys: defaulted_keys(&task),
    };
    let method = identity.settings.method_config();
    if let MethodConfig::Ilql(ilql) = &method {
        ilql_setup::warn_of_slow_targets(ilql, identity.settings.train.steps, monitor);
    }

    // The parameters and the optimiser, new or from the checkpoint.
    let InitializedAdapter { adapter, initial } = plan.build(&model, extensions.adapter.as_ref(), monitor)?;
    let objective = extensions.objective.or_else(|| built_in_objective::<B>(&method, &data));
    let mut optimization =
        Optimization::new(config, &identity.settings, objective.as_deref(), &adapter, initial, memory.activations);
    let run_dir = RunDir::open(out, start)?;
    let mut checkpoint = match checkpoint_path {
        None => {
            let base = adapter.base_parameters(&model.svd_cache.base_weights, identity.settings.seed)?;
            Checkpoint::new(identity.clone(), base, adapter.partition())
        }
        Some(path) => {
            let optimizer = optimization.state_mut();
            Checkpoint::resume(&path, identity.clone(), optimizer, adapter.partition(), &config.file, monitor)?
        }
    };
    if let Some(start_adapter) = &start_adapter {
        checkpoint.header.make_start_step_0();
        checkpoint.header.passes_over_step_0 = task.uses_head() && start_adapter.lacks_a_label_of(&task);
    }

    seen.extend(task.seen_rows());
    let mut training = LmTraining {
        task: &task,
        identity,
        model,
        adapter,
        data,
        optimization,
        evaluators,
        start: start_adapter.as_ref(),
        start_evaluators,
        seen,
        expert_scores,
        probe_rows: None,
        monitor,
    };
    TrainLoop::new(run_dir, checkpoint, started, monitor).run(&mut training)
}

/// Refuses to continue an adapter if no row is left that could show a gain over it.
fn check_rows_are_held_out(task: &Task) -> Result<()> {
    if task.selection_split() == Split::Train && task.settings.validation.is_none() && task.settings.shots.is_none() {
        let problem = "`adapter.start` was trained on all the training rows, so none can be held out to judge the run";
        let help = "set this key to a file of other rows, or add new training rows";
        return Err(task.config.error("task.validation", problem, help));
    }
    Ok(())
}

/// Opens the model's config and tokenizer, set up as this run needs them.
fn open_model_files(
    config: &Config,
    saved: Option<&LmIdentity>,
    initial_adapter: Option<&Adapter>,
    monitor: &dyn Monitor,
) -> Result<ModelFiles> {
    // A resumed run keeps the day on which it began, or its prompts would change at midnight.
    let date = saved.and_then(|saved| saved.settings.model.template_date.as_ref()?.parse().ok());
    let mut files = ModelFiles::for_config(config, date, monitor)?;
    files.ranks = parallel_groups(config, &files.config)?;
    if config.settings.adapter.start.is_some() {
        let saved_template = saved.and_then(|saved| saved.template.as_deref());
        let template = saved_template.or_else(|| initial_adapter?.manifest.chat_template.as_deref());
        files.tokenizer = files.tokenizer.with_adapter_template(template);
    }
    // Whether the rows begin with a BOS token follows from the rows alone.
    files.tokenizer.always_add_bos = false;
    Ok(files)
}

/// Returns the process groups that `train.ep_size` asks for.
fn parallel_groups(config: &Config, model_config: &ModelConfig) -> Result<ParallelGroups> {
    const KEY: &str = "train.ep_size";
    let Settings { train, adapter, .. } = &config.settings;
    if train.ep_size == 1 {
        return Ok(ParallelGroups::current());
    }
    let num_experts = model_config.require_moe(config.location(KEY))?.router.num_experts;
    if train.ep_size > num_experts {
        return Err(config.error(KEY, format!("a layer has only {num_experts} experts"), "make it at most that"));
    }
    if adapter.kind == AdapterKind::Mix {
        return Err(config.error(KEY, "the weights of a mix cannot be divided by expert", "remove the key"));
    }
    ParallelGroups::with_expert_parallel(train.ep_size, config.location(KEY))
}

/// Returns the keys that the run's config lists as defaults. If the rows changed the task's kind, the limits on replies
/// came from the kind that was asked for, and would not follow from the one that is saved.
fn defaulted_keys(task: &Task) -> Vec<&'static str> {
    let mut keys = task.config.defaulted_keys.clone();
    if task.settings.kind != task.config.settings.task.kind {
        keys.retain(|key| !["task.stop", "task.max_new_tokens"].contains(key));
    }
    keys
}
