//! Prepares delimited text for the `csv` crate, which keeps the spaces around fields and passes over broken quotes.

use std::collections::HashSet;

/// A quote that is never closed, or that has text after it.
pub struct QuoteError {
    /// The byte at which the field begins.
    pub offset: usize,
    pub problem: &'static str,
}

/// Returns the text without the spaces around its fields, which would hide an opening quote from the `csv` crate.
pub fn trim_fields(text: &str, delimiter: char) -> Result<String, QuoteError> {
    let mut trimmed = String::with_capacity(text.len());
    let mut rest = text;
    while !rest.is_empty() {
        rest = skip_padding(rest);
        let offset = text.len() - rest.len();
        let Some(quoted_len) = quoted_prefix_len(rest) else {
            return Err(QuoteError { offset, problem: "a quote is opened and never closed" });
        };
        let field_end = match rest[quoted_len..].find([delimiter, '\r', '\n']) {
            Some(distance) => quoted_len + distance,
            None => rest.len(),
        };
        let field = rest[..field_end].trim_end_matches(' ');
        if quoted_len > 0 && field.len() > quoted_len {
            return Err(QuoteError { offset, problem: "text follows the quote that closes a value" });
        }
        let terminator_end = rest.len().min(field_end + 1);
        trimmed.push_str(field);
        trimmed.push_str(&rest[field_end..terminator_end]);
        rest = &rest[terminator_end..];
    }
    Ok(trimmed)
}

/// Skips the spaces before a quoted field, or a single space before any other. More spaces before an unquoted field
/// stay, since they may be the indentation of code.
fn skip_padding(text: &str) -> &str {
    let unpadded = text.trim_start_matches(' ');
    let num_spaces = text.len() - unpadded.len();
    if unpadded.starts_with('"') || num_spaces == 1 { unpadded } else { text }
}

/// Returns the length of the quoted value with which `text` begins, with its quotes, or 0 if it begins with no quote.
/// Returns `None` if the quote is never closed.
fn quoted_prefix_len(text: &str) -> Option<usize> {
    let mut len = 0;
    // An escaped quote, `""`, reads as the end of one quoted part and the start of the next.
    while let Some(after_opening_quote) = text[len..].strip_prefix('"') {
        len += 1 + after_opening_quote.find('"')? + 1;
    }
    Some(len)
}

/// Returns whether every line is a whole row of tab-separated fields, though some line has a broken quote. Quotes are
/// then ordinary text, even if one would happen to be closed on a later line.
pub fn is_tsv_with_stray_quotes(text: &str) -> bool {
    let lines = || text.lines().filter(|line| !line.trim().is_empty());
    let tab_counts: HashSet<usize> = lines().map(|line| line.matches('\t').count()).collect();
    tab_counts.len() == 1 && !tab_counts.contains(&0) && lines().any(|line| trim_fields(line, '\t').is_err())
}
