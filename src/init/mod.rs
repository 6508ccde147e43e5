//! A commented config that fits a user's file.

mod guess;

use std::io::Read;
use std::path::{Path, PathBuf};

pub use guess::Columns;
use guess::{Guess, guess};

use crate::adapter::PromptFormat;
use crate::data::Table;
use crate::physics::config::Settings;
use crate::physics::data::split_file;
use crate::task::{INPUT_COLUMNS, Split, TARGET_COLUMNS};
use crate::util::error::{Error, Result};
use crate::util::files::parent_dir;
use crate::util::monitor::Monitor;

/// The most labels that the system turn lists.
const LISTED_LABELS: usize = 40;

pub struct Draft {
    pub text: String,
    /// Such as "600 rows of a choice among 6 labels".
    pub summary: String,
    pub is_physics: bool,
}

/// TOML with its comments lined up.
#[derive(Default)]
struct Sheet(String);

impl Sheet {
    fn section(&mut self, name: &str) -> &mut Self {
        self.0 += &format!("\n[{name}]\n");
        self
    }

    fn key(&mut self, name: &str, value: impl Into<toml::Value>, comment: &str) -> &mut Self {
        let line = format!("{name} = {}", value.into());
        self.0 += &if comment.is_empty() { format!("{line}\n") } else { format!("{line:<26}  # {comment}\n") };
        self
    }
}

/// `data` as a config in `folder` names it.
fn relative(data: &Path, folder: &Path) -> Result<String> {
    let data = std::path::absolute(data).map_err(|cause| Error::reading(data, &cause))?;
    let folder = std::path::absolute(folder).unwrap_or_default();
    let path = data.strip_prefix(folder).unwrap_or(&data).to_str();
    let path = path.ok_or_else(|| {
        Error::input(data.display(), "a config cannot hold this name, which is not UTF-8", "rename the file")
    })?;
    Ok(if path.starts_with('~') || path == "synthetic" { format!("./{path}") } else { path.to_owned() })
}

/// The file beside `data` whose name has one of `words` in place of "train".
fn sibling(data: &Path, words: &[&str]) -> Option<PathBuf> {
    let name = data.file_name()?.to_str().filter(|name| name.contains("train"))?;
    words.iter().map(|word| data.with_file_name(name.replacen("train", word, 1))).find(|path| path.is_file())
}

fn has_columns_of_air(data: &Path) -> bool {
    let mut start = Vec::new();
    let _ = std::fs::File::open(data).and_then(|file| file.take(4).read_to_end(&mut start));
    matches!(start[..], [b'C', b'D', b'F', 1..=5] | [0x89, b'H', b'D', b'F'])
        || data.extension().is_some_and(|end| end == "npz")
        || split_file(data, Split::Train).is_file()
}

