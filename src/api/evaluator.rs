//! Evaluating a model, dispatch among its adapters, or a file of predictions on one split of a task.

use std::path::Path;

use super::adapter_set::AdapterSet;
use super::options::check_can_steer;
use super::overrides::FormatOverrides;
use crate::adapter::{ActiveAdapters, Adapter, PromptFormat};
use crate::backend::{DefaultBackend, DeviceInfo, SamplingParams, WeightDtype, on_thread_pool, open_device};
use crate::checkpoint::Weights;
use crate::config::{Config, Metric, TaskKind};
use crate::data::read_rows;
use crate::memory::MemoryEstimate;
use crate::pretrained::{ModelFiles, Pretrained};
use crate::task::dispatch::RoutedInputs;
use crate::task::{
    DecodingOverrides, EvalResults, Exposure, LoadPurpose, PromptSet, RolloutRequest, Split, SplitEvaluator, Task,
};
use crate::train::load_teacher;
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

/// Whose chat template, system turn, prompt, labels and limits an evaluation uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PromptOrigin {
    /// It uses those that the adapter was trained with, but for the keys that the config's overrides set.
    Adapter,
    /// It uses those of the config.
    Config,
}

/// One split of a task, loaded for evaluating certain adapters.
pub(crate) struct Evaluator<'a> {
    pub task: Task<'a>,
    pub split: Split,
    /// What part the split's rows had in the training of the adapters.
    pub exposure: Exposure,
    prompt_origin: PromptOrigin,
    monitor: &'a dyn Monitor,
}

/// The outcome of [`Evaluator::evaluate_merged`].
pub(crate) struct MergedEvaluation {
    pub results: EvalResults,
    /// The share of rows on which unconstrained decoding gives the adapter's reply.
    pub agreement: Option<f64>,
}

impl<'a> Evaluator<'a> {
    /// Loads the task without the rows that `adapters` were trained on. Without a `split`, it takes the one that a run
    /// reports on.
    pub fn new(
        config: &'a Config,
        adapters: &[&Adapter],
        split: Option<Split>,
        prompt_origin: PromptOrigin,
        monitor: &'a dyn Monitor,
    ) -> Result<Self> {
        let seen = Task::rows_seen_by(adapters.iter().copied())?;
        let trained = match adapters {
            [only] if prompt_origin == PromptOrigin::Adapter => only.manifest.prompt_format.if_recorded(),
            _ => None,
        };
        let task = Task::load_for(config, LoadPurpose::Evaluate { split, seen: &seen, trained }, monitor)?;
        let split = match split {
            // Test rows that were all trained on have become the training split.
            Some(Split::Test) if config.settings.task.test.is_some() => task.final_split(),
            Some(split) => split,
            None => task.final_split(),
        };
        task.require_examples(split)?;
        let exposure = task.exposure(split, &seen);
        Ok(Self { task, split, exposure, prompt_origin, monitor })
    }

    /// Evaluates `adapter`, or the base model, once for each of `sweep`.
    pub fn evaluate_model(&self, adapter: Option<&Adapter>, sweep: &[DecodingOverrides]) -> Result<Vec<EvalResults>> {
        let monitor = self.monitor;
        let trained = adapter.and_then(|adapter| adapter.manifest.prompt_format.if_recorded());
        let template_origin = if trained.is_some() { self.prompt_origin } else { PromptOrigin::Config };
        let mut files = self.open_model_files(template_origin)?;
        let reformatted_task = match trained.or(files.prompt_format.if_recorded()) {
            Some(trained) => self.reformat_task(trained)?,
            None => None,
        };
        let task = reformatted_task.as_ref().unwrap_or(&self.task);

        on_thread_pool(|| {
            files.tokenizer = files.tokenizer.for_adapter(adapter);
            let mut split_evaluator = SplitEvaluator::new(task, self.split, &files, monitor)?;
            let model = self.load_model(&mut files, adapter.as_slice(), &split_evaluator)?;

            let saved = model.value_heads_for(adapter).map(|value_heads| &value_heads.config.decoding);
            for overrides in sweep {
                check_can_steer(overrides.beta, saved)?;
            }
            let default_decoding = task.ilql_decoding(&files, saved)?;
            let mut decodings = Vec::new();
            for overrides in sweep {
                decodings.push(overrides.apply(default_decoding.clone(), &files)?);
            }

            let active_adapters = model.activate_with_value_heads(adapter, monitor)?;
            let mut results = Vec::new();
            for decoding in decodings {
                if let Some(prompt_set) = &mut split_evaluator.prompt_set {
                    prompt_set.set_ilql_decoding(&decoding);
                }
                results.push(split_evaluator.evaluate(&model, &active_adapters, usize::MAX, monitor)?);
            }
            Ok(results)
        })
    }

