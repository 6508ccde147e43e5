//! The flags of `temper init`.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::config::{ModelSettings, TaskKind};
use crate::init::{InitOptions, Teacher};

const KINDS: [&str; 11] = [
    "choice",
    "multi_label",
    "json",
    "exact",
    "number",
    "math",
    "multiple_choice",
    "code",
    "chat",
    "text",
    "preference",
];

#[derive(Args)]
pub struct InitArgs {
    /// The training rows, as files, folders or globs, or a record for column physics
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
    /// A new file for the config [default: the data's name with .toml, here]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// A Hugging Face name or a folder
    #[arg(long, default_value_t = ModelSettings::default().source)]
    pub model: String,
    /// A column that the model reads; repeat it for each [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    input: Vec<String>,
    /// The column that it should answer with [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    target: Option<String>,
    /// The column that rates the texts, for ILQL [default: guessed]
    #[arg(long, value_name = "COLUMN")]
    reward: Option<String>,
    /// The kind of task [default: guessed]
    #[arg(long, value_parser = PossibleValuesParser::new(KINDS).try_map(|name| toml::Value::from(name).try_into::<TaskKind>()))]
    kind: Option<TaskKind>,
    /// Have the model write its labels, as any tool can run it, and train no classification head
    #[arg(long)]
    generate_labels: bool,
    /// A model or a run whose predictions are to be learned; the rows then need no answers
    #[arg(long, value_name = "MODEL", conflicts_with = "reward")]
    pub teacher: Option<String>,
    /// Whether the first row of a CSV file or a sheet names the columns [default: guessed]
    #[arg(long, value_name = "BOOL")]
    header: Option<bool>,
    /// The column whose false or 0 marks a row as not to be trained, or '' for none [default: the usual ones]
    #[arg(long, value_name = "COLUMN")]
    train_flag: Option<String>,
    /// Leave out the rows that cannot be used
    #[arg(long)]
    skip_bad_rows: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl InitArgs {
    /// Returns what the flags say. `teacher` is what `--teacher` names.
    pub fn options(&self, teacher: Option<Teacher>) -> InitOptions {
        InitOptions {
            data: self.data.clone(),
            inputs: self.input.clone(),
            target: self.target.clone(),
            reward: self.reward.clone(),
            kind: self.kind,
            has_header: self.header,
            train_flag: self.train_flag.clone(),
            skips_bad_rows: self.skip_bad_rows,
            generates_labels: self.generate_labels,
            teacher,
        }
    }

    /// Returns the arguments of this call, with `options` in place of its own.
    pub fn to_words(&self, options: &InitOptions) -> Vec<String> {
        let mut words = vec!["init".to_owned()];
        words.extend(options.data.iter().map(|path| as_argument(path)));
        let mut add = |flag: &str, value: Option<String>| match value {
            Some(value) if value.starts_with('-') => words.push(format!("{flag}={value}")),
            Some(value) => words.extend([flag.to_owned(), value]),
            None => {}
        };
        add("--out", self.out.as_deref().map(as_argument));
        add("--model", Some(self.model.clone()).filter(|model| *model != ModelSettings::default().source));
        for input in &options.inputs {
            add("--input", Some(input.clone()));
        }
        add("--target", options.target.clone());
        add("--reward", options.reward.clone());
        add("--kind", options.kind.and_then(|kind| Some(toml::Value::try_from(kind).ok()?.as_str()?.to_owned())));
        add("--teacher", self.teacher.clone());
        add("--header", options.has_header.map(|has_header| has_header.to_string()));
        add("--train-flag", options.train_flag.clone());
        words.extend(options.skips_bad_rows.then(|| "--skip-bad-rows".to_owned()));
        words.extend(options.generates_labels.then(|| "--generate-labels".to_owned()));
        words.extend(self.json.then(|| "--json".to_owned()));
        words
    }
}

/// Returns `path` in a form that cannot be taken for a flag.
pub fn as_argument(path: &Path) -> String {
    if path.to_string_lossy().starts_with('-') {
        return Path::new(".").join(path).display().to_string();
    }
    path.display().to_string()
}
