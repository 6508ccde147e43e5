//! Chooses what the model is to learn from a table of texts and other columns, and the kind of task that suits it.
//!
//! A name such as `label` or `answer` settles it. Without one, the values do, or the user is asked.

use std::collections::HashSet;

use super::evidence::{are_twins, contains_answer, predictability};
use super::inputs::{
    has_name_of_input, is_numbered_option, is_passage, is_rejected_reply, is_usual_input, text_columns, without_leaks,
};
use super::options::{InitOptions, Outcome, Reading, Teacher};
use super::profile::{Column, Content, MAX_RATING_LABELS, Profile};
use crate::config::TaskKind;
use crate::data::parse_flag;
use crate::task::label_key;

const LABEL_NAMES: &[&str] = &["label", "labels", "target"];
const ANSWER_NAMES: &[&str] = &["answer", "answers", "aliases"];
pub const REPLY_NAMES: &[&str] = &["completion", "response", "output", "reply", "generation", "assistant"];
/// These names decide only between columns of labels that the text tells nothing of, as in a small file.
const CLASS_NAMES: &[&str] = &["category", "class", "intent", "sentiment", "topic", "rating", "stars", "score"];
const REWARD_NAMES: &[&str] = &["reward", "rewards"];
const RATING_NAMES: &[&str] = &["rating", "score", "return", "stars"];
/// The text predicts a column if it beats chance by this many standard errors.
const PREDICTED: f64 = 3.0;
/// It tells nothing of a column if it beats chance by fewer than this. In between, the rows are too few to say.
const UNRELATED: f64 = 1.5;
/// The most columns that a question offers.
const MAX_READINGS: usize = 8;

/// What the model learns.
pub enum Goal<'a> {
    /// To give this column's value. The reason says why it is this one, where its values decided.
    Answer {
        target: &'a Column,
        reason: Option<String>,
    },
    /// To write texts or `output`s that are rated well.
    Rated {
        rating: &'a Column,
        output: Option<&'a Column>,
    },
    PlainText,
}

impl<'a> Goal<'a> {
    fn answer(target: &'a Column) -> Outcome<Self> {
        Outcome::Clear(Self::Answer { target, reason: None })
    }
}

/// Returns the column of numbers whose name says that it rates the rows.
pub fn find_rating(profile: &Profile) -> Option<&Column> {
    let column = profile.first_named(REWARD_NAMES).or_else(|| profile.first_named(RATING_NAMES))?;
    let is_reward = column.is_named(REWARD_NAMES);
    let is_rating = column.is_numeric() && (is_reward || column.content != Content::Constant);
    (is_rating || (is_reward && is_binary(column))).then_some(column)
}

fn is_binary(column: &Column) -> bool {
    column.filled().all(|value| parse_flag(&value.into()).is_some())
}

/// Chooses the goal for a table.
pub struct GoalChooser<'a> {
    pub profile: &'a Profile,
    pub options: &'a InitOptions,
    /// The columns that the user has named as inputs, and those that mark rows as not to be trained.
    pub taken: Vec<&'a Column>,
}

impl<'a> GoalChooser<'a> {
    pub fn choose(&self) -> Outcome<Goal<'a>> {
        let options = self.options;
        let target = options.target.as_deref().and_then(|name| self.profile.get(name));
        let reply = self.free_named(REPLY_NAMES).or_else(|| self.free_named(&["dialogue"]));
        if let Some(rating) = options.reward.as_deref().and_then(|name| self.profile.get(name)) {
            let second_text = || self.texts(None).get(1).copied().filter(|_| options.inputs.is_empty());
            let output = target.or(reply).or_else(|| self.free_named(ANSWER_NAMES)).or_else(second_text);
            return Outcome::Clear(Goal::Rated { rating, output });
        }
        if let Some(target) = target {
            return Goal::answer(target);
        }
        if options.kind == Some(TaskKind::Text) {
            return Outcome::Clear(Goal::PlainText);
        }
        if let Some(teacher) = &options.teacher {
            return self.reference_for(teacher, reply).map_or(Outcome::Clear(Goal::PlainText), Goal::answer);
        }

