//! What a reply is worth.

mod code;
mod expression;
pub mod letter;
mod math;
mod number;
pub mod overlap;
mod program;
mod real;
pub mod thinking;
mod words;

use std::sync::Arc;

use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{Example, layout};
use crate::config::reward::{Attempt, Reward};
use crate::config::{Config, Metric, TaskKind, TaskSettings};
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::to_nfc;
use thinking::Answer;
use words::caseless;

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
pub struct Grade {
    /// What was read from the reply.
    pub answer: Option<String>,
    /// 1 or 0, or a user's reward. `None` if the grader failed on the reply, which then counts as wrong.
    pub score: Option<f64>,
    /// Why a program or the grader failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
}

impl Grade {
    /// Refuses verdicts of which none has a score. The first is on a reply to `example`.
    pub fn check_any_scored<'a>(example: &Example, mut all: impl Iterator<Item = &'a Self>) -> Result<()> {
        match all.next().filter(|first| first.score.is_none() && all.all(|other| other.score.is_none())) {
            Some(first) => Err(Error::failure(
                &example.row.location,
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
            config.error("task.pattern", problem, "use the syntax of Rust's `regex` crate, in single quotes")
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
        let target = thinking::answer(&example.target).unwrap_or_default().trim();
        let lack = match self.judge {
            Judge::Text { .. } | Judge::Number | Judge::Math if target.is_empty() => {
                let problem = format!("the target {} has no answer after its thinking", excerpt(&example.target));
                return Err(Error::input(
                    &example.row.location,
                    problem,
                    "put `</think>` and then the answer at its end",
                ));
            }
            Judge::Number if number::find(target).is_none() => "number",
            Judge::Math if !math::equal(math_target(target), math_target(target)) => "answer",
            _ => return Ok(()),
        };
        let problem = format!("the target {} holds no {lack}", excerpt(&example.target));
        Err(Error::input(&example.row.location, problem, "correct the row, or set `task.kind` to \"exact\""))
    }

    /// An error means that the grader cannot go on at all.
    pub fn grade(&self, example: &Example, reply: &str, monitor: &dyn Monitor) -> Result<Grade> {
        let Example { input, target, row, .. } = example;
        match &self.judge {
            Judge::Program(program) => return program.grade(example, reply, monitor),
            Judge::Custom(reward) => {
                let reward = reward.reward(&Attempt { input, target, reply, row });
                return Ok(Grade::of_reward(reward.map_err(|cause| cause.to_string())));
            }
            _ => {}
        }
        let Some(answer) = Answer::of(&self.prefill, reply) else {
            return Ok(Grade { answer: None, score: Some(0.0), remark: Some(thinking::UNCLOSED.into()) });
        };
        let target = thinking::answer(target).unwrap_or_default().trim();
        let (reply, prefilled) = match &self.pattern {
            None => (Some(answer.reply()), Some(answer.whole.as_str())),
            Some(pattern) => {
                let matched = first_match(pattern, answer.reply());
                (matched, matched)
            }
        };
        Ok(match &self.judge {
            Judge::Text { ignore_case } => Grade::of_answer(reply.map(|reply| to_nfc(reply.trim())), |answer| {
                answer == target || (*ignore_case && caseless(answer) == caseless(target))
            }),
            Judge::Number => Grade::of_answer(prefilled.and_then(number::find), |answer| {
                number::find(target).is_some_and(|target| number::equal(answer, &target))
            }),
            Judge::Math => {
                Grade::of_answer(prefilled.and_then(math::find), |answer| math::equal(answer, math_target(target)))
            }
            Judge::Letter => {
                let options = Vec::from_iter(layout::options(row)?.into_iter().map(|option| option.text));
                let pick = [prefilled, reply].into_iter().flatten().find_map(|text| letter::find(text, &options));
                Grade::of_answer(pick, |answer| answer == target)
            }
            Judge::Overlap => Grade::of_reward(Ok(overlap::token_f1(answer.reply(), &example.target))),
            Judge::Code(tester) => tester.grade(example, answer.reply(), monitor)?,
            Judge::Program(_) | Judge::Custom(_) => unreachable!("a user's own grader has had the whole reply"),
        })
    }
}

/// The first match, or that match's first group.
fn first_match<'a>(pattern: &Regex, text: &'a str) -> Option<&'a str> {
    let groups = pattern.captures(text)?;
    let first_group = groups.iter().skip(1).flatten().next();
    first_group.or(groups.get(0)).map(|found| found.as_str())
}

/// The target is a worked solution with a box, or else the answer itself.
fn math_target(target: &str) -> &str {
    math::boxed(target).unwrap_or(target)
}
