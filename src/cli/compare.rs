//! `temper compare`.

use std::path::PathBuf;

use clap::Args;
use serde_json::Value;

use super::terminal::Terminal;
use super::text::{format_size, format_table, json_lines};
use crate::api::{self, ComparedRun, Comparison};
use crate::task::{Difference, Split};
use crate::util::error::Result;

/// The most characters that are shown of a setting.
const MAX_SETTING_CHARS: usize = 48;

#[derive(Args)]
pub struct CompareArgs {
    /// Run folders, or folders of them; each is compared with the first
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &CompareArgs, terminal: &Terminal) -> Result<String> {
    let comparison = api::compare(&arguments.runs, terminal)?;
    Ok(if arguments.json { json_lines(&[comparison]) } else { format_comparison(&comparison) })
}

fn format_comparison(Comparison { metric, split, n, runs }: &Comparison) -> String {
    let mut scores =
        vec![["", "run", metric, "minus run 1 (95% interval)", "seconds", "size"].map(String::from).to_vec()];
    for (number, ComparedRun { run, score, difference, seconds, adapter_bytes, .. }) in (1..).zip(runs) {
        let difference = match difference {
            Some(Difference { mean, low, high }) => format!("{mean:+.3} ({low:+.3} to {high:+.3})"),
            None => String::new(),
        };
        let name = run.display().to_string();
        scores.push(vec![
            format!("{number}"),
            name,
            format!("{score:.3}"),
            difference,
            format!("{seconds:.0}"),
            format_size(*adapter_bytes),
        ]);
    }
    let mut text = format!("On the {n} {split} rows that all runs share:\n\n{}", format_table(&scores));
    if *split == Split::Train {
        text += "These rows were trained on, so they prove nothing.\n";
    }
    if runs[0].settings.is_empty() {
        return text + "\nTheir settings are the same.\n";
    }

    let mut settings = Vec::new();
    for key in runs[0].settings.keys() {
        let mut values: Vec<(&Value, Vec<String>)> = Vec::new();
        for (number, run) in (1..).zip(runs) {
            match values.iter_mut().find(|(value, _)| **value == run.settings[key]) {
                Some((_, numbers)) => numbers.push(format!("{number}")),
                None => values.push((&run.settings[key], vec![format!("{number}")])),
            }
        }
        for (index, (value, numbers)) in values.into_iter().enumerate() {
            let key = if index == 0 { key.clone() } else { String::new() };
            settings.push(vec![key, format_setting(value), format!("in {}", numbers.join(", "))]);
        }
    }
    format!("{text}\nThe settings that differ:\n\n{}", format_table(&settings))
}

/// A long value keeps its end, which tells paths apart.
fn format_setting(value: &Value) -> String {
    let text = if value.is_null() { "(not set)".to_owned() } else { value.to_string() };
    match text.char_indices().nth_back(MAX_SETTING_CHARS) {
        Some((start, _)) => format!("…{}", &text[start..]),
        None => text,
    }
}
