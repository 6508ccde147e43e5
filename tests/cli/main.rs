//! The `temper` command as a user meets it, offline, on the tiny checkpoints in `models/`.

mod backends;
mod chats;
mod code;
mod continued;
mod deployment;
mod errors;
mod experts;
mod exports;
mod figures;
mod generate;
mod graders;
mod hosts;
mod hub;
mod ilql;
mod init;
mod mishaps;
mod physics;
mod physics_data;
mod published;
mod ranks;
mod real;
mod reports;
mod rewards;
mod runs;
mod searches;
mod serve;
mod shards;
mod sparse;
mod steering;
mod stored;
mod supervised;
mod system;
mod tasks;
mod tokens;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// A task that the tiny models can learn in a few steps: the right label is the same for all but a few rows.
const CONFIG: &str = r#"
[model]
source = "model"

[task]
train = "train.jsonl"
validation = "validation.jsonl"
test = "test.jsonl"

[train]
steps = 12
batch_size = 4
learning_rate = 0.1
eval_every = 4
checkpoint_every = 2
"#;

const CHAT_CONFIG: &str = r#"
model.source = "model"
task = { kind = "chat", train = "chat.jsonl", validation = "chat.jsonl", max_new_tokens = 24 }
train = { steps = 6, eval_every = 3 }
"#;

/// What `scripts/make_tuning_reference.py` wrote.
fn tuning_reference() -> Value {
    serde_json::from_slice(&fs::read(repo_path("tests/reference/tuning.json")).unwrap()).unwrap()
}

fn quoted_repo_path(path: &str) -> String {
    shlex::try_quote(repo_path(path).to_str().unwrap()).unwrap().into_owned()
}

fn max_abs_diff(found: &[f64], expected: &[f64]) -> f64 {
    assert!(found.len() == expected.len() && !found.is_empty());
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f64::max)
}

fn repo_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A working directory of its own, with a copy of a tiny model in `model`, and `task.toml` with its rows.
struct TestDir(TempDir);

impl TestDir {
    fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn new() -> Self {
        let desk = Self::empty();
        desk.copy_model("llama", "model");
        desk.write("task.toml", CONFIG);
        for (split, rows) in [("train", 0..40), ("validation", 100..120), ("test", 200..230)] {
            let label = |row: usize| ["yes", "maybe"].get(row % 20).unwrap_or(&"no");
            desk.write_rows(
                &format!("{split}.jsonl"),
                rows.map(|row| json!({ "text": format!("row {row}"), "label": label(row) })),
            );
        }
        desk
    }

    /// Also has `chat.toml`, which validates on the conversations that it learns from, and a text in `text.jsonl`.
    fn with_chats() -> Self {
        let (desk, reference) = (Self::new(), tuning_reference());
        desk.write_rows(
            "chat.jsonl",
            reference["conversations"].as_array().unwrap().iter().map(|turns| json!({ "messages": turns })),
        );
        desk.write_rows("text.jsonl", [json!({ "text": reference["text"] })]);
        desk.write("chat.toml", CHAT_CONFIG);
        desk
    }

    /// Of the text in `text.jsonl`.
    #[track_caller]
    fn logprobs(&self, flags: &str) -> Vec<f64> {
        numbers(&self.ok(&format!("score --input text.jsonl --precision f32 --json {flags}")).json()["logprobs"])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn copy_model(&self, name: &str, to: &str) {
        self.copy(&repo_path("models").join(name), to);
    }

    /// A file, or a folder with all in it.
    fn copy(&self, from: &Path, to: &str) {
        let Ok(entries) = fs::read_dir(from) else { return self.write(to, fs::read(from).unwrap()) };
        for entry in entries.map(Result::unwrap) {
            self.copy(&entry.path(), &format!("{to}/{}", entry.file_name().display()));
        }
    }

    /// The model in `model`, but for one bit of one weight.
    fn copy_altered_model(&self, to: &str) {
        let mut weights = self.read("model/model.safetensors");
        *weights.iter_mut().nth_back(3).unwrap() ^= 1;
        self.copy_model("llama", to);
        self.write(&format!("{to}/model.safetensors"), weights);
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// The command with these words, split as a shell would, that may use the user's Hugging Face cache.
    fn online_command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_temper"));
        command.args(shlex::split(words).unwrap()).current_dir(self.path("")).env("TEMPER_CACHE", self.path("cache"));
        command
    }

    fn command(&self, words: &str) -> Command {
        let mut command = self.online_command(words);
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hf")).env_remove("HF_HUB_CACHE");
        command
    }

    fn run(&self, words: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.command(words))
    }

    #[track_caller]
    fn ok(&self, words: &str) -> CommandOutput {
        self.run(words).ok()
    }
}

#[derive(Debug)]
struct CommandOutput {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl CommandOutput {
    fn capture(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout: out, stderr: err }
    }

    #[track_caller]
    fn ok(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    /// Exactly one error with a remedy and this status, which has all of `parts` in it, and no result.
    #[track_caller]
    fn assert_fails(&self, status: i32, parts: &[&str]) {
        let (_, error) = self.stderr.split_once("error: ").unwrap_or_else(|| panic!("no error in {self:#?}"));
        let is_one_message = error.matches("\n  help: ").count() == 1 && !self.stderr.contains("panicked");
        assert!(self.status == Some(status) && self.stdout.is_empty() && is_one_message, "{self:#?}");
        parts.iter().for_each(|part| assert!(error.contains(part), "{part:?} is not in: {error}"));
    }

    #[track_caller]
    fn assert_refused(&self, parts: &[&str]) {
        self.assert_fails(2, parts);
    }

    #[track_caller]
    fn assert_warns(&self, part: &str) {
        assert!(
            self.stderr.lines().any(|line| line.starts_with("warning: ") && line.contains(part)),
            "{}",
            self.stderr
        );
    }

    fn rows(&self) -> Vec<Value> {
        json_lines(&self.stdout)
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().unwrap().iter().map(number).collect()
}
