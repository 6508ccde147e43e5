//! Keeping the splits apart: no row that judges a model may repeat one that it learned from or that picked its step.

use std::collections::{HashMap, HashSet};

use rand::RngExt;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::repeats::{RowKey, find_repeats, key_set, text_key};
use super::{Example, SeenRows, Split};
use crate::config::Config;
use crate::util::error::Result;
use crate::util::random::stream;

/// One in ten training rows becomes validation data when there is none, up to this many.
const MOST_HELD_OUT: usize = 500;

/// How many rows were left out of each split because they repeat rows of another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RepeatedRows {
    /// Training rows that repeat a test or a validation row.
    pub train: usize,
    /// Validation rows that repeat a test row, or one that was trained on.
    pub validation: usize,
    /// Test rows that an earlier adapter had learned from.
    pub test: usize,
}

impl RepeatedRows {
    pub(crate) fn is_zero(&self) -> bool {
        *self == Self::default()
    }

    /// `None` if there are none.
    pub(crate) fn describe(&self) -> Option<String> {
        let counts = [
            (self.train, "training rows that repeat a test or validation row"),
            (self.validation, "validation rows that repeat a test row or one that was trained on"),
            (self.test, "test rows that an adapter had already learned from"),
        ];
        let parts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
        (!self.is_zero()).then(|| format!("Left out: {}.", Vec::from_iter(parts).join("; ")))
    }
}

/// With no validation rows, the training rows pick the step, and go by their own name.
#[derive(Clone, Default)]
pub struct Splits {
    pub train: Vec<Example>,
    pub validation: Vec<Example>,
    pub test: Vec<Example>,
    pub repeated: RepeatedRows,
}

/// What orders the rows of a draw.
#[derive(Clone, Copy)]
enum Ranking {
    /// The rows' text alone. Rows that repeat each other get one rank.
    Fixed,
    /// Their exact text and a run's seed.
    Seeded(u64),
}

struct Drawn {
    chosen: Vec<Example>,
    rest: Vec<Example>,
}

impl Splits {
    pub fn get(&self, split: Split) -> &[Example] {
        match split {
            Split::Train => &self.train,
            Split::Validation => &self.validation,
            Split::Test => &self.test,
        }
    }

    pub fn get_mut(&mut self, split: Split) -> &mut Vec<Example> {
        match split {
            Split::Train => &mut self.train,
            Split::Validation => &mut self.validation,
            Split::Test => &mut self.test,
        }
    }

    /// Leaves out repeats, draws any shots, and holds out validation rows if there are none. `seen` is what the adapters
    /// that the work starts from have learned from. Nothing here depends on the seed.
    pub fn separate(&mut self, config: &Config, seen: &SeenRows) -> Result<()> {
        let tested = key_set(&self.test, Example::judged_keys);
        self.leave_out(Split::Train, Example::taught_keys, &tested);
        self.leave_out(Split::Validation, Example::taught_keys, &tested);
        if self.train.is_empty() && self.repeated.train > 0 {
            return Ok(());
        }
        let shots = config.settings.task.shots;
        if let Some(shots) = shots {
            let unused = self.draw_shots(shots, Ranking::Fixed, config)?;
            if self.test.is_empty() {
                let validated = key_set(&self.validation, Example::taught_keys);
                let is_new = |example: &Example| !example.is_among(&validated) && !example.is_among(&seen.train);
                self.test = draw(unused.into_iter().filter(is_new).collect(), MOST_HELD_OUT, Ranking::Fixed).chosen;
                self.leave_out(Split::Test, Example::judged_keys, &key_set(&self.train, Example::taught_keys));
            }
        }
        self.leave_out(Split::Test, Example::judged_keys, &seen.train);
        self.leave_out(Split::Test, Example::judged_keys, &seen.validation);
        self.leave_out(Split::Validation, Example::judged_keys, &seen.train);

        if self.validation.is_empty() && shots.is_none() && !self.train.is_empty() {
            self.hold_out(Ranking::Fixed, &seen.train, config)?;
        }
        if self.validation.is_empty() {
            return Ok(());
        }
        // Validation makes way for training, unless that would take most of it and training can spare the rows.
        let is_trained =
            find_repeats(&self.validation, Example::judged_keys, &key_set(&self.train, Example::taught_keys));
        let is_mostly_trained = 2 * count(&is_trained) > self.validation.len();
        if is_mostly_trained && shots.is_none() {
            let repeats =
                find_repeats(&self.train, Example::taught_keys, &key_set(&self.validation, Example::judged_keys));
            if repeats.contains(&false) {
                self.remove(Split::Train, &repeats);
                return Ok(());
            }
        }
        self.remove_from_validation(&is_trained);
        Ok(())
    }

