//! Judging a model, its experts or a file of predictions on one split of a task.

use super::options::no_heads;
use crate::adapter::Adapter;
use crate::adapter::critic::Decoding;
use crate::backend::{Selected, in_pool, open_device};
use crate::config::{Config, TaskKind};
use crate::data::{Row, Table};
use crate::error::{Error, Result};
use crate::memory::Estimate;
use crate::monitor::Monitor;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::dispatch::Experts;
use crate::task::{Assessment, Assessor, Draw, Example, Score, Split, Steering, Task};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;

/// A model's score on one split.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// What the score measures. Higher is better, except for `loss` and `value_error`.
    pub metric: String,
    /// A share from 0 to 1, a mean reward, or a loss.
    pub score: f64,
    /// The number of rows, less any on which the grader failed.
    pub n: usize,
    /// Every metric by name, if more than one was measured.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
}

impl Evaluation {
    pub(crate) fn of(assessment: &Assessment) -> Self {
        let Score { score, n } = assessment.score();
        Self { metric: assessment.metric.name().to_owned(), score, n, metrics: assessment.metrics() }
    }
}

/// Judges the model on one split of the task in `config`, as the end of a run does.
pub fn evaluate(config: &Config, adapter: Option<&Adapter>, split: Split, monitor: &dyn Monitor) -> Result<Evaluation> {
    let task = Task::load(config, monitor)?;
    Ok(Evaluation::of(&assess_model(&task, adapter, split, &[Steering::default()], monitor)?[0]))
}

/// The split and the task's model, once it is known that `adapters` fit beside it. Unless the config names a chat
/// template, the first of them that has one decides. Also returns how each of `steerings` decodes.
fn prepare<'a>(
    task: &'a Task,
    adapters: &[&Adapter],
    split: Split,
    steerings: &[Steering],
    monitor: &dyn Monitor,
) -> Result<(Assessor<'a>, Pretrained<Selected>, Vec<Decoding>)> {
    let (config, device) = (task.config, open_device::<Selected>()?);
    task.require(split)?;
    task.ready()?;
    let mut files = ModelFiles::of(config, None, monitor)?;
    let deciding =
        adapters.iter().find(|adapter| adapter.manifest.chat_template.is_some()).or(adapters.first()).copied();
    files.tokenizer = files.tokenizer.for_adapter(deciding);
    let assessor = Assessor::new(task, split, &files, monitor)?;
    if task.settings.kind != TaskKind::Text {
        files.tokenizer.warn_if_plain(monitor);
    }
    let (weights, storage) = files.weights(config.settings.model.precision, monitor)?;
    let sites = Adapter::stretched(adapters, files.architecture.sites());
    let estimate = Estimate::new::<Selected>(&files.architecture, storage).loading(&files.ranks).adapting(&sites);
    let critic = files.critic_with(deciding);
    estimate.assessing(&assessor).steering(critic, deciding.is_some()).check(&config.place("model.source"))?;
    if critic.is_none() && steerings.iter().any(|steering| steering.beta.is_some_and(|beta| beta != 0.0)) {
        return Err(no_heads());
    }
    let usual = task.decoding(&files, critic.map(|critic| &critic.spec.decoding))?;
    let decodings = steerings.iter().map(|steering| steering.apply(usual.clone(), &files)).collect::<Result<_>>()?;
    Ok((assessor, files.load::<Selected>(weights, storage, device, monitor)?, decodings))
}

/// One assessment for each of `steerings`.
pub(crate) fn assess_model(
    task: &Task,
    adapter: Option<&Adapter>,
    split: Split,
    steerings: &[Steering],
    monitor: &dyn Monitor,
) -> Result<Vec<Assessment>> {
    in_pool(|| {
        if task.settings.system.is_none() && adapter.is_some_and(|adapter| adapter.manifest.usage.system.is_some()) {
            monitor.warning("the adapter was trained with a `task.system`, and this task has none");
        }
        let (mut assessor, model, decodings) = prepare(task, adapter.as_slice(), split, steerings, monitor)?;
        let overlay = model.steering(adapter, monitor)?;
        let assess = |decoding: Decoding| {
            assessor.exam.iter_mut().for_each(|exam| exam.steer(&decoding));
            assessor.assess(&model, &overlay, usize::MAX, monitor)
        };
        decodings.into_iter().map(assess).collect()
    })
}

fn no_replies(task: &Task) -> Error {
    task.config.fault(
        "task.kind",
        "this task is not judged by replies",
        "evaluate a model, or an adapter with --adapter",
    )
}

/// Each row is answered by the expert chosen for it, with the task's own prompt.
pub(crate) fn assess_dispatched(
    task: &Task,
    experts: &Experts,
    split: Split,
    monitor: &dyn Monitor,
) -> Result<Assessment> {
    in_pool(|| {
        let (assessor, model, _) = prepare(task, &experts.adapters(), split, &[], monitor)?;
        let (mut exam, examples) = (assessor.exam.ok_or_else(|| no_replies(task))?, task.examples(split));
        let inputs: Vec<&str> = examples.iter().map(|example| &example.input[..]).collect();
        let mut answers = vec![("", String::new()); inputs.len()];
        for group in experts.sort(&model, &inputs, monitor)? {
            let saved = model.critic_with(group.adapter).map(|critic| critic.spec.decoding.clone()).unwrap_or_default();
            (exam.rules.beta, exam.rules.transitions) = (saved.beta, saved.transitions);
            let rows = group.indices.into_iter().filter(|&row| !exam.prompts[row].is_empty());
            let draws: Vec<Draw> = rows.map(|row| Draw::judged(row, task.config.settings.seed)).collect();
            let replies = exam.reply(&model, &model.steering(group.adapter, monitor)?, &draws, monitor)?;
            draws.iter().zip(replies).for_each(|(draw, reply)| answers[draw.row] = (group.name, reply.text));
        }
        let mut graded = task.evaluate(examples.iter().zip(answers.iter().map(|(_, text)| &text[..])), monitor)?;
        graded.iter_mut().zip(&answers).for_each(|(row, (name, _))| row.expert = Some((*name).to_owned()));
        Ok(Assessment::of_replies(task, examples, &graded))
    })
}

/// Grades the `text` of each row of a file, in the split's order.
pub(crate) fn assess_predictions(task: &Task, split: Split, path: &Path, monitor: &dyn Monitor) -> Result<Assessment> {
    if !task.has_replies() {
        return Err(no_replies(task));
    }
    let (examples, rows) = (task.require(split)?, Table::read(path, &["text"], monitor)?.rows);
    if rows.len() != examples.len() {
        let problem = format!("it has {} rows, but the {split} split has {}", rows.len(), examples.len());
        return Err(Error::input(
            path.display(),
            problem,
            "give one prediction for each row, in order, or choose another --split",
        ));
    }
    let is_astray = |(row, example): &(&Row, &Example)| row.text("input").is_ok_and(|input| input != example.input);
    if let Some((row, example)) = rows.iter().zip(examples).find(is_astray) {
        monitor.warning(&format!(
            "{}: its `input` is not that of {}; predictions must be in the split's order",
            row.place, example.row.place
        ));
    }
    let texts = rows.iter().map(|row| row.text("text")).collect::<Result<Vec<_>>>()?;
    task.ready()?;
    let graded = task.evaluate(examples.iter().zip(texts.iter().map(String::as_str)), monitor)?;
    Ok(Assessment::of_replies(task, examples, &graded))
}
