//! A temporary working directory with a tiny model and a task, in which a test runs `temper`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::command_output::CommandOutput;
use super::json::{json_lines, number, numbers};
use super::repo::{repo_path, tuning_reference};

/// A task that the tiny models can learn in a few steps: the right label is the same for all but a few rows.
const TASK_CONFIG: &str = r#"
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

/// A working directory of one test's own. The names that its methods take are relative to it.
pub struct TestDir(TempDir);

impl TestDir {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Creates a directory with the tiny Llama in `model`, and the `choice` task `task.toml` with its three splits.
    pub fn new() -> Self {
        let dir = Self::empty();
        dir.copy_model("llama", "model");
        dir.write("task.toml", TASK_CONFIG);
        let row = |index: usize| {
            let label = match index % 20 {
                0 => "yes",
                1 => "maybe",
                _ => "no",
            };
            json!({ "text": format!("row {index}"), "label": label })
        };
        dir.write_rows("train.jsonl", (0..40).map(row));
        dir.write_rows("validation.jsonl", (100..120).map(row));
        dir.write_rows("test.jsonl", (200..230).map(row));
        dir
    }

    /// Creates what [`Self::new`] does, a text in `text.jsonl`, and `chat.toml`, which validates on the conversations
    /// that it learns from.
    pub fn with_chats() -> Self {
        let dir = Self::new();
        let reference = tuning_reference();
        let conversations = reference["conversations"].as_array().unwrap();
        dir.write_rows("chat.jsonl", conversations.iter().map(|messages| json!({ "messages": messages })));
        dir.write_rows("text.jsonl", [json!({ "text": reference["text"] })]);
        dir.write("chat.toml", CHAT_CONFIG);
        dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Copies the tiny checkpoint `models/<name>` to the folder `to`.
    pub fn copy_model(&self, name: &str, to: &str) {
        self.copy(&repo_path("models").join(name), to);
    }

    /// Copies the model in `model` to the folder `to`, with one bit of one weight flipped.
    pub fn copy_altered_model(&self, to: &str) {
        let mut weights = self.read("model/model.safetensors");
        *weights.iter_mut().nth_back(3).unwrap() ^= 1;
        self.copy_model("llama", to);
        self.write(&format!("{to}/model.safetensors"), weights);
    }

    /// Copies a file, or a folder with all that is in it.
    pub fn copy(&self, from: &Path, to: &str) {
        if !from.is_dir() {
            return self.write(to, fs::read(from).unwrap());
        }
        for entry in fs::read_dir(from).unwrap() {
            let entry = entry.unwrap();
            self.copy(&entry.path(), &format!("{to}/{}", entry.file_name().display()));
        }
    }

    /// Writes a file, and creates its folder if need be.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Writes a file of JSON lines.
    pub fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Reads a file of JSON lines.
    pub fn read_rows(&self, name: &str) -> Vec<Value> {
        json_lines(&self.text(name))
    }

    /// Reads saved outputs, without the calibrated probability that only a run's final ones have.
    pub fn replies(&self, name: &str) -> Vec<Value> {
        let mut rows = self.read_rows(name);
        for row in &mut rows {
            row.as_object_mut().unwrap().shift_remove("probability");
        }
        rows
    }

    /// Returns the lines of a run's `metrics.jsonl` that are of training steps, and not of validations.
    pub fn step_metrics(&self, run: &str) -> Vec<Value> {
        let lines = self.read_rows(&format!("{run}/metrics.jsonl"));
        lines.into_iter().filter(|line| line["split"].is_null()).collect()
    }

    /// Returns the number under `key` of each training step of a run.
    pub fn logged(&self, run: &str, key: &str) -> Vec<f64> {
        self.step_metrics(run).iter().map(|line| number(&line[key])).collect()
    }

    /// Reads a file as UTF-8.
    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// Reads a JSON file.
    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// Returns the command `temper <args>`, which may use the network and the user's Hugging Face cache. The arguments
    /// are split as a shell would split them.
    pub fn online_command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_temper"));
        command.args(shlex::split(args).unwrap()).current_dir(self.path("")).env("TEMPER_CACHE", self.path("cache"));
        command
    }

    /// Returns the command `temper <args>`, offline and with an empty Hugging Face cache.
    pub fn command(&self, args: &str) -> Command {
        let mut command = self.online_command(args);
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hf")).env_remove("HF_HUB_CACHE");
        command
    }

    /// Runs `temper <args>` to its end, whether or not it succeeds.
    pub fn run(&self, args: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.command(args))
    }

    /// Runs `temper <args>`, and asserts that it succeeds.
    #[track_caller]
    pub fn ok(&self, args: &str) -> CommandOutput {
        self.run(args).ok()
    }

    /// Asserts that `train`, which is to take six steps, writes the same bytes on one thread as on three with a break.
    #[track_caller]
    pub fn assert_resumes_exactly(&self, train: &str, further_files: &[&str]) {
        let train = format!("{train} --set train.eval_every=3");
        self.ok(&format!("{train} --threads 1 --set train.steps=6 --out whole"));
        self.ok(&format!("{train} --threads 3 --set train.steps=3 --out parts"));
        self.ok("train parts/config.toml --resume --set train.steps=6");
        assert!(self.logged("whole", "grad_norm")[3..].iter().any(|&norm| norm > 0.0));
        for file in ["metrics.jsonl", "adapter/adapter.safetensors"].iter().chain(further_files) {
            assert!(self.read(&format!("whole/{file}")) == self.read(&format!("parts/{file}")), "{file}");
        }
    }

    /// Returns what `temper inspect <args>` says of the number of tokens that a config trains.
    #[track_caller]
    pub fn trained_tokens(&self, args: &str) -> String {
        let info = self.ok(&format!("inspect {args} --json")).json();
        let (_all_tokens, trained) = info["learns_from"].as_str().unwrap().split_once("of which").unwrap();
        trained.to_owned()
    }

    /// Returns the token log-probabilities of `text.jsonl` in f32, under the model and adapter that `flags` name.
    #[track_caller]
    pub fn logprobs(&self, flags: &str) -> Vec<f64> {
        numbers(&self.ok(&format!("score --input text.jsonl --precision f32 --json {flags}")).json()["logprobs"])
    }
}
