//! Extracts the option that a reply to a multiple-choice question picks.
//!
//! A reply that does not clearly pick one option picks none. Nothing is guessed.

use std::sync::LazyLock;

use regex::Regex;

use super::patterns::regex;
use super::words::case_fold;
use crate::task::formats::multiple_choice::option_letter;

/// Matches words that announce an answer, such as "the answer is", "Option:" or `\boxed`.
static ANSWER_MARKER: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i)(?-u:\b)(?:answer|option|choice)\**(?:\s+is(?-u:\b)|\s*:)|\\boxed(?-u:\b)"));

/// Matches a lone letter at the start of a text, with the brackets, quotes and markup before it.
///
/// No answer marker fits within such a match, so a reply is scanned only once however many markers it has.
static LEADING_LETTER: LazyLock<Regex> = LazyLock::new(|| {
    let markup = r#"(?:[\s:*(\[{$"'（]|\\text(?:bf)?\b)*"#;
    regex(&format!(r"^{markup}(?:(?i:option|choice)\s{markup})?[A-Za-z]\b"))
});

/// Matches what sets a letter off from any text after it: punctuation, or the end of the line.
static LETTER_TERMINATOR: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"^(?:[)\]}:*$",）。，、：]|\.(?:\s|$)|\s*$|\s*\n| +[-–(])"#));

/// Matches the start of an explanation after a letter, which shows that "A" or "I" is not meant as a word.
static EXPLANATION: LazyLock<Regex> = LazyLock::new(|| regex(r"^ (?:because|since|as|is|which|[A-Z0-9]\w*)\b"));

/// Matches a second letter that is offered beside the first, as in "B or C".
static SECOND_LETTER: LazyLock<Regex> = LazyLock::new(|| regex(r"^\)? ?(?:or|and|/) ?\(?[A-Z]\b"));

/// Where in a reply an answer is looked for.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    AfterMarker,
    StartOfReply,
}

/// Returns the letter of the option that `reply` picks, by its letter or by its text.
///
/// The answer must stand after a marker such as "the answer is", or else at the very start of the reply.
pub fn extract_answer(reply: &str, options: &[String]) -> Option<String> {
    let options: Vec<String> = options.iter().map(|option| case_fold(option.trim_matches(is_padding))).collect();
    let end = reply.trim_end_matches(is_padding).len();
    let option_at = |start: usize, position: Position| {
        let unpadded = reply.get(start..end).unwrap_or_default();
        match_letter(&reply[start..], position, &options).or_else(|| match_text(unpadded, &options))
    };
    let marked = ANSWER_MARKER.find_iter(reply).find_map(|marker| option_at(marker.end(), Position::AfterMarker));
    marked.or_else(|| option_at(0, Position::StartOfReply)).map(option_letter)
}

/// Returns whether `c` may surround an option's text without being a part of it.
fn is_padding(c: char) -> bool {
    c.is_whitespace() || ":.*(\"。।".contains(c)
}

/// Returns enough of the start of `text` to compare it with `option`, which is case-folded.
fn comparable_prefix<'a>(text: &'a str, option: &str) -> &'a str {
    // Normalisation and case folding never shrink a text to less than a quarter of its bytes.
    &text[..text.ceil_char_boundary(4 * option.len())]
}

/// Returns the index of the option that is the whole of `text`. The options are case-folded.
fn match_text(text: &str, options: &[String]) -> Option<usize> {
    let text = text.trim_start_matches(is_padding);
    options.iter().position(|option| comparable_prefix(text, option).len() == text.len() && case_fold(text) == *option)
}

/// Returns the index of the option whose letter `text` clearly starts with. The options are case-folded.
fn match_letter(text: &str, position: Position, options: &[String]) -> Option<usize> {
    let (up_to_letter, after) = text.split_at(LEADING_LETTER.find(text)?.end());
    let letter = &up_to_letter[up_to_letter.len() - 1..];
    let index = (0..options.len()).find(|&index| option_letter(index).eq_ignore_ascii_case(letter))?;
    if SECOND_LETTER.is_match(after) {
        return None;
    }
    if LETTER_TERMINATOR.is_match(after) {
        return Some(index);
    }
    // A letter that runs on into a sentence counts only if it is a capital, and is announced or quotes its option.
    let is_capital = letter == option_letter(index);
    let may_be_word = "AI".contains(letter) && !EXPLANATION.is_match(after);
    let is_announced = position == Position::AfterMarker && !may_be_word;
    let option = &options[index];
    let quotes_option = after.starts_with(' ')
        && case_fold(comparable_prefix(after.trim_start_matches(is_padding), option)).starts_with(option);
    (is_capital && (is_announced || quotes_option)).then_some(index)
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
            assert_eq!(super::extract_answer(reply, &options).as_deref(), letter, "{reply}");
        }
    }

    #[test]
    fn options_are_recognised_in_any_script() {
        let options = ["Straße", "café", "水"].map(str::to_owned);
        for (reply, letter) in [("STRASSE", "A"), ("Cafe\u{301}.", "B"), ("水。", "C"), ("（B）", "B"), ("C。", "C")]
        {
            assert_eq!(super::extract_answer(reply, &options).as_deref(), Some(letter), "{reply}");
        }
    }
}
