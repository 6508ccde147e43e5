//! A task: its examples, how they become prompts, and how replies are graded.

mod assessment;
mod assessor;
mod deployed;
pub mod dispatch;
mod exam;
mod examples;
mod graders;
mod grading;
mod holdout;
mod interval;
mod labels;
mod layout;
mod matching;
mod prompting;
mod rated;
mod repeats;
mod sandbox;
mod seen;
mod split;
mod steering;
mod talk;
pub mod targets;

pub use assessment::EvalResults;
pub use assessor::{RunEvaluators, SplitEvaluator};
pub use exam::{PromptSet, RolloutRequest};
pub use graders::Grade;
use graders::Grader;
pub use grading::{GradedReply, Score, scores_with_failures};
pub use holdout::RepeatedRows;
use holdout::Splits;
pub use interval::{Difference, Exposure};
pub use labels::key as label_key;
pub use layout::{Example, INPUT_COLUMNS, TARGET_COLUMNS};
pub use prompting::check_prompt_length;
pub use seen::SeenRows;
pub use split::Split;
pub use steering::DecodingOverrides;

use crate::adapter::{Adapter, PromptFormat};
use crate::config::{Config, MethodKind, Metric, RUN_CONFIG, TaskKind, TaskSettings};
use crate::generate::ChoiceTrie;
use crate::pretrained::ModelFiles;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

pub struct Task<'a> {
    pub config: &'a Config,
    /// The config's, with every default filled in.
    pub settings: TaskSettings,
    splits: Splits,
    grader: Grader,
    /// Whether some rated texts have no prompt. They follow a start token, and then so does every prompt.
    opens_with_start: bool,
    /// The digest of splits that were drawn by seed, from before their repeats were left out.
    seeded_digest: Option<String>,
}

/// What a task is loaded for. It decides which files are read, and how their rows become splits.
#[derive(Clone, Copy)]
pub enum LoadPurpose<'a> {
    /// Training, or a look at the splits that it would use, from adapters that have `seen` some rows.
    Train { seen: &'a SeenRows },
    /// Resuming a run whose checkpoint says that its splits were drawn by its seed.
    ResumeSeeded,
    /// Judging adapters that have `seen` some rows, and were trained with `labels` if they have any.
    Evaluate { split: Option<Split>, seen: &'a SeenRows, labels: &'a [String] },
}

impl<'a> Task<'a> {
    /// As a run from the base model sees it.
    pub fn load(config: &'a Config, monitor: &dyn Monitor) -> Result<Self> {
        Self::load_for(config, LoadPurpose::Train { seen: &SeenRows::default() }, monitor)
    }

    pub fn load_for(config: &'a Config, purpose: LoadPurpose, monitor: &dyn Monitor) -> Result<Self> {
        let mut settings = config.settings.task.clone();
        if settings.kind.has_inputs() {
            settings.prompt.get_or_insert_with(|| PromptFormat::INPUT_PLACEHOLDER.to_owned());
            settings.prefill.get_or_insert_default();
        }
        let is_rated = config.settings.method.kind == MethodKind::Ilql;
        if is_rated || !matches!(settings.kind, TaskKind::Choice | TaskKind::Text) {
            settings.stop.get_or_insert_default();
            settings.max_new_tokens.get_or_insert(match settings.kind {
                TaskKind::Exact | TaskKind::MultipleChoice => 32,
                TaskKind::Math | TaskKind::Code => 512,
                _ => 256,
            });
        }
        let grader = Grader::new(config, &mut settings)?;

        let (is_test, known_labels) = match purpose {
            LoadPurpose::Evaluate { split, labels, .. } => {
                let labels =
                    if labels.is_empty() { config.recorded_labels.as_deref().unwrap_or_default() } else { labels };
                (settings.test.is_some() && split.is_none_or(|split| split == Split::Test), labels)
            }
            _ => (false, &[][..]),
        };
        // The test rows need the training rows only for their labels, or the scale of their ratings.
        let lacks_labels = settings.kind == TaskKind::Choice && settings.labels.is_none() && known_labels.is_empty();
        let needs_train = !is_test || lacks_labels || is_rated;
        let wanted = if needs_train { &Split::ALL[..] } else { &[Split::Test] };
        let mut splits = examples::read(config, &mut settings, wanted, monitor)?;
        if settings.kind == TaskKind::Choice {
            settings.labels = Some(labels::settle(config, known_labels, &mut splits, monitor)?);
        }
        for split in Split::ALL {
            splits.get(split).iter().try_for_each(|example| grader.check_target(example))?;
        }

        let mut seeded_digest = None;
        match purpose {
            LoadPurpose::ResumeSeeded => {
                splits.draw_by_seed(config)?;
                seeded_digest = Some(digest(&splits, config));
                splits.keep_training_rows();
            }
            LoadPurpose::Evaluate { seen, .. } if is_test => {
                // Without training rows, the shots are drawn from the test rows.
                if settings.shots.is_some() && settings.train.is_none() {
                    splits.separate(config, &SeenRows::default())?;
                }
                splits.repeated = RepeatedRows::default();
                splits.leave_out_of_test(&seen.train);
            }
            LoadPurpose::Train { seen } | LoadPurpose::Evaluate { seen, .. } => splits.separate(config, seen)?,
        }
        match purpose {
            LoadPurpose::Train { seen } | LoadPurpose::Evaluate { seen, .. } => splits.mask_taught_replies(seen),
            LoadPurpose::ResumeSeeded => splits.mask_taught_replies(&SeenRows::default()),
        }
        if let Some(left_out) = splits.repeated.describe() {
            monitor.note(&left_out);
        }

        let lacks_prompt = |example: &Example| {
            example.conversation.as_ref().is_some_and(|talk| talk.messages.len() <= 2) && example.input.is_empty()
        };
        let opens_with_start = is_rated && settings.kind == TaskKind::Text && splits.train.iter().any(lacks_prompt);
        let task = Self { config, settings, splits, grader, opens_with_start, seeded_digest };
        task.check_aims().map(|()| task)
    }

