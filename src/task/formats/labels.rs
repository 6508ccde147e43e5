//! Works out the labels of a `choice` or a `multi_label` task, however its rows spell them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde_json::{Value, json};

use super::label_lists::{format_labels, parse_labels};
use crate::config::{Config, TaskKind};
use crate::data::BadRows;
use crate::task::example::Example;
use crate::task::splits::{Split, Splits};
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::fold_name;

/// Returns what all spellings of one label have in common.
///
/// It ignores letter case, spacing, a full stop after a word, and the way in which a spreadsheet writes a whole number.
pub fn label_key(label: &str) -> String {
    let label = simplify_integer(&fold_name(label)).split_whitespace().collect::<Vec<_>>().join(" ");
    match label.strip_suffix('.') {
        Some(words) if words.ends_with(char::is_alphabetic) => words.to_owned(),
        _ => label,
    }
}

/// Removes the `.0` or the exponent that a spreadsheet may give a whole number.
///
/// Labels such as `01` and `1.10` may be codes, and stay as they are.
fn simplify_integer(label: &str) -> String {
    let looks_like_float = label.contains('.') || (label.contains(['e', 'E']) && label.contains('+'));
    match label.parse::<f64>() {
        Ok(number) if looks_like_float && number.fract() == 0.0 && number.abs() < 1e15 => number.to_string(),
        _ => label.to_owned(),
    }
}

/// Returns the labels in a target, as they are spelt there.
pub fn labels_in(target: &str, kind: TaskKind) -> Vec<String> {
    if kind == TaskKind::MultiLabel { parse_labels(target) } else { vec![target.to_owned()] }
}

/// Finds a task's labels under any of their spellings.
pub struct LabelIndex<'a> {
    labels: &'a [String],
    index_by_key: HashMap<String, usize>,
}

impl<'a> LabelIndex<'a> {
    pub fn new(labels: &'a [String]) -> Self {
        Self { labels, index_by_key: labels.iter().map(|label| label_key(label)).zip(0..).collect() }
    }

    pub fn get(&self, spelling: &str) -> Option<usize> {
        self.index_by_key.get(&label_key(spelling)).copied()
    }

    /// Returns the indices of an example's labels in ascending order. It is an error if one is unknown.
    pub fn indices_in(&self, example: &Example, kind: TaskKind) -> Result<Vec<usize>> {
        let mut indices = BTreeSet::new();
        for spelling in labels_in(&example.target, kind) {
            let Some(index) = self.get(&spelling) else {
                let problem = format!("{} is not one of the task's labels", excerpt(&spelling));
                let suggestion = did_you_mean(&spelling, self.labels);
                let help = format!("list it in `task.labels`, or correct the row: {suggestion}");
                return Err(Error::input(&example.row.location, problem, help));
            };
            indices.insert(index);
        }
        Ok(indices.into_iter().collect())
    }

    /// Rewrites an example's target with the labels' own spelling and order.
    pub fn respell(&self, example: &mut Example, kind: TaskKind) -> Result<()> {
        let labels: Vec<&String> =
            self.indices_in(example, kind)?.into_iter().map(|index| &self.labels[index]).collect();
        example.target = if kind == TaskKind::MultiLabel { format_labels(&labels) } else { labels[0].clone() };
        Ok(())
    }
}

/// Returns the schema of a `multi_label` task's replies. A list may be a little longer than that of any of the
/// `examples`, which keeps an untrained model from repeating itself.
pub fn label_list_schema<'a>(labels: &[String], examples: impl Iterator<Item = &'a Example>) -> Value {
    const SPARE_ITEMS: usize = 2;
    let longest = examples.map(|example| parse_labels(&example.target).len()).max();
    let max_items = labels.len().min(longest.unwrap_or(0) + SPARE_ITEMS);
    json!({ "type": "array", "items": { "enum": labels }, "maxItems": max_items })
}

