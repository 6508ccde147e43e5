//! Loads a [`Task`] from a config: fills in defaults, reads the files, separates the splits and checks the metric.

use super::definition::{SKIP_BAD_ROWS_HELP, Task};
use super::example::Example;
use super::formats::{self, TaskRows, labels, qa};
use super::graders::Grader;
use super::splits::{RepeatedRows, SeenRows, Split};
use crate::adapter::{Adapter, PromptFormat};
use crate::config::{Config, MethodKind, Metric, RUN_CONFIG, TaskKind, TaskSettings};
use crate::data::{BadRows, RowTemplate, TemplatePart};
use crate::pretrained::ModelFiles;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// What a task is loaded for. This decides which files are read, and how their rows become splits.
#[derive(Clone, Copy)]
pub enum LoadPurpose<'a> {
    /// Training, or inspecting the splits that training would use.
    Train {
        /// The rows that the adapters which the run starts from have learned from.
        seen: &'a SeenRows,
    },
    /// Resuming a run whose checkpoint says that its splits were drawn by its seed.
    ResumeSeeded,
    /// Evaluating a model or its adapters.
    Evaluate {
        /// The split that was asked for, if any.
        split: Option<Split>,
        /// The rows that the adapters have learned from.
        seen: &'a SeenRows,
        /// The labels that the adapters were trained with, if they have any.
        labels: &'a [String],
    },
}

impl<'a> LoadPurpose<'a> {
    /// Returns whether the rows of the task's test file are what will be evaluated.
    fn evaluates_test_file(self, settings: &TaskSettings) -> bool {
        matches!(self, Self::Evaluate { split: None | Some(Split::Test), .. }) && settings.test.is_some()
    }

    /// Returns the labels that an earlier run has fixed: those of the adapters, or else those that its config records.
    fn known_labels(self, config: &'a Config) -> &'a [String] {
        match self {
            Self::Evaluate { labels: [], .. } => config.recorded_labels.as_deref().unwrap_or_default(),
            Self::Evaluate { labels, .. } => labels,
            Self::Train { .. } | Self::ResumeSeeded => &[],
        }
    }
}

impl<'a> Task<'a> {
    /// Loads the task as a run that starts from the base model sees it.
    pub fn load(config: &'a Config, monitor: &dyn Monitor) -> Result<Self> {
        Self::load_for(config, LoadPurpose::Train { seen: &SeenRows::default() }, monitor)
    }

    /// Loads the task for the given purpose.
    pub fn load_for(config: &'a Config, purpose: LoadPurpose, monitor: &dyn Monitor) -> Result<Self> {
        let mut settings = settings_with_defaults(config);
        let grader = Grader::new(config, &mut settings)?;

        let skips_bad_rows = settings.skip_bad_rows == Some(true);
        let mut bad_rows = BadRows::default();
        let read = read_examples(config, &mut settings, purpose, &grader, &mut bad_rows, monitor);
        // Bad rows may be the cause of any other error, so they come first.
        if !skips_bad_rows && !read.as_ref().is_err_and(|error| bad_rows.is_reported_by(error)) {
            bad_rows.refuse(Some(SKIP_BAD_ROWS_HELP))?;
        }
        let TaskRows { mut splits, prompt } = read?;

        let mut seeded_digest = None;
        match purpose {
            LoadPurpose::ResumeSeeded => {
                splits.draw_by_seed(config)?;
                seeded_digest = Some(splits.digest(config));
                splits.deduplicate_keeping_train();
                splits.mask_trained_replies(&SeenRows::default());
            }
            LoadPurpose::Evaluate { seen, .. } if purpose.evaluates_test_file(&settings) => {
                // Without a training file, the shots were drawn from the test rows, and must be taken out again.
                if settings.shots.is_some() && settings.train.is_none() {
                    splits.separate(config, &SeenRows::default())?;
                }
                splits.repeated = RepeatedRows::default();
                splits.remove_trained_from_test(&seen.train);
                splits.mask_trained_replies(seen);
            }
            LoadPurpose::Train { seen } | LoadPurpose::Evaluate { seen, .. } => {
                splits.separate(config, seen)?;
                splits.mask_trained_replies(seen);
            }
        }
        if let Some(description) = splits.repeated.describe() {
            monitor.note(&description);
        }

        let always_add_bos =
            is_ilql(config) && settings.kind == TaskKind::Text && splits.train.iter().any(is_text_without_prompt);
        let mut task = Self { config, settings, splits, prompt, grader, always_add_bos, seeded_digest };
        task.check_method_and_metric()?;
        // Work that needs the model reports it if its files cannot be opened.
        if skips_bad_rows && let Ok(files) = ModelFiles::for_config(config, None, &()) {
            task.skip_unusable_rows(&files, &mut bad_rows)?;
        }
        bad_rows.warn_of_skipping(monitor);
        Ok(task)
    }