        let rating = find_rating(self.profile).filter(|column| options.kind.is_none() && self.is_free(column));
        let label = self.free_named(LABEL_NAMES).map(|label| self.textual_twin(label));
        let answer = self.free_named(ANSWER_NAMES).or(reply).or_else(|| self.free_named(&["solution"]));
        // Of a pair of replies the better is imitated, if it has a prompt apart from it.
        let answer =
            answer.or_else(|| self.free_named(&["chosen"]).filter(|chosen| !self.texts(Some(chosen)).is_empty()));
        // `target` may also be what a text is about, with the labels beside it.
        if let Some(label) = label.filter(|label| label.is_named(&["target"]) && label.content == Content::Label) {
            let is_rival = |other: &&Column| {
                self.is_free(other)
                    && other.index > label.index
                    && other.content == Content::Label
                    && !are_twins(label, other)
            };
            let labels: Vec<&Column> =
                [label].into_iter().chain(self.profile.columns.iter().filter(is_rival)).collect();
            if labels.len() > 1 {
                return self.ask_about(&labels, None, false);
            }
        }
        match (label, answer, rating) {
            (None, _, Some(rating)) if reply.is_some() => Outcome::Clear(Goal::Rated { rating, output: reply }),
            (None, Some(answer), Some(rating)) => self.ask_about(&[answer], Some(rating), false),
            (Some(label), _, Some(rating)) if rating.is_named(REWARD_NAMES) => {
                self.ask_about(&[label], Some(rating), false)
            }
            (Some(label), Some(answer), _) if !are_twins(label, answer) => {
                self.ask_about_label_and_answer(label, answer)
            }
            (Some(target), _, _) | (None, Some(target), None) => Goal::answer(target),
            (None, None, _) => self.choose_by_values(rating),
        }
    }

    /// Returns the column that a distillation can be judged by. It needs none, so none is guessed from how well the
    /// text predicts it.
    fn reference_for(&self, teacher: &Teacher, reply: Option<&'a Column>) -> Option<&'a Column> {
        if teacher.labels().is_empty() {
            return self.free_named(ANSWER_NAMES).or(reply).or_else(|| self.free_named(LABEL_NAMES));
        }
        let known_keys: HashSet<String> = teacher.labels().iter().map(|label| label_key(label)).collect();
        let holds_known_labels = |column: &&Column| {
            column.content != Content::Empty && column.filled().all(|value| known_keys.contains(&label_key(value)))
        };
        self.profile.columns.iter().filter(|column| self.is_free(column)).find(holds_known_labels)
    }

    fn is_free(&self, column: &Column) -> bool {
        self.taken.iter().all(|taken| taken.index != column.index)
    }

    fn free_named(&self, names: &[&str]) -> Option<&'a Column> {
        names.iter().find_map(|name| self.profile.first_named(&[name]).filter(|column| self.is_free(column)))
    }

    /// Returns the column that has the same labels in words, if these are numbers. Words tell a model what is meant.
    fn textual_twin(&self, label: &'a Column) -> &'a Column {
        let is_twin =
            |other: &&Column| self.is_free(other) && !other.is_numeric() && other.is_short() && are_twins(label, other);
        if label.is_numeric() { self.profile.columns.iter().find(is_twin).unwrap_or(label) } else { label }
    }

    /// Returns the texts from which a `target` would be learned.
    fn texts(&self, target: Option<&Column>) -> Vec<&'a Column> {
        if !self.options.inputs.is_empty() {
            return self.options.inputs.iter().filter_map(|name| self.profile.get(name)).collect();
        }
        let texts = text_columns(self.profile, target);
        match target {
            Some(target) => without_leaks(&texts, target),
            None => texts,
        }
    }

    fn choose_by_values(&self, rating: Option<&'a Column>) -> Outcome<Goal<'a>> {
        let texts = self.texts(None);
        if texts.is_empty() {
            return Outcome::Clear(Goal::PlainText);
        }
        let is_candidate =
            |column: &&Column| self.is_free(column) && texts.iter().all(|text| text.index != column.index);
        let candidates: Vec<&Column> = self.profile.columns.iter().filter(is_candidate).collect();
        let is_graded = |rating: &&Column| {
            rating.is_named(REWARD_NAMES) || rating.num_distinct > MAX_RATING_LABELS || !rating.holds_labels()
        };
        let rating = rating.filter(is_graded);

        let mut labels: Vec<&Column> = Vec::new();
        for &column in candidates.iter().filter(|column| column.content == Content::Label) {
            let column = self.textual_twin(column);
            let is_rating = rating.is_some_and(|rating| rating.index == column.index);
            if !is_rating && !labels.iter().any(|label| are_twins(label, column)) {
                labels.push(column);
            }
        }
        // A column that only some rows have is the target only if there is no other, as in a file that is half labelled.
        if labels.iter().any(|label| label.is_dense()) {
            labels.retain(|label| label.is_dense());
        }
        if labels.iter().any(|label| !is_usual_input(label)) {
            labels.retain(|label| !is_usual_input(label));
        }
        if !labels.is_empty() {
            return self.choose_among_labels(&labels, rating);
        }
        if let Some(rating) = rating {
            // The rating of a pair of texts may be their similarity.
            if texts.len() > 1 && self.options.inputs.is_empty() {
                return self.ask_about(&[rating], Some(rating), false);
            }
            return Outcome::Clear(Goal::Rated { rating, output: None });
        }

        let may_be_answer = |column: &&Column| {
            let kinds = [Content::Text, Content::Phrase, Content::Number, Content::List, Content::Object];
            (column.is_dense() || column.lists_labels)
                && kinds.contains(&column.content)
                && !column.is_named(&["meta", "metadata"])
                && !is_rejected_reply(column)
        };
        let mut answers: Vec<&Column> = candidates.into_iter().filter(may_be_answer).collect();
        if self.options.inputs.is_empty() {
            // The first text is an input, unless a later one has the name of one.
            let has_later_input = texts.iter().skip(1).any(|text| has_name_of_input(text));
            answers.extend(texts.iter().skip(usize::from(!has_later_input)).filter(|text| !has_name_of_input(text)));
            if has_later_input && !answers.is_empty() {
                return self.ask_about(&answers, None, true);
            }
        }
        let asks_questions = texts.first().is_some_and(|text| text.holds_questions());
        match answers[..] {
            [] => Outcome::Clear(Goal::PlainText),
            [only] if self.options.kind.is_some() || asks_questions => Goal::answer(only),
            [only] if only.content == Content::Number => self.ask_about(&answers, Some(only), true),
            // A deep structure below a title is more likely the data themselves.
            [only]
                if only.content == Content::List
                    && !only.lists_answers
                    && !only.lists_labels
                    && texts[0].content != Content::Text =>
            {
                self.ask_about(&answers, None, true)
            }
            [only] if only.content != Content::Phrase || texts[0].content != Content::Text => Goal::answer(only),
            _ => self.ask_about(&answers, None, true),
        }
    }

    fn choose_among_labels(&self, labels: &[&'a Column], rating: Option<&'a Column>) -> Outcome<Goal<'a>> {
        let mut candidates = labels.to_vec();
        let mut reason = None;
        if labels.len() > 1 || rating.is_some() {
            let scores: Vec<f64> = labels.iter().map(|label| predictability(&self.texts(Some(label)), label)).collect();
            let scoring_over = |bound: f64| -> Vec<&Column> {
                labels.iter().zip(&scores).filter(|(_, score)| **score > bound).map(|(label, _)| *label).collect()
            };
            let with_class_name: Vec<&Column> =
                labels.iter().copied().filter(|label| label.is_named(CLASS_NAMES)).collect();
            let is_rest_unrelated = scoring_over(UNRELATED).len() == 1 && with_class_name.is_empty();
            match (&scoring_over(PREDICTED)[..], &with_class_name[..]) {
                // A text always tells its own language.
                ([only], _)
                    if only.is_named(CLASS_NAMES) || (is_rest_unrelated && !only.is_named(&["lang", "language"])) =>
                {
                    reason = (labels.len() > 1).then(|| "the text predicts these, and no other labels".to_owned());
                    candidates = vec![only];
                }
                ([], [_]) if rating.is_none() => candidates = with_class_name,
                _ => return self.ask_about(labels, rating, self.is_corpus()),
            }
        } else if self.is_corpus()
            && !labels[0].is_named(CLASS_NAMES)
            && predictability(&self.texts(None), labels[0]) < PREDICTED
        {
            return self.ask_about(labels, None, true);
        }
        let label = candidates[0];
        // A further text may be a reply to the first, and the labels no more than its topic.
        let texts = self.texts(Some(label));
        let replies = texts
            .iter()
            .skip(1)
            .filter(|text| self.options.inputs.is_empty() && !is_usual_input(text) && !is_numbered_option(text));
        let is_verdict =
            label.is_named(RATING_NAMES) || is_binary(label) || texts.iter().all(|text| text.index > label.index);
        candidates.extend(replies.filter(|_| !is_verdict));
        if candidates.len() > 1 && self.options.kind != Some(TaskKind::Choice) {
            return self.ask_about(&candidates, None, false);
        }
        Outcome::Clear(Goal::Answer { target: label, reason })
    }

    /// Returns whether the table looks like documents with their metadata.
    fn is_corpus(&self) -> bool {
        let is_document = |text: &&Column| {
            text.is_named(&["text", "content"]) && (text.mean_chars() > 500.0 || self.profile.columns.len() > 3)
        };
        self.options.kind.is_none() && self.texts(None).iter().any(is_document)
    }

    fn answer_reading(&self, target: &Column) -> Reading {
        let description = match target.content {
            Content::Label => format!("name the `{}`, one of {} labels", target.name, target.num_distinct),
            Content::Number => format!("answer with the number in `{}`", target.name),
            _ => format!("answer with `{}`", target.name),
        };
        self.options.reading(description, |options| options.target = Some(target.name.clone()))
    }

    fn rated_reading(&self, rating: &Column) -> Reading {
        let description = format!("write what `{}` rates well, by ILQL", rating.name);
        self.options.reading(description, |options| options.reward = Some(rating.name.clone()))
    }

    fn ask_about(&self, targets: &[&Column], rating: Option<&Column>, offers_plain_text: bool) -> Outcome<Goal<'a>> {
        let mut readings: Vec<Reading> = rating.map(|rating| self.rated_reading(rating)).into_iter().collect();
        readings.extend(targets.iter().take(MAX_READINGS).map(|target| self.answer_reading(target)));
        if offers_plain_text {
            readings
                .push(self.options.reading("imitate the text itself", |options| options.kind = Some(TaskKind::Text)));
        }
        Outcome::ask("the values do not tell what the model is to learn", readings)
    }

    fn ask_about_label_and_answer(&self, label: &Column, answer: &Column) -> Outcome<Goal<'a>> {
        let mut readings = vec![self.answer_reading(answer), self.answer_reading(label)];
        if is_binary(label) {
            readings[0].options.train_flag = Some(String::new());
            let description =
                format!("answer with `{}`, learning from the rows whose `{}` is true or 1", answer.name, label.name);
            readings.push(self.options.reading(description, |options| {
                options.target = Some(answer.name.clone());
                options.train_flag = Some(label.name.clone());
            }));
        }
        Outcome::ask(format!("both `{}` and `{}` could be the target", answer.name, label.name), readings)
    }
}

