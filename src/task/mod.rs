//! A task: its examples, how they become prompts, and how replies are graded.

mod assessment;
mod assessor;
pub mod dispatch;
mod exam;
mod examples;
mod graders;
mod grading;
mod interval;
mod labels;
mod layout;
mod prompting;
mod rated;
pub mod references;
mod sandbox;
mod split;
mod steering;
mod talk;

pub use assessment::Assessment;
pub use assessor::Assessor;
pub use exam::{Draw, Exam};
use graders::Grader;
pub use graders::Verdict;
pub use grading::{Graded, Score};
pub use interval::Difference;
pub use layout::{Example, INPUTS, TARGETS};
pub use prompting::check_length;

pub use split::Split;
pub use steering::Steering;

use crate::adapter::Usage;
use crate::config::{Config, MethodKind, Metric, TaskKind, TaskSettings};
use crate::error::Result;
use crate::generate::Choices;
use crate::monitor::Monitor;
use crate::pretrained::ModelFiles;

pub struct Task<'a> {
    pub config: &'a Config,
    /// The config's, with every default filled in.
    pub settings: TaskSettings,
    splits: [Vec<Example>; 3],
    grader: Grader,
    /// Whether some rated texts have no prompt. They follow a start token, and then so does every prompt.
    opens_with_start: bool,
}

impl<'a> Task<'a> {
    pub fn load(config: &'a Config, monitor: &dyn Monitor) -> Result<Self> {
        let mut settings = config.settings.task.clone();
        if settings.kind.has_inputs() {
            settings.prompt.get_or_insert_with(|| Usage::INPUT.to_owned());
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
        let splits = examples::load(config, &mut settings, monitor)?;
        splits.iter().flatten().try_for_each(|example| grader.check_target(example))?;
        let lacks_prompt = |example: &Example| {
            example.talk.as_ref().is_some_and(|talk| talk.messages.len() <= 2) && example.input.is_empty()
        };
        let opens_with_start = is_rated && settings.kind == TaskKind::Text && splits[0].iter().any(lacks_prompt);
        let task = Self { config, settings, splits, grader, opens_with_start };
        task.check_aims().map(|()| task)
    }

    /// Refuses a method or a metric that needs what the task does not have.
    fn check_aims(&self) -> Result<()> {
        let (metric, own, is_text) = (self.metric(), self.graded_by(), self.settings.kind == TaskKind::Text);
        let (key, problem, remedy): (_, String, String) = if is_text && !self.is_supervised() && !self.is_rated() {
            ("method.kind", "plain text has no prompts to answer".into(), "set it to \"supervised\"".into())
        } else if metric == Metric::ValueError && !self.is_rated() {
            ("train.metric", "only ilql has values".into(), "remove the key".into())
        } else if self.is_rated() && !self.has_replies() && !metric.is_teacher_forced() {
            (
                "train.metric",
                "the task has no grader for replies".into(),
                "set `task.command`, or remove this key".into(),
            )
        } else if !self.has_replies() && !metric.is_teacher_forced() {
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
        Err(self.config.fault(key, problem, remedy))
    }

    /// The splits alone, with no grader.
    pub fn rows(config: &Config) -> Result<[Vec<Example>; 3]> {
        examples::load(config, &mut config.settings.task.clone(), &())
    }

    /// Starts any program that grading needs.
    pub fn ready(&self) -> Result<()> {
        self.grader.ready()
    }

    pub fn is_supervised(&self) -> bool {
        self.config.settings.method.kind == MethodKind::Supervised
    }

    /// Whether its rows are logged replies with ratings.
    pub fn is_rated(&self) -> bool {
        self.config.settings.method.kind == MethodKind::Ilql
    }

    /// Whether a model can be judged by what it writes. A logged reply is no reference to compare that with.
    pub fn has_replies(&self) -> bool {
        if self.is_rated() { self.graded_by() == Metric::Reward } else { self.settings.kind != TaskKind::Text }
    }

    /// What picks the best step and is reported.
    pub fn metric(&self) -> Metric {
        let usual = match self.graded_by() {
            Metric::TokenF1 if self.is_rated() => Metric::ValueError,
            Metric::TokenF1 if self.is_supervised() => Metric::Loss,
            own => own,
        };
        self.config.settings.train.metric.unwrap_or(usual)
    }

    /// What the grader's scores are.
    pub fn graded_by(&self) -> Metric {
        self.grader.metric()
    }

    /// The labels of a `choice` task, as this model writes them.
    pub fn choices(&self, files: &ModelFiles) -> Result<Option<Choices>> {
        self.usage().choices(false, &files.tokenizer, &files.architecture.end_tokens, &self.config.place("task.labels"))
    }

    /// The same, if the loss of a reference answer covers only them.
    pub fn trained_choices(&self, files: &ModelFiles) -> Result<Option<Choices>> {
        Ok(self.choices(files)?.filter(|_| self.config.settings.method.labels_only))
    }

    /// Empty for a split that the task lacks.
    pub fn examples(&self, split: Split) -> &[Example] {
        &self.splits[split as usize]
    }

    pub fn require(&self, split: Split) -> Result<&[Example]> {
        match self.examples(split) {
            [] => Err(self.config.fault(
                &format!("task.{split}"),
                format!("there are no {split} rows"),
                "set this key to a file of them",
            )),
            examples => Ok(examples),
        }
    }

    /// The split that a result is reported on.
    pub fn final_split(&self) -> Split {
        if self.examples(Split::Test).is_empty() { Split::Validation } else { Split::Test }
    }

    pub fn usage(&self) -> Usage {
        let TaskSettings { system, prompt, prefill, labels, stop, max_new_tokens, .. } = self.settings.clone();
        let (prefill, labels, stop) =
            (prefill.unwrap_or_default(), labels.unwrap_or_default(), stop.unwrap_or_default());
        Usage { system, prompt, prefill, labels, stop, max_new_tokens }
    }

    /// A hash of the examples and of any mask, which tells whether a run's data has changed.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for examples in &self.splits {
            hasher.update(&(examples.len() as u64).to_le_bytes());
            for example in examples {
                hasher.update(serde_json::json!(example.row.fields()).to_string().as_bytes());
            }
        }
        hasher.update(&self.config.settings.method.mask.iter().flat_map(std::fs::read).flatten().collect::<Vec<_>>());
        hasher.finalize().to_hex()[..16].to_owned()
    }
}