    /// Returns the rows that `adapters` have learned from, as far as their run folders tell.
    pub fn rows_seen_by<'b>(adapters: impl IntoIterator<Item = &'b Adapter>) -> Result<SeenRows> {
        let mut all = SeenRows::default();
        for adapter in adapters {
            let Some(run_dir) = SeenRows::run_dir_of(adapter.folder()) else { continue };
            all.candidates += SeenRows::count_candidates(&run_dir);
            if let Some(seen) = SeenRows::read(&run_dir)? {
                all.extend(seen);
            } else if let Ok(config) = Config::load(run_dir.join(RUN_CONFIG), &[])
                && let Ok(task) = Task::load_for(&config, LoadPurpose::ResumeSeeded, &())
            {
                // A run that was stored without the record still names its data files, which may exist.
                all.extend(task.seen_rows());
            }
        }
        Ok(all)
    }

    /// Refuses a method or a metric that needs something which the task does not have.
    fn check_method_and_metric(&self) -> Result<()> {
        let refuse = |key: &str, problem: &str, help: &str| Err(self.config.error(key, problem, help));
        let metric = self.metric();
        let needs_replies = !metric.is_teacher_forced();

        if self.settings.kind == TaskKind::Text && !self.is_supervised() && !self.is_ilql() {
            return refuse("method.kind", "plain text has no prompts to answer", "set it to \"supervised\"");
        }
        if metric == Metric::ValueError && !self.is_ilql() {
            return refuse("train.metric", "only ilql has values", "remove the key");
        }
        if needs_replies && !self.can_grade_replies() {
            return if self.is_ilql() {
                refuse("train.metric", "the task has no grader for replies", "set `task.command`, or remove this key")
            } else {
                refuse("train.metric", "plain text has no prompts to answer", "use \"loss\" or \"token_accuracy\"")
            };
        }
        if matches!(metric, Metric::Accuracy | Metric::Reward) && metric != self.grader_metric() {
            let help = format!("its grader gives {:?}", self.grader_metric().name());
            return refuse("train.metric", &format!("this task has no {}", metric.name()), &help);
        }
        if needs_replies && self.config.settings.train.generate_rows == Some(0) {
            let problem = format!("the metric {:?} needs replies", metric.name());
            return refuse("train.generate_rows", &problem, "raise it, or set `train.metric` to \"loss\"");
        }
        Ok(())
    }
}

fn is_ilql(config: &Config) -> bool {
    config.settings.method.kind == MethodKind::Ilql
}

/// Returns the config's task settings with the defaults for prompting and for generating replies.
fn settings_with_defaults(config: &Config) -> TaskSettings {
    let mut settings = config.settings.task.clone();
    if settings.kind.has_inputs() {
        settings.prompt.get_or_insert_with(|| PromptFormat::INPUT_PLACEHOLDER.to_owned());
        settings.prefill.get_or_insert_default();
    }
    let has_free_replies = is_ilql(config) || !matches!(settings.kind, TaskKind::Choice | TaskKind::Text);
    if has_free_replies {
        settings.stop.get_or_insert_default();
        settings.max_new_tokens.get_or_insert(match settings.kind {
            TaskKind::Exact | TaskKind::MultipleChoice => 32,
            TaskKind::Math | TaskKind::Code => 512,
            _ => 256,
        });
    }
    settings
}

/// Reads the files that `purpose` needs. The columns and the labels that are found are written to `settings`.
fn read_examples(
    config: &Config,
    settings: &mut TaskSettings,
    purpose: LoadPurpose,
    grader: &Grader,
    bad_rows: &mut BadRows,
    monitor: &dyn Monitor,
) -> Result<TaskRows> {
    let known_labels = purpose.known_labels(config);
    // Evaluating the test rows needs the training rows only for their labels, or for the scale of their ratings.
    let lacks_labels = settings.kind == TaskKind::Choice && settings.labels.is_none() && known_labels.is_empty();
    let needs_only_test = purpose.evaluates_test_file(settings) && !lacks_labels && !is_ilql(config);
    let wanted: &[Split] = if needs_only_test { &[Split::Test] } else { &Split::ALL };

    let fixed_labels = config.settings.task.labels.as_deref().unwrap_or(known_labels);
    let TaskRows { mut splits, mut prompt } =
        formats::read_splits(config, settings, wanted, fixed_labels, bad_rows, monitor)?;
    if settings.kind == TaskKind::Choice {
        settings.labels = Some(labels::resolve_labels(config, known_labels, &mut splits, bad_rows, monitor)?);
    }
    if let Some(template) = &mut prompt.input_template
        && settings.kind.has_inputs()
    {
        fill_in_labels(template, settings.labels.as_deref().unwrap_or_default());
        splits.retain_ok(bad_rows, |example| {
            let input = template.fill(&example.row.unpack(), &example.input)?;
            example.input = if settings.kind == TaskKind::Code { input } else { qa::normalize(&input) };
            Ok(())
        })?;
    }
    splits.retain_ok(bad_rows, |example| grader.check_target(example))?;
    Ok(TaskRows { splits, prompt })
}

fn fill_in_labels(template: &mut RowTemplate, labels: &[String]) {
    for part in &mut template.parts {
        if let TemplatePart::Text(text) = part
            && !labels.is_empty()
        {
            *text = text.replace(PromptFormat::LABELS_PLACEHOLDER, &labels.join(", "));
        }
    }
}

/// Returns whether a rated example is a single text, at most with an empty user turn before it.
fn is_text_without_prompt(example: &Example) -> bool {
    let has_one_reply = example.conversation().is_some_and(|conversation| conversation.messages.len() <= 2);
    has_one_reply && example.input.is_empty()
}
