//! The combinations of keys that make no sense, although each value is in range.

use super::file::ConfigFile;
use super::method::{CemConfig, DistillConfig, DpoConfig, MethodConfig, ReinforceConfig, SupervisedConfig};
use super::settings::{Baseline, Fitness, MethodKind, Packing, Settings, TaskKind, TooLong};
use crate::adapter::AdapterKind;
use crate::util::error::Result;

/// Returns an error at the first key that contradicts another.
pub fn check(settings: &Settings, file: &ConfigFile) -> Result<()> {
    check_task(settings, file)?;
    check_adapter(settings, file)?;
    check_method(settings, file)
}

fn check_task(settings: &Settings, file: &ConfigFile) -> Result<()> {
    let task = &settings.task;
    let is_ilql = settings.method.kind == MethodKind::Ilql;
    let has_inputs = task.kind.has_inputs();
    if is_ilql && has_inputs {
        let help = "use \"text\", or \"chat\" for a chat template; `task.command` can judge the replies of either";
        return Err(file.error("task.kind", "ilql learns from rated texts or conversations", help));
    }

    let is_dpo = settings.method.kind == MethodKind::Dpo;
    if is_dpo && task.kind != TaskKind::Preference {
        return Err(file.error("task.kind", "dpo learns from pairs of replies", "set it to \"preference\""));
    }
    if !is_dpo && task.kind == TaskKind::Preference {
        let help = "set it to \"dpo\"; to imitate the chosen replies, use a chat task with `task.target = \"chosen\"`";
        return Err(file.error("method.kind", "only dpo learns from pairs of replies", help));
    }

    let is_choice = task.kind == TaskKind::Choice;
    let has_schema = task.kind.has_schema();
    let is_constrained = is_choice || has_schema;
    let is_code = task.kind == TaskKind::Code;
    let is_text = task.kind == TaskKind::Text;
    let runs_command = task.kind == TaskKind::Command || is_ilql;
    let extracts_answer = has_inputs && !is_constrained && !is_code && !runs_command;
    let only_for = |task_kinds: &str, key: &str, is_misplaced: bool| {
        if is_misplaced {
            let problem = format!("the key applies only to {task_kinds} tasks");
            return Err(file.error(key, problem, "remove it, or change `task.kind`"));
        }
        Ok(())
    };
    only_for("graded and chat", "task.prompt", task.prompt.is_some() && (is_text || is_ilql))?;
    only_for("graded", "task.prefill", task.prefill.is_some() && !has_inputs)?;
    only_for("graded and chat", "task.system", task.system.is_some() && is_text)?;
    only_for("graded and chat", "task.target", task.target.is_some() && is_text && !is_ilql)?;
    only_for(
        "choice and free-text",
        "task.prefill",
        task.prefill.as_ref().is_some_and(|text| !text.is_empty()) && has_schema,
    )?;
    only_for("choice and multi_label", "task.labels", task.labels.is_some() && !task.kind.has_labels())?;
    only_for("choice and multi_label", "adapter.head", settings.adapter.head && !task.kind.has_labels())?;
    only_for("json", "task.schema", task.schema.is_some() && task.kind != TaskKind::Json)?;
    only_for("exact, number, math and multiple_choice", "task.pattern", task.pattern.is_some() && !extracts_answer)?;
    only_for("exact", "task.ignore_case", task.ignore_case.is_some() && task.kind != TaskKind::Exact)?;
    only_for("free-text", "task.stop", task.stop.is_some() && is_constrained)?;
    only_for("free-text", "task.max_new_tokens", task.max_new_tokens.is_some() && is_choice)?;
    only_for("free-text", "task.min_new_tokens", task.min_new_tokens.is_some() && is_constrained)?;
    only_for("command", "task.command", task.command.is_some() && !runs_command)?;
    only_for("command", "task.directory", task.directory.is_some() && !runs_command)?;
    only_for("code and command", "task.timeout", task.timeout.is_some() && !is_code && !runs_command)?;
    only_for("code", "task.python", task.python.is_some() && !is_code)?;
    only_for("code", "task.memory_mb", task.memory_mb.is_some() && !is_code)?;
    only_for("code", "task.sandbox", task.sandbox.is_some() && !is_code)
}

fn check_adapter(settings: &Settings, file: &ConfigFile) -> Result<()> {
    let Settings { model, adapter, method, train, .. } = settings;
    if adapter.head && adapter.kind == AdapterKind::Mix {
        return Err(file.error("adapter.head", "a mix has no classification head", "remove the key"));
    }
    if adapter.head && train.ep_size > 1 {
        let help = "remove the key; data parallelism works";
        return Err(file.error("train.ep_size", "a classification head cannot be divided by expert", help));
    }
    if adapter.head && train.metric.is_some_and(|metric| metric.is_teacher_forced()) {
        return Err(file.error("train.metric", "a classification head predicts no tokens", "remove the key"));
    }
    if adapter.kind == AdapterKind::Mix && adapter.experts.is_empty() {
        let help = "list their folders, or a folder that holds them";
        return Err(file.error("adapter.experts", "a mix needs experts", help));
    }
    if adapter.kind.is_dense() && method.kind.is_search() {
        let help = "search with svf, lora or mix, or set `method.kind` to \"supervised\" or \"reinforce\"";
        return Err(file.error("adapter.kind", "a search cannot hold whole matrices for each candidate", help));
    }
    if adapter.trains_weights()
        && let Some(dtype) = model.precision.weight_dtype().filter(|dtype| dtype.is_quantized())
    {
        let problem = format!("{} is for frozen weights, and this adapter trains the weights themselves", dtype.name());
        return Err(file.error("model.precision", problem, "use bf16 or f32, or train an adapter of another kind"));
    }
    Ok(())
}

