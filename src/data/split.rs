//! The names of the three splits.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One of the parts into which a task's data is split.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Split {
    /// The rows that the model is trained on.
    Train,
    /// The rows that pick the best step.
    Validation,
    /// The rows that are evaluated only once the best step is picked.
    Test,
}

impl Split {
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];

    /// Returns the words by which files, folders and sheets are named for this split, the most usual first.
    pub(crate) fn words(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train", "training"],
            Self::Validation => &["validation", "valid", "val", "dev"],
            Self::Test => &["test", "testing"],
        }
    }

    /// Returns the split that a word in a name such as `chat_train.jsonl` tells. Of several words, the last counts.
    pub(crate) fn named_in(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let mut words = name.rsplit(|character: char| !character.is_alphabetic());
        words.find_map(|word| Self::ALL.into_iter().find(|split| split.words().contains(&word)))
    }

    /// Returns the index of the name that is a word for this split, or else of the only name that has such a word.
    pub(crate) fn position_in(self, names: &[String]) -> Option<usize> {
        let exact = names.iter().position(|name| self.words().contains(&name.trim().to_lowercase().as_str()));
        let with_word: Vec<usize> =
            (0..names.len()).filter(|&index| Self::named_in(&names[index]) == Some(self)).collect();
        exact.or(if with_word.len() == 1 { Some(with_word[0]) } else { None })
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        })
    }
}