    /// Evaluates `weights` into which `adapter` is merged, prompted as that was trained. `of_adapter` has the adapter's
    /// own replies.
    pub fn evaluate_merged(
        &self,
        adapter: &Adapter,
        weights: Weights,
        of_adapter: &EvalResults,
    ) -> Result<MergedEvaluation> {
        let monitor = self.monitor;
        let mut files = self.open_model_files(PromptOrigin::Adapter)?;
        let reformatted_task = match adapter.manifest.prompt_format.if_recorded() {
            Some(trained) => self.reformat_task(trained)?,
            None => None,
        };
        let task = reformatted_task.as_ref().unwrap_or(&self.task);
        on_thread_pool(|| {
            files.tokenizer = files.tokenizer.for_adapter(Some(adapter));
            // Only the checkpoint shows whether its embeddings are tied.
            files.config.tie_word_embeddings = !weights.contains(&files.config.weight_names.lm_head_weight());
            let split_evaluator = SplitEvaluator::new(task, self.split, &files, monitor)?;
            let device = open_device::<DefaultBackend>()?;
            let check_memory = |dtype| {
                MemoryEstimate::new::<DefaultBackend>(
                    &files.config,
                    dtype,
                    files.limits,
                    DefaultBackend::profile(&device),
                )
                .with_model_weights(&files.ranks)
                .with_evaluation(&split_evaluator, task.config)
                .check("the export")
            };
            let mut dtype = WeightDtype::F32;
            if check_memory(dtype).is_err() {
                dtype = WeightDtype::Bf16;
                check_memory(dtype)?;
                monitor
                    .note("note: the export is scored in bf16 to fit in memory, which adds some rounding of its own");
            }
            let model = files.load::<DefaultBackend>(weights, dtype, device, monitor)?;

            let no_adapter = ActiveAdapters::default();
            let results = split_evaluator.evaluate(&model, &no_adapter, usize::MAX, monitor)?;
            let agreement = split_evaluator.unconstrained_agreement(&model, &no_adapter, of_adapter, monitor)?;
            Ok(MergedEvaluation { agreement: agreement.or_else(|| results.agreement_with(of_adapter)), results })
        })
    }

    /// Evaluates dispatch as `generate` and `serve` do it. Each row is answered by the adapter that is picked for it,
    /// with that adapter's prompt and labels, or by the base model with none.
    pub fn evaluate_dispatched(&self, adapters: &AdapterSet) -> Result<EvalResults> {
        self.require_graded_replies()?;
        on_thread_pool(|| {
            let mut files = self.open_model_files(self.prompt_origin)?;
            let split_evaluator = SplitEvaluator::new(&self.task, self.split, &files, self.monitor)?;
            let model = self.load_model(&mut files, &adapters.router.adapters(), &split_evaluator)?;
            let examples = self.task.examples(self.split);
            let inputs: Vec<&str> = examples.iter().map(|example| example.input.as_str()).collect();
            let mut results = EvalResults::for_replies(&self.task, examples);
            for group in adapters.router.route(&model, &inputs, self.monitor)? {
                files.tokenizer = model.tokenizer.for_adapter(group.adapter);
                self.evaluate_group(&group, &model, &files, &mut results)?;
            }
            Ok(results)
        })
    }

