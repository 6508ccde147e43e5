//! Judging a model, its experts or a file of predictions on one split of a task.

use super::options::no_heads;
use crate::adapter::{Adapter, PromptFormat};
use crate::backend::{DefaultBackend, on_thread_pool, open_device};
use crate::config::{Config, TaskKind};
use crate::data::Table;
use crate::generate::SamplingParams;
use crate::memory::MemoryEstimate;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::dispatch::AdapterRouter;
use crate::task::{
    DecodingOverrides, EvalResults, Exposure, LoadPurpose, PromptSet, RolloutRequest, Score, Split, SplitEvaluator,
    Task,
};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;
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
    /// The number of rows.
    pub n: usize,
    /// Every metric by name, if more than one was measured.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
    /// Whether the rows are ones that the adapter was trained on, so that the score says nothing of other rows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_training_rows: bool,
    /// Rows of the split that were left out, because they repeat rows that were trained on or that belong to the test.
    #[serde(skip_serializing_if = "is_zero")]
    pub repeated_rows: usize,
    /// Replies that reached the limit on their tokens. They are graded as they are.
    #[serde(skip_serializing_if = "is_zero")]
    pub cut_replies: usize,
    /// Replies that broke the grader. They count as wrong.
    #[serde(skip_serializing_if = "is_zero")]
    pub ungraded_replies: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// Judges the model on one split of the task in `config`, as the end of a run does.
///
/// An adapter is used as it was trained: its system turn, prompt and labels take the place of the config's. Rows that its
/// run trained on are left out.
pub fn evaluate(config: &Config, adapter: Option<&Adapter>, split: Split, monitor: &dyn Monitor) -> Result<Evaluation> {
    let evaluator = Evaluator::new(config, adapter.as_slice(), Some(split), true, monitor)?;
    Ok(evaluator.summarise(&evaluator.assess_model(adapter, &[DecodingOverrides::default()])?[0]))
}

/// One split of a task, loaded for judging some adapters.
pub(crate) struct Evaluator<'a> {
    pub task: Task<'a>,
    pub split: Split,
    /// What its rows had to do with the adapters.
    pub exposure: Exposure,
    as_trained: bool,
    monitor: &'a dyn Monitor,
}

impl<'a> Evaluator<'a> {
    /// Without a `split`, it takes the one that a run reports on.
    pub fn new(
        config: &'a Config,
        adapters: &[&Adapter],
        split: Option<Split>,
        as_trained: bool,
        monitor: &'a dyn Monitor,
    ) -> Result<Self> {
        let seen = Task::rows_seen_by(adapters.iter().copied())?;
        let labels = match adapters {
            [only] if as_trained => &only.manifest.usage.labels[..],
            _ => &[],
        };
        let task = Task::load_for(config, LoadPurpose::Evaluate { split, seen: &seen, labels }, monitor)?;
        // Test rows that were all trained on have become the training split.
        let is_renamed = split == Some(Split::Test) && config.settings.task.test.is_some();
        let split = split.filter(|_| !is_renamed).unwrap_or(task.final_split());
        task.require_examples(split)?;
        Ok(Self { exposure: task.exposure(split, &seen), task, split, as_trained, monitor })
    }

    pub fn summarise(&self, assessment: &EvalResults) -> Evaluation {
        let (Score { score, n }, repeated) = (assessment.score(), self.task.repeated_rows());
        Evaluation {
            metric: assessment.metric.name().to_owned(),
            score,
            n,
            metrics: assessment.metrics(),
            on_training_rows: self.split == Split::Train,
            repeated_rows: match self.split {
                Split::Train => repeated.train,
                Split::Validation => repeated.validation,
                Split::Test => repeated.test,
            },
            cut_replies: assessment.cut_replies(),
            ungraded_replies: assessment.ungraded_replies(),
        }
    }

