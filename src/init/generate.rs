//! The text of a config for a user's rows.

use std::path::Path;

use super::distillation::{adapt_to_teacher, suggest_teacher};
use super::guess::{column_uses, guess};
use super::measure::{count_labels, find_missing_column, longest_text};
use super::options::{InitOptions, Outcome, Question};
use super::profile::Profile;
use super::recipe::{DataSize, write_recipe};
use super::setup::{ColumnUse, Setup};
use super::split_sources::{find_split, with_part, write_split};
use super::toml_writer::TomlWriter;
use crate::config::TaskKind;
use crate::data::{BadRows, Header, MESSAGE_COLUMNS, ReadOptions, Source, Split, Table};
use crate::pretrained::ModelFiles;
use crate::task::{CONTEXT_COLUMNS, INPUT_COLUMNS, TARGET_COLUMNS};
use crate::util::error::{Error, Result, excerpt};
use crate::util::files::parent_dir;
use crate::util::monitor::Monitor;

pub struct GeneratedConfig {
    /// The content of the TOML file.
    pub text: String,
    /// What the data are, such as "600 rows of a choice among 6 labels".
    pub summary: String,
    pub columns: Vec<ColumnUse>,
}

/// Returns a config that trains `model`, and is to be saved at `out`. `files` are the model's, if they are at hand.
///
/// What is worth telling about the rows themselves is left to the task that loads them.
pub fn generate_config(
    options: &InitOptions,
    out: &Path,
    model: &str,
    files: Option<&ModelFiles>,
    monitor: &dyn Monitor,
) -> Result<Outcome<GeneratedConfig>> {
    let mut train = match &options.data[..] {
        [path] => Source::One(path.clone()),
        paths => Source::List(paths.to_vec()),
    };
    let named: Vec<&str> =
        options.inputs.iter().chain(&options.target).chain(&options.reward).map(String::as_str).collect();
    let expected_columns = [&named, INPUT_COLUMNS, TARGET_COLUMNS, &MESSAGE_COLUMNS, &["instruction"]].concat();
    let read_options = ReadOptions {
        expected_columns: &expected_columns,
        has_header: options.has_header,
        expects_prose: options.kind == Some(TaskKind::Text) && options.inputs.is_empty(),
        split: Some(Split::Train),
        keeps_label_ids: options.reward.is_some(),
        takes_any_part: true,
    };
    let mut bad_rows = BadRows::default();
    let table = Table::read(&train, read_options, &mut bad_rows, &())?;
    if let Some(question) = ask_about_table(&table, options) {
        return Ok(Outcome::Ambiguous(question));
    }
    // So little is left of such a file that a guess would only mislead.
    if bad_rows.count() > table.rows.len() {
        bad_rows.refuse(None)?;
    }
    if table.rows.len() == 1
        && table.columns.len() == 1
        && !table.has_column("messages")
        && !table.has_column("conversations")
    {
        let help = "give a table a delimiter between its columns, and part plain texts by blank lines";
        return Err(Error::input(&table.rows[0].location, "the whole file is one row", help));
    }
    if let ([file], Some(part)) = (&table.files[..], &table.chosen_part) {
        train = Source::One(with_part(file, part));
        monitor.note(&format!(
            "{} has `{}`, and the training rows are `{part}`.",
            file.display(),
            table.parts.join("`, `")
        ));
    }

    let profile = Profile::new(&table, &named);
    let mut setup = match guess(&table, &profile, options)? {
        Outcome::Clear(setup) => setup,
        Outcome::Ambiguous(question) => return Ok(Outcome::Ambiguous(question)),
    };
    if let Some(teacher) = &options.teacher {
        setup = adapt_to_teacher(setup, teacher)?;
    } else if let Some(advice) = suggest_teacher(&setup).filter(|_| options.kind.is_none()) {
        monitor.note(&advice);
    }
    let has_header = if table.header == Header::Absent { Some(false) } else { options.has_header };
    let mut longest = longest_text(&table, &setup);
    let mut held_out = Vec::new();
    for split in [Split::Validation, Split::Test] {
        let mut source = find_split(&train, Some(&table), split);
        let expected_columns = [&Vec::from_iter(setup.columns())[..], &expected_columns].concat();
        let read_options =
            ReadOptions { expected_columns: &expected_columns, split: Some(split), has_header, ..read_options };
        // Whatever is wrong with reading a source is reported when the task loads it.
        if let Some(found) = &source
            && let Ok(rows) = Table::read(found, read_options, &mut BadRows::default(), &())
        {
            if let Some(column) = find_missing_column(&rows, &setup) {
                monitor.note(&format!("{found} is left out as `task.{split}`: none of its rows has a `{column}`."));
                source = None;
            } else {
                longest = std::cmp::max_by_key(longest, longest_text(&rows, &setup), String::len);
            }
        }
        // A single row has none to spare, and picks the step itself.
        if split == Split::Validation && table.rows.len() == 1 {
            source.get_or_insert_with(|| train.clone());
        }
        held_out.push((split, source));
    }
    let longest_tokens = files.and_then(|files| files.tokenizer.encode_without_special_tokens(&longest, &"").ok());
    let num_labels = match &options.teacher {
        Some(teacher) if setup.kind == TaskKind::Choice && !teacher.labels().is_empty() => teacher.labels().len(),
        _ => count_labels(&table, &setup),
    };
    let size = DataSize {
        num_rows: table.rows.len(),
        num_labels,
        longest_row_tokens: longest_tokens.map_or(longest.len() / 3, |tokens| tokens.len()),
        context_length: files.map(|files| files.config.max_position_embeddings),
    };
    let rows = if size.num_rows == 1 { "row" } else { "rows" };
    let content = match setup.kind {
        TaskKind::Chat if options.teacher.is_some() => "prompts for a teacher".to_owned(),
        _ => setup.describe(size.num_labels),
    };
    let summary = format!("{} {rows} of {content}", size.num_rows);

    let mut toml = TomlWriter::default();
    toml.comment(&format!("For {summary}. docs/reference/configuration.md describes every key."));
    toml.section("model");
    toml.key_with_comment("source", model, "a Hugging Face name or a folder");
    toml.section("task");
    toml.key("kind", toml::Value::try_from(setup.kind).expect("a kind is a word"));
    write_split(&mut toml, Split::Train, Some(&train), parent_dir(out))?;
    for (split, source) in held_out {
        write_split(&mut toml, split, source.as_ref(), parent_dir(out))?;
    }
    write_reading_keys(&mut toml, has_header, options);
    write_columns(&mut toml, &setup, &table);
    write_recipe(&mut toml, &setup, &size, options);

    let columns = column_uses(&table, &profile, &setup, options, size.num_labels);
    Ok(Outcome::Clear(GeneratedConfig { text: toml.finish(), summary, columns }))
}