    /// Answers the rows that dispatch gave to one adapter, and adds their grades to `results`.
    fn evaluate_group(
        &self,
        group: &RoutedInputs,
        model: &Pretrained<DefaultBackend>,
        files: &ModelFiles,
        results: &mut EvalResults,
    ) -> Result<()> {
        let trained = group.adapter.and_then(|adapter| adapter.manifest.prompt_format.if_recorded());
        let format = self.prompt_format(trained.unwrap_or(&model.prompt_format));
        let task = self.task.subset_with_prompt_format(self.split, &group.indices, &format)?;
        let mut prompt_set = PromptSet::new(&task, self.split, files, SamplingParams::default())?;
        if let Some(value_heads) = model.value_heads_for(group.adapter) {
            prompt_set.set_ilql_decoding(&value_heads.config.decoding);
        }

        // `row` counts within the group, but the random numbers are keyed by the row's index in the whole split.
        let seed = self.task.config.settings.seed;
        let mut requests = Vec::new();
        for row in prompt_set.rows_with_prompt() {
            requests.push(RolloutRequest { row, ..RolloutRequest::for_evaluation(group.indices[row], seed) });
        }
        let replies = {
            let active_adapters = model.activate_with_value_heads(group.adapter, self.monitor)?;
            prompt_set.generate(model, &active_adapters, &requests, self.monitor)?
        };
        let graded =
            task.grade_and_warn(prompt_set.pair_with_examples(&requests, &replies).into_iter(), self.monitor)?;
        for ((request, reply), mut graded) in requests.iter().zip(&replies).zip(graded) {
            graded.expert = Some(group.name.to_owned());
            results.add_reply(group.indices[request.row], &graded, Some(reply.finish_reason));
        }
        Ok(())
    }

    /// Grades the `text` of each row of a file against the example that it answers. No model is loaded.
    pub fn evaluate_predictions(&self, path: &Path) -> Result<EvalResults> {
        self.require_graded_replies()?;
        let task = &self.task;
        let file_rows = read_rows(path, &["text"], self.monitor)?;
        let help = "give one prediction for each row, or choose another --split";
        let rows = task.match_rows(self.split, &file_rows, path, help)?;
        let texts = rows.iter().map(|row| row.text("text")).collect::<Result<Vec<_>>>()?;

        task.start_grader()?;
        let examples = task.examples(self.split);
        let graded = task.grade_and_warn(examples.iter().zip(texts.iter().map(String::as_str)), self.monitor)?;
        let mut results = EvalResults::for_replies(task, examples);
        for (index, (graded, row)) in graded.iter().zip(rows).enumerate() {
            let finish_reason = row.get("finish_reason").and_then(|reason| serde_json::from_value(reason.clone()).ok());
            results.add_reply(index, graded, finish_reason);
        }
        Ok(results)
    }

    fn require_graded_replies(&self) -> Result<()> {
        if self.task.can_grade_replies() && self.task.metric() != Metric::TeacherKl {
            return Ok(());
        }
        let location = self.task.config.location("task.kind");
        let help = "evaluate a model, or an adapter with --adapter";
        Err(Error::input(location, "this task is not judged by replies", help))
    }

    /// Returns the prompt format for an adapter that was `trained` with this one.
    fn prompt_format(&self, trained: &PromptFormat) -> PromptFormat {
        let configured = self.task.prompt_format();
        if self.prompt_origin == PromptOrigin::Config {
            return configured;
        }
        let is_set = |key: &str| self.task.config.file.is_overridden(key);
        let overrides = FormatOverrides {
            system: is_set("task.system").then_some(configured.system),
            prompt: is_set("task.prompt").then_some(configured.prompt),
            prefill: is_set("task.prefill").then_some(configured.prefill),
            labels: is_set("task.labels").then_some(configured.labels),
            stop: is_set("task.stop").then_some(configured.stop),
            max_new_tokens: is_set("task.max_new_tokens").then_some(configured.max_new_tokens),
            min_new_tokens: is_set("task.min_new_tokens").then_some(configured.min_new_tokens),
            has_schema: false,
        };
        let format = overrides.apply(trained);
        if is_set("task.prompt") {
            return PromptFormat {
                input_column: configured.input_column,
                input_template: configured.input_template,
                ..format
            };
        }
        format
    }

