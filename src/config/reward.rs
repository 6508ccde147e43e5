//! The trait for a reward function that is written in Rust.

use serde_json::Value;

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
    /// Returns the reward of one reply. Higher is better.
    ///
    /// An error leaves the reply ungraded: it counts neither for nor against the model. Replies are graded on several
    /// threads, in no fixed order.
    fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError>;
}

/// Why a reply could not be graded.
pub type RewardError = Box<dyn std::error::Error + Send + Sync>;

/// A reply of the model, with the row of data that it replies to.
#[derive(Debug)]
#[doc(alias = "Rollout")]
pub struct Attempt<'a> {
    /// The row's input.
    pub input: &'a str,
    /// The row's target, which is empty if it has none.
    pub target: &'a str,
    /// What the model wrote.
    pub reply: &'a str,
    pub(crate) row: &'a Row,
}

impl Attempt<'_> {
    /// Returns any column of the row as text, or `None` if it is missing or null. A list or an object is given as JSON.
    pub fn column(&self, name: &str) -> Option<String> {
        match self.row.get(name)? {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        }
    }
}