fn check_method(settings: &Settings, file: &ConfigFile) -> Result<()> {
    let method = settings.method_config();
    match &method {
        MethodConfig::Reinforce(reinforce) => check_reinforce(reinforce, settings.task.kind, file)?,
        MethodConfig::Supervised(supervised) => check_supervised(supervised, settings, file)?,
        MethodConfig::Ilql(ilql) if ilql.too_long == TooLong::Split => {
            let problem = "a rated row cannot be split: its rating is for all of it";
            let help = "raise `train.max_length`, or use \"cut\", \"cut_start\" or \"drop\"";
            return Err(file.error("method.too_long", problem, help));
        }
        MethodConfig::Dpo(dpo) => check_dpo(dpo, file)?,
        MethodConfig::Distill(distill) => check_distill(distill, settings, file)?,
        MethodConfig::Cem(cem) => check_cem(cem, file)?,
        _ => {}
    }
    if let Some(search) = method.search()
        && search.tie_break
        && search.fitness == Fitness::Likelihood
    {
        let help = "remove it, or change `method.fitness`";
        return Err(file.error("method.tie_break", "a likelihood has no ties to break", help));
    }
    Ok(())
}

const FORMAT_LOSS_NEEDS_LABELS: &str = "it needs a choice task whose loss covers only the labels";

fn check_reinforce(reinforce: &ReinforceConfig, task: TaskKind, file: &ConfigFile) -> Result<()> {
    if reinforce.format_weight > 0.0 && task != TaskKind::Choice {
        return Err(file.error("method.format_weight", FORMAT_LOSS_NEEDS_LABELS, "remove it"));
    }
    if reinforce.samples > 1 && reinforce.temperature == 0.0 {
        let help = "raise the temperature, or set `method.samples = 1` for the paper's greedy recipe";
        return Err(file.error("method.temperature", "greedy samples of one prompt would all be the same", help));
    }
    if reinforce.samples == 1 && reinforce.baseline == Baseline::LeaveOneOut {
        let help = "raise `method.samples`, or set the baseline to \"none\"";
        return Err(file.error("method.baseline", "one sample leaves no others to compare it with", help));
    }
    if reinforce.samples == 1 && reinforce.redraws > 0 {
        return Err(file.error(
            "method.redraws",
            "one sample is no group",
            "raise `method.samples`, or remove this key",
        ));
    }
    Ok(())
}

fn check_dpo(dpo: &DpoConfig, file: &ConfigFile) -> Result<()> {
    file.check_range("method.beta", dpo.beta > 0.0, "above 0")?;
    if dpo.too_long == TooLong::Split {
        let help = "raise `train.max_length`, or use \"cut\", \"cut_start\" or \"drop\"";
        return Err(file.error("method.too_long", "a pair cannot be split: its preference is for whole replies", help));
    }
    Ok(())
}

fn check_distill(distill: &DistillConfig, settings: &Settings, file: &ConfigFile) -> Result<()> {
    if distill.teacher.is_empty() {
        let help = "set this key to a model's name or folder, or to the folder of a run";
        return Err(file.error("method.teacher", "distillation needs a teacher", help));
    }
    if settings.task.kind.has_schema() || settings.task.kind == TaskKind::Text {
        let problem = "distillation needs prompts whose replies are free, or one of some labels";
        return Err(file.error("task.kind", problem, "set it to \"chat\""));
    }
    if distill.samples > 1 && distill.temperature == 0.0 {
        let problem = "greedy samples of one prompt would all be the same";
        return Err(file.error("method.temperature", problem, "raise it, or remove `method.samples`"));
    }
    if settings.train.ep_size > 1 {
        let help = "remove the key; data parallelism works";
        return Err(file.error("train.ep_size", "a teacher cannot be divided by expert", help));
    }
    Ok(())
}

fn check_supervised(supervised: &SupervisedConfig, settings: &Settings, file: &ConfigFile) -> Result<()> {
    let can_cover_labels_only = settings.task.kind == TaskKind::Choice && settings.method.keeps_replies_apart();
    if supervised.labels_only && !can_cover_labels_only {
        let problem = "it needs a choice task whose prompts are masked and whose samples are not joined";
        return Err(file.error("method.labels_only", problem, "remove it"));
    }
    if supervised.format_weight > 0.0 && !supervised.labels_only {
        return Err(file.error("method.format_weight", FORMAT_LOSS_NEEDS_LABELS, "remove it"));
    }
    if supervised.random_concat_ratio > 0.0 && supervised.packing == Packing::None {
        let help = "set `method.packing` to \"whole\", or remove this key";
        return Err(file.error("method.random_concat_ratio", "only packed samples can be joined", help));
    }
    Ok(())
}

fn check_cem(cem: &CemConfig, file: &ConfigFile) -> Result<()> {
    let num_elites = cem.num_elites();
    if num_elites < 2 {
        let problem =
            format!("it leaves {num_elites} of {} candidates, and a deviation needs two", cem.search.population);
        return Err(file.error("method.elite_ratio", problem, "raise it or `method.population`"));
    }
    Ok(())
}
