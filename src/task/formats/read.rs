//! Reads a task's files, each with the reader of the task's format.

use super::answer_key::AnswerKeyResolver;
use super::common::{SplitFile, candidate_columns};
use super::marked_rows::remove_marked_rows;
use super::user_prompt::UserPrompt;
use super::{chat, pairs, qa, rewards};
use crate::config::{Config, MethodKind, TaskKind, TaskSettings};
use crate::data::{BadRows, ReadOptions, Row, RowTemplate, Source, Table, shard_set_of};
use crate::task::splits::{Split, Splits};
use crate::util::error::{Error, Result};
use crate::util::monitor::Monitor;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Qa,
    Chat,
    Rewards,
    Pairs,
}

impl Format {
    fn new(config: &Config) -> Self {
        if config.settings.task.kind.has_inputs() {
            Self::Qa
        } else if config.settings.task.kind == TaskKind::Preference {
            Self::Pairs
        } else if config.settings.method.kind == MethodKind::Ilql {
            Self::Rewards
        } else {
            Self::Chat
        }
    }

    /// Returns every column that may be read: those that `settings` name, and then those that the format knows.
    fn columns(self, settings: &TaskSettings) -> Vec<String> {
        let mut columns: Vec<String> = [&settings.input, &settings.target, &settings.rejected, &settings.reward]
            .into_iter()
            .flatten()
            .cloned()
            .collect();
        let in_prompt = RowTemplate::parse(settings.prompt.as_deref().unwrap_or_default(), |_| true).template;
        let known = match self {
            Self::Qa => qa::known_columns(),
            Self::Chat => chat::known_columns(),
            Self::Rewards => rewards::known_columns(),
            Self::Pairs => pairs::known_columns(),
        };
        columns.extend(in_prompt.columns().into_iter().chain(known).map(str::to_owned));
        columns
    }

    /// Returns the columns that are tried for the input, in order, when the config names none.
    fn input_names(self) -> &'static [&'static str] {
        if self == Self::Qa { qa::INPUT_COLUMNS } else { chat::PROMPT_COLUMNS }
    }

    /// Returns the same for the target.
    fn target_names(self, kind: TaskKind) -> &'static [&'static str] {
        match self {
            Self::Qa => qa::target_names(kind),
            Self::Chat | Self::Rewards => chat::REPLY_COLUMNS,
            Self::Pairs => pairs::CHOSEN_COLUMNS,
        }
    }
}

/// The examples of a task's files, with no duplicates removed.
pub struct TaskRows {
    pub splits: Splits,
    /// If it has a template for a graded task, the inputs have yet to be filled in.
    pub prompt: UserPrompt,
}

