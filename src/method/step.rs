//! What an objective can ask for in one step.

use super::Sequence;
use crate::generate::Reply;
use crate::util::error::Result;

/// A reply that the model under training gave to a prompt, with its reward.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Rollout {
    /// The prompt and the reply. The targets are the tokens that were sampled, under the constraint that they had.
    pub sequence: Sequence,
    /// The reply's text and token ids.
    pub reply: Reply,
    /// +1 for a right reply and -1 for a wrong one, or else the score of the task's own reward.
    pub reward: f64,
}

/// A logged reply with its rating, for offline reinforcement learning.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Trajectory {
    /// Each target is an action.
    pub sequence: Sequence,
    /// The rating as a return. The last action is paid all of it, and the state after that is worth nothing.
    pub total_return: f64,
}

impl AsRef<[Sequence]> for Trajectory {
    fn as_ref(&self) -> &[Sequence] {
        self.sequence.as_ref()
    }
}

/// A text for a classification head. Each of its tokens predicts one target, and only their hidden states are used.
pub struct LabelledSequence {
    sequence: Sequence,
    /// The indices of its labels.
    pub labels: Vec<usize>,
}

impl LabelledSequence {
    /// `tokens` are the start token and then at least one token of the text.
    pub fn new(tokens: &[u32], labels: Vec<usize>) -> Self {
        // The start token is repeated at the end, to be what the text's last token predicts.
        let (first_two, rest) = tokens.split_at(2);
        Self { sequence: Sequence::new(first_two, &[rest, &tokens[..1]].concat()), labels }
    }

    /// Returns the tokens of the text alone. Each has one target, which its hidden states predict.
    pub fn text_tokens(&self) -> &[u32] {
        let tokens = self.sequence.tokens();
        &tokens[1..tokens.len() - 1]
    }
}

impl AsRef<[Sequence]> for LabelledSequence {
    fn as_ref(&self) -> &[Sequence] {
        self.sequence.as_ref()
    }
}

/// The trainer's side of a [`StepContext`].
pub trait StepSource {
    fn references(&self) -> Result<Vec<Sequence>>;
    fn trajectories(&self) -> Result<Vec<Trajectory>>;
    fn pairs(&self) -> Result<Vec<[Sequence; 2]>>;
    fn sampled_replies(&self) -> Result<Vec<Sequence>>;
    fn labelled_sequences(&self) -> Vec<LabelledSequence>;
    fn prompts(&self) -> Result<Vec<&[u32]>>;
    fn labels(&self) -> Vec<&[u32]>;
    fn rollouts(&self, extra: &mut [Sequence]) -> Result<Vec<Vec<Rollout>>>;
    fn log(&self, name: &str, value: serde_json::Value);
}

/// The `train.batch_size` training rows of one step, in the form that the config's `method.kind` prepares.
///
/// | `method.kind` | The rows are |
/// |---|---|
/// | `"supervised"` | [`references`](Self::references) |
/// | `"reinforce"` | [`prompts`](Self::prompts), and [`rollouts`](Self::rollouts) of them |
/// | `"ilql"` | [`trajectories`](Self::trajectories) |
/// | `"dpo"` | [`pairs`](Self::pairs) |
/// | `"distill"` | [`prompts`](Self::prompts), and [`sampled_replies`](Self::sampled_replies) to them |
///
/// Asking for another form is an error that names the key to change. Every rank sees the whole step.
pub struct StepContext<'a> {
    step: usize,
    source: &'a dyn StepSource,
}

impl<'a> StepContext<'a> {
    pub(crate) fn new(step: usize, source: &'a dyn StepSource) -> Self {
        Self { step, source }
    }

    /// Returns the number of the step, counted from 1.
    pub fn number(&self) -> usize {
        self.step
    }

    /// Returns the rows with their reference replies as targets. A packed row gives several sequences.
    pub fn references(&self) -> Result<Vec<Sequence>> {
        self.source.references()
    }

    /// Returns the rows with their ratings.
    pub fn trajectories(&self) -> Result<Vec<Trajectory>> {
        self.source.trajectories()
    }

    /// Returns each row's prompt with its chosen reply, and then with its rejected one. The replies are the targets.
    pub fn pairs(&self) -> Result<Vec<[Sequence; 2]>> {
        self.source.pairs()
    }

    /// Samples `method.samples` replies to each prompt from the current model, without grading them, and logs their mean
    /// length. The replies to one prompt follow each other.
    pub fn sampled_replies(&self) -> Result<Vec<Sequence>> {
        self.source.sampled_replies()
    }

    /// Returns the rows of a run with a classification head.
    pub(crate) fn labelled_sequences(&self) -> Vec<LabelledSequence> {
        self.source.labelled_sequences()
    }

    /// Returns the token ids of each row's prompt.
    pub fn prompts(&self) -> Result<Vec<&'a [u32]>> {
        self.source.prompts()
    }

    /// Returns the token ids of each label as a whole reply, if replies are constrained to the labels of a `choice`
    /// task. Otherwise the list is empty.
    pub fn labels(&self) -> Vec<&'a [u32]> {
        self.source.labels()
    }

    /// Samples `method.samples` replies to each prompt from the current model, and grades them. Returns one group for
    /// each prompt, and logs the mean reward and length. With `method.redraws`, a group may be of another prompt.
    ///
    /// Where one token decides between the labels, the replies are sampled from the same forward pass that then trains
    /// them. That happens by itself if the step's items hold only these sequences, one to an item.
    pub fn rollouts(&self) -> Result<Vec<Vec<Rollout>>> {
        self.rollouts_with(&mut [])
    }

    /// Does what [`Self::rollouts`] does, for an objective that also trains on `extra` sequences. They join any forward
    /// pass that the rollouts are sampled from, where they share their prompts.
    pub fn rollouts_with(&self, extra: &mut [Sequence]) -> Result<Vec<Vec<Rollout>>> {
        self.source.rollouts(extra)
    }

    /// Adds a number to this step's line of `metrics.jsonl`.
    pub fn log(&self, name: &str, value: impl Into<serde_json::Value>) {
        self.source.log(name, value.into());
    }
}
