//! Text as people save it: packed or not, in any usual encoding, with any line ends.

use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};
use unicode_normalization::UnicodeNormalization;

use crate::util::available;
use crate::util::error::{Error, Result};
use crate::util::limits;

const SAVE_AS_UTF8: &str = "save the file as UTF-8";

/// The text with each accent as part of its letter, whichever way it was typed.
pub fn to_nfc(text: &str) -> String {
    if text.is_ascii() { text.to_owned() } else { text.nfc().collect() }
}

/// What is left of a name when letter case, surrounding spaces and the width of letters do not count.
pub fn fold_name(text: &str) -> String {
    if text.is_ascii() {
        text.trim().to_ascii_lowercase()
    } else {
        text.nfkc().collect::<String>().trim().to_lowercase()
    }
}

/// A file's bytes, unpacked if they are gzip.
pub fn read_decompressed(path: &Path) -> Result<Vec<u8>> {
    const SMALLER: &str = "give a smaller file";
    const PIECE: u64 = 32 << 20;
    let file_bytes = path.metadata().map_or(0, |metadata| metadata.len());
    available::check(path.display(), "reading it", file_bytes as f64, SMALLER)?;
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, &cause))?;
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return Ok(bytes);
    }
    let mut decoder = flate2::read::MultiGzDecoder::new(&bytes[..]);
    let mut plain = Vec::new();
    loop {
        let read = decoder.by_ref().take(PIECE).read_to_end(&mut plain).map_err(|cause| {
            Error::input(path.display(), format!("it cannot be unpacked: {cause}"), "fetch or copy it again")
        })?;
        limits::check_decompressed(path.display(), plain.len() as u64, bytes.len() as u64)?;
        if (read as u64) < PIECE {
            return Ok(plain);
        }
        // The buffer grows by doubling.
        available::check(path.display(), "unpacking more of it", 2.0 * plain.len() as f64, SMALLER)?;
    }
}

/// The text in `bytes`, and a warning if its encoding was a guess.
pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<(String, Option<String>)> {
    let (mut text, warning) = match (wide_encoding(&bytes), String::from_utf8(bytes)) {
        (None, Ok(text)) => (text, None),
        (None, Err(cause)) => western(path, cause.as_bytes(), cause.utf8_error().valid_up_to())?,
        (Some(encoding), text) => {
            let bytes = text.map_or_else(|cause| cause.into_bytes(), String::into_bytes);
            let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes);
            let text = text.filter(|text| !text.starts_with("\u{feff}\0")).ok_or_else(|| {
                Error::input(path.display(), "it begins like UTF-16, but is cut off or is something else", SAVE_AS_UTF8)
            })?;
            (text.into_owned(), None)
        }
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    // A spreadsheet that ends its rows with CR alone may still have LF within a cell.
    if text.contains('\r') && !text.contains("\r\n") && text.matches('\r').count() >= text.matches('\n').count() {
        text = text.replace('\r', "\n");
    }
    Ok((text, warning))
}

/// UTF-16, known by its mark or by the zero beside each of its first letters.
fn wide_encoding(bytes: &[u8]) -> Option<&'static Encoding> {
    match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    }
}

/// Any bytes are valid Windows-1252, so it is believed only if they look like a Western language: accents here and
/// there, and none that are UTF-8.
fn western(path: &Path, bytes: &[u8], first_invalid: usize) -> Result<(String, Option<String>)> {
    let place = format!("{}, line {}", path.display(), bytes[..first_invalid].split(|&byte| byte == b'\n').count());
    let (mut wide, mut invalid) = (0, 0);
    for chunk in bytes.utf8_chunks() {
        wide += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        invalid += chunk.invalid().len();
    }
    let runs = || bytes.split(u8::is_ascii).map(<[u8]>::len);
    let problem = if 2 * runs().filter(|&run| run > 3).sum::<usize>() > runs().sum() && wide < invalid {
        "the text is neither UTF-8, UTF-16 nor Windows-1252"
    } else if 20 * wide > invalid {
        "the text is not UTF-8 here, though it is elsewhere"
    } else if bytes.contains(&0) {
        "this is not a text file"
    } else {
        let warning =
            format!("{place}: the text is not UTF-8, and is read as Windows-1252; if that is wrong, {SAVE_AS_UTF8}");
        return Ok((WINDOWS_1252.decode_without_bom_handling(bytes).0.into_owned(), Some(warning)));
    };
    Err(Error::input(place, problem, SAVE_AS_UTF8))
}

/// What a line that does not parse has picked up from a web page, a chat or a word processor.
pub fn diagnose_paste_artifact(line: &str) -> Option<&'static str> {
    let unquoted: String = line.split('"').step_by(2).collect();
    let marks = [
        (line.trim_start().starts_with("```"), "the line is a Markdown code fence"),
        (line.trim_start().starts_with("//"), "the line is a comment with `//`"),
        (unquoted.contains('\u{a0}'), "the line has a no-break space"),
        (unquoted.contains(['“', '”', '‘', '’']), "the line has curly quotes"),
    ];
    marks.into_iter().find_map(|(is_there, mark)| is_there.then_some(mark))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: &[u8]) -> Result<(String, Option<String>)> {
        decode(Path::new("file"), bytes.to_vec())
    }

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        const TEXT: &str = "text\n“Größe” – café €5\n";
        for mark in ["", "\u{feff}"] {
            let text = format!("{mark}{TEXT}");
            let wide = |order: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(order));
            for bytes in [text.replace('\n', "\r").into_bytes(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
                assert_eq!(decoded(&bytes).unwrap(), (TEXT.to_owned(), None));
            }
        }
        let (text, warning) = decoded(&WINDOWS_1252.encode(TEXT).0).unwrap();
        assert!(text == TEXT && warning.unwrap().starts_with("file, line 2"));
    }

    #[test]
    fn other_encodings_are_not_taken_for_western_ones() {
        let legacy = [(encoding_rs::WINDOWS_1251, "text\nпривет мир"), (encoding_rs::GBK, "text\n你好世界")];
        for (encoding, text) in legacy {
            assert!(decoded(&encoding.encode(text).0).unwrap_err().to_string().contains("line 2: the text is neither"));
        }
        let mixed = ["é\né\n".as_bytes(), b"caf\xe9"].concat();
        assert!(decoded(&mixed).unwrap_err().to_string().contains("line 3: the text is not UTF-8 here"));
        assert!(decoded(b"\xff\xfea\0b").is_err() && decoded(b"\xff\xfe\0\0a\0\0\0").is_err());
    }
}
