//! The option that a reply picks. A reply that does not clearly pick one picks none; nothing is guessed.

use std::sync::LazyLock;

use regex::Regex;

use super::number::regex;

static MARKER: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i)\b(?:answer|option|choice)\**(?:\s+is\b|\s*:)|\\boxed\b"));
/// A letter with whatever dresses it, and all that follows.
static LETTER: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"(?s)^(?:[\s:*(\[{$"']|\\text(?:bf)?\b|(?i:option|choice)\s)*([A-Za-z])\b(.*)"#));
static SET_OFF: LazyLock<Regex> = LazyLock::new(|| regex(r#"^(?:[)\]}:*$",]|\.(?:\s|$)|\s*$|\s*\n| +[-–(])"#));
static REASON: LazyLock<Regex> = LazyLock::new(|| regex(r"^ (?:because|since|as|is|which|[A-Z0-9]\w*)\b"));
static HEDGE: LazyLock<Regex> = LazyLock::new(|| regex(r"^\)? ?(?:or|and|/) ?\(?[A-Z]\b"));

pub fn at(index: usize) -> String {
    char::from(b'A' + index as u8).into()
}

/// What stands after a marker, or else at the very start: a letter, or an option's text.
pub fn find(reply: &str, options: &[String]) -> Option<String> {
    let plain = |text: &str| text.trim_matches(|c: char| c.is_whitespace() || ":.*(\"".contains(c)).to_lowercase();
    let by_letter = |text: &str, is_marked: bool| {
        let (_, [letter, after]) = LETTER.captures(text)?.extract();
        let index = (0..options.len()).find(|&index| at(index).eq_ignore_ascii_case(letter))?;
        let is_capital = letter == at(index);
        let is_quoted = after.starts_with(' ') && plain(after).starts_with(&plain(&options[index]));
        // "A" and "I" are words too.
        let is_clear = is_marked && is_capital && (!"AI".contains(letter) || REASON.is_match(after));
        (!HEDGE.is_match(after) && (SET_OFF.is_match(after) || is_clear || (is_capital && is_quoted))).then_some(index)
    };
    let by_text = |text: &str| options.iter().position(|option| plain(option) == plain(text));
    let mut starts = MARKER.find_iter(reply).map(|marker| (&reply[marker.end()..], true)).chain([(reply, false)]);
    starts.find_map(|(text, is_marked)| by_letter(text, is_marked).or_else(|| by_text(text))).map(at)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_clear_pick_counts() {
        let options = ["A cat.", "ice", "steam", "rain"].map(str::to_owned);
        for (reply, letter) in [
            ("B", Some("B")),
            (" (C) steam", Some("C")),
            ("D) because A is wrong", Some("D")),
            ("A. A cat", Some("A")),
            ("A is tempting, but the answer is (B).", Some("B")),
            ("**Answer:** C", Some("C")),
            ("The answer is B because it melts", Some("B")),
            ("the answer is (d)", Some("D")),
            (r"\boxed{\text{A}}", Some("A")),
            ("Steam.", Some("C")),
            ("The correct answer is A because it purrs", Some("A")),
            ("The correct option is \"B\".", Some("B")),
            ("Option B", Some("B")),
            ("B - ice", Some("B")),
            ("C steam", Some("C")),
            ("The answer is b.", Some("B")),
            (r"The answer is $\boxed{\textbf{B}}$", Some("B")),
            ("The answer is ice.", Some("B")),
            ("The answer is B or C", None),
            ("The answer is a kind of fish", None),
            ("A dog would know.", None),
            ("I think that it melts.", None),
            ("The answer is A kind of fish", None),
            ("The answer is Because", None),
            ("The answer is (E)", None),
            ("", None),
        ] {
            assert_eq!(super::find(reply, &options).as_deref(), letter, "{reply}");
        }
    }
}
