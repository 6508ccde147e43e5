//! Picks a task's grader from its settings, and passes each reply to it.

use std::sync::Arc;

use regex::{Regex, RegexBuilder};
use serde_json::Value;

use super::code::CodeGrader;
use super::command::CommandGrader;
use super::grade::Grade;
use super::math::{self, number};
use super::words::case_fold;
use super::{items, multiple_choice, text_overlap};
use crate::config::{Attempt, Reward, RewardDetails};
use crate::config::{Config, Metric, TaskKind, TaskSettings};
use crate::data::thinking::{FinalAnswer, UNCLOSED_REMARK, strip_thinking};
use crate::generate::JsonSchema;
use crate::task::example::Example;
use crate::task::formats::multiple_choice::read_options;
use crate::util::error::{Error, Result, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::to_nfc;

/// Grades the replies to a task's examples.
pub struct Grader {
    kind: GraderKind,
    /// `task.pattern`, which narrows a reply to its first match, or to the first group of that match.
    pattern: Option<Regex>,
    /// The text that every reply continues. It may hold the marker that an answer follows.
    prefill: String,
}

enum GraderKind {
    /// A built-in grader, which reads only what follows a reply's thinking block.
    BuiltIn(BuiltInGrader),
    /// The user's program from `task.command`, which gets the whole reply.
    Command(CommandGrader),
    /// The user's Rust code from `Config::with_reward`, which gets the whole reply.
    Custom(Arc<dyn Reward>),
}

enum BuiltInGrader {
    ExactMatch {
        ignore_case: bool,
    },
    Number,
    Math,
    MultipleChoice,
    TokenF1,
    MultiLabel,
    /// The schema is known once the rows have been read.
    Json(Option<Box<JsonSchema>>),
    Code(CodeGrader),
}

impl Grader {
    /// Builds the grader that `settings` ask for, and writes the defaults of its own settings into them.
    pub fn new(config: &Config, settings: &mut TaskSettings) -> Result<Self> {
        let kind = GraderKind::new(config, settings)?;
        let pattern = compile_pattern(config, settings)?;
        Ok(Self { kind, pattern, prefill: settings.prefill.clone().unwrap_or_default() })
    }

    /// Has the grader of a `json` task check that replies are valid under `schema`.
    pub fn set_schema(&mut self, schema: Option<&Value>, config: &Config) -> Result<()> {
        if let (GraderKind::BuiltIn(BuiltInGrader::Json(compiled)), Some(schema)) = (&mut self.kind, schema) {
            *compiled = Some(Box::new(JsonSchema::new(schema.clone(), &config.location("task.schema"))?));
        }
        Ok(())
    }

    /// Returns the metric that the mean of this grader's scores is.
    pub fn metric(&self) -> Metric {
        match self.kind {
            GraderKind::Command(_) | GraderKind::Custom(_) => Metric::Reward,
            GraderKind::BuiltIn(BuiltInGrader::TokenF1) => Metric::TokenF1,
            GraderKind::BuiltIn(BuiltInGrader::MultiLabel) => Metric::MicroF1,
            GraderKind::BuiltIn(BuiltInGrader::Json(_)) => Metric::FieldF1,
            GraderKind::BuiltIn(_) => Metric::Accuracy,
        }
    }

    /// Returns whether replies must be graded one after another.
    pub fn is_serial(&self) -> bool {
        matches!(self.kind, GraderKind::Command(_))
    }

    /// Starts any external program that grading needs, so that a missing one is reported before any work is done.
    pub fn start(&self) -> Result<()> {
        match &self.kind {
            GraderKind::BuiltIn(BuiltInGrader::Code(grader)) => grader.start(),
            GraderKind::Command(grader) => grader.start(),
            _ => Ok(()),
        }
    }

    /// Returns an error if the example's target holds no answer that this grader could compare a reply with.
    pub fn check_target(&self, example: &Example) -> Result<()> {
        let GraderKind::BuiltIn(grader) = &self.kind else { return Ok(()) };
        let target = without_thinking(&example.target);
        let missing = match grader {
            BuiltInGrader::ExactMatch { .. } | BuiltInGrader::Number | BuiltInGrader::Math if target.is_empty() => {
                let problem = format!("the target {} has no answer after its thinking", excerpt(&example.target));
                let help = "put `</think>` and then the answer at its end";
                return Err(Error::input(&example.row.location, problem, help));
            }
            BuiltInGrader::Number if number::extract_answer(target).is_none() => "number",
            BuiltInGrader::Math if !math::is_equivalent(math_target(target), math_target(target)) => "answer",
            _ => return Ok(()),
        };
        let problem = format!("the target {} holds no {missing}", excerpt(&example.target));
        Err(Error::input(&example.row.location, problem, "correct the row, or set `task.kind` to \"exact\""))
    }

    /// Grades one reply.
    ///
    /// An error means that the grader cannot go on at all. A failure on this reply alone is a grade without a score.
    pub fn grade(&self, example: &Example, reply: &str, monitor: &dyn Monitor) -> Result<Grade> {
        match &self.kind {
            GraderKind::BuiltIn(grader) => self.grade_built_in(grader, example, reply, monitor),
            GraderKind::Command(grader) => grader.grade(example, reply, monitor),
            GraderKind::Custom(reward) => {
                let row = example.row.unpack();
                let attempt = Attempt { input: &example.input, target: &example.target, reply, row: &row };
                let mut details = RewardDetails::default();
                let grade = match reward.reward_with_details(&attempt, &mut details) {
                    Ok(reward) => Grade::from_reward(reward),
                    Err(error) => Grade::grader_failure(error.to_string()),
                };
                Ok(Grade { details: details.fields, ..grade })
            }
        }
    }

    fn grade_built_in(
        &self,
        grader: &BuiltInGrader,
        example: &Example,
        reply: &str,
        monitor: &dyn Monitor,
    ) -> Result<Grade> {
        let Some(answer) = FinalAnswer::new(&self.prefill, reply) else {
            return Ok(Grade::new(None, Some(0.0), Some(UNCLOSED_REMARK.into())));
        };
        let is_any_target = |is_equal: &dyn Fn(&str) -> bool| example.targets().map(without_thinking).any(is_equal);
        // With `task.pattern`, both texts are its match in the reply, and are `None` if there is no match.
        let reply_text = match &self.pattern {
            Some(pattern) => first_match(pattern, answer.reply()),
            None => Some(answer.reply()),
        };
        let text_with_prefill = if self.pattern.is_some() { reply_text } else { Some(answer.with_prefill()) };

        Ok(match grader {
            BuiltInGrader::ExactMatch { ignore_case } => {
                let extracted = reply_text.map(|text| to_nfc(text.trim()));
                Grade::from_answer(extracted, |answer| {
                    is_any_target(&|target| {
                        answer == target || (*ignore_case && case_fold(answer) == case_fold(target))
                    })
                })
            }
            BuiltInGrader::Number => {
                let extracted = text_with_prefill.and_then(number::extract_answer);
                Grade::from_answer(extracted, |answer| {
                    is_any_target(&|target| {
                        number::extract_answer(target).is_some_and(|target| number::is_equal(answer, &target))
                    })
                })
            }
            BuiltInGrader::Math => {
                let extracted = text_with_prefill.and_then(math::extract_answer);
                Grade::from_answer(extracted, |answer| {
                    is_any_target(&|target| math::is_equivalent(answer, math_target(target)))
                })
            }
            BuiltInGrader::MultipleChoice => {
                let options: Vec<String> =
                    read_options(&example.row.unpack())?.into_iter().map(|option| option.text).collect();
                let extract = |text: Option<&str>| multiple_choice::extract_answer(text?, &options);
                let extracted = extract(text_with_prefill).or_else(|| extract(reply_text));
                Grade::from_answer(extracted, |letter| letter == example.target)
            }
            BuiltInGrader::TokenF1 => Grade::from_reward(text_overlap::token_f1(answer.reply(), &example.target)),
            BuiltInGrader::MultiLabel => items::grade(answer.reply(), &example.target, TaskKind::MultiLabel, None),
            BuiltInGrader::Json(schema) => {
                items::grade(answer.reply(), &example.target, TaskKind::Json, schema.as_deref())
            }
            BuiltInGrader::Code(grader) => grader.grade(example, answer.reply(), monitor)?,
        })
    }
}

impl GraderKind {
    fn new(config: &Config, settings: &mut TaskSettings) -> Result<Self> {
        if let Some(reward) = &config.reward {
            return Ok(Self::Custom(Arc::clone(reward)));
        }
        let built_in = match settings.kind {
            TaskKind::Choice => BuiltInGrader::ExactMatch { ignore_case: true },
            TaskKind::Exact => {
                // A pattern that ignores letter case asks for a comparison that does too.
                let default = settings.pattern.as_deref().is_some_and(has_ignore_case_flag);
                BuiltInGrader::ExactMatch { ignore_case: *settings.ignore_case.get_or_insert(default) }
            }
            TaskKind::MultiLabel => BuiltInGrader::MultiLabel,
            TaskKind::Json => BuiltInGrader::Json(None),
            TaskKind::Number => BuiltInGrader::Number,
            TaskKind::Math => BuiltInGrader::Math,
            TaskKind::MultipleChoice => BuiltInGrader::MultipleChoice,
            TaskKind::Code => BuiltInGrader::Code(CodeGrader::new(config, settings)),
            TaskKind::Preference => BuiltInGrader::TokenF1,
            TaskKind::Chat | TaskKind::Text if settings.command.is_none() => BuiltInGrader::TokenF1,
            TaskKind::Command | TaskKind::Chat | TaskKind::Text => {
                return Ok(Self::Command(CommandGrader::new(config, settings)?));
            }
        };
        Ok(Self::BuiltIn(built_in))
    }
}

/// Returns whether a regular expression starts with flags that include `i`, such as `(?i)` or `(?si:`.
fn has_ignore_case_flag(pattern: &str) -> bool {
    let Some(rest) = pattern.strip_prefix("(?") else { return false };
    let flags = rest.split([')', ':', '-']).next().unwrap_or_default();
    flags.contains('i') && flags.chars().all(|flag| flag.is_ascii_alphabetic())
}

/// Compiles `task.pattern`, if it is set.
fn compile_pattern(config: &Config, settings: &TaskSettings) -> Result<Option<Regex>> {
    let Some(pattern) = &settings.pattern else { return Ok(None) };
    match RegexBuilder::new(pattern).case_insensitive(settings.ignore_case == Some(true)).build() {
        Ok(pattern) => Ok(Some(pattern)),
        Err(error) => {
            let message = error.to_string();
            let reason = message.rsplit("error: ").next().unwrap_or_default();
            Err(config.error(
                "task.pattern",
                format!("it is not a regular expression: {reason}"),
                "use the syntax of Rust's `regex` crate, in single quotes",
            ))
        }
    }
}

/// Returns the first group that takes part in the first match of `pattern`, or the whole match if none does.
fn first_match<'a>(pattern: &Regex, text: &'a str) -> Option<&'a str> {
    let captures = pattern.captures(text)?;
    let first_group = captures.iter().skip(1).flatten().next();
    first_group.or(captures.get(0)).map(|found| found.as_str())
}

/// Returns a target without its thinking block. It is empty if that block never closes.
fn without_thinking(target: &str) -> &str {
    strip_thinking(target).unwrap_or_default().trim()
}

/// Returns the answer in a `math` target, which is either a worked solution with a `\boxed` or the answer itself.
fn math_target(target: &str) -> &str {
    math::last_boxed(target).unwrap_or(target)
}
