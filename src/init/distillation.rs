//! What a teacher changes in a config. The rows need no answers, and the student is prompted as the teacher was.

use super::options::Teacher;
use super::setup::Setup;
use super::toml_writer::TomlWriter;
use crate::adapter::PromptFormat;
use crate::config::TaskKind;
use crate::util::error::{Error, Result};

/// The names of columns whose texts are meant to be answered, and not imitated.
const PROMPT_NAMES: [&str; 5] = ["instruction", "prompt", "question", "query", "problem"];

/// Returns the task in which the rows of `setup` are prompts for the `teacher`.
pub fn adapt_to_teacher(setup: Setup, teacher: &Teacher) -> Result<Setup> {
    if setup.reward.is_some() || setup.kind == TaskKind::Preference || setup.kind.has_schema() {
        let problem = "the rows hold ratings, pairs or structured answers, which cannot be distilled";
        return Err(Error::input("--teacher", problem, "to use only their prompts, add `--kind chat`"));
    }
    let kind = match setup.kind {
        TaskKind::Text | TaskKind::Exact | TaskKind::Number if !teacher.labels().is_empty() => TaskKind::Choice,
        TaskKind::Text => TaskKind::Chat,
        kind => kind,
    };
    Ok(Setup { kind, ..setup })
}

/// Writes the keys of `[task]` with which the teacher was `trained`.
pub fn write_teachers_prompt(toml: &mut TomlWriter, trained: &PromptFormat, setup: &Setup) {
    const COMMENT: &str = "as the teacher was trained";
    if let Some(system) = &trained.system {
        toml.key_with_comment("system", system.as_str(), COMMENT);
    }
    // Conversations and rows of several columns have a prompt of their own.
    let has_plain_input = setup.inputs.len() == 1 && setup.kind != TaskKind::Chat;
    if let Some(prompt) = &trained.prompt
        && prompt != PromptFormat::INPUT_PLACEHOLDER
        && has_plain_input
    {
        toml.key_with_comment("prompt", prompt.as_str(), COMMENT);
    }
    if !trained.prefill.is_empty() {
        toml.key_with_comment("prefill", trained.prefill.as_str(), COMMENT);
    }
    if setup.kind == TaskKind::Choice && !trained.labels.is_empty() {
        toml.key("labels", trained.labels.clone());
    } else if let Some(max_new_tokens) = trained.max_new_tokens.filter(|_| trained.labels.is_empty()) {
        toml.key_with_comment("max_new_tokens", max_new_tokens as i64, COMMENT);
    }
}

/// Returns advice for rows that are about to be imitated, although they look like prompts without replies.
pub fn suggest_teacher(setup: &Setup) -> Option<String> {
    let [column] = &setup.inputs[..] else { return None };
    let is_imitated = setup.kind == TaskKind::Text && setup.reward.is_none();
    let holds_prompts = PROMPT_NAMES.iter().any(|name| name.eq_ignore_ascii_case(column));
    (is_imitated && holds_prompts).then(|| {
        format!(
            "The rows have no replies, so the model would learn to write each `{column}` itself. \
             To have it answer them as a larger model does, add --teacher MODEL."
        )
    })
}
