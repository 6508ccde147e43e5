//! Answers every row of a file, with no more than a few thousand rows in memory.
//!
//! The file is read twice. The first pass checks every row, so that no mistake shows only after hours of work.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use super::generation_sweep::Prompting;
use super::prediction::Prediction;
use super::predictor::{Predictor, PreparedInput};
use super::prompt::PromptInput;
use super::row_input::read_input;
use crate::config::TaskKind;
use crate::data::{
    BadRows, ColumnType, MESSAGE_COLUMNS, OutputFormat, ReadOptions, Row, RowTemplate, Source, TableWriter, stream_rows,
};
use crate::generate::warn_of_cut_inputs;
use crate::task::assembled_input;
use crate::util::error::{Error, Result, did_you_mean};
use crate::util::monitor::{Monitor, Stage, StopOnlyMonitor, check_stop};
use crate::util::text::is_same_name;

/// The rows that are answered together, unless their texts are long. More of them share more prefixes.
const CHUNK_ROWS: usize = 4096;
const CHUNK_BYTES: usize = 1 << 20;

const SKIP_HELP: &str = "--skip-bad-rows leaves such rows without an answer";

/// The options of [`Predictor::predict_file`].
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct PredictFileOptions {
    /// A new file for the rows with their answers, in the format that its extension names.
    pub out: Option<PathBuf>,
    /// The column of the inputs. `None` reads the columns that the adapter was trained on.
    pub column: Option<String>,
    /// Whether a row that has no usable input gets no answer. Otherwise such rows are refused before any work.
    pub skip_bad_rows: bool,
}

/// What the first pass finds out.
#[derive(Default)]
struct Survey {
    num_rows: u64,
    num_cut: usize,
    column_types: IndexMap<String, ColumnType>,
    unusable_rows: BadRows,
}

struct FileJob<'a> {
    predictor: &'a Predictor,
    source: Source,
    options: &'a PredictFileOptions,
    /// How a row becomes an input. Without one, rows have `prompt` or `messages`.
    template: Option<RowTemplate>,
}

impl Predictor {
    /// Answers every row of `input`, which is a file, a folder or a glob, and returns the number of rows.
    ///
    /// `on_row` gets each row's columns and its answer, in order. The answer is `None` for a bad row that is skipped.
    ///
    /// ```no_run
    /// use temper::{PredictFileOptions, Predictor, PredictorOptions};
    ///
    /// let predictor = Predictor::load("runs/tickets", &PredictorOptions::default(), &())?;
    /// let mut options = PredictFileOptions::default();
    /// options.out = Some("labelled.csv".into());
    /// let num_rows = predictor.predict_file("new.csv", &options, &mut |_row, _answer| Ok(()), &())?;
    /// # Ok::<(), temper::Error>(())
    /// ```
    pub fn predict_file(
        &self,
        input: impl AsRef<Path>,
        options: &PredictFileOptions,
        on_row: &mut OnRow,
        monitor: &dyn Monitor,
    ) -> Result<u64> {
        let trained_column = self.task.as_ref().and_then(|task| task.input.as_deref());
        let template = match &options.column {
            Some(column) => Some(RowTemplate::of_column(column)),
            None => self.format().row_template().or_else(|| {
                trained_column.filter(|column| !MESSAGE_COLUMNS.contains(column)).map(RowTemplate::of_column)
            }),
        };
        FileJob { predictor: self, source: Source::One(input.as_ref().to_owned()), options, template }
            .run(on_row, monitor)
    }
}

/// Takes the columns of a row, and its answer.
pub type OnRow<'a> = dyn FnMut(&Map<String, Value>, Option<&Prediction>) -> Result<()> + 'a;

