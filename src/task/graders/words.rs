//! Word segmentation and case folding for text in any script.

use std::sync::LazyLock;

use icu_segmenter::WordSegmenter;
use icu_segmenter::options::WordBreakInvariantOptions;
use regex::Regex;

use super::patterns::regex;
use crate::util::text::{fold_name, to_nfc};

/// Matches characters that only guide typesetting, such as a soft hyphen, a joiner or Arabic's tatweel.
///
/// The zero-width space is excluded, because it separates words.
static IGNORABLE: LazyLock<Regex> = LazyLock::new(|| regex(r"[\p{Default_Ignorable_Code_Point}\u{640}--\u{200b}]"));

/// Matches a run of letters in one of the scripts without spaces for which ICU has a dictionary.
static DICTIONARY_SCRIPT_RUN: LazyLock<Regex> =
    LazyLock::new(|| regex(r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{M}]]+"));

/// Matches a word in any other script. Combining marks stay with their letter.
///
/// In a script without spaces each letter counts as a word, as is usual in Chinese and Japanese ROUGE.
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let letter = r"[\p{Alphabetic}\p{N}--\p{M}]";
    let unspaced = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Bopomofo}\p{Yi}\p{Tai_Tham}\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Viet}\p{Javanese}\p{Balinese}]";
    regex(&format!(r"[{letter}&&{unspaced}]\p{{M}}*|[{letter}--{unspaced}][[{letter}--{unspaced}]\p{{M}}]*"))
});

/// Applies Unicode's case folding, under which `STRASSE` equals `Straße`.
pub fn case_fold(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    // Folding leaves the dot of a Turkish `İ` above an `i` that already has one.
    to_nfc(&caseless::default_case_fold_str(&to_nfc(text)).replace("i\u{307}", "i"))
}

/// Splits `text` into words, which are normalised for letter case, character width and the way an accent was typed.
pub fn split_words(text: &str) -> Vec<String> {
    let text = to_nfc(&IGNORABLE.replace_all(text, ""));
    let segmenter = WordSegmenter::new_dictionary(WordBreakInvariantOptions::default());
    let mut words = Vec::new();
    let mut consumed = 0;
    for run in DICTIONARY_SCRIPT_RUN.find_iter(&text) {
        push_folded_words(&text[consumed..run.start()], &mut words);
        // The run is not folded, since that would decompose vowels which the dictionaries have whole.
        let boundaries: Vec<usize> = segmenter.segment_str(run.as_str()).collect();
        for &[start, end] in boundaries.array_windows() {
            words.push(run.as_str()[start..end].to_owned());
        }
        consumed = run.end();
    }
    push_folded_words(&text[consumed..], &mut words);
    words
}

/// Appends the words of a text that needs no dictionary to `words`.
fn push_folded_words(text: &str, words: &mut Vec<String>) {
    let text = case_fold(&fold_name(text));
    words.extend(WORD.find_iter(&text).map(|word| word.as_str().to_owned()));
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_script_is_split_into_its_words() {
        for (text, words) in [
            ("It's 3.5 km_h!", "it s 3 5 km h"),
            ("我用Rust写了２个。", "我 用 rust 写 了 2 个"),
            ("ｺｰﾋｰが好き・です", "コ ー ヒ ー が 好 き で す"),
            ("ฉันดื่มน้ำทุกวัน", "ฉัน ดื่ม น้ำ ทุก วัน"),
            ("ខ្ញុំស្រឡាញ់អ្នក។", "ខ្ញុំ ស្រឡាញ់ អ្នក"),
            ("विद्यार्थी स्कूल में हैं।", "विद्यार्थी स्कूल में हैं"),
            ("நான் தமிழ் பேசுகிறேன்", "நான் தமிழ் பேசுகிறேன்"),
            ("كَتَبَ الولـــد، الدرس؟", "كَتَبَ الولد الدرس"),
            ("می\u{200c}روم خانه", "میروم خانه"),
            ("\u{1112}\u{1161}\u{11ab}국어를 배워요.", "한국어를 배워요"),
            ("Ọ\u{300}rẹ\u{301} mi", "ọ\u{300}rẹ\u{301} mi"),
            ("İZMİR Straße Sil\u{ad}be ΟΔΟΣ οδος", "izmir strasse silbe οδοσ οδοσ"),
        ] {
            assert_eq!(super::split_words(text).join(" "), words);
        }
    }
}
