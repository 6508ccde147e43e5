//! The trait through which a user grades replies in Rust.

use serde_json::{Map, Value};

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
    /// Returns the reward of one reply, where higher is better.
    ///
    /// An error, or a reward that is not finite, counts against the model: the reply is worth 0, or the lowest reward
    /// among the replies that it is compared with if that is less. If every reply of a batch fails, the work stops with
    /// an error.
    ///
    /// Replies are graded on several threads, in no fixed order.
    fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError>;

    /// Returns the reward as [`Self::reward`] does, and may note in `details` how it came about. This is the method that
    /// Temper calls, so override it to have the parts of a reward logged.
    fn reward_with_details(&self, attempt: &Attempt, _details: &mut RewardDetails) -> Result<f64, RewardError> {
        self.reward(attempt)
    }
}

/// What a [`Reward`] says of one reply beside its reward. It is saved with the reply.
#[derive(Debug, Default)]
pub struct RewardDetails {
    pub(crate) fields: Map<String, Value>,
}

impl RewardDetails {
    /// Adds a number, a boolean or a text. The mean of a number or a boolean gets a curve in the run's report.
    pub fn add(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.to_owned(), value.into());
    }
}

/// The reason why a [`Reward`] could not grade a reply.
pub type RewardError = Box<dyn std::error::Error + Send + Sync>;

/// A model's reply, with the row of the data that it answers.
#[doc(alias = "Rollout")]
#[derive(Debug)]
pub struct Attempt<'a> {
    /// The row's input.
    pub input: &'a str,
    /// The row's reference answer, which is empty if the row has none.
    pub target: &'a str,
    /// The text that the model generated, including any thinking block.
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
