//! Detecting and decoding a file's encoding: UTF-8, UTF-16 or Windows-1252.

use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::util::error::{Error, Result};

const BYTE_ORDER_MARK: char = '\u{feff}';
const SAVE_AS_UTF8: &str = "save the file as UTF-8";

/// The content of a file as text.
#[derive(Debug, PartialEq)]
pub struct DecodedText {
    pub text: String,
    /// A warning for the user, if the encoding was a guess.
    pub warning: Option<String>,
}

/// Decodes the content of the file at `path`.
///
/// A byte order mark is removed, and lines that end in CR alone get LF in its place.
pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<DecodedText> {
    if let Some(encoding) = detect_utf16(&bytes) {
        return Ok(DecodedText { text: tidy(decode_utf16(path, &bytes, encoding)?), warning: None });
    }
    let not_utf8 = match String::from_utf8(bytes) {
        Ok(text) => return Ok(DecodedText { text: tidy(text), warning: None }),
        Err(error) => error,
    };

    let bytes = not_utf8.as_bytes();
    let valid_prefix = &bytes[..not_utf8.utf8_error().valid_up_to()];
    let line_number = 1 + valid_prefix.iter().filter(|&&byte| byte == b'\n').count();
    let location = format!("{}, line {line_number}", path.display());
    if let Some(problem) = reason_against_windows_1252(bytes) {
        return Err(Error::input(location, problem, SAVE_AS_UTF8));
    }
    let (text, _) = WINDOWS_1252.decode_without_bom_handling(bytes);
    let warning =
        format!("{location}: the text is not UTF-8, and is read as Windows-1252; if that is wrong, {SAVE_AS_UTF8}");
    Ok(DecodedText { text: tidy(text.into_owned()), warning: Some(warning) })
}

/// Removes a byte order mark, and replaces CR by LF if the lines end in CR alone.
fn tidy(mut text: String) -> String {
    if text.starts_with(BYTE_ORDER_MARK) {
        text.remove(0);
    }
    // A spreadsheet that ends its rows with CR alone may still have LF within a cell.
    let lines_end_in_cr =
        text.contains('\r') && !text.contains("\r\n") && text.matches('\r').count() >= text.matches('\n').count();
    if lines_end_in_cr { text.replace('\r', "\n") } else { text }
}

/// Recognises UTF-16 by its byte order mark, or by the zero byte beside each of its first two letters.
fn detect_utf16(bytes: &[u8]) -> Option<&'static Encoding> {
    match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    }
}

fn decode_utf16(path: &Path, bytes: &[u8], encoding: &'static Encoding) -> Result<String> {
    // The byte order mark of little-endian UTF-32 reads as that of UTF-16, followed by a NUL.
    const UTF_32_START: &str = "\u{feff}\0";
    match encoding.decode_without_bom_handling_and_without_replacement(bytes) {
        Some(text) if !text.starts_with(UTF_32_START) => Ok(text.into_owned()),
        _ => {
            let problem = "it begins like UTF-16, but is cut off or is something else";
            Err(Error::input(path.display(), problem, SAVE_AS_UTF8))
        }
    }
}

/// Returns why bytes that are not UTF-8 should not be read as Windows-1252 either, if there is a reason.
///
/// Any bytes are valid Windows-1252. So it is believed only if they look like a Western language: an accented letter
/// here and there, and hardly any that is encoded as UTF-8.
fn reason_against_windows_1252(bytes: &[u8]) -> Option<&'static str> {
    // Western words seldom have more accented letters in a row than this. Other scripts have whole words of them.
    const MAX_WESTERN_RUN: usize = 3;
    // Chance makes a valid UTF-8 character of Windows-1252 bytes less often than once in this many invalid bytes.
    const INVALID_BYTES_PER_ACCIDENT: usize = 20;

    let mut multibyte_utf8_chars = 0;
    let mut invalid_utf8_bytes = 0;
    for chunk in bytes.utf8_chunks() {
        multibyte_utf8_chars += chunk.valid().chars().filter(|character| !character.is_ascii()).count();
        invalid_utf8_bytes += chunk.invalid().len();
    }
    let mut non_ascii_bytes = 0;
    let mut bytes_in_long_runs = 0;
    for run in bytes.split(u8::is_ascii) {
        non_ascii_bytes += run.len();
        if run.len() > MAX_WESTERN_RUN {
            bytes_in_long_runs += run.len();
        }
    }

    let is_other_script = 2 * bytes_in_long_runs > non_ascii_bytes;
    if is_other_script && multibyte_utf8_chars < invalid_utf8_bytes {
        Some("the text is neither UTF-8, UTF-16 nor Windows-1252")
    } else if INVALID_BYTES_PER_ACCIDENT * multibyte_utf8_chars > invalid_utf8_bytes {
        Some("the text is not UTF-8 here, though it is elsewhere")
    } else if bytes.contains(&0) {
        Some("this is not a text file")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: &[u8]) -> Result<DecodedText> {
        decode(Path::new("file"), bytes.to_vec())
    }

    fn error_message(bytes: &[u8]) -> String {
        decoded(bytes).unwrap_err().to_string()
    }

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        const TEXT: &str = "text\n“Größe” – café €5\n";
        for byte_order_mark in ["", "\u{feff}"] {
            let text = format!("{byte_order_mark}{TEXT}");
            let utf8_with_cr = text.replace('\n', "\r").into_bytes();
            let utf16_le = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let utf16_be = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [utf8_with_cr, utf16_le, utf16_be] {
                assert_eq!(decoded(&bytes).unwrap(), DecodedText { text: TEXT.to_owned(), warning: None });
            }
        }
        let (windows_1252, ..) = WINDOWS_1252.encode(TEXT);
        let DecodedText { text, warning } = decoded(&windows_1252).unwrap();
        assert_eq!(text, TEXT);
        assert!(warning.unwrap().starts_with("file, line 2"));
    }

    #[test]
    fn other_legacy_encodings_are_not_taken_for_windows_1252() {
        for (encoding, text) in [(encoding_rs::WINDOWS_1251, "text\nпривет мир"), (encoding_rs::GBK, "text\n你好世界")]
        {
            let (bytes, ..) = encoding.encode(text);
            assert!(error_message(&bytes).contains("line 2: the text is neither"));
        }
    }

    #[test]
    fn a_mix_of_utf8_and_windows_1252_is_refused() {
        let mixed = ["é\né\n".as_bytes(), b"caf\xe9"].concat();
        assert!(error_message(&mixed).contains("line 3: the text is not UTF-8 here"));
    }

    #[test]
    fn truncated_utf16_and_utf32_are_refused() {
        assert!(decoded(b"\xff\xfea\0b").is_err());
        assert!(decoded(b"\xff\xfe\0\0a\0\0\0").is_err());
    }
}
