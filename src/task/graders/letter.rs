//! The option that a reply picks. A reply that does not clearly pick one picks none; nothing is guessed.

use std::sync::LazyLock;

use regex::Regex;

use super::number::regex;

/// A letter after a marker, or else one that opens the reply. The second group is what follows it.
static PICKS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        r"(?i:answer\**(?:\s+is|\s*:)[\s:*]*(?:option\s+)?|\\boxed\{(?:\\text\{)?)[(\[*]*([A-Z]|[a-z]\))((?:\W.?)?)",
        r"^[\s(\[*]*([A-Z])([).:\]*]|\s*$|\s*\n)",
    ]
    .map(regex)
});

pub fn at(index: usize) -> String {
    char::from(b'A' + index as u8).into()
}

pub fn find(reply: &str, options: &[String]) -> Option<String> {
    let mut picks = PICKS.iter().flat_map(|pattern| pattern.captures_iter(reply));
    let lettered = picks.find_map(|groups| {
        let (letter, after) = (groups[1][..1].to_uppercase(), &groups[2]);
        let starts_a_word = reply[groups.get(1)?.end()..].starts_with(char::is_alphanumeric);
        // "A" and "I" are words too.
        let is_prose = "AI".contains(&groups[1])
            && after.strip_prefix([' ', '\'']).is_some_and(|next| next.starts_with(char::is_lowercase));
        (!starts_a_word && !is_prose && letter < at(options.len())).then_some(letter)
    });
    let plain = |text: &str| text.trim().trim_end_matches('.').to_lowercase();
    lettered.or_else(|| options.iter().position(|option| plain(option) == plain(reply)).map(at))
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
