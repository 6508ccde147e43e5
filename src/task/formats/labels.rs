//! Works out the labels of a `choice` task, however its rows spell them.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::config::Config;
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

/// Returns the task's labels, and rewrites every target to the spelling of its label.
///
/// Unless the config lists the labels, they are those that are `known` from an earlier run, and then the others in the
/// first split that has rows.
pub fn resolve_labels(
    config: &Config,
    known: &[String],
    splits: &mut Splits,
    bad_rows: &mut BadRows,
    monitor: &dyn Monitor,
) -> Result<Vec<String>> {
    let labels = match &config.settings.task.labels {
        Some(labels) => labels.clone(),
        None => infer_labels(known, splits, monitor),
    };
    if labels.len() < 2 {
        let problem = format!("a choice needs at least two labels, and there are {labels:?}");
        let help = "list the labels with this key, or add rows with other labels";
        return Err(config.error("task.labels", problem, help));
    }
    let mut labels_by_key = HashMap::new();
    for label in &labels {
        if labels_by_key.insert(label_key(label), label).is_some() {
            let problem = format!("{} is listed twice, letter case aside", excerpt(label));
            return Err(config.error("task.labels", problem, "list each label once"));
        }
    }
    splits.retain_ok(bad_rows, |example| {
        let Some(label) = labels_by_key.get(&label_key(&example.target)) else {
            let problem = format!("{} is not one of the task's labels", excerpt(&example.target));
            let suggestion = did_you_mean(&example.target, &labels);
            let help = format!("list it in `task.labels`, or correct the row: {suggestion}");
            return Err(Error::input(&example.row.location, problem, help));
        };
        example.target.clone_from(label);
        Ok(())
    })?;
    Ok(labels)
}

fn infer_labels(known: &[String], splits: &Splits, monitor: &dyn Monitor) -> Vec<String> {
    let first_split = Split::ALL.into_iter().map(|split| splits.get(split)).find(|examples| !examples.is_empty());
    let examples = first_split.unwrap_or_default();
    let counts = count_labels(examples);
    if known.is_empty() {
        warn_of_rare_labels(&counts, examples, monitor);
    }
    let known_keys: HashSet<String> = known.iter().map(|label| label_key(label)).collect();
    let found = counts.iter().map(|count| simplify_integer(count.commonest_spelling));
    known.iter().cloned().chain(found.filter(|label| !known_keys.contains(&label_key(label)))).collect()
}

struct LabelCount<'a> {
    commonest_spelling: &'a str,
    /// The number of rows with the label, in any spelling.
    num_rows: usize,
}

/// Counts the rows of each label, and returns the labels in the order of their keys.
fn count_labels(examples: &[Example]) -> Vec<LabelCount<'_>> {
    let mut rows_by_spelling: HashMap<&str, usize> = HashMap::new();
    for example in examples {
        *rows_by_spelling.entry(&example.target).or_default() += 1;
    }
    // Of two equally common spellings, the one that sorts last wins.
    let priority = |spelling| (rows_by_spelling[spelling], spelling);
    let mut labels: BTreeMap<String, LabelCount> = BTreeMap::new();
    for (&spelling, &num_rows) in &rows_by_spelling {
        let label =
            labels.entry(label_key(spelling)).or_insert(LabelCount { commonest_spelling: spelling, num_rows: 0 });
        label.num_rows += num_rows;
        if priority(spelling) > priority(label.commonest_spelling) {
            label.commonest_spelling = spelling;
        }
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
