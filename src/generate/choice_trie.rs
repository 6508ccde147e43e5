//! The constraint that a reply is one of a few labels, as a trie of their tokens.
//!
//! Where the trie branches, the model chooses among the branches alone. Elsewhere the next token is forced, costs no
//! decoding step and has no gradient.

use std::collections::{BTreeMap, BTreeSet};

use super::assistant_format::AssistantFormat;
use super::constraint::{AllowedTokens, Constraint, LogitColumns};
use crate::backend::{SampleRequest, SamplingParams};
use crate::data::Tokenizer;
use crate::util::error::{Error, Result, excerpt};
use crate::util::random::SeededRng;

const ROOT: usize = 0;

/// The labels of a classification task, and the replies that say them.
pub struct ChoiceTrie {
    labels: Vec<String>,
    /// The tokens of each label and then the end token, so that no reply is a prefix of another.
    replies: Vec<Vec<u32>>,
    nodes: Vec<Node>,
    /// Every token that is ever a branch, in ascending order. Logits are needed for these alone.
    tokens: Vec<u32>,
}

#[derive(Default)]
struct Node {
    /// The index of the node after each token. They are sorted by token, so that the order in which the labels were
    /// listed does not decide which one a random draw picks.
    children: BTreeMap<u32, usize>,
    /// The index of the first label whose reply passes through this node.
    label: usize,
}

impl Node {
    /// Returns the tokens among which the model chooses here: none if the next token is forced or the reply is
    /// complete.
    fn branches(&self) -> Vec<u32> {
        if self.children.len() > 1 { self.children.keys().copied().collect() } else { Vec::new() }
    }
}

impl ChoiceTrie {
    /// Builds the trie for replies that follow `prefill`, or a raw prompt if that is `None`. `location` says where the
    /// labels come from, for error messages.
    pub fn new(
        labels: &[String],
        prefill: Option<&str>,
        tokenizer: &Tokenizer,
        eos_token_ids: &[u32],
        location: &str,
    ) -> Result<Self> {
        let format = AssistantFormat::new(prefill, tokenizer, eos_token_ids, location)?;
        let replies = labels.iter().map(|label| format.encode_reply(label, &location)).collect::<Result<_>>()?;
        Self::from_replies(labels.to_vec(), replies, location)
    }

    fn from_replies(labels: Vec<String>, replies: Vec<Vec<u32>>, location: &str) -> Result<Self> {
        if labels.len() < 2 {
            return Err(Error::input(location, "a choice needs at least two labels", "add another"));
        }
        let mut nodes = vec![Node::default()];
        for (label, reply) in replies.iter().enumerate() {
            let mut node = ROOT;
            for &token in reply {
                let new_node = nodes.len();
                node = *nodes[node].children.entry(token).or_insert(new_node);
                if node == new_node {
                    nodes.push(Node { children: BTreeMap::new(), label });
                }
            }
            let first_label = nodes[node].label;
            if first_label != label {
                let first = excerpt(&labels[first_label]);
                let second = excerpt(&labels[label]);
                let problem = format!("the labels {first} and {second} have the same tokens");
                return Err(Error::input(location, problem, "rename one"));
            }
        }
        let tokens: BTreeSet<u32> = nodes.iter().flat_map(Node::branches).collect();
        Ok(Self { labels, replies, nodes, tokens: tokens.into_iter().collect() })
    }

    /// Returns the tokens whose logits matter. A *column* is an index into them.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Returns the column of one of [`Self::tokens`].
    pub fn column(&self, token: u32) -> u32 {
        self.tokens.partition_point(|&other| other < token) as u32
    }

