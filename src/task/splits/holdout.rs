//! The examples of the three splits: removing duplicates between them, and holding out the splits that a task lacks.

use std::collections::HashSet;

use rayon::prelude::*;

use super::dedup::{KeysFn, RowKey, find_duplicates, key_set};
use super::repeated::RepeatedRows;
use super::sampling::{Partition, Ranking, count_set, draw, draw_mask};
use super::seen::SeenRows;
use crate::config::{Config, TaskKind};
use crate::data::{BadRows, Split};
use crate::task::example::Example;
use crate::util::error::Result;

/// The most rows that are asked for when a validation or a test split is held out of the training rows.
const MAX_HELD_OUT: usize = 500;

/// The examples of each split.
///
/// If there are no validation rows, the training rows pick the step, and are reported as training rows.
#[derive(Clone, Default)]
pub struct Splits {
    pub train: Vec<Example>,
    pub validation: Vec<Example>,
    pub test: Vec<Example>,
    /// How many rows have been removed as duplicates.
    pub repeated: RepeatedRows,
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

    /// Returns the examples of the first split that has any. They are the training rows, unless those were not read.
    pub fn first_with_rows(&self) -> &[Example] {
        Split::ALL.into_iter().map(|split| self.get(split)).find(|examples| !examples.is_empty()).unwrap_or_default()
    }

    /// Iterates over the examples of all three splits.
    pub fn examples_mut(&mut self) -> impl Iterator<Item = &mut Example> {
        self.train.iter_mut().chain(&mut self.validation).chain(&mut self.test)
    }

    /// Applies `update` to each example, and moves those on which it fails to `bad_rows`. It is an error if that leaves
    /// a split empty.
    pub fn retain_ok(&mut self, bad_rows: &mut BadRows, update: impl Fn(&mut Example) -> Result<()>) -> Result<()> {
        for examples in [&mut self.train, &mut self.validation, &mut self.test] {
            let had_rows = !examples.is_empty();
            examples.retain_mut(|example| bad_rows.keep_ok(update(example)).is_some());
            if had_rows && examples.is_empty() {
                bad_rows.refuse(None)?;
            }
        }
        Ok(())
    }

