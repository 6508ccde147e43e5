//! Hints for a line that does not parse because it was pasted from elsewhere.

/// Describes what a line has picked up from a web page, a chat or a word processor, if it has picked up anything.
pub fn diagnose_paste_artifact(line: &str) -> Option<&'static str> {
    if line.trim_start().starts_with("```") {
        return Some("the line is a Markdown code fence");
    }
    if line.trim_start().starts_with("//") {
        return Some("the line is a comment with `//`");
    }
    // Within a quoted string, any character is allowed.
    let outside_quotes: String = line.split('"').step_by(2).collect();
    if outside_quotes.contains('\u{a0}') {
        return Some("the line has a no-break space");
    }
    if outside_quotes.contains(['“', '”', '‘', '’']) {
        return Some("the line has curly quotes");
    }
    None
}
