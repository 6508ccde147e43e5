//! Draws a subset of rows for validation, for testing or as shots.
//!
//! Each row's rank is a hash of its text, and the lowest ranks are drawn. A draw thus does not depend on the order of
//! the rows.

use std::collections::HashMap;

use rand::RngExt;
use rayon::prelude::*;

use super::dedup::{RowKey, text_key};
use crate::task::example::Example;
use crate::util::random::stream;

/// What the rank of a row depends on.
#[derive(Clone, Copy, PartialEq)]
pub enum Ranking {
    /// It depends on the row's text alone, and duplicates share one rank.
    Fixed,
    /// It depends on the row's exact text and on a run's seed.
    Seeded(u64),
}

/// What rows must have in common to be drawn together.
#[derive(Clone, Copy)]
enum Grouping {
    FirstUserTurn,
    Question,
}

impl Grouping {
    fn text(self, example: &Example) -> String {
        match self {
            Self::FirstUserTurn => example.first_user_turn(),
            Self::Question => example.question_text(),
        }
    }

    fn key(self, example: &Example) -> RowKey {
        match self {
            Self::FirstUserTurn => text_key(&example.first_user_turn()),
            Self::Question => example.question_key(),
        }
    }
}

/// Examples in two parts, each in their original order.
pub struct Partition {
    pub drawn: Vec<Example>,
    pub rest: Vec<Example>,
}

impl Partition {
    /// Parts `examples` by a flag for each of them.
    pub fn new(mut examples: Vec<Example>, is_drawn: &[bool]) -> Self {
        let mut flags = is_drawn.iter();
        let drawn = examples.extract_if(.., |_| flags.next() == Some(&true)).collect();
        Self { drawn, rest: examples }
    }
}

/// Draws at least `count` of `examples`, if there are so many, as [`draw_mask`] picks them.
pub fn draw(examples: Vec<Example>, count: usize, ranking: Ranking) -> Partition {
    let is_drawn = draw_mask(&examples.iter().collect::<Vec<_>>(), count, ranking);
    Partition::new(examples, &is_drawn)
}

/// Returns a flag for each example, of which at least `count` are set if there are so many.
///
/// Duplicates get the same flag. So do conversations with the same first user turn, unless that turn is as common as a
/// greeting.
pub fn draw_mask(examples: &[&Example], count: usize, ranking: Ranking) -> Vec<bool> {
    let by_first_turn = mask_lowest(&ranks(examples, Grouping::FirstUserTurn, ranking), count);
    if count_set(&by_first_turn) <= 3 * count {
        return by_first_turn;
    }
    mask_lowest(&ranks(examples, Grouping::Question, ranking), count)
}

/// Returns the number of flags that are set.
pub fn count_set(flags: &[bool]) -> usize {
    flags.iter().filter(|&&flag| flag).count()
}

fn ranks(examples: &[&Example], grouping: Grouping, ranking: Ranking) -> Vec<u64> {
    let seed = match ranking {
        Ranking::Fixed => 0,
        Ranking::Seeded(seed) => seed,
    };
    let ranks: Vec<u64> =
        examples.par_iter().map(|example| stream(seed, &grouping.text(example), &[]).random()).collect();
    if ranking != Ranking::Fixed {
        return ranks;
    }
    // The members of a group may be spelled differently, so they all take the lowest rank among them.
    let keys: Vec<RowKey> = examples.par_iter().map(|example| grouping.key(example)).collect();
    let mut group_ranks = HashMap::new();
    for (&key, &rank) in keys.iter().zip(&ranks) {
        let lowest = group_ranks.entry(key).or_insert(rank);
        *lowest = rank.min(*lowest);
    }
    keys.iter().map(|key| group_ranks[key]).collect()
}

/// Flags the `count` lowest ranks, and all that tie with them.
fn mask_lowest(ranks: &[u64], count: usize) -> Vec<bool> {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    let threshold = sorted.get(count - 1).copied().unwrap_or(u64::MAX);
    ranks.iter().map(|&rank| rank <= threshold).collect()
}
