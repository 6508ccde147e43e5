//! Unicode normalisation, so that texts which look alike compare equal.

use unicode_normalization::UnicodeNormalization;

/// Returns the text in Unicode's NFC, where each accent is part of its letter, whichever way it was typed.
pub fn to_nfc(text: &str) -> String {
    if text.is_ascii() { text.to_owned() } else { text.nfc().collect() }
}

/// Returns a key by which to compare names. It ignores letter case, surrounding whitespace and the width of letters
/// (NFKC).
pub fn fold_name(name: &str) -> String {
    if name.is_ascii() {
        return name.trim().to_ascii_lowercase();
    }
    name.nfkc().collect::<String>().trim().to_lowercase()
}

/// Returns whether two names have the same [`fold_name`].
pub fn is_same_name(a: &str, b: &str) -> bool {
    if a.is_ascii() && b.is_ascii() {
        a.trim_ascii().eq_ignore_ascii_case(b.trim_ascii())
    } else {
        fold_name(a) == fold_name(b)
    }
}