    /// The splits of a run whose checkpoint does not have [`Self::separate`]'s: they moved with the seed, and kept their
    /// repeats. Such a run must go on with the same training rows. Follow it with [`Self::keep_training_rows`].
    pub fn draw_by_seed(&mut self, config: &Config) -> Result<()> {
        let ranking = Ranking::Seeded(config.settings.seed);
        if let Some(shots) = config.settings.task.shots {
            self.draw_shots(shots, ranking, config)?;
            if self.validation.is_empty() {
                self.validation.clone_from(&self.train);
            }
        }
        if self.validation.is_empty() && !self.train.is_empty() {
            self.hold_out(ranking, &HashSet::new(), config)?;
        }
        Ok(())
    }

    /// Separates the splits at the expense of validation and test alone.
    pub fn keep_training_rows(&mut self) {
        let trained = key_set(&self.train, Example::taught_keys);
        self.remove_from_validation(&find_repeats(&self.validation, Example::judged_keys, &trained));
        for split in [Split::Train, Split::Validation] {
            let taught = key_set(self.get(split), Example::taught_keys);
            self.leave_out(Split::Test, Example::judged_keys, &taught);
        }
    }

    /// A held-out conversation may go on from one that was trained on. Only its further replies can judge a model.
    pub fn mask_taught_replies(&mut self, seen: &SeenRows) {
        let is_conversation = |example: &Example| example.conversation.is_some() && example.rating.is_none();
        if !self.validation.iter().chain(&self.test).any(is_conversation) {
            return;
        }
        let mut taught = key_set(&self.train, Example::taught_keys);
        taught.extend(&seen.train);
        for example in self.validation.iter_mut().chain(&mut self.test).filter(|example| is_conversation(example)) {
            example.mask_taught_replies(&taught);
        }
    }

    /// For judging an adapter on the test rows alone. If it was trained on all of them, they are training rows.
    pub fn leave_out_of_test(&mut self, trained: &HashSet<RowKey>) {
        let repeats = find_repeats(&self.test, Example::judged_keys, trained);
        if repeats.contains(&false) {
            self.remove(Split::Test, &repeats);
        } else if !self.test.is_empty() {
            self.train = std::mem::take(&mut self.test);
            self.validation.clear();
        }
    }

    /// If they are all training rows, nothing is lost: the same rows pick the step under their right name.
    fn remove_from_validation(&mut self, is_trained: &[bool]) {
        if is_trained.contains(&false) { self.remove(Split::Validation, is_trained) } else { self.validation.clear() }
    }

    fn leave_out(&mut self, split: Split, keys: fn(&Example) -> Vec<RowKey>, set: &HashSet<RowKey>) {
        let repeats = find_repeats(self.get(split), keys, set);
        self.remove(split, &repeats);
    }

    fn remove(&mut self, split: Split, repeats: &[bool]) {
        let mut flags = repeats.iter();
        self.get_mut(split).retain(|_| flags.next() != Some(&true));
        let count = count(repeats);
        match split {
            Split::Train => self.repeated.train += count,
            Split::Validation => self.repeated.validation += count,
            Split::Test => self.repeated.test += count,
        }
    }

