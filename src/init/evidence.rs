//! How the values of two columns bear on each other.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::profile::{Column, is_unspaced_script};
use crate::task::label_key;

/// How much of each text is read.
const MAX_CHARS: usize = 1000;

/// Returns by how many standard errors the words of the `texts` tell a row's label better than chance.
///
/// Each row is classified by the votes of its words, which are counted on the other rows.
pub fn predictability(texts: &[&Column], labels: &Column) -> f64 {
    let mut label_ids: HashMap<String, usize> = HashMap::new();
    let mut rows: Vec<(usize, BTreeSet<String>)> = Vec::new();
    for (row, label) in labels.values.iter().enumerate().filter(|(_, label)| !label.is_empty()) {
        let next_id = label_ids.len();
        let label = *label_ids.entry(label_key(label)).or_insert(next_id);
        rows.push((label, texts.iter().flat_map(|text| words_of(&text.values[row])).collect()));
    }
    let mut rows_by_label = vec![0.0; label_ids.len()];
    let mut rows_by_word_and_label: HashMap<&str, BTreeMap<usize, f64>> = HashMap::new();
    for (label, words) in &rows {
        rows_by_label[*label] += 1.0;
        for word in words {
            *rows_by_word_and_label.entry(word).or_default().entry(*label).or_default() += 1.0;
        }
    }

    // The accuracy is the mean over the labels, so that a rare label counts as much as a common one.
    let mut right_by_label = vec![0.0; label_ids.len()];
    for (label, words) in &rows {
        let mut votes = vec![0.0; label_ids.len()];
        for word in words {
            let others = |other: usize, count: f64| count - f64::from(other == *label);
            let rate =
                |(&other, &count): (&usize, &f64)| others(other, count) / others(other, rows_by_label[other]).max(1.0);
            let counts = &rows_by_word_and_label[word.as_str()];
            let total_rate: f64 = counts.iter().map(rate).sum();
            for entry in counts.iter().filter(|_| total_rate > 0.0) {
                votes[*entry.0] += (rate(entry) / total_rate).powi(2);
            }
        }
        let is_right = votes.iter().enumerate().all(|(other, &count)| other == *label || count < votes[*label]);
        right_by_label[*label] += f64::from(is_right);
    }
    let num_labels = label_ids.len() as f64;
    let chance = 1.0 / num_labels;
    let accuracy = right_by_label.iter().zip(&rows_by_label).map(|(right, all)| right / all).sum::<f64>() / num_labels;
    let variance = rows_by_label.iter().map(|all| chance * (1.0 - chance) / all).sum::<f64>() / num_labels.powi(2);
    (accuracy - chance) / variance.sqrt()
}

/// Returns the words at the start of a text in lower case. In a script without spaces, each character is one.
fn words_of(text: &str) -> Vec<String> {
    let start = text[..text.floor_char_boundary(MAX_CHARS)].to_lowercase();
    let spaced = start.split(|c: char| !c.is_alphanumeric() || is_unspaced_script(c)).filter(|word| !word.is_empty());
    spaced.map(str::to_owned).chain(start.chars().filter(|&c| is_unspaced_script(c)).map(String::from)).collect()
}

/// Returns whether the values of `column` repeat, and each goes with only one value of `target`.
pub fn determines(column: &Column, target: &Column) -> bool {
    let mut target_by_value: HashMap<String, String> = HashMap::new();
    let mut num_repeats = 0;
    for (value, target) in column.values.iter().zip(&target.values) {
        if value.is_empty() || target.is_empty() {
            continue;
        }
        let target = label_key(target);
        match target_by_value.insert(label_key(value), target.clone()) {
            Some(earlier) if earlier != target => return false,
            Some(_) => num_repeats += 1,
            None => {}
        }
    }
    target.num_distinct > 1 && num_repeats >= target_by_value.len()
}

/// Returns whether two columns are the same labels under other names.
pub fn are_twins(a: &Column, b: &Column) -> bool {
    a.num_distinct == b.num_distinct && determines(a, b)
}

/// Returns whether a text spells out its own row's answer, and not the answers of other rows as well.
pub fn contains_answer(text: &Column, target: &Column) -> bool {
    let rows: Vec<(String, String)> = (text.values.iter().zip(&target.values))
        .filter(|(text, answer)| !text.is_empty() && !answer.is_empty())
        .map(|(text, answer)| (text.to_lowercase(), answer.to_lowercase()))
        .collect();
    let num_with_own = rows.iter().filter(|(text, answer)| contains_word(text, answer)).count();
    let neighbours: Vec<_> = rows.array_windows().filter(|[(_, answer), (_, other)]| answer != other).collect();
    let num_with_other = neighbours.iter().filter(|[(text, _), (_, other)]| contains_word(text, other)).count();
    !neighbours.is_empty() && 5 * num_with_own >= 4 * rows.len() && 2 * num_with_other < neighbours.len()
}

fn contains_word(text: &str, word: &str) -> bool {
    let continues_word = |character: char| character.is_alphanumeric() && !is_unspaced_script(character);
    text.match_indices(word).any(|(start, _)| {
        !text[..start].ends_with(continues_word) && !text[start + word.len()..].starts_with(continues_word)
    })
}
