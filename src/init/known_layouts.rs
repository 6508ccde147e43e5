//! Recognises the layouts that a task reads by their structure: tests, options, pairs, conversations and instructions.

use super::inputs::{is_rejected_reply, text_columns};
use super::options::{InitOptions, Outcome};
use super::profile::{Column, Content, Profile};
use super::setup::Setup;
use super::target::{REPLY_NAMES, find_rating};
use crate::config::TaskKind;
use crate::data::{MESSAGE_COLUMNS, THOUGHT_FIELDS};
use crate::task::{
    CHOSEN_COLUMNS, CONTEXT_COLUMNS, INPUT_COLUMNS, PASSAGE_COLUMNS, PROMPT_COLUMNS, REJECTED_COLUMNS, SYSTEM_COLUMNS,
    target_names,
};

const TEST_COLUMNS: &[&str] = &["test_list", "entry_point", "test", "test_imports", "test_setup_code"];
const OPTION_COLUMNS: &[&str] = &["choices", "options", "endings"];

/// Returns the task of a table in a known layout, or `None` for any other table.
pub fn recognize(profile: &Profile, options: &InitOptions) -> Option<Outcome<Setup>> {
    let allows = |kind: TaskKind| options.kind.is_none_or(|given| given == kind);
    let is_rated = options.reward.is_some();
    let has_tests = profile.first_named(&TEST_COLUMNS[..2]).is_some();
    if !is_rated && ((has_tests && allows(TaskKind::Code)) || options.kind == Some(TaskKind::Code)) {
        return problem_layout(TaskKind::Code, profile, options);
    }
    let is_multiple_choice = has_options(profile) || options.kind == Some(TaskKind::MultipleChoice);
    if !is_rated && is_multiple_choice && allows(TaskKind::MultipleChoice) {
        return problem_layout(TaskKind::MultipleChoice, profile, options);
    }
    if !is_rated
        && allows(TaskKind::Preference)
        && let Some(setup) = pairs(profile, options)
    {
        return Some(Outcome::Clear(setup));
    }
    if allows(TaskKind::Chat) {
        conversations(profile, options).or_else(|| instructions(profile, options))
    } else {
        None
    }
}

/// Returns a task of a chosen and a rejected reply for each prompt. Naming a target asks to imitate it, unless the kind is given.
fn pairs(profile: &Profile, options: &InitOptions) -> Option<Setup> {
    profile.first_named(REJECTED_COLUMNS)?;
    let chosen = match &options.target {
        Some(name) => profile.get(name).filter(|_| options.kind.is_some())?,
        None => profile.first_named(CHOSEN_COLUMNS)?,
    };
    let mut inputs = options.inputs.clone();
    if inputs.is_empty() {
        let named = profile.first_named(&[&MESSAGE_COLUMNS[..], PROMPT_COLUMNS].concat());
        let is_prompt = |column: &&Column| !is_rejected_reply(column) && !column.is_named(SYSTEM_COLUMNS);
        let prompt = named.or_else(|| text_columns(profile, Some(chosen)).into_iter().find(is_prompt));
        // Whole conversations have their own prompts.
        let has_own_prompt = chosen.content == Content::Turns && chosen.mostly(|json| json.contains("\"user\""));
        inputs.extend(prompt.filter(|_| !has_own_prompt).map(|column| column.name.clone()));
    }
    let reader_joins_inputs = inputs.len() == 1;
    Some(Setup { reader_joins_inputs, ..Setup::new(TaskKind::Preference, inputs, Some(chosen.name.clone())) })
}

fn has_options(profile: &Profile) -> bool {
    let is_listed = |column: &Column| column.mostly(|value| value.starts_with(['[', '{']));
    let is_nested = |column: &Column| column.content == Content::Object && column.mostly(|v| v.contains("\"choices\""));
    profile.first_named(OPTION_COLUMNS).is_some_and(is_listed) || profile.get("question").is_some_and(is_nested)
}

/// Returns a task of code or of multiple choice, whose problem is its last input.
fn problem_layout(kind: TaskKind, profile: &Profile, options: &InitOptions) -> Option<Outcome<Setup>> {
    let mut target = match &options.target {
        Some(name) => profile.get(name),
        None => profile.first_named(target_names(kind)),
    };
    if target.is_none() && kind == TaskKind::MultipleChoice {
        let may_be_key =
            |column: &&Column| matches!(column.content, Content::Label | Content::Phrase | Content::Number);
        let candidates: Vec<&Column> = profile.columns.iter().filter(may_be_key).collect();
        if candidates.len() > 1 {
            let reading = |column: &&Column| {
                options.reading(format!("it is in `{}`", column.name), |options| {
                    options.target = Some(column.name.clone())
                })
            };
            return Some(Outcome::ask(
                "several columns could name the right option",
                candidates.iter().map(reading).collect(),
            ));
        }
        target = candidates.first().copied();
    }
    let mut inputs = options.inputs.clone();
    if inputs.is_empty() {
        let is_free = |column: &&Column| !column.is_named(TEST_COLUMNS) && !column.is_named(OPTION_COLUMNS);
        let problem = profile
            .first_named(&[INPUT_COLUMNS, &["ctx"]].concat())
            .or_else(|| text_columns(profile, target).into_iter().rfind(is_free))?;
        let passage =
            profile.first_named(&[PASSAGE_COLUMNS, &["article"]].concat()).filter(|c| c.index != problem.index);
        inputs = passage.into_iter().chain([problem]).map(|column| column.name.clone()).collect();
    }
    Some(Outcome::Clear(Setup::new(kind, inputs, target.map(|column| column.name.clone()))))
}