    /// `trained`, but for the keys that `--set` gives, or the task's own usage if adapters are not used as trained.
    fn usage(&self, trained: &PromptFormat) -> PromptFormat {
        let (own, trained) = (self.task.prompt_format(), trained.clone());
        if !self.as_trained {
            return own;
        }
        let is_set = |key: &str| self.task.config.document.is_overridden(key);
        PromptFormat {
            system: if is_set("task.system") { own.system } else { trained.system },
            prompt: if is_set("task.prompt") { own.prompt } else { trained.prompt },
            prefill: if is_set("task.prefill") { own.prefill } else { trained.prefill },
            labels: if is_set("task.labels") { own.labels } else { trained.labels },
            stop: if is_set("task.stop") { own.stop } else { trained.stop },
            max_new_tokens: if is_set("task.max_new_tokens") { own.max_new_tokens } else { trained.max_new_tokens },
            min_new_tokens: if is_set("task.min_new_tokens") { own.min_new_tokens } else { trained.min_new_tokens },
            ..trained
        }
    }

    /// The task's model. If `is_deployed`, the config's template makes way for the adapter's or the model's own.
    fn files(&self, is_deployed: bool) -> Result<ModelFiles> {
        let mut config = self.task.config.clone();
        if is_deployed && !config.document.is_overridden("model.template") {
            config.settings.model.template = None;
        }
        self.task.start_grader()?;
        ModelFiles::for_config(&config, None, self.monitor)
    }

    /// Loads the model, once it is known that `adapters` and the work of `assessor` fit beside it.
    fn load(
        &self,
        files: &mut ModelFiles,
        adapters: &[&Adapter],
        assessor: &SplitEvaluator,
    ) -> Result<Pretrained<DefaultBackend>> {
        let (config, device) = (self.task.config, open_device::<DefaultBackend>()?);
        if self.task.settings.kind != TaskKind::Text {
            files.tokenizer.warn_if_plain(self.monitor);
        }
        let (weights, storage) = files.open_weights(config.settings.model.precision, self.monitor)?;
        let sites = Adapter::svf_targets(adapters, files.config.target_modules());
        let steering = adapters.iter().find(|adapter| adapter.value_heads.is_some()).or(adapters.first()).copied();
        MemoryEstimate::new::<DefaultBackend>(&files.config, storage)
            .with_model_weights(&files.ranks)
            .with_svd(&sites)
            .with_value_heads(files.value_heads_for(steering), steering.is_some())
            .with_evaluation(assessor, config)
            .check(&config.location("model.source"))?;
        files.load::<DefaultBackend>(weights, storage, device, self.monitor)
    }

    /// One assessment for each of `steerings`.
    pub fn assess_model(&self, adapter: Option<&Adapter>, steerings: &[DecodingOverrides]) -> Result<Vec<EvalResults>> {
        let trained = adapter.and_then(|adapter| adapter.manifest.usage.if_recorded());
        let mut files = self.files(trained.is_some() && self.as_trained)?;
        let usage = trained.or(files.usage.if_recorded()).map(|trained| self.usage(trained));
        let usage = usage.filter(|usage| !usage.is_equivalent_to(&self.task.prompt_format()));
        let deployed = usage.map(|usage| self.task.with_prompt_format(&usage)).transpose()?;
        if deployed.is_some() {
            self.monitor.note("The adapter is prompted as it was trained; --as-trained=false uses the config's prompt");
        }
        let task = deployed.as_ref().unwrap_or(&self.task);
        on_thread_pool(|| {
            files.tokenizer = files.tokenizer.for_adapter(adapter);
            let mut assessor = SplitEvaluator::new(task, self.split, &files, self.monitor)?;
            let model = self.load(&mut files, adapter.as_slice(), &assessor)?;
            let saved = model.value_heads_for(adapter).map(|critic| &critic.spec.decoding);
            if saved.is_none() && steerings.iter().any(|steering| steering.beta.is_some_and(|beta| beta != 0.0)) {
                return Err(no_heads());
            }
            let usual = task.ilql_decoding(&files, saved)?;
            let decodings = steerings.iter().map(|steering| steering.apply(usual.clone(), &files));
            let decodings = decodings.collect::<Result<Vec<_>>>()?;
            let overlay = model.activate_with_value_heads(adapter, self.monitor)?;
            let mut assessments = Vec::new();
            for decoding in decodings {
                assessor.prompt_set.iter_mut().for_each(|exam| exam.set_ilql_decoding(&decoding));
                assessments.push(assessor.evaluate(&model, &overlay, usize::MAX, self.monitor)?);
            }
            Ok(assessments)
        })
    }