/// Returns the question of which sheet or list is meant, or of whether the first row is a header, if either is open.
fn ask_about_table(table: &Table, options: &InitOptions) -> Option<Question> {
    if let [file] = &table.files[..]
        && !table.parts.is_empty()
        && table.chosen_part.is_none()
    {
        let reading = |part: &String| {
            options.reading(format!("read `{part}`"), |options| options.data = vec![with_part(file, part)])
        };
        return Some(Question {
            problem: "it has several tables".into(),
            readings: table.parts.iter().map(reading).collect(),
        });
    }
    if table.header != Header::Assumed || options.has_header.is_some() {
        return None;
    }
    let names: Vec<&str> = table.columns.iter().map(String::as_str).collect();
    let readings = vec![
        options.reading("it names the columns", |options| options.has_header = Some(true)),
        options.reading("it is a row like the others", |options| options.has_header = Some(false)),
    ];
    Some(Question {
        problem: format!("its first row, {}, may be a header or data", excerpt(&names.join(", "))),
        readings,
    })
}

fn write_reading_keys(toml: &mut TomlWriter, has_header: Option<bool>, options: &InitOptions) {
    match has_header {
        Some(true) => toml.key("header", true),
        Some(false) => toml.key_with_comment("header", false, "the columns go by number"),
        None => {}
    }
    if options.skips_bad_rows {
        toml.key_with_comment("skip_bad_rows", true, "each run lists them");
    }
    if let Some(column) = &options.train_flag {
        toml.key_with_comment("train_flag", column.as_str(), "the column that marks the rows to train");
    }
}

fn write_columns(toml: &mut TomlWriter, setup: &Setup, table: &Table) {
    // The reader of conversations adds these columns to a prompt unless `task.prompt` says otherwise.
    let is_unchosen = |name: &&str| {
        table.has_column(name) && !setup.inputs.iter().chain(&setup.target).any(|used| used.eq_ignore_ascii_case(name))
    };
    let would_add_columns =
        setup.kind == TaskKind::Chat && setup.reward.is_none() && CONTEXT_COLUMNS.iter().any(is_unchosen);
    match &setup.inputs[..] {
        [] => {}
        // Such a file may have other layouts in other rows.
        [turns] if setup.target.is_none() && MESSAGE_COLUMNS.contains(&turns.as_str()) => {}
        [first, ..] if setup.reader_joins_inputs => toml.key_with_comment("input", first.as_str(), "a column"),
        [only] if !would_add_columns => toml.key_with_comment("input", only.as_str(), "a column"),
        [only] => toml.key_with_comment("prompt", format!("{{{only}}}"), "a name in braces is a column"),
        [passages @ .., problem] if setup.kind.has_assembled_input() => {
            toml.key_with_comment("input", problem.as_str(), "a column");
            let passages: String = passages.iter().map(|name| format!("{{{name}}}\n\n")).collect();
            toml.key_with_comment("prompt", passages + "{input}", "a name in braces is a column");
        }
        inputs => {
            // A column of a table without a header has only its number for a name.
            let line = |name: &String| {
                if table.header == Header::Absent { format!("{{{name}}}") } else { format!("{name}: {{{name}}}") }
            };
            toml.key_with_comment(
                "prompt",
                inputs.iter().map(line).collect::<Vec<_>>().join("\n"),
                "a name in braces is a column",
            );
        }
    }
    for (key, column) in [("target", &setup.target), ("reward", &setup.reward)] {
        if let Some(column) = column {
            toml.key_with_comment(key, column.as_str(), "a column");
        }
    }
}