/// For a config at `out`.
pub fn generate_config(data: &Path, out: &Path, model: &str, given: Columns, monitor: &dyn Monitor) -> Result<Draft> {
    let mut sheet = Sheet::default();
    let files = |sheet: &mut Sheet| {
        sheet.key("train", relative(data, parent_dir(out))?, "");
        let others = [
            ("validation", &["validation", "valid", "val", "dev"][..], "picks the best step"),
            ("test", &["test"], "gives the final figure"),
        ];
        for (key, words, use_) in others {
            match sibling(data, words) {
                Some(path) => drop(sheet.key(key, relative(&path, parent_dir(out))?, use_)),
                None => sheet.0 += &format!("{:<26}  # {use_}\n", format!("# {key} = \"FILE\"")),
            }
        }
        Ok::<_, Error>(())
    };
    if has_columns_of_air(data) {
        sheet.0 += "# Column physics. docs/physics.md describes every key, and docs/physics-data.md how to name a file's variables.\n";
        files(sheet.section("data"))?;
        let Settings { data, train, .. } = Settings::default();
        sheet.key("window", data.window as i64, "states in a training rollout; long ones make it stable");
        sheet.section("train").key("steps", train.steps as i64, "").key("learning_rate", train.learning_rate, "");
        return Ok(Draft { text: sheet.0, summary: "a record of atmospheric columns".into(), is_physics: true });
    }

    let wanted = [&given.input, &given.target].into_iter().flatten().map(String::as_str);
    let table = Table::read(data, &Vec::from_iter(wanted.chain([INPUT_COLUMNS, TARGET_COLUMNS].concat())), monitor)?;
    if let [only] = &table.rows[..] {
        let remedy = "give a table a header and the ending .csv or .tsv, and part plain texts by blank lines";
        return Err(Error::input(&only.location, "the whole file is one row", remedy));
    }
    let (guess, columns) = guess(&table, given)?;
    let (kind, what) = match &guess {
        Guess::Choice(labels) => ("choice", format!("a choice among {labels} labels")),
        Guess::Exact => ("exact", "short answers that must match".into()),
        Guess::Number => ("number", "problems whose answer is a number".into()),
        Guess::Math => ("math", "problems whose answer is a formula".into()),
        Guess::MultipleChoice => ("multiple_choice", "questions with options".into()),
        Guess::Code => ("code", "exercises in Python with their tests".into()),
        Guess::Chat => ("chat", "replies to imitate".into()),
        Guess::Text => ("text", "text to imitate".into()),
        Guess::Rated => ("text", "logged outputs with their ratings".into()),
    };
    let summary = format!("{} rows of {what}", table.rows.len());
    sheet.0 += &format!("# For {summary}. docs/configuration.md describes every key.\n");
    sheet.section("model").key("source", model, "a Hugging Face name or a folder");
    files(sheet.section("task").key("kind", kind, ""))?;
    for (key, column) in [("input", columns.input), ("target", columns.target), ("reward", columns.reward)] {
        if let Some(column) = column {
            sheet.key(key, column, "a column");
        }
    }
    recipe(&mut sheet, &guess, table.rows.len());
    Ok(Draft { text: sheet.0, summary, is_physics: false })
}

/// The rest of `[task]`, and the sections after it.
fn recipe(sheet: &mut Sheet, guess: &Guess, rows: usize) {
    const ADVICE: &str = "a line on what the task is helps most";
    match guess {
        Guess::Choice(labels) if *labels <= LISTED_LABELS => {
            let comment = format!("{ADVICE}; {} lists those of the training rows", PromptFormat::LABELS_PLACEHOLDER);
            sheet.key("system", format!("Name the label of the text: {}.", PromptFormat::LABELS_PLACEHOLDER), &comment)
        }
        Guess::Choice(_) => sheet.key("system", "Name the label of the text.", ADVICE),
        Guess::Exact => sheet.key("system", "Reply with the answer alone.", ADVICE),
        Guess::Number => sheet.key("system", "Work through the problem, and end with the number that answers it.", ""),
        Guess::Math => sheet.key("system", "Work through the problem, and put the answer in \\boxed{}.", ""),
        Guess::MultipleChoice => {
            sheet.key("prefill", "The answer is (", "asks for the letter at once").key("max_new_tokens", 1, "")
        }
        Guess::Code | Guess::Chat | Guess::Text | Guess::Rated => sheet,
    };
    let (adapter, method) = match guess {
        Guess::Choice(_) | Guess::Exact => ("svf", ("supervised", "learns the targets; reinforce needs only a grader")),
        Guess::Chat | Guess::Text => ("lora", ("supervised", "")),
        Guess::Rated => ("lora", ("ilql", "learns which outputs are rated well, and steers towards them")),
        _ => ("svf", ("reinforce", "strengthens what the model sometimes gets right, so a larger one may be needed")),
    };
    sheet.section("adapter").key("kind", adapter, "svf is the smallest, lora learns more, and full changes everything");
    sheet.section("method").key("kind", method.0, method.1);
    let (batch, epochs, most) = if matches!(guess, Guess::Chat | Guess::Text) { (8, 2, 300) } else { (16, 3, 120) };
    let steps = (rows * epochs / batch).clamp(if adapter == "svf" { 40 } else { 20 }, most) as i64;
    sheet.section("train").key("steps", steps, "raise it while validation still improves");
    sheet.key("batch_size", batch as i64, "").key("eval_every", steps / 4, "");
}
