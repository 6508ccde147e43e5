//! Evaluates a model on one split in two ways: by grading its replies, and by teacher forcing the reference answers.

use super::preferences::PairRanker;
use super::results::{EvalResults, REPLY_TOKENS};
use crate::adapter::ActiveAdapters;
use crate::backend::lm_head::TokenScore;
use crate::backend::{SamplingParams, TransformerOps};
use crate::config::Metric;
use crate::data::Sample;
use crate::generate::{ChoiceTrie, DecodeConfig, FinishReason, Reply, final_values, generate, teacher_forced};
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::definition::Task;
use crate::task::example::Example;
use crate::task::labelled::LabelPrediction;
use crate::task::prompt_set::{PromptSet, RolloutRequest};
use crate::task::splits::Split;
use crate::task::targets;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// The evaluators that a training run needs.
pub struct RunEvaluators<'a> {
    /// The evaluator of the split that picks the best step.
    pub selection: SplitEvaluator<'a>,
    test: Option<SplitEvaluator<'a>>,
}

impl<'a> RunEvaluators<'a> {
    pub fn new(task: &'a Task<'a>, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        let selection = SplitEvaluator::new(task, task.selection_split(), files, monitor)?;
        let test = match task.final_split() {
            Split::Test => Some(SplitEvaluator::new(task, Split::Test, files, monitor)?),
            _ => None,
        };
        Ok(Self { selection, test })
    }

    /// Returns the most tokens that a prompt and its generated reply may have together.
    pub fn max_sequence_length(&self) -> usize {
        self.selection.max_sequence_length().max(self.final_split().max_sequence_length())
    }

    /// Returns the evaluator of the split that the result is reported on.
    pub fn final_split(&self) -> &SplitEvaluator<'a> {
        self.test.as_ref().unwrap_or(&self.selection)
    }
}

/// One split, tokenised and ready to evaluate any number of adapters.
pub struct SplitEvaluator<'a> {
    task: &'a Task<'a>,
    examples: &'a [Example],
    /// The prompts, or `None` if no replies are generated.
    pub prompt_set: Option<PromptSet<'a>>,
    /// The samples of each example's reference answer, or the two sides of its pair. It is empty if nothing is teacher-forced.
    samples: Vec<Vec<Sample>>,
    /// The labels, if the loss is normalised over them alone.
    choices: Option<ChoiceTrie>,
    /// It is `None` unless the rows are pairs.
    pair_ranker: Option<PairRanker>,
}

impl<'a> SplitEvaluator<'a> {
    /// Tokenises the split, and makes sure that the task's metric can be measured on it.
    pub fn new(task: &'a Task<'a>, split: Split, files: &ModelFiles, monitor: &dyn Monitor) -> Result<Self> {
        let examples = task.require_examples(split)?;
        let prompt_set = evaluation_prompts(task, split, files)?;
        let has_trained_tokens = task.trains_on_given_replies() && !task.uses_head();
        let is_teacher_forced = has_trained_tokens || task.metric().is_teacher_forced();
        let samples =
            if is_teacher_forced { targets::evaluation_samples(task, split, files, monitor)? } else { Vec::new() };

        let pair_ranker = task.has_pairs().then(|| PairRanker::new(task.config.settings.method.dpo_beta()));
        let mut evaluator = Self { task, examples, prompt_set, samples, choices: None, pair_ranker };
        let num_without_prompt = evaluator.count_rows_without_prompt();
        if num_without_prompt > 0 {
            monitor.warning(&format!(
                "{num_without_prompt} {split} rows leave no room for a reply in the model's context, and get none"
            ));
        }
        evaluator.check_metric_is_measurable(split)?;
        evaluator.choices = task.trained_choices(files)?;
        Ok(evaluator)
    }

    fn count_rows_without_prompt(&self) -> usize {
        match &self.prompt_set {
            Some(prompt_set) => self.examples.len() - prompt_set.rows_with_prompt().len(),
            None => 0,
        }
    }

    fn check_metric_is_measurable(&self, split: Split) -> Result<()> {
        let metric = self.task.metric();
        let config_key = format!("task.{split}");
        if metric == Metric::ValueError && self.examples.iter().all(|example| example.rating.is_none()) {
            let help = "give rows with an output and its rating, or set `task.command` to judge replies to these";
            return Err(self.task.config.error(&config_key, format!("no {split} row has a rating"), help));
        }
        let is_measurable = if metric.is_teacher_forced() {
            self.samples.iter().any(|samples| !samples.is_empty())
        } else {
            let has_prompts = self.count_rows_without_prompt() < self.examples.len();
            let has_targets = self.examples.iter().any(|example| !example.target.is_empty());
            let can_be_graded = self.examples.iter().any(|example| !self.task.lacks_reference(example));
            has_prompts
                && (metric == Metric::TeacherKl
                    || has_targets
                    || (metric == self.task.grader_metric() && can_be_graded))
        };
        if !is_measurable {
            let problem = format!("no {split} row has a reference answer that fits, so there is no {}", metric.name());
            return Err(self.task.config.error(&config_key, problem, "add such rows, or raise `train.max_length`"));
        }
        Ok(())
    }

