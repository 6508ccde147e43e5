//! What a reply is worth.

mod code;
mod expression;
pub mod letter;
mod math;
mod number;
pub mod overlap;
mod program;

use std::sync::Arc;

use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{Example, layout};
use crate::config::{Config, Metric, TaskKind, TaskSettings};
use crate::error::{Error, Result, excerpt};
use crate::monitor::Monitor;
use crate::reward::{Attempt, Reward};
use crate::text::composed;

pub struct Grader {
    /// Narrows a reply to its first match, or to that match's first group.
    pattern: Option<Regex>,
    /// It may hold the marker that an answer follows.
    prefill: String,
    judge: Judge,
}

enum Judge {
    Text { ignore_case: bool },
    Number,
    Math,
    Letter,
    Overlap,
    Code(code::Tester),
    Program(program::Program),
    Custom(Arc<dyn Reward>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Verdict {
    /// What was read from the reply.
    pub answer: Option<String>,
    /// 1 or 0, or a user's reward. `None` if the grader failed, which says nothing about the reply.
    pub score: Option<f64>,
    /// Why a program or the grader failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
}

impl Verdict {
    /// Refuses verdicts of which none has a score. The first is on a reply to `example`.
    pub fn check_some<'a>(example: &Example, mut all: impl Iterator<Item = &'a Self>) -> Result<()> {
        match all.next().filter(|first| first.score.is_none() && all.all(|other| other.score.is_none())) {
            Some(first) => Err(Error::failure(
                &example.row.place,
                format!(
                    "the grader failed on this reply and on all the others: {:?}",
                    first.remark.as_deref().unwrap_or_default()
                ),
                "mend the grader; a run then goes on with --resume",
            )),
            None => Ok(()),
        }
    }

    fn of_answer(answer: Option<String>, is_right: impl FnOnce(&str) -> bool) -> Self {
        Self { score: Some(answer.as_deref().is_some_and(is_right).into()), answer, remark: None }
    }

    fn of_reward(reward: std::result::Result<f64, String>) -> Self {
        let usable = |reward: f64| {
            if (reward as f32).is_finite() { Ok(reward) } else { Err(format!("the reward is {reward:e}")) }
        };
        let reward = reward.and_then(usable);
        Self { answer: None, score: reward.as_ref().ok().copied(), remark: reward.err() }
    }
}

impl Grader {
    /// Fills in its own settings. A pattern that ignores letter case asks for a comparison that does.
    pub fn new(config: &Config, settings: &mut TaskSettings) -> Result<Self> {
        let pattern = settings.pattern.clone();
        let flags = pattern
            .as_deref()
            .and_then(|pattern| pattern.strip_prefix("(?")?.split([')', ':', '-']).next())
            .unwrap_or_default();
        let caseless_pattern = flags.contains('i') && flags.chars().all(|flag| flag.is_ascii_alphabetic());
        let judge = match (&config.reward, settings.kind) {
            (Some(reward), _) => Judge::Custom(Arc::clone(reward)),
            (_, TaskKind::Choice) => Judge::Text { ignore_case: true },
            (_, TaskKind::Exact) => Judge::Text { ignore_case: *settings.ignore_case.get_or_insert(caseless_pattern) },
            (_, TaskKind::Number) => Judge::Number,
            (_, TaskKind::Math) => Judge::Math,
            (_, TaskKind::MultipleChoice) => Judge::Letter,
            (_, TaskKind::Chat | TaskKind::Text) if settings.command.is_none() => Judge::Overlap,
            (_, TaskKind::Code) => Judge::Code(code::Tester::new(config, settings)),
            (_, TaskKind::Command | TaskKind::Chat | TaskKind::Text) => {
                Judge::Program(program::Program::new(config, settings)?)
            }
        };
        let pattern = pattern
            .map(|pattern| RegexBuilder::new(&pattern).case_insensitive(settings.ignore_case == Some(true)).build());
        let pattern = pattern.transpose().map_err(|cause| {
            let cause = cause.to_string();
            let problem =
                format!("it is not a regular expression: {}", cause.rsplit("error: ").next().unwrap_or_default());
            config.fault("task.pattern", problem, "use the syntax of Rust's `regex` crate, in single quotes")
        })?;
        Ok(Self { pattern, prefill: settings.prefill.clone().unwrap_or_default(), judge })
    }

    /// What the mean of its scores is.
    pub fn metric(&self) -> Metric {
        match self.judge {
            Judge::Program(_) | Judge::Custom(_) => Metric::Reward,
            Judge::Overlap => Metric::TokenF1,
            _ => Metric::Accuracy,
        }
    }

    /// Whether replies must be graded one after another.
    pub fn is_serial(&self) -> bool {
        matches!(self.judge, Judge::Program(_))
    }

    /// Starts whatever other program it needs, so that a lack of one shows before any work is done.
    pub fn ready(&self) -> Result<()> {
        match &self.judge {
            Judge::Code(tester) => tester.ready().map(drop),
            Judge::Program(program) => program.ready(),
            _ => Ok(()),
        }
    }

    pub fn check_target(&self, example: &Example) -> Result<()> {
        let lack = match self.judge {
            Judge::Number if number::find(&example.target).is_none() => "number",
            Judge::Math if !math::equal(math_target(example), math_target(example)) => "answer",
            _ => return Ok(()),
        };
        let problem = format!("the target {} holds no {lack}", excerpt(&example.target));
        Err(Error::input(&example.row.place, problem, "correct the row, or set `task.kind` to \"exact\""))
    }

    /// An error means that the grader cannot go on at all.
    pub fn grade(&self, example: &Example, reply: &str, monitor: &dyn Monitor) -> Result<Verdict> {
        let Example { input, target, row, .. } = example;
        let part = match &self.pattern {
            None => Some(reply),
            Some(pattern) => pattern
                .captures(reply)
                .and_then(|groups| Some(groups.iter().skip(1).flatten().next().or(groups.get(0))?.as_str())),
        };
        let whole =
            part.map(|part| if self.pattern.is_some() { part.to_owned() } else { format!("{}{part}", self.prefill) });
        let whole = whole.as_deref();
        Ok(match &self.judge {
            Judge::Text { ignore_case } => Verdict::of_answer(part.map(|part| composed(part.trim())), |answer| {
                answer == target || (*ignore_case && answer.to_lowercase() == target.to_lowercase())
            }),
            Judge::Number => {
                let answer = whole.and_then(number::find);
                Verdict::of_answer(answer.map(|answer| answer.to_string()), |_| answer == number::find(target))
            }
            Judge::Math => {
                Verdict::of_answer(whole.and_then(math::find), |answer| math::equal(answer, math_target(example)))
            }
            Judge::Letter => {
                let options: Vec<String> = layout::options(row)?.into_iter().map(|(_, text)| text).collect();
                let pick = [whole, part].into_iter().flatten().find_map(|text| letter::find(text, &options));
                Verdict::of_answer(pick, |answer| answer == target)
            }
            Judge::Overlap => Verdict::of_reward(Ok(overlap::token_f1(reply, target))),
            Judge::Code(tester) => tester.grade(example, reply)?,
            Judge::Program(program) => program.grade(example, reply, monitor)?,
            Judge::Custom(reward) => Verdict::of_reward(
                reward.reward(&Attempt { input, target, reply, row }).map_err(|cause| cause.to_string()),
            ),
        })
    }
}

/// The target is a worked solution with a box, or else the answer itself.
fn math_target(example: &Example) -> &str {
    math::boxed(&example.target).unwrap_or(&example.target)
}
