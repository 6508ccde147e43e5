//! Whether a reply is right.

use regex::{Regex, RegexBuilder};

use super::{Example, number};
use crate::config::{Config, TaskKind, TaskSettings};
use crate::error::{Error, Result, excerpt};

pub struct Grader {
    /// Narrows a reply to its first match, or to that match's first group.
    pattern: Option<Regex>,
    comparison: Comparison,
}

enum Comparison {
    Text { ignore_case: bool },
    Number,
}

impl Grader {
    /// Fills in `ignore_case`: a pattern that ignores letter case asks for a comparison that does.
    pub fn new(config: &Config, settings: &mut TaskSettings) -> Result<Self> {
        let pattern = settings.pattern.as_deref();
        let flags =
            pattern.and_then(|pattern| pattern.strip_prefix("(?")?.split([')', ':', '-']).next()).unwrap_or_default();
        let caseless_pattern = flags.contains('i') && flags.chars().all(|flag| flag.is_ascii_alphabetic());
        let comparison = match settings.kind {
            TaskKind::Choice => Comparison::Text { ignore_case: true },
            TaskKind::Exact => Comparison::Text { ignore_case: *settings.ignore_case.get_or_insert(caseless_pattern) },
            TaskKind::Number => Comparison::Number,
        };
        let pattern = pattern
            .map(|pattern| RegexBuilder::new(pattern).case_insensitive(settings.ignore_case == Some(true)).build());
        let pattern = pattern.transpose().map_err(|cause| {
            let cause = cause.to_string();
            let problem =
                format!("it is not a regular expression: {}", cause.rsplit("error: ").next().unwrap_or_default());
            config.fault("task.pattern", problem, "use the syntax of Rust's `regex` crate, in single quotes")
        })?;
        Ok(Self { pattern, comparison })
    }

    pub fn check_target(&self, example: &Example) -> Result<()> {
        if matches!(self.comparison, Comparison::Number) && number::find(&example.target).is_none() {
            let problem = format!("the target {} holds no number", excerpt(&example.target));
            return Err(Error::input(&example.place, problem, "correct the row, or set `task.kind` to \"exact\""));
        }
        Ok(())
    }

    /// The answer that was read from `reply`, if any, and whether it is the target.
    pub fn grade(&self, reply: &str, target: &str) -> (Option<String>, bool) {
        let part = match &self.pattern {
            None => Some(reply),
            Some(pattern) => pattern
                .captures(reply)
                .and_then(|groups| Some(groups.iter().skip(1).flatten().next().or(groups.get(0))?.as_str())),
        };
        let Some(part) = part.map(str::trim) else { return (None, false) };
        match self.comparison {
            Comparison::Text { ignore_case } => {
                (Some(part.to_owned()), part == target || (ignore_case && part.to_lowercase() == target.to_lowercase()))
            }
            Comparison::Number => {
                let answer = number::find(part);
                (answer.map(|answer| answer.to_string()), answer.is_some() && answer == number::find(target))
            }
        }
    }
}
