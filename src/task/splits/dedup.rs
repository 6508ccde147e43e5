//! The hashes by which duplicate rows are found.
//!
//! Two texts are duplicates if they differ only in letter case, spacing and closing punctuation.

use std::collections::HashSet;

use rayon::prelude::*;

use crate::task::example::Example;
use crate::util::text::fold_name;

/// The marks that end a sentence or a clause in some script. Their full-width forms are folded to these.
const CLOSING_PUNCTUATION: &[char] =
    &['.', '!', '?', ',', ';', ':', '。', '、', '؟', '،', '؛', '۔', '।', '॥', '።', '։', '။'];

/// A hash of normalised text. It is stored in run folders, so the way to compute it is part of their format.
pub type RowKey = u64;

/// A function that gives an example's keys: [`Example::training_keys`] or [`Example::evaluation_keys`].
pub type KeysFn = fn(&Example) -> Vec<RowKey>;

/// Folds letter case, and removes spaces and closing punctuation.
fn normalize(text: &str) -> String {
    let folded = fold_name(text);
    let trimmed = folded.trim_end_matches(|c: char| c.is_whitespace() || CLOSING_PUNCTUATION.contains(&c));
    // A text that is nothing but punctuation keeps it.
    let content = if trimmed.is_empty() { &folded } else { trimmed };
    let mut normalized = String::with_capacity(content.len());
    for word in content.split_whitespace() {
        // "1 23" and "12 3" are different numbers, so that space is kept.
        if normalized.ends_with(char::is_numeric) && word.starts_with(char::is_numeric) {
            normalized.push(' ');
        }
        normalized.push_str(word);
    }
    normalized
}

/// Hashes a conversation one turn at a time, so that the key of each of its prefixes can be read.
#[derive(Default)]
struct TurnHasher(blake3::Hasher);

impl TurnHasher {
    fn push(&mut self, text: &str) {
        self.0.update(normalize(text).as_bytes()).update(&[0]);
    }

    fn key(&self) -> RowKey {
        let digest = self.0.finalize();
        RowKey::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
    }
}

/// Returns the key of a single text.
pub fn text_key(text: &str) -> RowKey {
    let mut hasher = TurnHasher::default();
    hasher.push(text);
    hasher.key()
}

struct ExampleKeys {
    /// The key of all that the model is given before its last reply.
    prompt: RowKey,
    /// For each trained reply in order, the key of the conversation up to and including that reply.
    replies: Vec<RowKey>,
}

impl Example {
    fn keys(&self) -> ExampleKeys {
        let Some(conversation) = self.conversation() else {
            return ExampleKeys { prompt: text_key(&self.input), replies: Vec::new() };
        };
        let last_reply = conversation.last_trained_reply();
        let mut hasher = TurnHasher::default();
        let mut prompt = None;
        let mut replies = Vec::new();
        for (index, message) in conversation.messages.iter().enumerate() {
            // Only a row's own system turn belongs to it. The task's may change from one run to the next.
            if message.is_default_system {
                continue;
            }
            if Some(index) == last_reply {
                prompt = Some(hasher.key());
            }
            hasher.push(&message.content_with_tool_calls());
            if message.is_trained_reply() {
                replies.push(hasher.key());
            }
        }
        ExampleKeys { prompt: prompt.unwrap_or_else(|| hasher.key()), replies }
    }

    /// Returns the key of the example's input. Rows that share it are one cluster in a confidence interval.
    ///
    /// A rated text without a prompt is its own input.
    pub fn input_key(&self) -> RowKey {
        if self.rating.is_some() && self.input.is_empty() { self.question_key() } else { self.keys().prompt }
    }

    /// Returns the key that duplicates of this example share.
    ///
    /// Logs have many replies to one prompt, so the key of a rated example includes its reply.
    pub fn question_key(&self) -> RowKey {
        let ExampleKeys { prompt, replies } = self.keys();
        match replies.last() {
            Some(&with_reply) if self.rating.is_some() => with_reply,
            _ => prompt,
        }
    }

    /// Returns the keys of what a model sees when it is trained on this example: each reply in its context, and the
    /// question.
    pub fn training_keys(&self) -> Vec<RowKey> {
        let ExampleKeys { prompt, replies: mut keys } = self.keys();
        if self.rating.is_none() {
            keys.push(prompt);
        }
        keys
    }

    /// Returns the keys that a model must not have been trained on if this example is to evaluate it: the question,
    /// and the last reply in its context.
    pub fn evaluation_keys(&self) -> Vec<RowKey> {
        let ExampleKeys { prompt, replies } = self.keys();
        let mut keys = Vec::new();
        if self.rating.is_none() {
            keys.push(prompt);
        }
        if let Some(&last_reply) = replies.last() {
            keys.push(last_reply);
        }
        keys
    }

    /// Returns whether this example cannot evaluate a model that was trained on the `trained` keys.
    pub fn is_contaminated_by(&self, trained: &HashSet<RowKey>) -> bool {
        has_key_in(self, Self::evaluation_keys, trained)
    }

    /// Masks each reply before the last one that a model was trained on in the same context, so that no loss counts it.
    pub fn mask_trained_replies(&mut self, trained: &HashSet<RowKey>) {
        let mut earlier_reply_keys = self.keys().replies;
        earlier_reply_keys.pop();
        let Some(mut conversation) = self.stored_conversation().cloned() else { return };
        let replies = conversation.messages.iter_mut().filter(|message| message.is_trained_reply());
        for (reply, key) in replies.zip(earlier_reply_keys) {
            reply.is_masked = trained.contains(&key);
        }
        self.set_conversation(conversation);
    }
}

/// Returns the keys of all `examples`.
pub fn key_set(examples: &[Example], keys: KeysFn) -> HashSet<RowKey> {
    examples.par_iter().flat_map_iter(keys).collect()
}

/// Returns, for each example, whether one of its `keys` is in `set`.
pub fn find_duplicates(examples: &[Example], keys: KeysFn, set: &HashSet<RowKey>) -> Vec<bool> {
    examples.par_iter().map(|example| has_key_in(example, keys, set)).collect()
}

fn has_key_in(example: &Example, keys: KeysFn, set: &HashSet<RowKey>) -> bool {
    // An empty set is common, and saves the hashing.
    !set.is_empty() && keys(example).iter().any(|key| set.contains(key))
}

#[cfg(test)]
mod tests {
    use super::text_key;

    #[test]
    fn case_spacing_and_closing_punctuation_do_not_change_the_key() {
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
