//! The option that a reply picks. A reply that does not clearly pick one picks none; nothing is guessed.

use std::sync::LazyLock;

use regex::Regex;

use super::number::regex;
use super::words::caseless;

static MARKER: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i)(?-u:\b)(?:answer|option|choice)\**(?:\s+is(?-u:\b)|\s*:)|\\boxed(?-u:\b)"));
/// A letter with whatever dresses it. No marker fits within that, so a reply is read once however many it has.
static LETTER: LazyLock<Regex> = LazyLock::new(|| {
    let dress = r#"(?:[\s:*(\[{$"'（]|\\text(?:bf)?\b)*"#;
    regex(&format!(r"^{dress}(?:(?i:option|choice)\s{dress})?[A-Za-z]\b"))
});
static SET_OFF: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"^(?:[)\]}:*$",）。，、：]|\.(?:\s|$)|\s*$|\s*\n| +[-–(])"#));
static REASON: LazyLock<Regex> = LazyLock::new(|| regex(r"^ (?:because|since|as|is|which|[A-Z0-9]\w*)\b"));
static HEDGE: LazyLock<Regex> = LazyLock::new(|| regex(r"^\)? ?(?:or|and|/) ?\(?[A-Z]\b"));

pub fn at(index: usize) -> String {
    char::from(b'A' + index as u8).into()
}

/// What stands after a marker, or else at the very start: a letter, or an option's text.
pub fn find(reply: &str, options: &[String]) -> Option<String> {
    let options = Vec::from_iter(options.iter().map(|option| caseless(option.trim_matches(is_padding))));
    let end = reply.trim_end_matches(is_padding).len();
    let pick = |start: usize, is_marked: bool| {
        let unpadded = reply.get(start..end).unwrap_or_default();
        by_letter(&reply[start..], is_marked, &options).or_else(|| by_text(unpadded, &options))
    };
    let marked = MARKER.find_iter(reply).find_map(|marker| pick(marker.end(), true));
    marked.or_else(|| pick(0, false)).map(at)
}

/// What may surround an option's text.
fn is_padding(c: char) -> bool {
    c.is_whitespace() || ":.*(\"。।".contains(c)
}

/// Enough of the start of `text` to compare it with `option`, which is caseless.
fn opening<'a>(text: &'a str, option: &str) -> &'a str {
    // Composing and folding never shrink a text to less than a quarter.
    &text[..text.ceil_char_boundary(4 * option.len())]
}

fn by_text(text: &str, options: &[String]) -> Option<usize> {
    let text = text.trim_start_matches(is_padding);
    options.iter().position(|option| opening(text, option).len() == text.len() && caseless(text) == *option)
}

fn by_letter(text: &str, is_marked: bool, options: &[String]) -> Option<usize> {
    let (dressed, after) = text.split_at(LETTER.find(text)?.end());
    let letter = &dressed[dressed.len() - 1..];
    let index = (0..options.len()).find(|&index| at(index).eq_ignore_ascii_case(letter))?;
    let option = &options[index];
    let is_capital = letter == at(index);
    let is_quoted =
        after.starts_with(' ') && caseless(opening(after.trim_start_matches(is_padding), option)).starts_with(option);
    // "A" and "I" are words too.
    let is_clear = is_marked && is_capital && (!"AI".contains(letter) || REASON.is_match(after));
    let is_picked = SET_OFF.is_match(after) || is_clear || (is_capital && is_quoted);
    (is_picked && !HEDGE.is_match(after)).then_some(index)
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

    #[test]
    fn options_are_recognised_in_any_script() {
        let options = ["Straße", "café", "水"].map(str::to_owned);
        for (reply, letter) in [("STRASSE", "A"), ("Cafe\u{301}.", "B"), ("水。", "C"), ("（B）", "B"), ("C。", "C")]
        {
            assert_eq!(super::find(reply, &options).as_deref(), Some(letter), "{reply}");
        }
    }
}
