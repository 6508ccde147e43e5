//! The labels of a `choice` task, however its rows spell them.

use std::collections::{HashMap, HashSet};

use super::holdout::Splits;
use super::{Example, Split};
use crate::config::Config;
use crate::util::error::{Error, Result, did_you_mean, excerpt};
use crate::util::monitor::Monitor;
use crate::util::text::fold_name;

/// A whole number without the `.0` or the exponent that a spreadsheet may give it. `01` and `1.10` may be codes.
fn plain(label: &str) -> String {
    let is_dressed = label.contains('.') || label.contains(['e', 'E']) && label.contains('+');
    let number = label.parse::<f64>().ok().filter(|number| is_dressed && number.fract() == 0.0 && number.abs() < 1e15);
    number.map_or_else(|| label.to_owned(), |number| number.to_string())
}

/// What spellings of one label have in common.
pub fn key(label: &str) -> String {
    let label = plain(&fold_name(label)).split_whitespace().collect::<Vec<_>>().join(" ");
    label.strip_suffix('.').filter(|word| word.ends_with(char::is_alphabetic)).unwrap_or(&label).to_owned()
}

/// The labels, with every target rewritten to its label's spelling. Unless the config lists them, they are those that
/// are `known` from an earlier run, and those of the first split.
pub fn settle(config: &Config, known: &[String], splits: &mut Splits, monitor: &dyn Monitor) -> Result<Vec<String>> {
    let labels = config.settings.task.labels.clone().unwrap_or_else(|| {
        let first = Split::ALL.map(|split| splits.get(split)).into_iter().find(|examples| !examples.is_empty());
        let found = found_in(first.unwrap_or_default(), if known.is_empty() { monitor } else { &() });
        let known_keys = HashSet::<String>::from_iter(known.iter().map(|label| key(label)));
        let new = found.into_iter().filter(|label| !known_keys.contains(&key(label)));
        known.iter().cloned().chain(new).collect()
    });
    if labels.len() < 2 {
        let problem = format!("a choice needs at least two labels, and there are {labels:?}");
        return Err(config.error(
            "task.labels",
            problem,
            "list the labels with this key, or add rows with other labels",
        ));
    }
    let mut by_key = HashMap::new();
    if let Some(label) = labels.iter().find(|label| by_key.insert(key(label), *label).is_some()) {
        let problem = format!("{} is listed twice, letter case aside", excerpt(label));
        return Err(config.error("task.labels", problem, "list each label once"));
    }
    for example in splits.train.iter_mut().chain(&mut splits.validation).chain(&mut splits.test) {
        let label = by_key.get(&key(&example.target)).ok_or_else(|| {
            let remedy =
                format!("list it in `task.labels`, or correct the row: {}", did_you_mean(&example.target, &labels));
            let problem = format!("{} is not one of the task's labels", excerpt(&example.target));
            Error::input(&example.row.location, problem, remedy)
        })?;
        example.target.clone_from(label);
    }
    Ok(labels)
}

/// The commonest spelling of each.
fn found_in(examples: &[Example], monitor: &dyn Monitor) -> Vec<String> {
    let mut counts: HashMap<&str, usize> = HashMap::new();
    examples.iter().for_each(|example| *counts.entry(&example.target).or_default() += 1);
    let mut spellings = Vec::from_iter(counts.into_iter().map(|(label, count)| (key(label), count, label)));
    spellings.sort_unstable_by(|a, b| a.0.cmp(&b.0).then((b.1, b.2).cmp(&(a.1, a.2))));
    let groups = Vec::from_iter(spellings.chunk_by(|a, b| a.0 == b.0));

    let lone = groups.iter().find_map(|group| if let [(_, 1, label)] = group { Some(*label) } else { None });
    if groups.len() > 20 && 2 * groups.len() > examples.len() {
        monitor.warning(&format!(
            "{} rows have {} different labels; if the targets are free text, set `task.kind` to \"exact\" or \"number\"",
            examples.len(),
            groups.len()
        ));
    } else if let Some(example) = examples.iter().find(|example| lone == Some(&example.target))
        && examples.len() >= 5 * groups.len()
    {
        let (place, label) = (&example.row.location, excerpt(&example.target));
        monitor.warning(&format!("{place}: no other row has the label {label}; correct it if it is a slip"));
    }
    groups.iter().map(|group| plain(group[0].2)).collect()
}

#[cfg(test)]
mod tests {
    use super::key;

    #[test]
    fn spellings_of_a_label_share_a_key_and_codes_do_not() {
        for [a, b] in [
            ["Credit  card.", "credit\u{a0}card"],
            ["ｙｅｓ", "YES"],
            ["3.0", "3"],
            ["3.00E+00", "３"],
            ["e\u{301}", "É"],
        ] {
            assert_eq!(key(a), key(b));
        }
        for [a, b] in [["01", "1"], ["1.10", "1.1"], ["1e3", "1000"], ["...", ".."]] {
            assert_ne!(key(a), key(b));
        }
    }
}
