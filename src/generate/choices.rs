//! The constraint that a reply is one of a few labels: a tree of their tokens.
//!
//! Where the tree branches, the model chooses among the branches alone. Elsewhere the next token is certain, costs
//! no decoding step and has no gradient.

use std::collections::BTreeSet;

use super::{AssistantFormat, SamplingParams, TargetToken};
use crate::data::Tokenizer;
use crate::util::error::{Error, Result, excerpt};
use crate::util::random::SeededRng;

pub struct ChoiceTrie {
    labels: Vec<String>,
    /// Each label's tokens and then the end token, so that none is a prefix of another.
    sequences: Vec<Vec<u32>>,
    /// The root comes first.
    nodes: Vec<Node>,
    /// Every token that is ever a branch, sorted. Logits are computed for these alone.
    tokens: Vec<u32>,
}

#[derive(Default)]
struct Node {
    /// A token, and the node after it.
    edges: Vec<(u32, usize)>,
    /// One of the labels that pass through here.
    label: usize,
}

impl ChoiceTrie {
    pub fn new(
        labels: &[String],
        prefill: Option<&str>,
        tokenizer: &Tokenizer,
        end_tokens: &[u32],
        place: &str,
    ) -> Result<Self> {
        let form = AssistantFormat::new(prefill, tokenizer, end_tokens, place)?;
        let sequences = labels.iter().map(|label| form.encode_reply(label, &place)).collect::<Result<_>>()?;
        Self::from_sequences(labels.to_vec(), sequences, place)
    }

    pub(super) fn from_sequences(labels: Vec<String>, sequences: Vec<Vec<u32>>, place: &str) -> Result<Self> {
        if labels.len() < 2 {
            return Err(Error::input(place, "a choice needs at least two labels", "add another"));
        }
        let mut nodes = vec![Node::default()];
        for (label, tokens) in sequences.iter().enumerate() {
            let mut node = 0;
            for &token in tokens {
                node = nodes[node].after(token).unwrap_or_else(|| {
                    let new = nodes.len();
                    nodes[node].edges.push((token, new));
                    nodes.push(Node { edges: Vec::new(), label });
                    new
                });
            }
            if nodes[node].label != label {
                let (first, second) = (excerpt(&labels[nodes[node].label]), excerpt(&labels[label]));
                return Err(Error::input(
                    place,
                    format!("the labels {first} and {second} have the same tokens"),
                    "rename one",
                ));
            }
        }
        // The order in which labels were listed should not decide which one a random draw picks.
        nodes.iter_mut().for_each(|node| node.edges.sort_unstable());
        let branches = nodes.iter().filter(|node| node.edges.len() > 1).flat_map(|node| &node.edges);
        let tokens = branches.map(|&(token, _)| token).collect::<BTreeSet<_>>().into_iter().collect();
        Ok(Self { labels, sequences, nodes, tokens })
    }

    /// The tokens whose logits matter. A column is an index into these.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that a reply has.
    pub fn max_reply_len(&self) -> usize {
        self.sequences.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Each label's whole reply, in the order of their tokens, so that the order of the labels decides nothing.
    pub fn replies(&self) -> Vec<&[u32]> {
        let mut replies = Vec::from_iter(self.sequences.iter().map(Vec::as_slice));
        replies.sort_unstable();
        replies
    }

    /// The whole reply that says `label`.
    pub fn reply(&self, label: &str) -> Option<&[u32]> {
        self.labels.iter().position(|known| known == label).map(|index| &self.sequences[index][..])
    }

    /// The label that a whole reply says.
    pub fn label(&self, reply: &[u32]) -> &str {
        &self.labels[self.node(reply).label]
    }

    /// The columns among which the model chooses after `reply`: none if the next token is certain or there is none.
    pub fn allowed_columns(&self, reply: &[u32]) -> Vec<u32> {
        let edges = &self.node(reply).edges;
        edges.iter().filter(|_| edges.len() > 1).map(|&(token, _)| self.column(token)).collect()
    }

    /// Each position from `start` on at which a reply chooses.
    pub fn target_tokens<'a>(&'a self, tokens: &'a [u32], start: usize) -> impl Iterator<Item = TargetToken> + 'a {
        let decision = move |at| TargetToken {
            position: at,
            target: self.column(tokens[at]),
            allowed: self.allowed_columns(&tokens[start..at]),
        };
        (start..tokens.len()).map(decision).filter(|decision| !decision.allowed.is_empty())
    }

    /// Whether one decision tells all labels apart.
    pub fn branches_once(&self) -> bool {
        self.nodes.iter().filter(|node| node.edges.len() > 1).count() == 1
    }

    /// A branch after `reply` and the tokens that it makes certain, or `None` if the logits are not numbers.
    pub fn sample(
        &self,
        reply: &[u32],
        logits: &[f32],
        sampling: SamplingParams,
        stream: &mut SeededRng,
    ) -> Option<Vec<u32>> {
        let branches = self.allowed_columns(reply);
        let logits: Vec<f32> = branches.iter().map(|&column| logits[column as usize]).collect();
        let token = self.tokens[branches[sampling.sample(&logits, stream)?] as usize];
        Some([vec![token], self.forced_tokens(&[reply, &[token]].concat())].concat())
    }

    pub fn column(&self, token: u32) -> u32 {
        self.tokens.partition_point(|&other| other < token) as u32
    }

    /// The tokens that must follow `reply`, up to the next branching or the end.
    pub fn forced_tokens(&self, reply: &[u32]) -> Vec<u32> {
        let (mut node, mut tokens) = (self.node(reply), Vec::new());
        while let [(token, next)] = node.edges[..] {
            tokens.push(token);
            node = &self.nodes[next];
        }
        tokens
    }

    fn node(&self, reply: &[u32]) -> &Node {
        reply
            .iter()
            .fold(&self.nodes[0], |node, &token| &self.nodes[node.after(token).expect("replies keep to the tree")])
    }
}

impl Node {
    fn after(&self, token: u32) -> Option<usize> {
        self.edges.iter().find(|edge| edge.0 == token).map(|edge| edge.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const END: u32 = 0;

    fn choices(sequences: &[&[u32]]) -> Result<ChoiceTrie> {
        let labels = (0..sequences.len()).map(|index| format!("label {index}")).collect();
        ChoiceTrie::from_sequences(labels, sequences.iter().map(|tokens| tokens.to_vec()).collect(), "test")
    }

    #[test]
    fn labels_may_share_tokens_and_be_prefixes_of_each_other() {
        let choices = choices(&[&[9, 5, 6, END], &[9, 5, 6, 7, 8, END], &[9, 3, 4, END]]).unwrap();
        assert_eq!(choices.tokens(), [END, 3, 5, 7]);
        assert_eq!(choices.forced_tokens(&[]), [9]);
        assert_eq!(choices.allowed_columns(&[9]), [1, 2]);
        assert_eq!(choices.forced_tokens(&[9, 3]), [4, END]);
        assert!(choices.allowed_columns(&[9, 5]).is_empty());
        assert_eq!(choices.allowed_columns(&[9, 5, 6]), [0, 3]);
        assert_eq!(choices.label(&[9, 5, 6, END]), "label 0");
        assert_eq!(choices.label(&[9, 5, 6, 7, 8, END]), "label 1");
    }

    #[test]
    fn labels_that_cannot_be_told_apart_are_refused() {
        let message = choices(&[&[1, END], &[2, END], &[1, END]]).err().unwrap().to_string();
        assert!(message.contains("\"label 0\" and \"label 2\""), "{message}");
    }
}