/// Returns the task's labels, and rewrites every target to the spelling of its label.
///
/// Unless the config lists the labels, they are those that are `known` from an earlier run, and then the others in the
/// first split that has any.
pub fn resolve_labels(
    config: &Config,
    known: &[String],
    splits: &mut Splits,
    bad_rows: &mut BadRows,
    monitor: &dyn Monitor,
) -> Result<Vec<String>> {
    let kind = config.settings.task.kind;
    let labels = match &config.settings.task.labels {
        Some(labels) => labels.clone(),
        None => infer_labels(known, splits, kind, monitor),
    };
    if labels.len() < 2 {
        let problem = format!("a choice needs at least two labels, and there are {labels:?}");
        let help = "list the labels with this key, or add rows with other labels";
        return Err(config.error("task.labels", problem, help));
    }
    let mut keys = HashSet::new();
    for label in &labels {
        if !keys.insert(label_key(label)) {
            let problem = format!("{} is listed twice, letter case aside", excerpt(label));
            return Err(config.error("task.labels", problem, "list each label once"));
        }
    }
    let index = LabelIndex::new(&labels);
    // Only the rows of a distillation can lack a label.
    splits
        .retain_ok(bad_rows, |example| if example.target.is_empty() { Ok(()) } else { index.respell(example, kind) })?;
    Ok(labels)
}

fn infer_labels(known: &[String], splits: &Splits, kind: TaskKind, monitor: &dyn Monitor) -> Vec<String> {
    let has_labels = |examples: &&[Example]| examples.iter().any(|example| !example.target.is_empty());
    let examples = Split::ALL.into_iter().map(|split| splits.get(split)).find(has_labels).unwrap_or_default();
    let counts = count_labels(examples, kind);
    if known.is_empty() && kind == TaskKind::Choice {
        warn_of_rare_labels(&counts, examples, monitor);
    }
    let known_keys: HashSet<String> = known.iter().map(|label| label_key(label)).collect();
    let found = counts.iter().map(|count| simplify_integer(&count.commonest_spelling));
    known.iter().cloned().chain(found.filter(|label| !known_keys.contains(&label_key(label)))).collect()
}

#[derive(Default)]
struct LabelCount {
    commonest_spelling: String,
    /// The number of rows with the label, in any spelling.
    num_rows: usize,
}

/// Counts the rows of each label, and returns the labels in the order of their keys.
fn count_labels(examples: &[Example], kind: TaskKind) -> Vec<LabelCount> {
    let mut rows_by_spelling: HashMap<String, usize> = HashMap::new();
    for spelling in examples
        .iter()
        .filter(|example| !example.target.is_empty())
        .flat_map(|example| labels_in(&example.target, kind))
    {
        *rows_by_spelling.entry(spelling).or_default() += 1;
    }
    // The commonest spelling comes last, and of two equally common ones, that which sorts last.
    let mut spellings: Vec<(usize, String)> =
        rows_by_spelling.into_iter().map(|(spelling, num_rows)| (num_rows, spelling)).collect();
    spellings.sort_unstable();
    let mut labels: BTreeMap<String, LabelCount> = BTreeMap::new();
    for (num_rows, spelling) in spellings {
        let label = labels.entry(label_key(&spelling)).or_default();
        label.num_rows += num_rows;
        label.commonest_spelling = spelling;
    }
    labels.into_values().collect()
}

/// Warns if the targets look like free text, or if a label that only one row has looks like a typing error.
fn warn_of_rare_labels(labels: &[LabelCount], examples: &[Example], monitor: &dyn Monitor) {
    let num_labels = labels.len();
    let num_rows = examples.len();
    if num_labels > 20 && 2 * num_labels > num_rows {
        monitor.warning(&format!(
            "{num_rows} rows have {num_labels} different labels; if the targets are free text, set `task.kind` to \"exact\" or \"number\""
        ));
    } else if num_rows >= 5 * num_labels
        && let Some(label) = labels.iter().find(|label| label.num_rows == 1)
        && let Some(example) = examples.iter().find(|example| example.target == label.commonest_spelling)
    {
        monitor.warning(&format!(
            "{}: no other row has the label {}; correct it if it is a slip",
            example.row.location,
            excerpt(&example.target)
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::label_key;

    #[test]
    fn spellings_of_a_label_share_a_key_and_codes_do_not() {
        for [a, b] in [
            ["Credit  card.", "credit\u{a0}card"],
            ["ｙｅｓ", "YES"],
            ["3.0", "3"],
            ["3.00E+00", "３"],
            ["e\u{301}", "É"],
        ] {
            assert_eq!(label_key(a), label_key(b));
        }
        for [a, b] in [["01", "1"], ["1.10", "1.1"], ["1e3", "1000"], ["...", ".."]] {
            assert_ne!(label_key(a), label_key(b));
        }
    }
}