    /// The rows that `adapters` have learned from, as far as their run folders tell.
    pub fn rows_seen_by<'b>(adapters: impl IntoIterator<Item = &'b Adapter>) -> Result<SeenRows> {
        let mut all = SeenRows::default();
        for run in adapters.into_iter().filter_map(|adapter| SeenRows::run_folder(adapter.folder())) {
            all.candidates += SeenRows::count_candidates(&run);
            if let Some(seen) = SeenRows::read(&run)? {
                all.extend(seen);
            } else if let Ok(config) = Config::load(run.join(RUN_CONFIG), &[])
                && let Ok(task) = Task::load_for(&config, LoadPurpose::ResumeSeeded, &())
            {
                // A run that was stored without the record names its files, which may still be there.
                all.extend(task.seen_rows());
            }
        }
        Ok(all)
    }

    /// The rows that a run of this task learns from.
    pub fn seen_rows(&self) -> SeenRows {
        SeenRows {
            train: repeats::key_set(&self.splits.train, Example::taught_keys),
            validation: repeats::key_set(&self.splits.validation, Example::taught_keys),
            candidates: 0,
        }
    }

    /// What the rows of `split` had to do with adapters that have `seen` some rows.
    pub fn exposure(&self, split: Split, seen: &SeenRows) -> Exposure {
        if split == Split::Train {
            Exposure::TrainedOn
        } else if repeats::find_repeats(self.examples(split), Example::judged_keys, &seen.validation).contains(&true) {
            Exposure::PickedAmong(seen.candidates)
        } else {
            Exposure::HeldOut
        }
    }

    pub fn repeated_rows(&self) -> RepeatedRows {
        self.splits.repeated
    }

    /// Refuses a method or a metric that needs what the task does not have.
    fn check_aims(&self) -> Result<()> {
        let (metric, own, is_text) = (self.metric(), self.grader_metric(), self.settings.kind == TaskKind::Text);
        let (key, problem, remedy): (_, String, String) = if is_text && !self.is_supervised() && !self.is_ilql() {
            ("method.kind", "plain text has no prompts to answer".into(), "set it to \"supervised\"".into())
        } else if metric == Metric::ValueError && !self.is_ilql() {
            ("train.metric", "only ilql has values".into(), "remove the key".into())
        } else if self.is_ilql() && !self.can_grade_replies() && !metric.is_teacher_forced() {
            (
                "train.metric",
                "the task has no grader for replies".into(),
                "set `task.command`, or remove this key".into(),
            )
        } else if !self.can_grade_replies() && !metric.is_teacher_forced() {
            ("train.metric", "plain text has no prompts to answer".into(), "use \"loss\" or \"token_accuracy\"".into())
        } else if matches!(metric, Metric::Accuracy | Metric::Reward) && metric != own {
            (
                "train.metric",
                format!("this task has no {}", metric.name()),
                format!("its grader gives {:?}", own.name()),
            )
        } else if self.config.settings.train.generate_rows == Some(0) && !metric.is_teacher_forced() {
            let remedy = "raise it, or set `train.metric` to \"loss\"".into();
            ("train.generate_rows", format!("the metric {:?} needs replies", metric.name()), remedy)
        } else {
            return Ok(());
        };
        Err(self.config.error(key, problem, remedy))
    }

    /// Starts any program that grading needs.
    pub fn start_grader(&self) -> Result<()> {
        self.grader.ready()
    }

    pub fn is_supervised(&self) -> bool {
        self.config.settings.method.kind == MethodKind::Supervised
    }

    /// Whether its rows are logged replies with ratings.
    pub fn is_ilql(&self) -> bool {
        self.config.settings.method.kind == MethodKind::Ilql
    }

    /// Whether a model can be judged by what it writes. A logged reply is no reference to compare that with.
    pub fn can_grade_replies(&self) -> bool {
        if self.is_ilql() { self.grader_metric() == Metric::Reward } else { self.settings.kind != TaskKind::Text }
    }

    /// What picks the best step and is reported.
    pub fn metric(&self) -> Metric {
        let usual = match self.grader_metric() {
            Metric::TokenF1 if self.is_ilql() => Metric::ValueError,
            Metric::TokenF1 if self.is_supervised() => Metric::Loss,
            own => own,
        };
        self.config.settings.train.metric.unwrap_or(usual)
    }

    /// What the grader's scores are.
    pub fn grader_metric(&self) -> Metric {
        self.grader.metric()
    }

    /// The labels of a `choice` task, as this model writes them.
    pub fn choices(&self, files: &ModelFiles) -> Result<Option<ChoiceTrie>> {
        self.prompt_format().choices(
            false,
            &files.tokenizer,
            &files.config.eos_token_ids,
            &self.config.location("task.labels"),
        )
    }

    /// The same, if the loss of a reference answer covers only them. That takes a label for every target.
    pub fn trained_choices(&self, files: &ModelFiles) -> Result<Option<ChoiceTrie>> {
        let labels = self.settings.labels.as_deref().unwrap_or_default();
        let mut examples = Split::ALL.into_iter().flat_map(|split| self.examples(split));
        if self.config.settings.method.labels_only && examples.all(|example| labels.contains(&example.target)) {
            self.choices(files)
        } else {
            Ok(None)
        }
    }

    /// Empty for a split that the task lacks.
    pub fn examples(&self, split: Split) -> &[Example] {
        self.splits.get(split)
    }

    pub fn require_examples(&self, split: Split) -> Result<&[Example]> {
        let (examples, key) = (self.examples(split), format!("task.{split}"));
        let (problem, remedy) = match split {
            _ if !examples.is_empty() => return Ok(examples),
            Split::Train if self.splits.repeated.train > 0 => (
                format!("all {} training rows repeat test rows, so none is left", self.splits.repeated.train),
                "give `task.test` other rows, or remove that key",
            ),
            Split::Validation if !self.splits.train.is_empty() => (
                "there are no validation rows apart from the training rows".to_owned(),
                "set this key to a file of other rows, or use the split `train`",
            ),
            _ => (format!("there are no {split} rows"), "set this key to a file of them"),
        };
        Err(self.config.error(&key, problem, remedy))
    }

    /// The split that picks the best step.
    pub fn selection_split(&self) -> Split {
        if self.splits.validation.is_empty() { Split::Train } else { Split::Validation }
    }

    /// The split that a result is reported on.
    pub fn final_split(&self) -> Split {
        if self.splits.test.is_empty() { self.selection_split() } else { Split::Test }
    }

    /// How the task prompts a model, as an adapter records it.
    pub fn prompt_format(&self) -> PromptFormat {
        let settings = self.settings.clone();
        let labels = settings.labels.unwrap_or_default();
        let with_labels = |text: String| {
            if labels.is_empty() { text } else { text.replace(PromptFormat::LABELS_PLACEHOLDER, &labels.join(", ")) }
        };
        // Options and tests are added to these kinds' inputs.
        let is_one_column =
            settings.kind.has_inputs() && !matches!(settings.kind, TaskKind::MultipleChoice | TaskKind::Code);
        PromptFormat {
            system: settings.system.map(with_labels),
            prompt: settings.prompt.map(with_labels),
            prefill: settings.prefill.unwrap_or_default(),
            stop: settings.stop.unwrap_or_default(),
            max_new_tokens: settings.max_new_tokens,
            min_new_tokens: settings.min_new_tokens,
            input_column: settings.input.filter(|_| is_one_column),
            verbatim: matches!(settings.kind, TaskKind::MultipleChoice | TaskKind::Code),
            raw: settings.kind == TaskKind::Text,
            labels,
        }
    }

    /// A hash of the examples and of any mask, which tells whether a run's data has changed.
    pub fn digest(&self) -> String {
        self.seeded_digest.clone().unwrap_or_else(|| digest(&self.splits, self.config))
    }
}

fn digest(splits: &Splits, config: &Config) -> String {
    let mut hasher = blake3::Hasher::new();
    for examples in Split::ALL.map(|split| splits.get(split)) {
        hasher.update(&(examples.len() as u64).to_le_bytes());
        for example in examples {
            hasher.update(serde_json::json!(example.row.fields()).to_string().as_bytes());
        }
    }
    hasher.update(&config.settings.method.mask.iter().flat_map(std::fs::read).flatten().collect::<Vec<_>>());
    hasher.finalize().to_hex()[..16].to_owned()
}
