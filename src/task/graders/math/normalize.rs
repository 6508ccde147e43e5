//! Rewrites a LaTeX answer to a canonical spelling, without spaces, units or markup.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::task::graders::patterns::{Rewrite, apply_rewrites, regex};

/// A pattern of the words after a number that change its meaning, and so must not be dropped as a unit is.
pub const MEANINGFUL_SUFFIXES: &str = r"pi|hundred|thousand|million|billion|[ap]\.?m\.?";

/// The first pass, which drops what does not change an answer.
static MARKUP_REWRITES: LazyLock<Vec<Rewrite>> = LazyLock::new(|| {
    vec![
        // A meaningful suffix is unwrapped first, so that it is not taken for a unit below.
        Rewrite::new(&format!(r"\\(?:text|mbox|mathrm)\s*\{{\s*({MEANINGFUL_SUFFIXES})\s*\}}"), "$1"),
        // Markdown's bold.
        Rewrite::new(r"\*\*", ""),
        // The end of a matrix row.
        Rewrite::new(r"\\\\", ";"),
        // LaTeX's thousands separators.
        Rewrite::new(r"([0-9])(?:,\\!\s*|\{,\})", "$1"),
        // Sizing and spacing commands, math delimiters, and the signs for dollars, per cent and degrees.
        Rewrite::new(r"\\(?:left|right|displaystyle|q?quad)\b|\\[!,;: ()\[\]]|\\?[$%]|[~°]|\^\s*\{?\\circ\}?", " "),
        Rewrite::new(r"\\[dt]frac", r"\frac"),
        // "and" and "or" separate solutions, as a comma does.
        Rewrite::new(r"\\text\s*\{\s*(?:and|or)\s*\}|\s(?:and|or)\s", ","),
        // A unit at the end.
        Rewrite::new(r"([^\s(=,])\s*\\(?:text|mbox|mathrm)\s*\{\s*[A-Za-z][A-Za-z ./]*\}(?:\^\{?[23]\}?)?\s*$", "$1"),
        // Font commands.
        Rewrite::new(r"\\(?:text|textbf|mbox|mathrm|mathbf)\s*\{([^{}]*)\}", "$1"),
        // A mixed number such as "2 1/4", which needs its space.
        Rewrite::new(r"([0-9]) +([0-9]+)/([0-9]+)", r"$1\frac{$2}{$3}"),
    ]
});

/// Matches a whole answer that is one number with thousands separators, and so is not a list.
static NUMBER_WITH_SEPARATORS: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^\s*-?[0-9]{1,3}(?:,[0-9]{3})+(?:\.[0-9]+)?\s*$"));

/// The last pass, which gives each symbol one spelling and removes all whitespace.
static SYMBOL_REWRITES: LazyLock<Vec<Rewrite>> = LazyLock::new(|| {
    vec![
        Rewrite::new(r"_\{([0-9]+)\}", "_$1"),
        Rewrite::new(r"\\(?:begin|end)\{[pb]matrix\}", "|"),
        Rewrite::new("−", "-"),
        Rewrite::new("π", r"\pi"),
        Rewrite::new(r"√([0-9]+)", r"\sqrt{$1}"),
        Rewrite::new("√", r"\sqrt"),
        Rewrite::new(r"\s|\.\s*$", ""),
        Rewrite::new(r"\+\\infty", r"\infty"),
    ]
});

/// Returns the canonical spelling of `answer`. A matrix becomes `|a&b;c&d|`.
pub fn normalize(answer: &str) -> String {
    let answer = apply_rewrites(answer, &MARKUP_REWRITES);
    let answer =
        NUMBER_WITH_SEPARATORS.replace(&answer, |number: &Captures| number.get_match().as_str().replace(',', ""));
    apply_rewrites(&answer, &SYMBOL_REWRITES)
}
