//! Warnings about training data that will not teach the model what the user expects.

use crate::data::{Sample, TemplateIssues};
use crate::pretrained::ModelFiles;
use crate::task::definition::Task;
use crate::task::example::Example;
use crate::task::splits::Split;
use crate::util::error::Result;
use crate::util::monitor::Monitor;

/// A tally of the rows of one split that had more tokens than the limit.
#[derive(Default)]
pub struct LongRows<'a> {
    first: Option<&'a Example>,
    count: usize,
    /// How many of them were left out altogether.
    num_dropped: usize,
    /// How many of their trained tokens are in none of their pieces.
    num_lost_targets: usize,
}

impl<'a> LongRows<'a> {
    /// Counts a long example, which had `num_targets` trained tokens before it became `pieces`.
    pub fn record(&mut self, example: &'a Example, num_targets: usize, pieces: &[Sample]) {
        let num_kept_targets: usize = pieces.iter().map(|piece| piece.target_positions().count()).sum();
        self.first.get_or_insert(example);
        self.count += 1;
        self.num_dropped += usize::from(pieces.is_empty());
        self.num_lost_targets += num_targets - num_kept_targets;
    }

    /// Tells of the long rows, if there were any. It is a warning only if trained tokens were lost.
    pub fn report(&self, split: Split, num_rows: usize, max_length: usize, monitor: &dyn Monitor) {
        let Self { first: Some(first), count, num_dropped, num_lost_targets } = *self else { return };
        let summary = format!("{count} of {num_rows} {split} rows have more than {max_length} tokens");
        if num_lost_targets == 0 {
            monitor.note(&format!("{summary}, and are read in pieces"));
            return;
        }
        monitor.warning(&format!(
            "{summary}: {} are cut short and {num_dropped} left out, which loses {num_lost_targets} trained tokens. \
             The first is {}; see `train.max_length`",
            count - num_dropped,
            first.row.location
        ));
    }
}

/// Warns if the chat template ends a reply without an EOS token, or leaves the text of a turn out.
pub fn warn_of_template_issues(rows: &[(&Example, TemplateIssues)], monitor: &dyn Monitor) {
    if let Some((example, _)) = rows.iter().find(|(_, issues)| issues.lacks_end_token) {
        monitor.warning(&format!(
            "{}: the chat template closes a reply with none of the model's end tokens, so the model cannot learn to stop; \
             have it write `eos_token`",
            example.row.location
        ));
    }
    let omissions: Vec<_> = rows.iter().filter_map(|(example, issues)| Some((example, issues.omitted_turn?))).collect();
    if let Some((example, turn_index)) = omissions.first() {
        monitor.warning(&format!(
            "the chat template leaves text out of {} rows, the first time from turn {} of {}; `model.template` names another",
            omissions.len(),
            turn_index + 1,
            example.row.location
        ));
    }
}

/// Warns if the chat template does not render the rows' tools or tool calls.
pub fn warn_of_unrendered_tools(task: &Task, examples: &[Example], files: &ModelFiles, monitor: &dyn Monitor) {
    let template = &files.tokenizer.template;
    let conversations = || examples.iter().filter_map(Example::stored_conversation);

    let num_with_tools = conversations().filter(|conversation| conversation.tools.is_some()).count();
    if num_with_tools > 0 && !template.renders_tools() {
        monitor.warning(&format!(
            "{}: the chat template ignores the `tools` of {num_with_tools} rows; \"plain\" or a template file can show them",
            task.config.location("model.template")
        ));
    }
    let num_with_calls = conversations()
        .filter(|conversation| conversation.messages.iter().any(|message| message.calls_tools()))
        .count();
    if num_with_calls > 0 && !template.renders_tool_calls() {
        monitor.note(&format!(
            "The chat template has no form for tool calls, so {num_with_calls} rows have theirs written as JSON"
        ));
    }
}

/// Warns if `task.pattern` is set, and the example's own target would be graded as a wrong reply.
pub fn warn_of_pattern_missing_target(task: &Task, example: &Example, monitor: &dyn Monitor) -> Result<()> {
    if task.settings.pattern.is_none() {
        return Ok(());
    }
    let graded = task.grade(&[(example, &example.target)], &())?;
    if graded[0].grade.score == Some(0.0) {
        monitor.warning(&format!(
            "{}: the model is taught to say just the target, in which `task.pattern` does not find it; remove the pattern",
            example.row.location
        ));
    }
    Ok(())
}
