//! Loads a [`Task`] from a config: fills in defaults, reads the files, separates the splits and checks the metric.

use serde_json::Value;

use super::definition::{SKIP_BAD_ROWS_HELP, Task};
use super::example::Example;
use super::formats::{self, TaskRows, UserPrompt, json_targets, labels, qa};
use super::graders::Grader;
use super::kept_rows::KeptRows;
use super::splits::{RepeatedRows, SeenRows, Split, Splits};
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
        /// The rows that the run which this one continues has kept.
        kept: Option<&'a KeptRows>,
    },
    /// Resuming a run whose checkpoint says that its splits were drawn by its seed.
    ResumeSeeded,
    /// Evaluating a model or its adapters.
    Evaluate {
        /// The split that was asked for, if any.
        split: Option<Split>,
        /// The rows that the adapters have learned from.
        seen: &'a SeenRows,
        /// The prompt format of the adapter, if there is one and it is used as it was trained.
        trained: Option<&'a PromptFormat>,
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
            Self::Evaluate { trained: Some(format), .. } if format.label_mode().is_some() => format.all_labels(),
            Self::Evaluate { .. } => config.recorded_labels.as_deref().unwrap_or_default(),
            Self::Train { .. } | Self::ResumeSeeded => &[],
        }
    }
}

impl<'a> Task<'a> {
    /// Loads the task as a run that starts from the base model sees it.
    pub fn load(config: &'a Config, monitor: &dyn Monitor) -> Result<Self> {
        Self::load_for(config, LoadPurpose::Train { seen: &SeenRows::default(), kept: None }, monitor)
    }

    /// Loads the task for the given purpose.
    pub fn load_for(config: &'a Config, purpose: LoadPurpose, monitor: &dyn Monitor) -> Result<Self> {
        let mut settings = settings_with_defaults(config);
        let mut grader = Grader::new(config, &mut settings)?;

        let skips_bad_rows = settings.skip_bad_rows == Some(true);
        let mut bad_rows = BadRows::default();
        let read = read_examples(config, &mut settings, purpose, &grader, &mut bad_rows, monitor);
        // Bad rows may be the cause of any other error, so they come first.
        if !skips_bad_rows && !read.as_ref().is_err_and(|error| bad_rows.is_reported_by(error)) {
            bad_rows.refuse(Some(SKIP_BAD_ROWS_HELP))?;
        }
        let ReadExamples { mut splits, prompt, schema, replayed } = read?;
        grader.set_schema(schema.as_ref(), config)?;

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
            LoadPurpose::Train { seen, .. } | LoadPurpose::Evaluate { seen, .. } => {
                splits.separate(config, seen)?;
                if !replayed.is_empty() {
                    let count = splits.add_replayed(replayed, seen);
                    monitor.note(&format!("{count} rows of the run that this one continues are used again"));
                }
                splits.mask_trained_replies(seen);
            }
        }
        if let Some(description) = splits.repeated.describe() {
            monitor.note(&description);
        }

        let always_add_bos =
            is_ilql(config) && settings.kind == TaskKind::Text && splits.train.iter().any(is_text_without_prompt);
        let is_multi_label = settings.kind == TaskKind::MultiLabel;
        let uses_head = config.settings.adapter.head;
        let mut task = Self {
            config,
            settings,
            splits,
            prompt,
            grader,
            schema,
            is_multi_label,
            uses_head,
            always_add_bos,
            seeded_digest,
        };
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
        if metric == Metric::PreferenceAccuracy && !self.has_pairs() {
            return refuse("train.metric", "only a preference task has pairs", "remove the key");
        }
        if metric == Metric::TeacherKl && !self.is_distillation() {
            return refuse("train.metric", "only distill has a teacher", "remove the key");
        }
        if needs_replies && !self.can_grade_replies() {
            return if self.is_ilql() {
                refuse("train.metric", "the task has no grader for replies", "set `task.command`, or remove this key")
            } else {
                refuse("train.metric", "plain text has no prompts to answer", "use \"loss\" or \"token_accuracy\"")
            };
        }
        let is_grader_metric = matches!(metric, Metric::Accuracy | Metric::Reward) || metric.is_micro_averaged();
        if is_grader_metric && metric != self.grader_metric() {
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
    let has_free_replies =
        is_ilql(config) || !(matches!(settings.kind, TaskKind::Choice | TaskKind::Text) || settings.kind.has_schema());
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

/// The examples of a task's files with their final targets, and with no duplicates removed.
struct ReadExamples {
    splits: Splits,
    prompt: UserPrompt,
    schema: Option<Value>,
    /// The rows of the run that this one continues, if they are to be used again.
    replayed: Vec<Example>,
}

/// Reads the files that `purpose` needs. The columns and the labels that are found are written to `settings`.
fn read_examples(
    config: &Config,
    settings: &mut TaskSettings,
    purpose: LoadPurpose,
    grader: &Grader,
    bad_rows: &mut BadRows,
    monitor: &dyn Monitor,
) -> Result<ReadExamples> {
    let known_labels = purpose.known_labels(config);
    // Evaluating the test rows needs the training rows only for their labels, their schema, or the scale of their
    // ratings.
    let lacks_labels = settings.kind.has_labels() && settings.labels.is_none() && known_labels.is_empty();
    let lacks_schema = settings.kind.has_schema() && !matches!(purpose, LoadPurpose::Evaluate { trained: Some(_), .. });
    let needs_only_test = purpose.evaluates_test_file(settings) && !lacks_labels && !lacks_schema && !is_ilql(config);
    let wanted: &[Split] = if needs_only_test { &[Split::Test] } else { &Split::ALL };

    let fixed_labels = config.settings.task.labels.as_deref().unwrap_or(known_labels);
    let TaskRows { mut splits, mut prompt } =
        formats::read_splits(config, settings, wanted, fixed_labels, bad_rows, monitor)?;
    let kept = match purpose {
        LoadPurpose::Train { kept, .. } => kept.filter(|kept| kept.should_replay(config, &splits)),
        LoadPurpose::ResumeSeeded | LoadPurpose::Evaluate { .. } => None,
    };
    let mut replayed = Vec::new();
    let mut schema = None;
    if settings.kind.has_labels() {
        let known_labels = kept.map_or(known_labels, |kept| &kept.labels);
        let labels = labels::resolve_labels(config, known_labels, &mut splits, bad_rows, monitor)?;
        replayed.extend(kept.into_iter().flat_map(|kept| kept.to_examples(&labels)));
        if settings.kind == TaskKind::MultiLabel {
            schema = Some(labels::label_list_schema(&labels, splits.first_with_rows().iter().chain(&replayed)));
        }
        settings.labels = Some(labels);
    } else if settings.kind == TaskKind::Json {
        schema = Some(json_targets::resolve_schema(config, &mut splits, bad_rows)?);
    }
    if schema.is_some() {
        // A token of JSON has two bytes or more on average.
        const SPARE_TOKENS: usize = 32;
        let longest_target = splits.first_with_rows().iter().chain(&replayed).map(|example| example.target.len()).max();
        settings.max_new_tokens.get_or_insert(longest_target.unwrap_or(0) / 2 + SPARE_TOKENS);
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
    let needs_targets = config.settings.method.kind != MethodKind::Distill;
    splits.retain_ok(bad_rows, |example| {
        if needs_targets || !example.target.is_empty() { grader.check_target(example) } else { Ok(()) }
    })?;
    Ok(ReadExamples { splits, prompt, schema, replayed })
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
