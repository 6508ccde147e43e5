//! The [`Task`] type, and what it tells about its examples, its metric and its prompts.

use serde_json::Value;

use super::example::Example;
use super::formats::UserPrompt;
use super::graders::Grader;
use super::splits::{RepeatedRows, SeenRows, Split, Splits, dedup};
use crate::adapter::PromptFormat;
use crate::config::{Config, MethodKind, Metric, TaskKind, TaskSettings};
use crate::generate::ChoiceTrie;
use crate::pretrained::ModelFiles;
use crate::util::error::Result;

/// The help that goes with any bad rows.
pub const SKIP_BAD_ROWS_HELP: &str = "`task.skip_bad_rows = true` leaves such rows out";

/// The examples that a config names, split and deduplicated, with the grader of their replies.
///
/// [`Task::load`] makes one. It needs no weights.
pub struct Task<'a> {
    pub config: &'a Config,
    /// The config's `[task]` table, with every default and every detected column filled in.
    pub settings: TaskSettings,
    pub(super) splits: Splits,
    /// What `settings.prompt` means for these rows.
    pub(super) prompt: UserPrompt,
    pub(super) grader: Grader,
    /// The JSON schema that replies keep to, and whether that is the schema of a list of the labels.
    pub(super) schema: Option<Value>,
    pub(super) is_multi_label: bool,
    /// Whether an adapter that has a classification head answers with it.
    pub(super) uses_head: bool,
    /// Whether every plain-text prompt starts with a BOS token. That is so if some rated texts have no prompt, since
    /// they need a token to follow.
    pub(super) always_add_bos: bool,
    /// For splits that were drawn by the run's seed, their digest from before their duplicates were removed.
    pub(super) seeded_digest: Option<String>,
}

