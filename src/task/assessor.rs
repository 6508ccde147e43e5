//! One split, ready to judge a model in two ways: by its replies, and by how it predicts the reference answers.

use super::{EvalResults, Example, PromptSet, RolloutRequest, Split, Task, targets};
use crate::adapter::ActiveAdapters;
use crate::backend::TransformerOps;
use crate::config::Metric;
use crate::data::Sample;
use crate::generate::{
    ChoiceTrie, DecodeConfig, FinishReason, Reply, SamplingParams, final_values, generate, teacher_forced,
};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

pub struct SplitEvaluator<'a> {
    task: &'a Task<'a>,
    examples: &'a [Example],
    /// `None` if nothing is generated.
    pub prompt_set: Option<PromptSet<'a>>,
    /// Those of each example, or none at all.
    references: Vec<Vec<Sample>>,
    choices: Option<ChoiceTrie>,
}

/// Those of a run.
pub struct RunEvaluators<'a> {
    /// Of the split that picks the best step.
    pub selection: SplitEvaluator<'a>,
    test: Option<SplitEvaluator<'a>>,
}

impl<'a> RunEvaluators<'a> {
    pub fn new(task: &'a Task<'a>, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        let selection = SplitEvaluator::new(task, task.selection_split(), files, monitor)?;
        let has_test = task.final_split() == Split::Test;
        Ok(Self {
            selection,
            test: has_test.then(|| SplitEvaluator::new(task, Split::Test, files, monitor)).transpose()?,
        })
    }

    /// That of the split which the result is reported on.
    pub fn final_split(&self) -> &SplitEvaluator<'a> {
        self.test.as_ref().unwrap_or(&self.selection)
    }
}

impl<'a> SplitEvaluator<'a> {
    pub fn new(task: &'a Task<'a>, split: Split, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        let (examples, metric) = (task.require_examples(split)?, task.metric());
        let generates = task.can_grade_replies() && task.config.settings.train.generate_rows != Some(0);
        let mut exam = generates.then(|| PromptSet::new(task, split, files, SamplingParams::default())).transpose()?;
        if let Some(exam) = exam.as_mut().filter(|_| task.is_ilql()) {
            exam.set_ilql_decoding(&task.ilql_decoding(files, None)?);
        }
        let is_forced = task.is_supervised() || task.is_ilql() || metric.is_teacher_forced();
        let references = if is_forced { targets::evaluation_samples(task, split, files, monitor)? } else { Vec::new() };

        let answerable = exam.as_ref().map_or(examples.len(), |exam| exam.rows_with_prompt().len());
        if answerable < examples.len() {
            let count = examples.len() - answerable;
            monitor.warning(&format!(
                "{count} {split} rows leave no room for a reply in the model's context, and get none"
            ));
        }
        if metric == Metric::ValueError && examples.iter().all(|example| example.rating.is_none()) {
            let remedy = "give rows with an output and its rating, or set `task.command` to judge replies to these";
            return Err(task.config.error(&format!("task.{split}"), format!("no {split} row has a rating"), remedy));
        }
        let is_measurable = match metric {
            _ if metric.is_teacher_forced() => references.iter().any(|samples| !samples.is_empty()),
            _ => {
                answerable > 0
                    && (metric == task.grader_metric() || examples.iter().any(|example| !example.target.is_empty()))
            }
        };
        if !is_measurable {
            let problem = format!("no {split} row has a reference answer that fits, so there is no {}", metric.name());
            return Err(task.config.error(
                &format!("task.{split}"),
                problem,
                "add such rows, or raise `train.max_length`",
            ));
        }
        Ok(Self { task, examples, prompt_set: exam, references, choices: task.trained_choices(files)? })
    }

    /// The tokens of the longest reference.
    pub fn max_target_length(&self) -> Option<usize> {
        self.references.iter().flatten().map(Sample::len).max()
    }

