//! The sections of the HTML report that help to improve the data of a task with labels or fields.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::changes::{TEXT_TABLE, column, table_row};
use crate::config::TaskKind;
use crate::linear::expected_calibration_error;
use crate::report::plot::{Axis, Content, Figure, Panel, Series};
use crate::report::{Html, Section, Tint, format_number, paragraph, table};
use crate::task::{EvalResults, Item, Suspect, items_in, label_key};

/// The most labels in a confusion matrix.
const MAX_MATRIX_LABELS: usize = 40;
const MAX_CONFUSIONS: usize = 15;
const MAX_SHOWN_SUSPECTS: usize = 200;
const THRESHOLDS: [f64; 7] = [0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99];

/// The tuned model's replies, taken apart into labels or fields.
pub struct ItemReport<'a> {
    kind: TaskKind,
    labels: &'a [String],
    /// The spelling of each label, by its key.
    spellings: BTreeMap<String, &'a str>,
    rows: Vec<RowItems>,
}

struct RowItems {
    expected: BTreeSet<Item>,
    found: BTreeSet<Item>,
}

#[derive(Default, Clone, Copy)]
struct Counts {
    expected: usize,
    found: usize,
    right: usize,
}

impl Counts {
    fn f1(self) -> f64 {
        2.0 * self.right as f64 / (self.expected + self.found) as f64
    }
}

impl<'a> ItemReport<'a> {
    /// Returns `None` for a task that has neither labels nor fields, or if no reply was generated.
    pub fn new(kind: TaskKind, labels: &'a [String], tuned: &EvalResults) -> Option<Self> {
        if !kind.has_labels() && !kind.has_schema() {
            return None;
        }
        let mut rows = Vec::new();
        for row in tuned.rows().iter().filter(|row| row.contains_key("text")) {
            let items = |key| items_in(column(row, key), kind).unwrap_or_default();
            rows.push(RowItems { expected: items("target"), found: items("text") });
        }
        let spellings = labels.iter().map(|label| (label_key(label), label.as_str())).collect();
        (!rows.is_empty()).then_some(Self { kind, labels, spellings, rows })
    }

    fn name<'b>(&'b self, key: &'b str) -> &'b str {
        self.spellings.get(key).copied().unwrap_or(key)
    }

    fn noun(&self) -> &'static str {
        if self.kind == TaskKind::Json { "field" } else { "label" }
    }

    /// Returns the precision and the recall of each label or field.
    pub fn scores(&self) -> Section {
        let mut counts = BTreeMap::<&str, Counts>::new();
        for RowItems { expected, found } in &self.rows {
            for item in expected.union(found) {
                let count = counts.entry(self.name(&item.name)).or_default();
                count.expected += usize::from(expected.contains(item));
                count.found += usize::from(found.contains(item));
                count.right += usize::from(expected.contains(item) && found.contains(item));
            }
        }
        let mut counts: Vec<(&str, Counts)> = counts.into_iter().collect();
        counts.sort_by(|(_, left), (_, right)| left.f1().total_cmp(&right.f1()));
        let macro_f1 = counts.iter().map(|(_, count)| count.f1()).sum::<f64>() / counts.len().max(1) as f64;

        let share = |part: usize, whole: usize| match whole {
            0 => Html::text("–"),
            _ => Html::text(format_number(part as f64 / whole as f64)),
        };
        let rows = counts.iter().map(|&(name, count)| {
            let Counts { expected, found, right } = count;
            let cells = [
                share(right, found),
                share(right, expected),
                Html::text(format_number(count.f1())),
                Html::text(expected),
            ];
            [Html::excerpt(name).wrap_in("th"), table_row(cells)].into_iter().collect()
        });
        let noun = self.noun();
        let intro = format!(
            "The weakest {noun} comes first. Precision is the share of the model's answers that are right, and recall \
             the share of the true ones that it finds. The mean F1 score over the {noun}s is {macro_f1:.3}."
        );
        let title = if self.kind == TaskKind::Json { "Fields" } else { "Labels" };
        Section::new(title, [paragraph(intro), table("table", [noun, "precision", "recall", "F1", "rows"], rows)])
    }

    /// Returns the commonest mistakes, and for a choice among few labels the confusion matrices.
    pub fn confusions(&self, base: &EvalResults, tuned: &EvalResults, base_name: &str) -> Section {
        let mut counts = BTreeMap::<[String; 2], usize>::new();
        for mistake in self.rows.iter().flat_map(|row| self.mistakes_in(row)) {
            *counts.entry(mistake).or_default() += 1;
        }
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by_key(|&(_, count)| Reverse(count));
        let rows = counts.iter().take(MAX_CONFUSIONS).map(|([target, reply], count)| {
            table_row([Html::excerpt(target), Html::excerpt(reply), Html::text(count)])
        });
        let mut parts = match counts.is_empty() {
            true => vec![paragraph("The tuned model makes no mistake on these rows.")],
            false => vec![
                paragraph("The tuned model's commonest mistakes:"),
                table(TEXT_TABLE, ["target", "reply", "rows"], rows),
            ],
        };
        if self.kind == TaskKind::Choice && self.labels.len() <= MAX_MATRIX_LABELS {
            parts.extend([
                paragraph("Each row is a true label, and each column a reply. The tuned model:"),
                confusion_matrix(self.labels, tuned),
                paragraph(format!("The {base_name} model:")),
                confusion_matrix(self.labels, base),
            ]);
        }
        Section::new("Confusion", parts)
    }

    /// Returns each mistake of a row as what the target has, and what the reply has in its place.
    fn mistakes_in(&self, RowItems { expected, found }: &RowItems) -> Vec<[String; 2]> {
        const NOTHING: &str = "(nothing)";
        let mut unexplained: Vec<&Item> = found.difference(expected).collect();
        let mut mistakes = Vec::new();
        for missed in expected.difference(found) {
            // A field is confused with the one that got its value, or else it has another value itself.
            let has_its_value = unexplained.iter().position(|extra| extra.value == missed.value);
            let has_its_name = unexplained.iter().position(|extra| extra.name == missed.name);
            let instead = match has_its_value.or(has_its_name).map(|position| unexplained.remove(position)) {
                Some(extra) if extra.name == missed.name => "(another value)",
                Some(extra) => self.name(&extra.name),
                None => NOTHING,
            };
            mistakes.push([self.name(&missed.name).to_owned(), instead.to_owned()]);
        }
        mistakes.extend(unexplained.iter().map(|extra| [NOTHING.to_owned(), self.name(&extra.name).to_owned()]));
        mistakes
    }
}

