//! A reward written in Rust.

use crate::data::Row;

/// Grades replies in place of a task's own grader. [`Config::with_reward`](crate::Config::with_reward) attaches it.
///
/// ```no_run
/// use temper::{Attempt, Config, Reward, RewardError, Start};
///
/// struct Brevity;
///
/// impl Reward for Brevity {
///     fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError> {
///         Ok(-(attempt.reply.len() as f64) / 100.0)
///     }
/// }
///
/// let config = Config::load("brief.toml", &[])?.with_reward(Brevity);
/// temper::train(&config, "runs/brief", Start::New, &())?;
/// # Ok::<(), temper::Error>(())
/// ```
pub trait Reward: Send + Sync {
    /// Higher is better. An error leaves the reply ungraded: it counts neither for nor against the model.
    /// Replies are graded on several threads, in no fixed order.
    fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError>;
}

/// Why a reply could not be graded.
pub type RewardError = Box<dyn std::error::Error + Send + Sync>;

/// A reply, and what it replies to.
#[derive(Debug)]
pub struct Attempt<'a> {
    /// The row's input.
    pub input: &'a str,
    /// The row's target, or nothing if it has none.
    pub target: &'a str,
    /// What the model wrote.
    pub reply: &'a str,
    pub(crate) row: &'a Row,
}

impl Attempt<'_> {
    /// Any column of the row as text. A list or an object is given as JSON.
    pub fn column(&self, name: &str) -> Option<String> {
        let value = self.row.get(name).filter(|value| !value.is_null())?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }
}
