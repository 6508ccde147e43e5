//! Metrics of how much a reply's wording overlaps with a reference answer's: exact match, token F1 and ROUGE-L.
//!
//! Thinking blocks count on neither side.

use std::collections::HashMap;

use rapidfuzz::distance::lcs_seq;

use super::words::split_words;
use crate::data::thinking::strip_thinking;
use crate::util::text::to_nfc;

/// Returns 1 if the texts are equal after trimming and Unicode normalisation, and otherwise 0.
pub fn exact_match(reply: &str, target: &str) -> f64 {
    let Some(reply) = strip_thinking(reply) else { return 0.0 };
    let Some(target) = strip_thinking(target) else { return 0.0 };
    f64::from(to_nfc(reply.trim()) == to_nfc(target.trim()))
}

/// Returns the F1 score of the words that the texts have in common, in any order.
pub fn token_f1(reply: &str, target: &str) -> f64 {
    f_measure(reply, target, count_common_words)
}

/// Returns ROUGE-L (Lin, 2004), without stemming: the F1 score of the longest common subsequence of words.
pub fn rouge_l(reply: &str, target: &str) -> f64 {
    f_measure(reply, target, longest_common_subsequence)
}

/// Returns the harmonic mean of precision and recall, where `count_matches` counts the words that the texts share.
fn f_measure(reply: &str, target: &str, count_matches: fn(&[String], &[String]) -> usize) -> f64 {
    let reply_words = split_words(strip_thinking(reply).unwrap_or_default());
    let target_words = split_words(strip_thinking(target).unwrap_or_default());
    let total_words = reply_words.len() + target_words.len();
    if total_words == 0 {
        return exact_match(reply, target);
    }
    2.0 * count_matches(&reply_words, &target_words) as f64 / total_words as f64
}

/// Returns the size of the intersection of two multisets of words.
fn count_common_words(reply: &[String], target: &[String]) -> usize {
    let mut unmatched = HashMap::<&String, usize>::new();
    for word in target {
        *unmatched.entry(word).or_default() += 1;
    }
    let mut matches = 0;
    for word in reply {
        if let Some(count) = unmatched.get_mut(word)
            && *count > 0
        {
            *count -= 1;
            matches += 1;
        }
    }
    matches
}

/// Returns the length of the longest common subsequence of two sequences of words.
fn longest_common_subsequence(reply: &[String], target: &[String]) -> usize {
    let mut word_ids = HashMap::<&String, u64>::new();
    for word in target {
        let next_id = word_ids.len() as u64;
        word_ids.entry(word).or_insert(next_id);
    }
    // A word that the target lacks is in no common subsequence, so it needs no id.
    let to_ids =
        |words: &[String]| -> Vec<u64> { words.iter().filter_map(|word| word_ids.get(word).copied()).collect() };
    // This is Hyyrö's bit-parallel algorithm, which is exact and takes 64 words in a step.
    lcs_seq::similarity(to_ids(reply).iter().copied(), to_ids(target).iter().copied())
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::util::random::stream;

    /// Returns the exact match, the token F1 and ROUGE-L, in that order.
    fn all_metrics(reply: &str, target: &str) -> [f64; 3] {
        [exact_match(reply, target), token_f1(reply, target), rouge_l(reply, target)]
    }

    #[test]
    fn metrics_match_values_worked_out_by_hand() {
        assert_eq!(all_metrics("The gunman, police killed.", "police killed the gunman"), [0.0, 1.0, 0.5]);
        assert_eq!(all_metrics("a a a b", "a c b a"), [0.0, 0.75, 0.5]);
        assert_eq!(all_metrics("我喜欢猫", "我喜欢狗"), [0.0, 0.75, 0.75]);
        assert_eq!(all_metrics(" cafe\u{301}\n", "café"), [1.0; 3]);
        assert_eq!(
            [all_metrics("", "word"), all_metrics("?", "!"), all_metrics("?", "?")],
            [[0.0; 3], [0.0; 3], [1.0; 3]]
        );
        assert_eq!(all_metrics("ฉันดื่มน้ำ", "ฉันดื่มนม"), [0.0, 2.0 / 3.0, 2.0 / 3.0]);
        assert_eq!(all_metrics("स्कूल", "स्थान"), [0.0; 3]);
    }

    #[test]
    fn thinking_counts_on_neither_side() {
        assert_eq!(all_metrics("<think>Bergen?</think>\n\nOslo", "<think>It is a capital.</think>Oslo"), [1.0; 3]);
        assert_eq!(all_metrics("Oslo?</think>Bergen", "Oslo"), [0.0; 3]);
        assert_eq!([all_metrics("<think>Oslo", "Oslo"), all_metrics("<think>", "<think></think>")], [[0.0; 3]; 2]);
    }

    /// Computes the length of the longest common subsequence with the textbook's dynamic programming.
    fn reference_lcs(a: &[u16], b: &[u16]) -> usize {
        let mut table = vec![vec![0; b.len() + 1]; a.len() + 1];
        for i in 0..a.len() {
            for j in 0..b.len() {
                table[i + 1][j + 1] = if a[i] == b[j] { table[i][j] + 1 } else { table[i][j + 1].max(table[i + 1][j]) };
            }
        }
        table[a.len()][b.len()]
    }

    #[test]
    fn rouge_l_is_exact_for_texts_longer_than_64_words() {
        let to_text = |words: &[u16]| -> String { words.iter().map(|word| format!("w{word} ")).collect() };
        for (vocab_size, reply_len, target_len) in [(2, 64, 65), (5, 700, 130), (40, 3, 900), (600, 1500, 1100)] {
            let mut rng = stream(0, "words", &[vocab_size.into()]);
            let reply: Vec<u16> = (0..reply_len).map(|_| rng.random_range(0..vocab_size)).collect();
            let target: Vec<u16> = (0..target_len).map(|_| rng.random_range(0..vocab_size)).collect();
            let expected = 2.0 * reference_lcs(&reply, &target) as f64 / f64::from(reply_len + target_len);
            assert_eq!(rouge_l(&to_text(&reply), &to_text(&target)), expected);
        }
    }
}
