//! How much of a reference answer's wording a reply has. Thinking blocks count on neither side.

use std::collections::HashMap;

use rapidfuzz::distance::lcs_seq;

use super::thinking;
use super::words::words;
use crate::util::text::to_nfc;

pub fn exact_match(reply: &str, target: &str) -> f64 {
    match (thinking::answer(reply), thinking::answer(target)) {
        (Some(reply), Some(target)) => (to_nfc(reply.trim()) == to_nfc(target.trim())).into(),
        _ => 0.0,
    }
}

/// By the words in common, in any order.
pub fn token_f1(reply: &str, target: &str) -> f64 {
    f_measure(reply, target, |reply, target| {
        let mut unmatched = HashMap::<&String, usize>::new();
        for word in target {
            *unmatched.entry(word).or_default() += 1;
        }
        let mut matches = 0;
        for word in reply {
            if let Some(count @ 1..) = unmatched.get_mut(word) {
                *count -= 1;
                matches += 1;
            }
        }
        matches
    })
}

/// By the longest sequence of words in common (Lin, 2004), without stemming.
pub fn rouge_l(reply: &str, target: &str) -> f64 {
    f_measure(reply, target, |reply, target| {
        let mut ids = HashMap::<&String, u64>::new();
        for word in target {
            let next_id = ids.len() as u64;
            ids.entry(word).or_insert(next_id);
        }
        // A word that the target lacks is in no common sequence.
        let as_ids = |words: &[String]| Vec::from_iter(words.iter().filter_map(|word| ids.get(word).copied()));
        // Hyyrö's bit-parallel algorithm, which is exact and takes 64 words in a step.
        lcs_seq::similarity(as_ids(reply).iter().copied(), as_ids(target).iter().copied())
    })
}

/// The harmonic mean of the shares of each text's words that `count` finds in common.
fn f_measure(reply: &str, target: &str, count: impl Fn(&[String], &[String]) -> usize) -> f64 {
    let [reply_words, target_words] = [reply, target].map(|text| words(thinking::answer(text).unwrap_or_default()));
    match reply_words.len() + target_words.len() {
        0 => exact_match(reply, target),
        total => 2.0 * count(&reply_words, &target_words) as f64 / total as f64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_measures_are_those_worked_out_by_hand() {
        let all = |reply, target| [exact_match, token_f1, rouge_l].map(|measure| measure(reply, target));
        assert_eq!(all("The gunman, police killed.", "police killed the gunman"), [0.0, 1.0, 0.5]);
        assert_eq!(all("a a a b", "a c b a"), [0.0, 0.75, 0.5]);
        assert_eq!(all("我喜欢猫", "我喜欢狗"), [0.0, 0.75, 0.75]);
        assert_eq!(all(" cafe\u{301}\n", "café"), [1.0; 3]);
        assert_eq!([all("", "word"), all("?", "!"), all("?", "?")], [[0.0; 3], [0.0; 3], [1.0; 3]]);
        assert_eq!(all("ฉันดื่มน้ำ", "ฉันดื่มนม"), [0.0, 2.0 / 3.0, 2.0 / 3.0]);
        assert_eq!(all("स्कूल", "स्थान"), [0.0; 3]);
    }

    #[test]
    fn thinking_counts_on_neither_side() {
        let all = |reply, target| [exact_match, token_f1, rouge_l].map(|measure| measure(reply, target));
        assert_eq!(all("<think>Bergen?</think>\n\nOslo", "<think>It is a capital.</think>Oslo"), [1.0; 3]);
        assert_eq!(all("Oslo?</think>Bergen", "Oslo"), [0.0; 3]);
        assert_eq!([all("<think>Oslo", "Oslo"), all("<think>", "<think></think>")], [[0.0; 3]; 2]);
    }

    /// By the textbook's table.
    fn longest_common_sequence(a: &[u16], b: &[u16]) -> usize {
        let mut table = vec![vec![0; b.len() + 1]; a.len() + 1];
        for i in 0..a.len() {
            for j in 0..b.len() {
                table[i + 1][j + 1] = if a[i] == b[j] { table[i][j] + 1 } else { table[i][j + 1].max(table[i + 1][j]) };
            }
        }
        table[a.len()][b.len()]
    }

    #[test]
    fn rouge_l_is_exact_for_texts_of_many_blocks() {
        use rand::RngExt;
        for (vocabulary, reply_words, target_words) in [(2, 64, 65), (5, 700, 130), (40, 3, 900), (600, 1500, 1100)] {
            let mut random = crate::util::random::stream(0, "words", &[vocabulary.into()]);
            let [reply, target] = [reply_words, target_words]
                .map(|length| Vec::from_iter((0..length).map(|_| random.random_range(0..vocabulary))));
            let text = |words: &[u16]| String::from_iter(words.iter().map(|word| format!("w{word} ")));
            let expected =
                2.0 * longest_common_sequence(&reply, &target) as f64 / f64::from(reply_words + target_words);
            assert_eq!(rouge_l(&text(&reply), &text(&target)), expected);
        }
    }
}