    /// At `most` so many rows are answered, spread evenly over the split.
    pub fn evaluate<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        overlay: &ActiveAdapters<B>,
        most: usize,
        monitor: &dyn Monitor,
    ) -> Result<EvalResults> {
        let mut assessment = EvalResults::new(self.task, self.examples, self.task.metric());
        if let Some(exam) = &self.prompt_set {
            let all = exam.rows_with_prompt();
            let count = most.min(all.len());
            let draw = |index: usize| {
                RolloutRequest::for_evaluation(all[index * all.len() / count], self.task.config.settings.seed)
            };
            let draws = Vec::from_iter((0..count).map(draw));
            let replies = exam.generate(model, overlay, &draws, monitor)?;
            let answers = draws.iter().zip(&replies).map(|(draw, reply)| (&self.examples[draw.row], &reply.text[..]));
            for ((draw, reply), graded) in draws.iter().zip(&replies).zip(self.task.grade_and_warn(answers, monitor)?) {
                assessment.add_reply(draw.row, &graded, Some(reply.finish_reason));
            }
        }
        let samples = Vec::from_iter(self.references.iter().flatten());
        let mut scores = teacher_forced(&model.decoder, overlay, &samples, self.choices.as_ref(), monitor)?.into_iter();
        for (row, samples) in self.references.iter().enumerate() {
            let scores = Vec::from_iter(scores.by_ref().take(samples.len()).flatten());
            if !scores.iter().all(|scores| scores.log_prob.is_finite()) {
                let remedy = "check the model's weights and config; while training, lower `train.learning_rate`";
                return Err(Error::diverged(
                    &self.examples[row].row.location,
                    "the model's logits are not finite",
                    remedy,
                ));
            }
            assessment.add_forced(row, &scores);
        }
        self.add_ratings(&mut assessment, model, overlay, monitor).map(|()| assessment)
    }

    /// In a `choice` task, the share of rows on which greedy decoding without the constraint gives the reply in `assessment`
    /// and stops. That is how other programs decode an export.
    pub fn unconstrained_agreement<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        overlay: &ActiveAdapters<B>,
        assessment: &EvalResults,
        monitor: &dyn Monitor,
    ) -> Result<Option<f64>> {
        let Some(exam) = self.prompt_set.as_ref().filter(|exam| exam.decode_config.choices.is_some()) else {
            return Ok(None);
        };
        let draws =
            Vec::from_iter(exam.rows_with_prompt().into_iter().map(|row| RolloutRequest::for_evaluation(row, 0)));
        let requests = exam.requests(&draws);
        let replies =
            generate(&model.decoder, &model.tokenizer, overlay, &DecodeConfig::default(), &requests, monitor)?;
        let agrees = |&(draw, reply): &(&RolloutRequest, &Reply)| {
            reply.finish_reason == FinishReason::Stop && assessment.rows()[draw.row]["text"] == reply.text.trim()
        };
        Ok(Some(draws.iter().zip(&replies).filter(agrees).count() as f64 / draws.len() as f64))
    }

    /// Beside each rating, what the critic expects at the row's end. A model without one expects the mean.
    fn add_ratings<B: TransformerOps>(
        &self,
        assessment: &mut EvalResults,
        model: &Pretrained<B>,
        overlay: &ActiveAdapters<B>,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let rows = self.examples.iter().zip(&self.references).enumerate();
        let rated = rows.filter_map(|(row, (example, samples))| Some(((row, example.rating?), samples.first()?)));
        let (ratings, samples): (Vec<_>, Vec<_>) = rated.unzip();
        let (values, [mean, _]) = (final_values(&model.decoder, overlay, &samples, monitor)?, self.task.ratings());
        let returns = overlay
            .value_heads
            .as_ref()
            .and_then(|critic| critic.config.returns)
            .unwrap_or_else(|| self.task.return_scaling());
        for (index, (row, rating)) in ratings.into_iter().enumerate() {
            assessment.add_rating(
                row,
                rating,
                values.as_ref().map_or(mean, |values| returns.to_rating(values[index].into())),
            );
        }
        Ok(())
    }
}