    /// Returns the number of tokens of the longest reply.
    pub fn max_reply_len(&self) -> usize {
        self.replies.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Returns the whole reply of every label, sorted by their tokens, so that the order of the labels decides nothing.
    pub fn replies(&self) -> Vec<&[u32]> {
        let mut replies: Vec<&[u32]> = self.replies.iter().map(Vec::as_slice).collect();
        replies.sort_unstable();
        replies
    }

    /// Returns the whole reply of every label, in the order in which the labels were listed.
    pub(super) fn replies_by_label(&self) -> &[Vec<u32>] {
        &self.replies
    }

    /// Returns the whole reply that says `label`, or `None` if that is not one of the labels.
    pub fn reply(&self, label: &str) -> Option<&[u32]> {
        let index = self.labels.iter().position(|known| known == label)?;
        Some(&self.replies[index])
    }

    /// Returns the label that a whole reply says.
    pub fn label(&self, reply: &[u32]) -> &str {
        &self.labels[self.node(reply).label]
    }

    /// Returns the columns among which the model chooses after `reply`. There are none if the next token is forced or
    /// the reply is complete.
    pub fn allowed_columns(&self, reply: &[u32]) -> Vec<u32> {
        self.node(reply).branches().into_iter().map(|token| self.column(token)).collect()
    }

    /// Returns the tokens that must follow `reply`, up to the next branching or the end.
    pub fn forced_tokens(&self, reply: &[u32]) -> Vec<u32> {
        let mut tokens = Vec::new();
        let mut node = self.node(reply);
        while node.children.len() == 1
            && let Some((&token, &child)) = node.children.first_key_value()
        {
            tokens.push(token);
            node = &self.nodes[child];
        }
        tokens
    }

    /// Returns whether `reply` says a whole label.
    pub(super) fn is_complete(&self, reply: &[u32]) -> bool {
        self.node(reply).children.is_empty()
    }

    /// Returns whether a single token tells all labels apart.
    pub fn branches_once(&self) -> bool {
        self.nodes.iter().filter(|node| node.children.len() > 1).count() == 1
    }

    /// Samples a branch after `reply`, from the `logits` of [`Self::tokens`]. Returns its token and those that it
    /// forces, or `None` if the logits are not finite.
    pub fn sample(
        &self,
        reply: &[u32],
        logits: &[f32],
        sampling: SamplingParams,
        rng: &mut SeededRng,
    ) -> Option<Vec<u32>> {
        let columns = LogitColumns::Tokens(&self.tokens);
        let allowed = columns.of(&AllowedTokens::Only(self.node(reply).branches()));
        let request =
            SampleRequest { row: 0, params: sampling, allowed, uniform: sampling.draw(rng), with_log_prob: false };
        let mut tokens = vec![columns.token(request.sample(logits)?.column)];
        tokens.extend(self.forced_tokens(&[reply, &tokens].concat()));
        Some(tokens)
    }

    /// Returns the node that `reply` leads to. It must be the start of some label's reply.
    fn node(&self, reply: &[u32]) -> &Node {
        let mut node = &self.nodes[ROOT];
        for token in reply {
            node = &self.nodes[*node.children.get(token).expect("replies keep to the trie")];
        }
        node
    }
}

/// Only a token that leads on to a label may come next.
impl Constraint for ChoiceTrie {
    fn restrict(&self, _prompt: &[u32], reply: &[u32], allowed: &mut AllowedTokens) {
        allowed.keep_only(self.node(reply).children.keys().copied().collect());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EOS: u32 = 0;

    fn trie(replies: &[&[u32]]) -> Result<ChoiceTrie> {
        let labels = (0..replies.len()).map(|index| format!("label {index}")).collect();
        ChoiceTrie::from_replies(labels, replies.iter().map(|tokens| tokens.to_vec()).collect(), "test")
    }

    #[test]
    fn labels_may_share_tokens_and_be_prefixes_of_each_other() {
        let trie = trie(&[&[9, 5, 6, EOS], &[9, 5, 6, 7, 8, EOS], &[9, 3, 4, EOS]]).unwrap();
        assert_eq!(trie.tokens(), [EOS, 3, 5, 7]);
        assert_eq!(trie.forced_tokens(&[]), [9]);
        assert_eq!(trie.allowed_columns(&[9]), [1, 2]);
        assert_eq!(trie.forced_tokens(&[9, 3]), [4, EOS]);
        assert!(trie.allowed_columns(&[9, 5]).is_empty());
        assert_eq!(trie.allowed_columns(&[9, 5, 6]), [0, 3]);
        assert_eq!(trie.label(&[9, 5, 6, EOS]), "label 0");
        assert_eq!(trie.label(&[9, 5, 6, 7, 8, EOS]), "label 1");
    }

    #[test]
    fn labels_that_cannot_be_told_apart_are_refused() {
        let message = trie(&[&[1, EOS], &[2, EOS], &[1, EOS]]).err().unwrap().to_string();
        assert!(message.contains("\"label 0\" and \"label 2\""), "{message}");
    }
}
