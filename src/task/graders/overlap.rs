//! How much of a reference answer's wording a reply has.

use std::collections::HashMap;

use crate::text::{composed, folded};

/// Runs of letters and digits, in lower case. In scripts without spaces, each character counts as a word.
fn words(text: &str) -> Vec<String> {
    let stands_alone =
        |c: char| matches!(c, '\u{e00}'..='\u{eff}' | '\u{3040}'..='\u{9fff}' | '\u{20000}'..='\u{3ffff}');
    let spaced = |c: char| if stands_alone(c) { [' ', c, ' '].iter().collect() } else { c.to_string() };
    let text: String = folded(text).chars().map(spaced).collect();
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// The harmonic mean of the shares of each text's words that `count` finds in common.
fn f_measure(reply: &str, target: &str, count: impl Fn(&[String], &[String]) -> usize) -> f64 {
    match [reply, target].map(words) {
        [a, b] if a.is_empty() && b.is_empty() => exact_match(reply, target),
        [a, b] => 2.0 * count(&a, &b) as f64 / (a.len() + b.len()) as f64,
    }
}

pub fn exact_match(reply: &str, target: &str) -> f64 {
    (composed(reply.trim()) == composed(target.trim())).into()
}

/// By the words in common, in any order.
pub fn token_f1(reply: &str, target: &str) -> f64 {
    f_measure(reply, target, |reply, target| {
        let mut spare = HashMap::<&String, isize>::new();
        target.iter().for_each(|word| *spare.entry(word).or_default() += 1);
        reply
            .iter()
            .filter(|word| spare.get_mut(word).is_some_and(|left| std::mem::replace(left, *left - 1) > 0))
            .count()
    })
}

/// By the longest sequence of words in common (Lin, 2004), without stemming.
pub fn rouge_l(reply: &str, target: &str) -> f64 {
    f_measure(reply, target, |reply, target| {
        let mut longest = vec![0; target.len() + 1];
        for word in reply {
            let mut diagonal = 0;
            for (at, other) in target.iter().enumerate() {
                let next = if word == other { diagonal + 1 } else { longest[at].max(longest[at + 1]) };
                diagonal = std::mem::replace(&mut longest[at + 1], next);
            }
        }
        longest[target.len()]
    })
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
    }
}