/// Reads the examples of the `wanted` splits. `known_labels` are those of the config or of an earlier run.
///
/// The columns that are found are written to `settings`, and so is the kind of the task if the rows change it.
pub fn read_splits(
    config: &Config,
    settings: &mut TaskSettings,
    wanted: &[Split],
    known_labels: &[String],
    bad_rows: &mut BadRows,
    monitor: &dyn Monitor,
) -> Result<TaskRows> {
    let format = Format::new(config);
    let columns = format.columns(settings);
    let columns: Vec<&str> = columns.iter().map(String::as_str).collect();
    let has_numbered_labels = !known_labels.is_empty() && known_labels.iter().all(|label| label.parse::<u64>().is_ok());
    let options = ReadOptions {
        expected_columns: &columns,
        has_header: settings.header,
        expects_prose: format == Format::Chat
            && settings.header.is_none()
            && settings.input.as_deref().is_none_or(|name| name == "text")
            && settings.prompt.is_none(),
        keeps_label_ids: has_numbered_labels || format == Format::Rewards,
        ..ReadOptions::default()
    };
    let mut answer_keys = AnswerKeyResolver::new(options);
    let mut splits = Splits::default();
    let mut prompt: Option<UserPrompt> = None;
    for &split in wanted {
        let Some(source) = source_of(settings, split) else { continue };
        let mut table = Table::read(&source, ReadOptions { split: Some(split), ..options }, bad_rows, monitor)?;
        if let Some([first_id, last_id]) = settings.ids.and_then(|ranges| ranges.get(split)) {
            keep_task_ids(&mut table, first_id, last_id, config, bad_rows)?;
        }

        let is_first = prompt.is_none();
        let (input_names, target_names) = (format.input_names(), format.target_names(settings.kind));
        let prompt = match &mut prompt {
            Some(prompt) => prompt,
            None => prompt.insert(UserPrompt::resolve(config, settings, &table, input_names, target_names, monitor)?),
        };
        prompt.check_columns(&table, monitor)?;
        // A held-out reply that is marked as bad is no reference either, but a held-out question is still a question.
        if matches!(format, Format::Chat | Format::Pairs) || (format == Format::Qa && split == Split::Train) {
            let mut used = prompt.columns();
            used.extend(table.first_column(&candidate_columns(&settings.input, input_names)));
            used.extend(table.first_column(&candidate_columns(&settings.target, target_names)).filter(|&name| {
                format == Format::Qa || settings.target.is_some() || !chat::has_messages(&table) || name != "label"
            }));
            if split == Split::Train || settings.train_flag.as_ref().is_none_or(|name| table.has_column(name)) {
                remove_marked_rows(&mut table, settings, &used, monitor)?;
            }
        }

        let allows_bare_prompts = config.settings.method.kind == MethodKind::Distill;
        let file = SplitFile { table, split, is_first, allows_bare_prompts, bad_rows };
        *splits.get_mut(split) = match format {
            Format::Qa => qa::read(file, settings, prompt, &mut answer_keys)?,
            Format::Chat => chat::read(file, settings, prompt, monitor)?,
            Format::Pairs => pairs::read(file, settings, prompt, monitor)?,
            Format::Rewards => rewards::read(file, settings, monitor)?,
        };
        if splits.get(split).is_empty() {
            let help = format!("no row of `task.{split}` is usable; if that file has no answers, leave it out");
            bad_rows.refuse((split != Split::Train).then_some(&help))?;
        }
    }
    let Some(prompt) = prompt else {
        let help = "set this key to a file, a folder or a glob of JSONL, JSON, CSV, Excel or Parquet";
        return Err(config.error("task.train", "the task has no data", help));
    };
    Ok(TaskRows { splits, prompt })
}

/// Returns the source of a split. A shard stands only for itself if another split has another shard of its set.
fn source_of(settings: &TaskSettings, split: Split) -> Option<Source> {
    let source = settings.source(split)?;
    if let Source::One(path) = source
        && let Some(set) = shard_set_of(path)
    {
        let mut all_paths = Split::ALL.into_iter().filter_map(|split| settings.source(split)).flat_map(Source::paths);
        if all_paths.any(|other| other != path && shard_set_of(other).as_ref() == Some(&set)) {
            return Some(Source::List(vec![path.clone()]));
        }
    }
    Some(source.clone())
}

/// Keeps the rows whose `task_id` ends in a number from `first_id` to `last_id`, both included.
fn keep_task_ids(
    table: &mut Table,
    first_id: u64,
    last_id: u64,
    config: &Config,
    bad_rows: &mut BadRows,
) -> Result<()> {
    let ids = first_id..=last_id;
    table.rows.retain(|row| bad_rows.keep_ok(task_number(&row.unpack())).is_some_and(|id| ids.contains(&id)));
    if table.rows.is_empty() {
        let problem = format!("no row has a `task_id` from {first_id} to {last_id}");
        return Err(config.error("task.ids", problem, "correct the range"));
    }
    Ok(())
}

/// Returns the number at the end of a `task_id` such as "HumanEval/12".
fn task_number(row: &Row) -> Result<u64> {
    let task_id = row.text("task_id")?;
    let digits = task_id.rsplit(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    digits.parse().map_err(|_| {
        Error::input(&row.location, "`task_id` does not end in a number", "correct it, or remove `task.ids`")
    })
}
