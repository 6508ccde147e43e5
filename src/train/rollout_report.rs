//! The section of the HTML report on the replies that a run has sampled.

use serde_json::Value;

use super::changes::{TEXT_TABLE, table_row};
use super::reward_problems::{WINDOW_STEPS, mean_of};
use super::rollout_log::{FirstAndLastGroups, ROLLOUTS_FILE, SavedGroup, SavedReply};
use crate::generate::FinishReason;
use crate::report::{Html, Section, format_number, number_row, paragraph, table};

/// The metrics that the section compares between the start and the end of a run, with their headings.
const COMPARED_METRICS: [(&str, &str); 5] = [
    ("reward", "mean reward"),
    ("uniform_groups", "share of groups with equal rewards"),
    ("cut_replies", "share of replies cut at the limit"),
    ("distinct_replies", "share of distinct replies"),
    ("commonest_reply", "share of the commonest reply"),
];

/// Returns the section on the sampled replies, or `None` if the run has sampled none. `steps` are its logged metrics.
pub fn section(steps: &[&Value], groups: &FirstAndLastGroups) -> Option<Section> {
    if groups.first.is_empty() {
        return None;
    }
    let window = WINDOW_STEPS.min(steps.len().div_ceil(2));
    let mut rows = Vec::new();
    for (key, heading) in COMPARED_METRICS {
        if let (Some(first), Some(last)) =
            (mean_of(&steps[..window], key), mean_of(&steps[steps.len() - window..], key))
        {
            rows.push(number_row(heading, [first, last]));
        }
    }
    let mut parts = vec![table("table", ["", "first steps", "last steps"], rows)];
    for step_groups in [&groups.first, &groups.last] {
        if let Some(SavedGroup { step, .. }) = step_groups.first() {
            parts.push(paragraph(format!("At step {step}, these groups include the highest and the lowest reward.")));
            parts.push(table(TEXT_TABLE, ["input", "best reply", "worst reply"], step_groups.iter().map(group_row)));
        }
    }
    parts.push(paragraph(format!("{ROLLOUTS_FILE} has such groups for every step.")));
    Some(Section::new("Sampled replies", parts))
}

fn group_row(group: &SavedGroup) -> Html {
    let mut input = vec![Html::excerpt(&group.input)];
    if !group.target.is_empty() {
        input.push(Html::excerpt(&format!("target: {}", group.target)).wrap_in("p"));
    }
    table_row([input.into_iter().collect(), reply_cell(group.best()), reply_cell(group.worst())])
}

fn reply_cell(reply: &SavedReply) -> Html {
    let mut facts = vec![format!("reward {}", format_number(reply.reward))];
    if reply.finish_reason == FinishReason::Length {
        facts.push("cut at the limit".into());
    }
    facts.extend(reply.grade.remark.clone());
    facts.extend(reply.grade.details.iter().map(|(name, value)| format!("{name} {value}")));
    [Html::excerpt(&reply.text), Html::excerpt(&facts.join("; ")).wrap_in("p")].into_iter().collect()
}