fn confusion_matrix(labels: &[String], results: &EvalResults) -> Html {
    let mut rows = Vec::new();
    for target in labels {
        let with_target = results.rows().iter().filter(|row| column(row, "target") == target);
        let replies: Vec<&str> = with_target.map(|row| column(row, "text")).collect();
        let mut cells = vec![Html::excerpt(target).wrap_in("th")];
        for label in labels {
            let count = replies.iter().filter(|reply| *reply == label).count();
            let content = if count > 0 { Html::text(count) } else { Html::default() };
            let tint = if label == target { Tint::Good } else { Tint::Bad };
            cells.push(content.tinted_cell(count as f64 / replies.len().max(1) as f64, tint));
        }
        rows.push(cells.into_iter().collect());
    }
    let header = [""].into_iter().chain(labels.iter().map(String::as_str));
    table(r#"table class="matrix""#, header, rows)
}

/// Returns the section on accuracy against coverage, or `None` if the answers have no probabilities.
pub fn confidence_section(tuned: &EvalResults) -> Option<Section> {
    const MAX_POINTS: usize = 200;
    let mut answers = tuned.confidences();
    if answers.is_empty() {
        return None;
    }
    answers.sort_by(|(left, _), (right, _)| right.total_cmp(left));
    let coverage_of = |count: usize| count as f64 / answers.len() as f64;
    let accuracy_of =
        |count: usize| answers[..count].iter().filter(|(_, is_right)| *is_right).count() as f64 / count as f64;

    let mut rows = Vec::new();
    for threshold in THRESHOLDS {
        let count = answers.partition_point(|&(probability, _)| probability >= threshold);
        if count > 0 {
            let cells = [coverage_of(count), accuracy_of(count)].map(|share| Html::text(format_number(share)));
            rows.push([Html::text(threshold).wrap_in("th"), table_row(cells)].into_iter().collect());
        }
    }
    // The first few answers would make the curve jump about.
    let counts = (answers.len().div_ceil(20)..=answers.len()).rev().step_by(answers.len().div_ceil(MAX_POINTS));
    let by_coverage = Series::new("", counts.clone().map(|count| [coverage_of(count), accuracy_of(count)]));
    let by_threshold = [
        Series::new("accuracy", counts.clone().map(|count| [answers[count - 1].0, accuracy_of(count)])),
        Series::new("coverage", counts.map(|count| [answers[count - 1].0, coverage_of(count)])),
    ];
    let panels = [
        Panel::new(
            "Accuracy against coverage",
            Axis::new("coverage"),
            Axis::new(""),
            Content::Lines(vec![by_coverage]),
        ),
        Panel::new(
            "Both against the threshold",
            Axis::new("threshold"),
            Axis::new(""),
            Content::Lines(by_threshold.into()),
        ),
    ];
    let intro = format!(
        "If only answers of at least some probability are accepted, coverage is the share of the rows that keep theirs, \
         and accuracy the share of those answers that are wholly right. Probability and accuracy differ by {:.3} on \
         average, which is the expected calibration error.",
        expected_calibration_error(answers.iter().copied())
    );
    let thresholds = table("table", ["threshold", "coverage", "accuracy"], rows);
    Some(Section::new("Confidence", [paragraph(intro), Html::figure(&Figure::new(2, panels)), thresholds]))
}

pub fn suspects_section(suspects: &[Suspect]) -> Section {
    let mut intro = format!(
        "These {} training rows, a tenth of all, have the labels that seem least likely to a model which has not seen \
         them. Many are only hard, so check them from the top.",
        suspects.len()
    );
    if suspects.len() > MAX_SHOWN_SUSPECTS {
        intro += &format!(" Here are {MAX_SHOWN_SUSPECTS}; outputs/suspects.jsonl has all.");
    }
    let rows = suspects.iter().take(MAX_SHOWN_SUSPECTS).map(|suspect| {
        let texts = [suspect.input, suspect.target, &suspect.suggested].map(Html::excerpt);
        table_row(
            texts.into_iter().chain([Html::text(format_number(suspect.probability)), Html::excerpt(&suspect.location)]),
        )
    });
    let headings = ["input", "label", "suggested", "probability of the label", "place"];
    Section::new("Possibly mislabelled", [paragraph(intro), table(TEXT_TABLE, headings, rows)])
}