/// Returns the kind of task in which a model answers `inputs` with `target`.
pub fn kind_for(inputs: &[&Column], target: &Column) -> TaskKind {
    let is_answer = target.is_named(ANSWER_NAMES);
    if matches!(target.content, Content::List | Content::Object | Content::Turns) {
        let is_one_label = target.is_named(LABEL_NAMES)
            && target.lists_answers
            && target.filled().all(|json| !json.contains(',') && json != "[]");
        return match target.lists_answers && is_answer {
            true => TaskKind::Exact,
            false if is_one_label => TaskKind::Choice,
            false if target.lists_labels => TaskKind::MultiLabel,
            false if target.content == Content::Turns => TaskKind::Chat,
            false => TaskKind::Json,
        };
    }
    // GSM8K puts its result after `####`, and MATH in `\boxed`.
    if target.mostly(|value| value.contains("\n#### ") || value.starts_with("#### ")) {
        return TaskKind::Number;
    }
    let is_formula = |value: &str| value.contains(['\\', '^']) || !value.contains(char::is_alphabetic);
    let has_formulas =
        target.is_short() && target.share(is_formula) >= 0.8 && target.share(|value| value.contains('\\')) >= 0.1;
    if target.mostly(|value| value.contains("\\boxed")) || (has_formulas && !target.is_named(LABEL_NAMES)) {
        return TaskKind::Math;
    }

    let is_extracted =
        inputs.len() > 1 && inputs.iter().any(|text| is_passage(text, inputs, target) && contains_answer(text, target));
    // In a small file, most labels may occur only once.
    let has_few_labels = target.is_named(LABEL_NAMES)
        && target.is_short()
        && (2..target.filled().count().min(20)).contains(&target.num_distinct);
    let names_option = inputs.iter().any(|input| is_numbered_option(input));
    let is_open_answer =
        is_answer && !names_option && (target.is_numeric() || target.num_distinct > 20 || is_extracted);
    let is_sentence_reply = target.content == Content::Text && target.is_named(REPLY_NAMES);
    if (target.holds_labels() || has_few_labels) && !is_open_answer && !is_sentence_reply {
        TaskKind::Choice
    } else if target.is_numeric() {
        TaskKind::Number
    } else if target.is_short() && (target.mean_chars() < 20.0 || is_extracted) && target.content != Content::Constant {
        TaskKind::Exact
    } else {
        TaskKind::Chat
    }
}
