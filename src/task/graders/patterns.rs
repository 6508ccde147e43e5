//! Helpers for the regular expressions with which the graders read replies.

use regex::Regex;

/// Compiles a pattern that is written in the source code, and so is known to be valid.
pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

/// A substitution of every match of a pattern.
pub struct Rewrite {
    pattern: Regex,
    /// The text that replaces a match, in which `$1` stands for the first group.
    replacement: &'static str,
}

impl Rewrite {
    pub fn new(pattern: &str, replacement: &'static str) -> Self {
        Self { pattern: regex(pattern), replacement }
    }
}

/// Applies `rewrites` to `text` in order, each to the result of the one before.
pub fn apply_rewrites(text: &str, rewrites: &[Rewrite]) -> String {
    let mut text = text.to_owned();
    for rewrite in rewrites {
        text = rewrite.pattern.replace_all(&text, rewrite.replacement).into_owned();
    }
    text
}
