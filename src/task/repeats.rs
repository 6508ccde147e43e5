//! When two rows are the same question: if they differ only in letter case, spacing and closing punctuation.

use std::collections::HashSet;

use rayon::prelude::*;

use super::Example;
use crate::util::text::fold_name;

/// Marks that end a sentence or a clause in some script. Their full-width forms are folded to these.
const CLOSING_PUNCTUATION: &[char] =
    &['.', '!', '?', ',', ';', ':', '。', '、', '؟', '،', '؛', '۔', '।', '॥', '።', '։', '။'];

/// A hash of normalised text. It is stored in run folders, so the way to compute it is part of their format.
pub type RowKey = u64;

fn normalised(text: &str) -> String {
    let folded = fold_name(text);
    let open = folded.trim_end_matches(|c: char| c.is_whitespace() || CLOSING_PUNCTUATION.contains(&c));
    let mut joined = String::with_capacity(open.len());
    for word in if open.is_empty() { &folded } else { open }.split_whitespace() {
        // "1 23" and "12 3" are different numbers.
        if joined.ends_with(char::is_numeric) && word.starts_with(char::is_numeric) {
            joined.push(' ');
        }
        joined.push_str(word);
    }
    joined
}

/// The key of some turns, which grows by one turn at a time.
#[derive(Default)]
struct TurnHasher(blake3::Hasher);

impl TurnHasher {
    fn push(&mut self, text: &str) {
        self.0.update(normalised(text).as_bytes()).update(&[0]);
    }

    fn key(&self) -> RowKey {
        let digest = self.0.finalize();
        RowKey::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
    }
}

pub fn text_key(text: &str) -> RowKey {
    let mut hasher = TurnHasher::default();
    hasher.push(text);
    hasher.key()
}

struct Keys {
    /// Of all that the model is given before its last reply.
    prompt: RowKey,
    /// For each trained reply in order, of the conversation up to and with that reply.
    replies: Vec<RowKey>,
}

impl Example {
    fn keys(&self) -> Keys {
        let Some(talk) = &self.conversation else { return Keys { prompt: text_key(&self.input), replies: Vec::new() } };
        let last_reply = talk.last_trained_reply();
        let (mut hasher, mut prompt, mut replies) = (TurnHasher::default(), None, Vec::new());
        for (index, turn) in talk.messages.iter().enumerate() {
            // Only a row's own system turn belongs to it. The task's may change from one run to the next.
            if turn.is_default_system {
                continue;
            }
            if Some(index) == last_reply {
                prompt = Some(hasher.key());
            }
            hasher.push(&turn.content_with_tool_calls(""));
            if turn.is_trained_reply() {
                replies.push(hasher.key());
            }
        }
        Keys { prompt: prompt.unwrap_or_else(|| hasher.key()), replies }
    }

    /// Rows that share it are one cluster in an interval. A rated text without a prompt is its own input.
    pub fn input_key(&self) -> RowKey {
        if self.rating.is_some() && self.input.is_empty() { self.question_key() } else { self.keys().prompt }
    }

    /// Rows that share it repeat each other. Logs have many replies to one prompt, so there the reply counts too.
    pub fn question_key(&self) -> RowKey {
        let Keys { prompt, replies } = self.keys();
        replies.last().copied().filter(|_| self.rating.is_some()).unwrap_or(prompt)
    }

    /// What a model that is trained on this row has seen: its question, and each of its replies in context.
    pub fn taught_keys(&self) -> Vec<RowKey> {
        let Keys { prompt, mut replies } = self.keys();
        if self.rating.is_none() {
            replies.push(prompt);
        }
        replies
    }

    /// Masks each reply before the last that a model was `taught` in the same context, so that no loss counts it.
    pub fn mask_taught_replies(&mut self, taught: &HashSet<RowKey>) {
        let mut keys = self.keys().replies;
        keys.pop();
        let turns = self.conversation.iter_mut().flat_map(|talk| &mut talk.messages);
        for (reply, key) in turns.filter(|turn| turn.is_trained_reply()).zip(keys) {
            reply.is_masked = taught.contains(&key);
        }
    }

    /// A model that has seen one of these cannot be judged on this row: its question, or its last reply in context.
    pub fn judged_keys(&self) -> Vec<RowKey> {
        let Keys { prompt, replies } = self.keys();
        let question = Some(prompt).filter(|_| self.rating.is_none());
        question.into_iter().chain(replies.last().copied()).collect()
    }
}

/// The keys of all `examples`.
pub fn key_set(examples: &[Example], keys: fn(&Example) -> Vec<RowKey>) -> HashSet<RowKey> {
    examples.par_iter().flat_map_iter(keys).collect()
}

/// For each example, whether one of its `keys` is in `set`.
pub fn find_repeats(examples: &[Example], keys: fn(&Example) -> Vec<RowKey>, set: &HashSet<RowKey>) -> Vec<bool> {
    let is_repeat = |example| !set.is_empty() && keys(example).iter().any(|key| set.contains(key));
    examples.par_iter().map(is_repeat).collect()
}

#[cfg(test)]
mod tests {
    use super::text_key;

    #[test]
    fn case_spacing_and_closing_punctuation_make_no_new_question() {
        for [a, b] in [
            ["where is my parcel", "  Where  is my\tparcel ?! "],
            ["yes, please", "Yes , please."],
            ["包裹在哪里", "包裹 在哪里？"],
            ["cafe\u{301}", "CAFÉ…"],
        ] {
            assert_eq!(text_key(a), text_key(b), "{a}");
        }
        for [a, b] in [["1 23", "12 3"], ["1.5", "15"], ["f(x", "f(x)"], ["?", "!"], ["row 1", "row 10"]] {
            assert_ne!(text_key(a), text_key(b), "{a}");
        }
    }
}