impl FileJob<'_> {
    fn run(&self, on_row: &mut OnRow, monitor: &dyn Monitor) -> Result<u64> {
        if let Some(out) = &self.options.out {
            OutputFormat::of(out)?;
            if out.exists() {
                return Err(Error::input(out.display(), "it already exists", "give --out a new file"));
            }
        }
        let Survey { num_rows, mut column_types, .. } = self.survey(monitor)?;
        let mut writer = None;
        let mut answer_columns = Vec::new();
        if let Some(out) = &self.options.out {
            answer_columns =
                add_answer_columns(&mut column_types, Prediction::field_names(self.predictor.format()), monitor);
            writer = Some(TableWriter::new(out, &column_types, num_rows)?);
        }

        let mut num_done = 0;
        monitor.progress(Stage::Predict, 0, num_rows);
        self.for_each_chunk(&mut BadRows::default(), &StopOnlyMonitor(monitor), &mut |rows, inputs| {
            let has_answer: Vec<bool> = inputs.iter().map(Result::is_ok).collect();
            let usable = inputs.into_iter().flatten().collect();
            let mut answers = self.predictor.answer(usable, &StopOnlyMonitor(monitor))?.into_iter();
            for (row, has_answer) in rows.into_iter().zip(has_answer) {
                let answer = if has_answer { answers.next() } else { None };
                on_row(row.fields(), answer.as_ref())?;
                if let Some(writer) = &mut writer {
                    let mut fields = row.into_fields();
                    let mut answer = json!(answer);
                    for AnswerColumn { field, name } in &answer_columns {
                        fields.insert(name.clone(), answer[*field].take());
                    }
                    writer.write(&fields)?;
                }
                num_done += 1;
            }
            monitor.progress(Stage::Predict, num_done, num_rows);
            Ok(())
        })?;
        writer.map(TableWriter::finish).transpose()?;
        Ok(num_done)
    }

    fn survey(&self, monitor: &dyn Monitor) -> Result<Survey> {
        let mut survey = Survey::default();
        let mut unreadable_rows = BadRows::default();
        self.for_each_chunk(&mut unreadable_rows, monitor, &mut |rows, inputs| {
            check_stop(monitor)?;
            for (row, input) in rows.iter().zip(inputs) {
                survey.num_rows += 1;
                for (name, value) in row.fields() {
                    survey.column_types.entry(name.clone()).or_default().add(value);
                }
                let head_input = survey.unusable_rows.keep_ok(input).and_then(|input| input.encoded.head_input);
                survey.num_cut += usize::from(head_input.is_some_and(|input| input.is_cut));
            }
            self.predictor.tokenizer.expect_texts(survey.num_rows as usize);
            Ok(())
        })?;

        if survey.num_rows == 0 {
            unreadable_rows.refuse(None)?;
        }
        self.check_columns(&survey)?;
        if survey.num_rows == survey.unusable_rows.count() as u64 {
            survey.unusable_rows.refuse(None)?;
        }
        if !self.options.skip_bad_rows {
            unreadable_rows.refuse(Some("--skip-bad-rows leaves such rows out"))?;
            survey.unusable_rows.refuse(Some(SKIP_HELP))?;
        }
        unreadable_rows.warn_of_skipping(monitor);
        survey.unusable_rows.warn_of_skipping(monitor);
        if let Some(head) = &self.predictor.adapter.classification_head {
            warn_of_cut_inputs(survey.num_cut, &head.config, monitor);
        }
        Ok(survey)
    }

    /// Refuses a file that has no rows, or that has neither conversations nor every column of the input.
    fn check_columns(&self, survey: &Survey) -> Result<()> {
        if survey.num_rows == 0 {
            return Err(Error::input(&self.source, "the file has no rows", "add rows, or give another file"));
        }
        let names: Vec<&String> = survey.column_types.keys().collect();
        if names.iter().any(|name| MESSAGE_COLUMNS.contains(&name.as_str())) {
            return Ok(());
        }
        for column in self.template.iter().flat_map(RowTemplate::columns) {
            if !names.iter().any(|name| is_same_name(name, column) || column.starts_with(&format!("{name}."))) {
                let help = format!("name the column of the inputs with --column: {}", did_you_mean(column, &names));
                return Err(Error::input(&self.source, format!("there is no column `{column}`"), help));
            }
        }
        Ok(())
    }

    /// Reads the file, and gives `visit` its rows a chunk at a time, each with its input or with why it has none.
    fn for_each_chunk(
        &self,
        unreadable_rows: &mut BadRows,
        monitor: &dyn Monitor,
        visit: &mut dyn FnMut(Vec<Row>, Vec<Result<PreparedInput>>) -> Result<()>,
    ) -> Result<()> {
        let mut expected_columns = vec!["prompt", "messages"];
        expected_columns.extend(self.template.iter().flat_map(RowTemplate::columns));
        // Columns go by number only in a table without a header.
        let has_header =
            self.predictor.task.as_ref().and_then(|task| task.header).filter(|_| self.options.column.is_none());
        let options = ReadOptions { expected_columns: &expected_columns, has_header, ..ReadOptions::default() };

        let mut num_before = 0;
        let mut flush = |rows: Vec<Row>| {
            let prepare = |(offset, row): (usize, &Row)| {
                self.predictor.prepare(num_before + offset, &self.input_of(row)?, row.location.to_string())
            };
            let inputs = rows.par_iter().enumerate().map(prepare).collect();
            num_before += rows.len();
            visit(rows, inputs)
        };
        let mut chunk = Vec::new();
        let mut chunk_bytes = 0;
        stream_rows(&self.source, options, unreadable_rows, monitor, &mut |row| {
            chunk_bytes += row
                .fields()
                .values()
                .map(|value| value.as_str().map_or_else(|| value.to_string().len(), str::len))
                .sum::<usize>();
            chunk.push(row);
            if chunk.len() < CHUNK_ROWS && chunk_bytes < CHUNK_BYTES {
                return Ok(());
            }
            chunk_bytes = 0;
            flush(std::mem::take(&mut chunk))
        })?;
        flush(chunk)
    }

    /// Makes the input of a row as the run's task did.
    fn input_of(&self, row: &Row) -> Result<PromptInput> {
        if let Some(task) = self.predictor.task.as_ref().filter(|task| task.kind.has_assembled_input())
            && let Some(column) = self.options.column.as_ref().or(task.input.as_ref())
        {
            let problem = assembled_input(row, task.kind, column)?;
            let prompt = task.prompt.as_deref().unwrap_or_default();
            let template = RowTemplate::parse(prompt, |name| row.get(name).is_some()).template;
            if template.columns().is_empty() {
                return Ok(PromptInput::Raw(problem));
            }
            let input = template.fill(row, &problem)?;
            return Ok(PromptInput::Raw(if task.kind == TaskKind::Code { input } else { input.trim().to_owned() }));
        }
        let has_turns = MESSAGE_COLUMNS.iter().any(|column| row.has_value(column));
        match &self.template {
            Some(template) if !has_turns || template.columns().iter().any(|column| row.has_value(column)) => {
                Ok(PromptInput::Raw(template.fill(row, "")?))
            }
            _ => read_input(row, &[], Prompting::AsTrained),
        }
    }
}

/// A field of the answers, and its column in the output.
struct AnswerColumn {
    field: &'static str,
    name: String,
}

/// Adds a column for each of the answers' `fields`. Where the input has a column of that name, both are kept.
fn add_answer_columns(
    columns: &mut IndexMap<String, ColumnType>,
    fields: &[&'static str],
    monitor: &dyn Monitor,
) -> Vec<AnswerColumn> {
    let mut added = Vec::new();
    for &field in fields {
        let mut name = field.to_owned();
        while columns.keys().any(|taken| is_same_name(taken, &name)) {
            name.insert_str(0, "predicted_");
        }
        if name != field {
            monitor.note(&format!("The input has a column `{field}`, so the answer's is called `{name}`"));
        }
        columns.insert(name.clone(), if field == "probability" { ColumnType::Float } else { ColumnType::Text });
        added.push(AnswerColumn { field, name });
    }
    added
}