    /// Makes the shots the training rows, and returns the training rows that were not drawn.
    fn draw_shots(&mut self, shots: usize, ranking: Ranking, config: &Config) -> Result<Vec<Example>> {
        let from_test = self.train.is_empty();
        let source = std::mem::take(if from_test { &mut self.test } else { &mut self.train });
        let available = source.len();
        let Drawn { mut chosen, rest } = draw(source, shots, ranking);
        if shots > available || (from_test && rest.is_empty()) {
            let remedy = "ask for fewer; shots come from the training rows, or else from the test rows, of which some must remain";
            return Err(config.error("task.shots", format!("there are only {available} rows to draw from"), remedy));
        }
        chosen.truncate(shots);
        self.train = chosen;
        if from_test {
            self.test = rest;
            return Ok(Vec::new());
        }
        Ok(rest)
    }

    /// Moves a tenth of the training rows to validation. None of them is among the `trained`.
    fn hold_out(&mut self, ranking: Ranking, trained: &HashSet<RowKey>, config: &Config) -> Result<()> {
        let count = (self.train.len() / 10).clamp(1, MOST_HELD_OUT);
        let is_trained = find_repeats(&self.train, Example::judged_keys, trained);
        let candidates = Vec::from_iter((0..self.train.len()).filter(|&row| !is_trained[row]));
        let examples = Vec::from_iter(candidates.iter().map(|&row| &self.train[row]));
        let mut is_held_out = vec![false; self.train.len()];
        for (row, is_drawn) in candidates.iter().zip(choose(&examples, count, ranking)) {
            is_held_out[*row] = is_drawn;
        }
        let Drawn { chosen, rest } = partition(std::mem::take(&mut self.train), &is_held_out);
        (self.validation, self.train) = (chosen, rest);
        if self.train.is_empty() {
            let remedy = "add rows with other inputs, or set `task.validation`";
            return Err(config.error("task.train", "there are too few rows to split validation rows off", remedy));
        }
        Ok(())
    }
}

impl Example {
    fn is_among(&self, taught: &HashSet<RowKey>) -> bool {
        !taught.is_empty() && self.judged_keys().iter().any(|key| taught.contains(key))
    }
}

fn count(flags: &[bool]) -> usize {
    flags.iter().filter(|&&flag| flag).count()
}

fn draw(examples: Vec<Example>, count: usize, ranking: Ranking) -> Drawn {
    let is_drawn = choose(&Vec::from_iter(&examples), count, ranking);
    partition(examples, &is_drawn)
}

fn partition(examples: Vec<Example>, is_drawn: &[bool]) -> Drawn {
    let mut flags = is_drawn.iter();
    let (chosen, rest) = examples.into_iter().partition(|_| flags.next() == Some(&true));
    Drawn { chosen, rest }
}

/// Marks at least `count` rows, if there are so many. Rows that repeat each other stay on the same side, and so do
/// conversations with the same opening, unless that is as common as a greeting.
fn choose(examples: &[&Example], count: usize, ranking: Ranking) -> Vec<bool> {
    let lowest = |text: fn(&Example) -> String, group: fn(&Example) -> RowKey| {
        let seed = if let Ranking::Seeded(seed) = ranking { seed } else { 0 };
        let mut ranks: Vec<u64> =
            examples.par_iter().map(|example| stream(seed, &text(example), &[]).random()).collect();
        if let Ranking::Fixed = ranking {
            let groups: Vec<RowKey> = examples.par_iter().map(|example| group(example)).collect();
            let mut group_ranks = HashMap::new();
            for (&group, &rank) in groups.iter().zip(&ranks) {
                let lowest = group_ranks.entry(group).or_insert(rank);
                *lowest = rank.min(*lowest);
            }
            ranks = groups.iter().map(|group| group_ranks[group]).collect();
        }
        let mut sorted = ranks.clone();
        sorted.sort_unstable();
        let last = sorted.get(count - 1).copied().unwrap_or(u64::MAX);
        Vec::from_iter(ranks.into_iter().map(|rank| rank <= last))
    };
    let by_opening = lowest(Example::first_user_turn, |example| text_key(&example.first_user_turn()));
    if by_opening.iter().filter(|&&is_drawn| is_drawn).count() <= 3 * count {
        return by_opening;
    }
    lowest(Example::question, Example::question_key)
}