    /// Returns the most tokens that a prompt and its generated reply may have together.
    pub fn max_sequence_length(&self) -> usize {
        self.prompt_set.as_ref().map_or(0, PromptSet::max_sequence_length)
    }

    /// Returns the number of tokens in the longest teacher-forced sample, if there is any.
    pub fn max_target_length(&self) -> Option<usize> {
        self.samples.iter().flatten().map(Sample::len).max()
    }

    /// Evaluates the model with `adapters`.
    ///
    /// At most `max_replies` rows get a generated reply, and they are spread evenly over the split. Teacher forcing
    /// covers all the rows.
    pub fn evaluate<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        max_replies: usize,
        monitor: &dyn Monitor,
    ) -> Result<EvalResults> {
        let mut results = EvalResults::new(self.task, self.examples, self.task.metric());
        self.add_replies(&mut results, model, adapters, max_replies, monitor)?;
        self.add_teacher_forced(&mut results, model, adapters, monitor)?;
        self.add_ratings(&mut results, model, adapters, monitor)?;
        Ok(results)
    }

    /// Evaluates all rows as [`Self::evaluate`] does, but takes the replies from the `predictions` of the same model where
    /// it can, so that the prompts are not computed again.
    pub fn evaluate_with_predictions<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        predictions: &[LabelPrediction],
        monitor: &dyn Monitor,
    ) -> Result<EvalResults> {
        let prompt_set = self.prompt_set.as_ref();
        let Some(replies) = prompt_set.and_then(|set| set.replies_of_predictions(model, adapters, predictions)) else {
            return self.evaluate(model, adapters, usize::MAX, monitor);
        };
        let mut results = EvalResults::new(self.task, self.examples, self.task.metric());
        let texts = replies.iter().map(|reply| reply.text.as_str());
        let graded = self.task.grade_and_warn(self.examples.iter().zip(texts), monitor)?;
        for (row, (graded, reply)) in graded.iter().zip(&replies).enumerate() {
            results.add_reply(row, graded, Some(reply.finish_reason));
        }
        self.add_teacher_forced(&mut results, model, adapters, monitor)?;
        self.add_ratings(&mut results, model, adapters, monitor)?;
        Ok(results)
    }

    /// Returns the fraction of rows on which unconstrained greedy decoding gives the reply in `results` and then stops.
    ///
    /// That is how other programs decode an export. Returns `None` unless its replies are constrained.
    pub fn unconstrained_agreement<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        results: &EvalResults,
        monitor: &dyn Monitor,
    ) -> Result<Option<f64>> {
        let Some(prompt_set) = &self.prompt_set else { return Ok(None) };
        let DecodeConfig { choices, json, .. } = &prompt_set.decode_config;
        if (choices.is_none() && json.is_none()) || self.task.uses_head() {
            return Ok(None);
        }
        let rows = prompt_set.rows_with_prompt();
        let rollouts: Vec<RolloutRequest> = rows.iter().map(|&row| RolloutRequest::for_evaluation(row, 0)).collect();
        let requests = prompt_set.requests(&rollouts);
        let replies =
            generate(&model.decoder, &model.tokenizer, adapters, &DecodeConfig::default(), &requests, monitor)?;

        let mut num_agreeing = 0_usize;
        for (&row, reply) in rows.iter().zip(&replies) {
            let constrained = results.rows()[row]["text"].as_str().unwrap_or_default();
            if reply.finish_reason == FinishReason::Stop && constrained.trim() == reply.text.trim() {
                num_agreeing += 1;
            }
        }
        Ok(Some(num_agreeing as f64 / rows.len() as f64))
    }

    /// Generates and grades replies, if the task has any.
    fn add_replies<B: TransformerOps>(
        &self,
        results: &mut EvalResults,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        max_replies: usize,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let Some(prompt_set) = &self.prompt_set else { return Ok(()) };
        let rows = prompt_set.rows_with_prompt();
        let num_replies = max_replies.min(rows.len());
        let seed = self.task.config.settings.seed;
        let rollouts: Vec<RolloutRequest> = (0..num_replies)
            .map(|index| RolloutRequest::for_evaluation(rows[index * rows.len() / num_replies], seed))
            .collect();
        let replies = prompt_set.generate(model, adapters, &rollouts, monitor)?;
        let (gradable, ungradable): (Vec<_>, Vec<_>) = rollouts
            .iter()
            .map(|rollout| rollout.row)
            .zip(&replies)
            .partition(|&(row, _)| !self.task.lacks_reference(&self.examples[row]));
        let texts = gradable.iter().map(|&(row, reply)| (&self.examples[row], reply.text.as_str()));
        for (&(row, reply), graded) in gradable.iter().zip(self.task.grade_and_warn(texts, monitor)?) {
            results.add_reply(row, &graded, Some(reply.finish_reason));
        }
        for (row, reply) in ungradable {
            results.add_ungradable_reply(row, reply);
        }
        if self.task.has_pairs() || self.task.is_distillation() {
            for (rollout, reply) in rollouts.iter().zip(&replies) {
                results.add_number(rollout.row, REPLY_TOKENS, reply.token_ids.len() as f64);
            }
        }
        if self.task.metric() == Metric::TeacherKl {
            let prompt_and_reply = |(rollout, reply): (&RolloutRequest, &Reply)| {
                Sample::from_prompt_and_reply(&prompt_set.prompts[rollout.row], &reply.token_ids)
            };
            let samples: Vec<Sample> = rollouts.iter().zip(&replies).map(prompt_and_reply).collect();
            for (rollout, kl) in rollouts.iter().zip(self.teacher_divergences(model, adapters, &samples, monitor)?) {
                results.add_number(rollout.row, Metric::TeacherKl.name(), kl);
            }
        }
        Ok(())
    }

    fn teacher_divergences<B: TransformerOps>(
        &self,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        samples: &[Sample],
        monitor: &dyn Monitor,
    ) -> Result<Vec<f64>> {
        let config = self.task.config;
        let Some(teacher) = &model.teacher else {
            let help = "give the rows targets, and set this key to the grader's metric";
            return Err(config.error("train.metric", "this evaluation has no teacher to compare with", help));
        };
        teacher.mean_kl_divergences(&model.decoder, adapters, samples, config.settings.method.kl_direction, monitor)
    }

    /// Measures the loss and the token accuracy on each row's reference answer.
    fn add_teacher_forced<B: TransformerOps>(
        &self,
        results: &mut EvalResults,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let all_samples: Vec<&Sample> = self.samples.iter().flatten().collect();
        let scores = teacher_forced(&model.decoder, adapters, &all_samples, self.choices.as_ref(), monitor)?;
        let mut sample_scores = scores.iter();
        for (row, samples) in self.samples.iter().enumerate() {
            let token_scores: Vec<TokenScore> = sample_scores.by_ref().take(samples.len()).flatten().copied().collect();
            if !token_scores.iter().all(|score| score.log_prob.is_finite()) {
                let help = "check the model's weights and config; while training, lower `train.learning_rate`";
                return Err(Error::diverged(
                    &self.examples[row].row.location,
                    "the model's logits are not finite",
                    help,
                ));
            }
            results.add_token_scores(row, &token_scores);
        }
        if let Some(pair_ranker) = &self.pair_ranker {
            pair_ranker.add_preferences(results, &model.decoder, adapters, &self.samples, &scores, monitor)?;
        }
        Ok(())
    }

    /// Records each rating beside the one that ILQL's value head predicts at the end of the row.
    ///
    /// A model without value heads predicts the mean rating.
    fn add_ratings<B: TransformerOps>(
        &self,
        results: &mut EvalResults,
        model: &Pretrained<B>,
        adapters: &ActiveAdapters<B>,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let mut rated_rows = Vec::new();
        let mut rated_samples = Vec::new();
        for (row, (example, samples)) in self.examples.iter().zip(&self.samples).enumerate() {
            if let Some(rating) = example.rating
                && let Some(sample) = samples.first()
            {
                rated_rows.push((row, rating));
                rated_samples.push(sample);
            }
        }
        let values = final_values(&model.decoder, adapters, &rated_samples, monitor)?;
        let mean_rating = self.task.rating_stats().mean;
        let saved_scaling = adapters.value_heads.as_ref().and_then(|heads| heads.config.returns);
        let scaling = saved_scaling.unwrap_or_else(|| self.task.return_scaling());
        for (index, (row, rating)) in rated_rows.into_iter().enumerate() {
            let predicted = match &values {
                Some(values) => scaling.to_rating(values[index].into()),
                None => mean_rating,
            };
            results.add_rating(row, rating, predicted);
        }
        Ok(())
    }
}

/// Returns the prompts of `split`, or `None` if its evaluation generates no replies.
fn evaluation_prompts<'a>(task: &'a Task<'a>, split: Split, files: &ModelFiles) -> Result<Option<PromptSet<'a>>> {
    if !task.can_grade_replies() || task.config.settings.train.generate_rows == Some(0) {
        return Ok(None);
    }
    let mut prompt_set = PromptSet::new(task, split, files, SamplingParams::default())?;
    if task.is_ilql() {
        prompt_set.set_ilql_decoding(&task.ilql_decoding(files, None)?);
    }
    Ok(Some(prompt_set))
}