    /// As `generate` and `serve` dispatch: each row is answered by the expert that is chosen for it, with that expert's
    /// prompt and labels, or by the base model with none.
    pub fn assess_dispatched(&self, experts: &AdapterRouter) -> Result<EvalResults> {
        let (split, monitor, seed) = (self.split, self.monitor, self.task.config.settings.seed);
        self.require_replies()?;
        on_thread_pool(|| {
            let mut files = self.files(self.as_trained)?;
            let assessor = SplitEvaluator::new(&self.task, split, &files, monitor)?;
            let model = self.load(&mut files, &experts.adapters(), &assessor)?;
            let examples = self.task.examples(split);
            let inputs = Vec::from_iter(examples.iter().map(|example| &example.input[..]));
            let mut assessment = EvalResults::for_replies(&self.task, examples);
            for group in experts.route(&model, &inputs, monitor)? {
                let trained = group.adapter.and_then(|adapter| adapter.manifest.usage.if_recorded());
                let task = self.task.subset_with_prompt_format(
                    split,
                    &group.indices,
                    &self.usage(trained.unwrap_or(&model.usage)),
                )?;
                files.tokenizer = model.tokenizer.for_adapter(group.adapter);
                let mut exam = PromptSet::new(&task, split, &files, SamplingParams::default())?;
                if let Some(critic) = model.value_heads_for(group.adapter) {
                    exam.set_ilql_decoding(&critic.spec.decoding);
                }
                let draws = exam.rows_with_prompt().into_iter();
                let draws = Vec::from_iter(
                    draws.map(|row| RolloutRequest { row, ..RolloutRequest::for_evaluation(group.indices[row], seed) }),
                );
                let replies =
                    exam.generate(&model, &model.activate_with_value_heads(group.adapter, monitor)?, &draws, monitor)?;
                let graded = task.grade_and_warn(exam.pair_with_examples(&draws, &replies).into_iter(), monitor)?;
                for ((draw, reply), mut graded) in draws.iter().zip(&replies).zip(graded) {
                    graded.expert = Some(group.name.to_owned());
                    assessment.add_reply(group.indices[draw.row], &graded, Some(reply.finish_reason));
                }
            }
            Ok(assessment)
        })
    }

    /// Grades the `text` of each row of a file against the example that it answers.
    pub fn assess_predictions(&self, path: &Path) -> Result<EvalResults> {
        self.require_replies()?;
        let (task, examples) = (&self.task, self.task.examples(self.split));
        let rows = Table::read(path, &["text"], self.monitor)?.rows;
        let rows =
            task.match_rows(self.split, &rows, path, "give one prediction for each row, or choose another --split")?;
        let texts = rows.iter().map(|row| row.text("text")).collect::<Result<Vec<_>>>()?;
        task.start_grader()?;
        let graded = task.grade_and_warn(examples.iter().zip(texts.iter().map(String::as_str)), self.monitor)?;
        let mut assessment = EvalResults::for_replies(task, examples);
        for (index, (graded, row)) in graded.iter().zip(rows).enumerate() {
            let finish_reason = row.get("finish_reason").and_then(|reason| serde_json::from_value(reason.clone()).ok());
            assessment.add_reply(index, graded, finish_reason);
        }
        Ok(assessment)
    }

    fn require_replies(&self) -> Result<()> {
        if self.task.can_grade_replies() {
            return Ok(());
        }
        let place = self.task.config.location("task.kind");
        Err(Error::input(place, "this task is not judged by replies", "evaluate a model, or an adapter with --adapter"))
    }
}
