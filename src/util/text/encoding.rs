//! Decoding a file that a person saved, in whatever encoding.

use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::util::error::{Error, Result};

const SAVE_AS_UTF8: &str = "save the file as UTF-8";

/// The content of a file as text.
#[derive(Debug, PartialEq)]
pub struct DecodedText {
    pub text: String,
    /// A warning for the user, if the encoding was a guess.
    pub warning: Option<String>,
}

/// Decodes the content of the file at `path`. A byte order mark is removed, and lines that end in CR alone get LF.
pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<DecodedText> {
    let valid_utf8 = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let without_mark = match bytes[..] {
        // `chardetng` does not know UTF-16.
        [1..=255, 0, 1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, 0, 1..=255, ..] => UTF_16BE,
        // A file that has been UTF-8 so far is damaged, and any other encoding would garble the rest of it.
        _ if valid_utf8.len() == bytes.len() || !valid_utf8.is_ascii() => UTF_8,
        // `chardetng` can take a few lone symbols for another script, whose words would be longer.
        _ if bytes.split(u8::is_ascii).all(|run| run.len() <= 3) => WINDOWS_1252,
        _ => {
            let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
            detector.feed(&bytes, true);
            // The hint of a Western domain makes Windows-1252 win unless the text is plainly in another script.
            detector.guess(Some(b"uk"), Utf8Detection::Deny)
        }
    };
    let (text, encoding, is_malformed) = without_mark.decode(&bytes);

    let location = || format!("{}, line {}", path.display(), 1 + valid_utf8.matches('\n').count());
    let is_guess = ![UTF_8, UTF_16LE, UTF_16BE].contains(&encoding);
    if is_malformed {
        return Err(Error::input(location(), format!("the text is not valid {}", encoding.name()), SAVE_AS_UTF8));
    }
    if text.starts_with('\0') || (is_guess && text.contains('\0')) {
        return Err(Error::input(path.display(), "this is not a text file", SAVE_AS_UTF8));
    }
    let warning = is_guess.then(|| {
        let name = encoding.name().replace("windows", "Windows");
        format!("{}: the text is not UTF-8, and is read as {name}; if that is wrong, {SAVE_AS_UTF8}", location())
    });
    // A spreadsheet that ends its rows with CR alone may still have LF within a cell.
    let lines_end_in_cr =
        text.contains('\r') && !text.contains("\r\n") && text.matches('\r').count() >= text.matches('\n').count();
    Ok(DecodedText { text: if lines_end_in_cr { text.replace('\r', "\n") } else { text.into_owned() }, warning })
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
    fn a_lone_accent_is_windows_1252_and_other_scripts_are_not() {
        let western =
            ["naïve", "€€a €;", "señor", "£5", "très bien", "½ cup", "smörgåsbord", "São João", "it’s", "5 µm", "Ærø"];
        let others = [
            (encoding_rs::WINDOWS_1251, "привет мир, где моя посылка и когда она придёт"),
            (encoding_rs::GBK, "你好世界，我的包裹在哪里，什么时候可以送到"),
        ];
        for (encoding, text) in western.map(|text| (WINDOWS_1252, text)).into_iter().chain(others) {
            let text = format!("text,label\n{text},a\n");
            assert_eq!(decoded(&encoding.encode(&text).0).unwrap().text, text);
        }
    }

    #[test]
    fn a_mix_of_utf8_and_windows_1252_is_refused() {
        let mixed = ["é\né\n".as_bytes(), b"caf\xe9"].concat();
        assert!(error_message(&mixed).contains("line 3: the text is not valid UTF-8"));
    }

    #[test]
    fn truncated_utf16_and_utf32_are_refused() {
        assert!(decoded(b"\xff\xfea\0b").is_err());
        assert!(decoded(b"\xff\xfe\0\0a\0\0\0").is_err());
    }
}