    /// Returns the task as it is put to an adapter that was `trained` with this prompt format, or `None` if that is how
    /// the config puts it anyway.
    fn reformat_task(&self, trained: &PromptFormat) -> Result<Option<Task<'_>>> {
        let format = self.prompt_format(trained);
        if format.is_equivalent_to(&self.task.prompt_format()) {
            return Ok(None);
        }
        let task = self.task.with_prompt_format(&format)?;
        self.monitor.note("The adapter is prompted as it was trained; --as-trained=false uses the config's prompt");
        Ok(Some(task))
    }

    /// Opens the config and the tokenizer of the task's model. With [`PromptOrigin::Adapter`], the config's chat
    /// template makes way for the adapter's or the model's own.
    fn open_model_files(&self, template_origin: PromptOrigin) -> Result<ModelFiles> {
        let mut config = self.task.config.clone();
        let overrides_template =
            config.file.is_overridden("model.template") || config.file.overrides_part_of("model.template_variables");
        if template_origin == PromptOrigin::Adapter && !overrides_template {
            config.settings.model.template = None;
            config.settings.model.template_variables = None;
        }
        // A grader that cannot start should fail before any download.
        self.task.start_grader()?;
        ModelFiles::for_config(&config, None, self.monitor)
    }

    /// Loads the model, once it is known that `adapters` and the work of `split_evaluator` fit in memory beside it.
    fn load_model(
        &self,
        files: &mut ModelFiles,
        adapters: &[&Adapter],
        split_evaluator: &SplitEvaluator,
    ) -> Result<Pretrained<DefaultBackend>> {
        let config = self.task.config;
        let device = open_device::<DefaultBackend>()?;
        if self.task.settings.kind != TaskKind::Text {
            files.tokenizer.warn_if_plain(self.monitor);
        }
        let mut teacher = None;
        if self.task.metric() == Metric::TeacherKl {
            teacher = load_teacher(&self.task, files, split_evaluator.max_sequence_length(), &device, self.monitor)?;
        }
        let (weights, dtype) = files.open_weights(config.settings.model.precision, self.monitor)?;
        let svf_targets = Adapter::svf_targets(adapters, files.config.target_modules());
        // One adapter is active at a time, so the estimate counts one set of value heads.
        let with_heads = adapters.iter().find(|adapter| adapter.value_heads.is_some());
        let counted_adapter = with_heads.or(adapters.first()).copied();
        MemoryEstimate::new::<DefaultBackend>(&files.config, dtype, files.limits, DefaultBackend::profile(&device))
            .with_model_weights(&files.ranks)
            .with_svd(&svf_targets)
            .with_value_heads(files.value_heads_for(counted_adapter), counted_adapter.is_some())
            .with_evaluation(split_evaluator, config)
            .check(&config.location("model.source"))?;
        let mut model = files.load::<DefaultBackend>(weights, dtype, device, self.monitor)?;
        model.teacher = teacher;
        Ok(model)
    }
}

/// Makes a reply on which the grader failed count the same in `results` and in the `baseline` that they are compared
/// with.
pub(crate) fn align_failure_scores(results: &mut [EvalResults], baseline: Option<&mut EvalResults>) {
    let mut all: Vec<&mut EvalResults> = results.iter_mut().chain(baseline).collect();
    let failure_scores: Vec<f64> = all.iter().map(|results| results.failure_score()).collect();
    for results in &mut all {
        for &score in &failure_scores {
            results.lower_failure_score(score);
        }
    }
}
