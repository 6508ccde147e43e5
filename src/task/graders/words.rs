//! The words of a text in any script, and its spelling when letter case does not count.

use std::sync::LazyLock;

use icu_segmenter::WordSegmenter;
use icu_segmenter::options::WordBreakInvariantOptions;
use regex::Regex;

use super::number::regex;
use crate::util::text::{fold_name, to_nfc};

/// What only guides a typesetter, such as a soft hyphen, a joiner or Arabic's tatweel. A zero-width space parts words.
static UNSEEN: LazyLock<Regex> = LazyLock::new(|| regex(r"[\p{Default_Ignorable_Code_Point}\u{640}--\u{200b}]"));

/// A stretch in one of the scripts without spaces for which ICU has a dictionary.
static UNSPACED: LazyLock<Regex> = LazyLock::new(|| regex(r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{M}]]+"));

/// In the other scripts without spaces each letter counts as a word, as is usual in Chinese and Japanese ROUGE.
/// Combining marks stay with their letter.
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let letter = r"[\p{Alphabetic}\p{N}--\p{M}]";
    let alone = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Bopomofo}\p{Yi}\p{Tai_Tham}\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Viet}\p{Javanese}\p{Balinese}]";
    regex(&format!(r"[{letter}&&{alone}]\p{{M}}*|[{letter}--{alone}][[{letter}--{alone}]\p{{M}}]*"))
});

/// Unicode's case folding, by which `STRASSE` is `Straße`.
pub fn caseless(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    // Folding leaves the dot of a Turkish `İ` above an `i` that has one.
    to_nfc(&caseless::default_case_fold_str(&to_nfc(text)).replace("i\u{307}", "i"))
}

/// Without regard to letter case, the width of letters, or the way an accent was typed.
pub fn words(text: &str) -> Vec<String> {
    let text = to_nfc(&UNSEEN.replace_all(text, ""));
    let segmenter = WordSegmenter::new_dictionary(WordBreakInvariantOptions::default());
    let mut words = Vec::new();
    let mut done = 0;
    // These stretches are not folded, since that would take apart vowels which the dictionaries have whole.
    for stretch in UNSPACED.find_iter(&text) {
        add_spaced(&text[done..stretch.start()], &mut words);
        let breaks = Vec::from_iter(segmenter.segment_str(stretch.as_str()));
        for [start, end] in breaks.array_windows() {
            words.push(stretch.as_str()[*start..*end].to_owned());
        }
        done = stretch.end();
    }
    add_spaced(&text[done..], &mut words);
    words
}

fn add_spaced(text: &str, words: &mut Vec<String>) {
    let text = caseless(&fold_name(text));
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
            assert_eq!(super::words(text).join(" "), words);
        }
    }
}