    /// Returns a hash of the rows and of the files in `method.mask` and `task.schema`. Checkpoints store it.
    pub fn digest(&self, config: &Config) -> String {
        let mut hasher = blake3::Hasher::new();
        for split in Split::ALL {
            let examples = self.get(split);
            hasher.update(&(examples.len() as u64).to_le_bytes());
            for example in examples {
                hasher.update(example.row.json().as_bytes());
            }
        }
        for path in config.settings.method.mask.iter().chain(&config.settings.task.schema) {
            hasher.update(&std::fs::read(path).unwrap_or_default());
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }

    /// Removes duplicates between the splits, draws any shots, and holds out validation rows if there are none.
    ///
    /// `seen` is what the adapters that the work starts from have learned from. Nothing here depends on the seed.
    pub fn separate(&mut self, config: &Config, seen: &SeenRows) -> Result<()> {
        let test_keys = key_set(&self.test, Example::evaluation_keys);
        self.remove_duplicates(Split::Train, Example::training_keys, &test_keys);
        self.remove_duplicates(Split::Validation, Example::training_keys, &test_keys);
        if self.train.is_empty() && self.repeated.train > 0 {
            // `Task::require_examples` tells the user why no training row is left.
            return Ok(());
        }

        let shots = config.settings.task.shots;
        if let Some(shots) = shots {
            let unused = self.draw_shots(shots, Ranking::Fixed, config)?;
            if self.test.is_empty() {
                self.draw_test_from(unused, seen);
            }
        }
        self.remove_duplicates(Split::Test, Example::evaluation_keys, &seen.train);
        self.remove_duplicates(Split::Test, Example::evaluation_keys, &seen.validation);
        self.remove_duplicates(Split::Validation, Example::evaluation_keys, &seen.train);

        if self.validation.is_empty() && shots.is_none() && !self.train.is_empty() {
            self.hold_out_validation(Ranking::Fixed, &seen.train, config)?;
        }
        if !self.validation.is_empty() {
            self.separate_validation_from_train(config);
        }
        Ok(())
    }

    /// Draws the splits of a run whose checkpoint says that they came from its seed, and kept their duplicates.
    ///
    /// Such a run must resume with the same training rows. Follow this with [`Self::deduplicate_keeping_train`].
    pub fn draw_by_seed(&mut self, config: &Config) -> Result<()> {
        let ranking = Ranking::Seeded(config.settings.seed);
        if let Some(shots) = config.settings.task.shots {
            self.draw_shots(shots, ranking, config)?;
            if self.validation.is_empty() {
                self.validation.clone_from(&self.train);
            }
        }
        if self.validation.is_empty() && !self.train.is_empty() {
            self.hold_out_validation(ranking, &HashSet::new(), config)?;
        }
        Ok(())
    }

    /// Removes duplicates between the splits from validation and test alone.
    pub fn deduplicate_keeping_train(&mut self) {
        self.remove_trained_from_validation(&self.find_trained_validation_rows());
        for split in [Split::Train, Split::Validation] {
            let keys = key_set(self.get(split), Example::training_keys);
            self.remove_duplicates(Split::Test, Example::evaluation_keys, &keys);
        }
    }

    /// Adds the rows of the run that this one continues, unless a new row has the same input.
    ///
    /// Each joins the training rows if that run has `seen` it there, and otherwise the validation rows.
    pub fn add_replayed(&mut self, replayed: Vec<Example>, seen: &SeenRows) -> usize {
        let mut known_keys = HashSet::new();
        for split in Split::ALL {
            known_keys.extend(key_set(self.get(split), Example::training_keys));
        }
        let mut num_added = 0;
        for example in replayed.into_iter().filter(|example| !example.is_contaminated_by(&known_keys)) {
            let split = if example.is_contaminated_by(&seen.train) { Split::Train } else { Split::Validation };
            self.get_mut(split).push(example);
            num_added += 1;
        }
        num_added
    }

    /// Masks the replies in held-out conversations that a model is, or has been, trained on.
    ///
    /// A held-out conversation may continue one that was trained on. Only its further replies can evaluate a model.
    pub fn mask_trained_replies(&mut self, seen: &SeenRows) {
        let is_unrated_conversation = |example: &Example| {
            example.stored_conversation().is_some() && example.rating.is_none() && example.rejected.is_none()
        };
        if !self.validation.iter().chain(&self.test).any(is_unrated_conversation) {
            return;
        }
        let mut trained = key_set(&self.train, Example::training_keys);
        trained.extend(&seen.train);
        for example in self.validation.iter_mut().chain(&mut self.test) {
            if is_unrated_conversation(example) {
                example.mask_trained_replies(&trained);
            }
        }
    }

    /// Removes the test rows that an adapter was `trained` on, before it is evaluated on the test split alone.
    ///
    /// If it was trained on all of them, they become the training split instead.
    pub fn remove_trained_from_test(&mut self, trained: &HashSet<RowKey>) {
        let is_trained = find_duplicates(&self.test, Example::evaluation_keys, trained);
        if is_trained.contains(&false) {
            self.remove_rows(Split::Test, &is_trained);
        } else if !self.test.is_empty() {
            self.train = std::mem::take(&mut self.test);
            self.validation.clear();
        }
    }

    /// Removes the rows that training and validation share from one of the two.
    ///
    /// They leave validation, unless that would take most of it and training can spare them. Shots are never spared.
    fn separate_validation_from_train(&mut self, config: &Config) {
        let is_trained = self.find_trained_validation_rows();
        let is_mostly_trained = 2 * count_set(&is_trained) > self.validation.len();
        if is_mostly_trained && config.settings.task.shots.is_none() {
            let validation_keys = key_set(&self.validation, Example::evaluation_keys);
            let is_duplicate = find_duplicates(&self.train, Example::training_keys, &validation_keys);
            if is_duplicate.contains(&false) {
                self.remove_rows(Split::Train, &is_duplicate);
                return;
            }
        }
        self.remove_trained_from_validation(&is_trained);
    }

    /// Returns, for each validation row, whether it repeats a training row.
    fn find_trained_validation_rows(&self) -> Vec<bool> {
        let validation_keys = key_set(&self.validation, Example::evaluation_keys);
        let training_keys = self.train.par_iter().flat_map_iter(Example::training_keys);
        let shared_keys = training_keys.filter(|key| validation_keys.contains(key)).collect();
        find_duplicates(&self.validation, Example::evaluation_keys, &shared_keys)
    }

    /// Removes the flagged validation rows.
    ///
    /// If all are flagged, they are not counted as left out: the same rows then pick the step as training rows.
    fn remove_trained_from_validation(&mut self, is_trained: &[bool]) {
        if is_trained.contains(&false) {
            self.remove_rows(Split::Validation, is_trained);
        } else {
            self.validation.clear();
        }
    }

    /// Removes the rows of `split` that have one of their `keys` in `set`.
    fn remove_duplicates(&mut self, split: Split, keys: KeysFn, set: &HashSet<RowKey>) {
        let is_duplicate = find_duplicates(self.get(split), keys, set);
        self.remove_rows(split, &is_duplicate);
    }

    /// Removes the flagged rows of `split`, and counts them in `self.repeated`.
    fn remove_rows(&mut self, split: Split, is_duplicate: &[bool]) {
        let mut flags = is_duplicate.iter();
        self.get_mut(split).retain(|_| flags.next() != Some(&true));
        let num_removed = count_set(is_duplicate);
        match split {
            Split::Train => self.repeated.train += num_removed,
            Split::Validation => self.repeated.validation += num_removed,
            Split::Test => self.repeated.test += num_removed,
        }
    }

    /// Makes `shots` rows the whole training split, and returns the training rows that were not drawn.
    ///
    /// If there are no training rows, the shots are taken out of the test split.
    fn draw_shots(&mut self, shots: usize, ranking: Ranking, config: &Config) -> Result<Vec<Example>> {
        let from_test = self.train.is_empty();
        let source = std::mem::take(if from_test { &mut self.test } else { &mut self.train });
        let available = source.len();
        let Partition { mut drawn, rest } = draw(source, shots, ranking);
        if shots > available || (from_test && rest.is_empty()) {
            let help = "ask for fewer; shots come from the training rows, or else from the test rows, of which some must remain";
            return Err(config.error("task.shots", format!("there are only {available} rows to draw from"), help));
        }
        drawn.truncate(shots);
        self.train = drawn;
        if from_test {
            self.test = rest;
            return Ok(Vec::new());
        }
        Ok(rest)
    }

    /// Draws the test split from the training rows that are `unused` as shots.
    fn draw_test_from(&mut self, mut unused: Vec<Example>, seen: &SeenRows) {
        let validation_keys = key_set(&self.validation, Example::training_keys);
        unused.retain(|example| {
            !example.is_contaminated_by(&validation_keys) && !example.is_contaminated_by(&seen.train)
        });
        self.test = draw(unused, MAX_HELD_OUT, Ranking::Fixed).drawn;
        let shot_keys = key_set(&self.train, Example::training_keys);
        self.remove_duplicates(Split::Test, Example::evaluation_keys, &shot_keys);
    }

    /// Moves a tenth of the training rows to validation. None of them is one that an earlier adapter was `trained` on.
    fn hold_out_validation(&mut self, ranking: Ranking, trained: &HashSet<RowKey>, config: &Config) -> Result<()> {
        let count = (self.train.len() / 10).clamp(1, MAX_HELD_OUT);
        let is_trained = find_duplicates(&self.train, Example::evaluation_keys, trained);
        let candidate_rows: Vec<usize> = (0..self.train.len()).filter(|&row| !is_trained[row]).collect();
        let candidates: Vec<&Example> = candidate_rows.iter().map(|&row| &self.train[row]).collect();
        let mut is_held_out = vec![false; self.train.len()];
        for (&row, is_drawn) in candidate_rows.iter().zip(draw_mask(&candidates, count, ranking)) {
            is_held_out[row] = is_drawn;
        }
        if ranking == Ranking::Fixed && config.settings.task.kind == TaskKind::Choice {
            keep_every_label_in_training(&self.train, &mut is_held_out);
        }
        let partition = Partition::new(std::mem::take(&mut self.train), &is_held_out);
        self.validation = partition.drawn;
        self.train = partition.rest;
        if self.train.is_empty() {
            let help = "add rows with other inputs, or set `task.validation`";
            return Err(config.error("task.train", "there are too few rows to split validation rows off", help));
        }
        Ok(())
    }
}

/// Takes back the rows of a rare label that would all be held out, unless that leaves no validation row.
fn keep_every_label_in_training(examples: &[Example], is_held_out: &mut [bool]) {
    let rows = || examples.iter().zip(is_held_out.iter());
    let trained_labels: HashSet<&str> =
        rows().filter(|(_, is_held_out)| !**is_held_out).map(|(example, _)| example.target.as_str()).collect();
    let stays_held_out: Vec<bool> =
        rows().map(|(example, &is_held_out)| is_held_out && trained_labels.contains(example.target.as_str())).collect();
    if stays_held_out.contains(&true) {
        is_held_out.copy_from_slice(&stays_held_out);
    }
}