impl Task<'_> {
    /// Returns the examples of a split. There are none if the task lacks that split.
    pub fn examples(&self, split: Split) -> &[Example] {
        self.splits.get(split)
    }

    /// Returns the examples of a split, or an error that says why there are none.
    pub fn require_examples(&self, split: Split) -> Result<&[Example]> {
        let examples = self.examples(split);
        if !examples.is_empty() {
            return Ok(examples);
        }
        let key = format!("task.{split}");
        Err(match split {
            Split::Train if self.splits.repeated.train > 0 => self.config.error(
                &key,
                format!("all {} training rows repeat test rows, so none is left", self.splits.repeated.train),
                "give `task.test` other rows, or remove that key",
            ),
            Split::Validation if !self.splits.train.is_empty() => self.config.error(
                &key,
                "there are no validation rows apart from the training rows",
                "set this key to a file of other rows, or use the split `train`",
            ),
            _ => self.config.error(&key, format!("there are no {split} rows"), "set this key to a file of them"),
        })
    }

    /// Returns the split that picks the best step.
    pub fn selection_split(&self) -> Split {
        if self.splits.validation.is_empty() { Split::Train } else { Split::Validation }
    }

    /// Returns the split that a result is reported on.
    pub fn final_split(&self) -> Split {
        if self.splits.test.is_empty() { self.selection_split() } else { Split::Test }
    }

    /// Returns how many rows were removed from each split as duplicates.
    pub fn repeated_rows(&self) -> RepeatedRows {
        self.splits.repeated
    }

    /// Returns the rows that a run of this task trains on or selects its step with.
    pub fn seen_rows(&self) -> SeenRows {
        SeenRows {
            train: dedup::key_set(&self.splits.train, Example::training_keys),
            validation: dedup::key_set(&self.splits.validation, Example::training_keys),
            candidates: 0,
        }
    }

    /// Returns a hash of the examples and of the files in `method.mask` and `task.schema`, which tells whether a run's data has changed.
    pub fn digest(&self) -> String {
        self.seeded_digest.clone().unwrap_or_else(|| self.splits.digest(self.config))
    }

    pub fn is_supervised(&self) -> bool {
        self.config.settings.method.kind == MethodKind::Supervised
    }

    /// Returns whether an adapter that has a classification head answers with it. The base model always generates.
    pub fn uses_head(&self) -> bool {
        self.uses_head
    }

    /// Returns whether the validation rows were held out of the user's training rows.
    pub fn has_held_out_validation(&self) -> bool {
        self.settings.validation.is_none() && !self.splits.validation.is_empty()
    }

    /// Returns whether the method is ILQL, whose rows are logged replies with ratings.
    pub fn is_ilql(&self) -> bool {
        self.config.settings.method.kind == MethodKind::Ilql
    }

    /// Returns whether the rows are pairs of a chosen and a rejected reply, which DPO learns from.
    pub fn has_pairs(&self) -> bool {
        self.settings.kind == TaskKind::Preference
    }

    /// Returns whether the method is distillation, whose rows need no targets.
    pub fn is_distillation(&self) -> bool {
        self.config.settings.method.kind == MethodKind::Distill
    }

    /// Returns whether the method trains on replies that the rows give, and not on those that the model writes.
    pub fn trains_on_given_replies(&self) -> bool {
        self.is_supervised() || self.is_ilql() || self.has_pairs()
    }

    /// Returns whether a reply to `example` has nothing that it could be graded by.
    pub fn lacks_reference(&self, example: &Example) -> bool {
        let needs_no_target = self.grader_metric() == Metric::Reward || self.settings.kind == TaskKind::Code;
        self.is_distillation() && example.target.is_empty() && !needs_no_target
    }

    /// Returns whether a model can be evaluated by the replies that it generates.
    ///
    /// A logged reply is no reference to compare them with, so ILQL needs a reward for this.
    pub fn can_grade_replies(&self) -> bool {
        if self.is_ilql() { self.grader_metric() == Metric::Reward } else { self.settings.kind != TaskKind::Text }
    }

    /// Returns whether some row that a run is evaluated on [lacks a reference](Self::lacks_reference).
    pub fn has_ungradable_rows(&self) -> bool {
        let mut evaluated = self.examples(self.selection_split()).iter().chain(self.examples(self.final_split()));
        self.is_distillation() && evaluated.any(|example| self.lacks_reference(example))
    }

    /// Returns the metric that picks the best step and is reported.
    pub fn metric(&self) -> Metric {
        let default = match self.grader_metric() {
            _ if self.has_pairs() => Metric::PreferenceAccuracy,
            metric if self.is_distillation() && (metric == Metric::TokenF1 || self.has_ungradable_rows()) => {
                Metric::TeacherKl
            }
            Metric::TokenF1 if self.is_ilql() => Metric::ValueError,
            Metric::TokenF1 if self.is_supervised() => Metric::Loss,
            grader_metric => grader_metric,
        };
        self.config.settings.train.metric.unwrap_or(default)
    }

    /// Returns the metric that the mean of the grader's scores is.
    pub fn grader_metric(&self) -> Metric {
        self.grader.metric()
    }

    /// Starts any external program that grading needs, so that a missing one is reported before any work is done.
    pub fn start_grader(&self) -> Result<()> {
        self.grader.start()
    }

    /// Returns how the task prompts a model, in the form that an adapter records.
    pub fn prompt_format(&self) -> PromptFormat {
        let settings = self.settings.clone();
        let labels = settings.labels.unwrap_or_default();
        let fill_in_labels = |text: String| {
            if labels.is_empty() { text } else { text.replace(PromptFormat::LABELS_PLACEHOLDER, &labels.join(", ")) }
        };
        let has_assembled_input = settings.kind.has_assembled_input();
        let UserPrompt { around_input, input_template } = self.prompt.clone();
        let input_is_one_column = settings.kind.has_inputs() && !has_assembled_input && input_template.is_none();
        PromptFormat {
            system: settings.system.map(fill_in_labels),
            prompt: around_input.map(fill_in_labels),
            prefill: settings.prefill.unwrap_or_default(),
            stop: settings.stop.unwrap_or_default(),
            max_new_tokens: settings.max_new_tokens,
            min_new_tokens: settings.min_new_tokens,
            input_column: if input_is_one_column { settings.input } else { None },
            input_template: input_template.filter(|_| !has_assembled_input),
            verbatim: has_assembled_input,
            raw: settings.kind == TaskKind::Text,
            schema: self.schema.clone(),
            head: self.uses_head,
            multi_labels: if self.is_multi_label { labels.clone() } else { Vec::new() },
            labels: if self.is_multi_label { Vec::new() } else { labels },
        }
    }

    /// Returns the labels of a `choice` task as this model's tokens, or `None` for a task without labels.
    pub fn choices(&self, files: &ModelFiles) -> Result<Option<ChoiceTrie>> {
        let location = self.config.location("task.labels");
        self.prompt_format().chat_choices(&files.tokenizer, &files.config.eos_token_ids, &location)
    }

    /// Returns the labels if the loss of a reference answer is normalised over them alone, and otherwise `None`.
    ///
    /// That takes `method.labels_only`, and every target must be a label.
    pub fn trained_choices(&self, files: &ModelFiles) -> Result<Option<ChoiceTrie>> {
        let labels = self.settings.labels.as_deref().unwrap_or_default();
        let mut examples = Split::ALL.into_iter().flat_map(|split| self.examples(split));
        if self.config.settings.method.labels_only && examples.all(|example| labels.contains(&example.target)) {
            self.choices(files)
        } else {
            Ok(None)
        }
    }
}