/// Returns a task of whole conversations, or of prompts that are conversations with their replies beside them.
fn conversations(profile: &Profile, options: &InitOptions) -> Option<Outcome<Setup>> {
    let mut candidates = profile.with_content(Content::Turns);
    let reply = match &options.target {
        Some(name) => profile.get(name),
        None => profile.first_named(REPLY_NAMES),
    };
    candidates.retain(|column| reply.is_none_or(|reply| reply.index != column.index) && !column.is_named(&["history"]));
    candidates.retain(|column| !is_rejected_reply(column) || !options.inputs.is_empty());
    match &options.inputs[..] {
        [] if reply.is_some_and(Column::holds_labels) && options.target.is_some() => return None,
        [] if candidates.iter().any(|column| column.is_named(&MESSAGE_COLUMNS)) => {
            candidates.retain(|column| column.is_named(&MESSAGE_COLUMNS));
            candidates.truncate(1);
        }
        [] => {}
        [name] => candidates.retain(|column| profile.get(name).is_some_and(|given| given.index == column.index)),
        _ => return None,
    }
    if candidates.len() > 1 {
        let reading = |column: &&Column| {
            options.reading(format!("imitate those in `{}`", column.name), |options| {
                options.inputs = vec![column.name.clone()]
            })
        };
        return Some(Outcome::ask("several columns hold conversations", candidates.iter().map(reading).collect()));
    }
    let turns = candidates.first()?;
    let has_replies = turns
        .mostly(|json| ["assistant", "gpt", "model", "bot"].iter().any(|role| json.contains(&format!("\"{role}\""))));
    let is_prompt = !turns.is_named(&MESSAGE_COLUMNS) || !has_replies || options.target.is_some();
    let mut setup =
        Setup::new(TaskKind::Chat, vec![turns.name.clone()], reply.filter(|_| is_prompt).map(|c| c.name.clone()));
    setup.reward = rating_name(profile, options);
    setup.reader_joins_inputs = true;
    Some(Outcome::Clear(setup))
}

/// Returns a task in Alpaca's layout, in which only some rows have an `input` or a `context`.
fn instructions(profile: &Profile, options: &InitOptions) -> Option<Outcome<Setup>> {
    if !options.inputs.is_empty() || options.target.is_some() || rating_name(profile, options).is_some() {
        return None;
    }
    let instruction = profile.get("instruction")?;
    let reply = profile.first_named(&[REPLY_NAMES, &["answer"]].concat())?;
    let mut inputs = vec![instruction.name.clone()];
    inputs.extend(CONTEXT_COLUMNS.iter().filter_map(|name| Some(profile.get(name)?.name.clone())));
    Some(Outcome::Clear(Setup {
        reader_joins_inputs: true,
        ..Setup::new(TaskKind::Chat, inputs, Some(reply.name.clone()))
    }))
}

fn rating_name(profile: &Profile, options: &InitOptions) -> Option<String> {
    let found = || find_rating(profile).filter(|_| options.kind.is_none()).map(|column| column.name.clone());
    options.reward.clone().or_else(found)
}

/// Returns what a task reads from a column that its config does not name, if anything.
pub fn further_use(column: &Column, setup: &Setup, has_whole_conversations: bool) -> Option<&'static str> {
    match setup.kind {
        _ if column.content == Content::Empty => None,
        TaskKind::Code if column.is_named(TEST_COLUMNS) => Some("it is part of the tests"),
        TaskKind::MultipleChoice if column.is_named(OPTION_COLUMNS) => Some("it holds the options"),
        TaskKind::Preference if is_rejected_reply(column) => Some("it holds the rejected replies"),
        TaskKind::Preference if column.is_named(CONTEXT_COLUMNS) && setup.reader_joins_inputs => {
            Some("it is added to the prompt")
        }
        TaskKind::Chat | TaskKind::Preference if column.is_named(SYSTEM_COLUMNS) => Some("it is the system message"),
        TaskKind::Chat | TaskKind::Preference if column.is_named(&["tools", "functions"]) => Some("it holds the tools"),
        TaskKind::Chat if has_whole_conversations => None,
        TaskKind::Chat | TaskKind::Preference if column.is_named(&["history"]) => Some("it holds the earlier turns"),
        TaskKind::Chat if column.is_named(&THOUGHT_FIELDS) => Some("it holds the thoughts before the reply"),
        _ => None,
    }
}
