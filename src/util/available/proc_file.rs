//! Parsing the `label value` lines of the files under Linux's `/proc` and `/sys`.

/// Returns the number that follows `label` on the first line that begins with it.
pub fn number_after(text: &str, label: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix([' ', '\t']))?;
    rest.split_whitespace().next()?.parse().ok()
}
