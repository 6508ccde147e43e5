//! Whole runs on the GPU log what they log on ndarray, and their checkpoints resume there.

use std::fs;
use std::path::{Path, PathBuf};

use burn_ndarray::NdArray;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::backend::tests::assert_close;
use crate::backend::{DefaultBackend as Gpu, TransformerOps};
use crate::config::Config;
use crate::physics;
use crate::tests::fixture::model_dir;
use crate::train::{self, Start};

const NUM_STEPS: usize = 3;
/// The keys, as JSON pointers, that each step of a method that follows gradients must log.
const GRADIENT_KEYS: &[&str] = &["/loss", "/grad_norm"];
/// The keys that each step of a search must log.
const SEARCH_KEYS: &[&str] = &["/fitness/mean"];
const F32_TOLERANCE: f32 = 1e-3;
/// A GPU may round the activations of a product to bf16 too, which has 8 bits of precision. ndarray does not.
const BF16_TOLERANCE: f32 = 5e-2;

/// A config and its overrides.
struct Run {
    dir: TempDir,
    is_physics: bool,
    overrides: Vec<String>,
}

impl Run {
    /// Returns a run of a tiny model, in f32, on four rows that have a label, a rating and a rejected reply.
    fn language_model(model: &str, overrides: &[&str]) -> Self {
        let source = model_dir(model);
        let mut overrides: Vec<String> = overrides.iter().map(|&text| text.to_owned()).collect();
        overrides.push(format!("model.source={}", source.display()));
        let run = Self { dir: TempDir::new().unwrap(), is_physics: false, overrides };

        let mut rows = String::new();
        for (index, label) in ["yes", "no", "yes", "no"].into_iter().enumerate() {
            let row =
                json!({ "text": format!("row {index}"), "label": label, "rating": index % 3, "rejected": "maybe" });
            rows += &format!("{row}\n");
        }
        fs::write(run.dir.path().join("rows.jsonl"), rows).unwrap();
        let config = "task = { train = 'rows.jsonl', validation = 'rows.jsonl' }
            model.precision = 'f32'
            train.learning_rate = 0.003";
        fs::write(run.config_path(), config).unwrap();
        run
    }

    fn physics() -> Self {
        let run = Self { dir: TempDir::new().unwrap(), is_physics: true, overrides: Vec::new() };
        let config = "data = { train = 'synthetic', window = 4, stride = 50 }
            model.hidden = 8
            eval = { leads = 2, long_run = 4 }";
        fs::write(run.config_path(), config).unwrap();
        run
    }

    fn config_path(&self) -> PathBuf {
        self.dir.path().join("run.toml")
    }

    /// Trains in `out` on `B`, until the run has taken `num_steps`.
    fn train<B: TransformerOps>(&self, num_steps: usize, out: &Path, start: Start) {
        let steps = format!("train.steps={num_steps}");
        let mut overrides: Vec<&str> = self.overrides.iter().map(String::as_str).collect();
        overrides.extend([steps.as_str(), "train.eval_every=1"]);
        if self.is_physics {
            let config = physics::Config::load(self.config_path(), &overrides).unwrap();
            physics::training::train::<B>(&config, out, start, Default::default(), &()).unwrap();
        } else {
            let config = Config::load(self.config_path(), &overrides).unwrap();
            train::train::<B>(&config, Default::default(), out, start, Default::default(), &()).unwrap();
        }
    }

    /// Takes all steps but the last on `B`, and the last on ndarray from its checkpoint. Returns the logged lines.
    fn metrics<B: TransformerOps>(&self) -> Vec<Value> {
        let out = TempDir::new().unwrap();
        self.train::<B>(NUM_STEPS - 1, out.path(), Start::New);
        self.train::<NdArray>(NUM_STEPS, out.path(), Start::Resume);
        let text = fs::read_to_string(out.path().join("metrics.jsonl")).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts that both backends log each of `step_keys` at every step and a score at every validation, and that the
    /// values agree.
    fn assert_agrees_with_ndarray(&self, step_keys: &[&str], tolerance: f32) {
        let found = self.metrics::<Gpu>();
        let expected = self.metrics::<NdArray>();
        let (found_validations, found_steps) = split_off_validations(&found);
        let (expected_validations, expected_steps) = split_off_validations(&expected);
        for key in step_keys {
            let found = values(&found_steps, key, NUM_STEPS);
            let expected = values(&expected_steps, key, NUM_STEPS);
            assert_close(&found, &expected, tolerance, &format!("{key} of {:?}", self.overrides));
        }

        // Step 0 is validated too. An accuracy may be 0 throughout, and then it has no scale.
        let found = values(&found_validations, "/score", NUM_STEPS + 1);
        let expected = values(&expected_validations, "/score", NUM_STEPS + 1);
        if found != expected {
            assert_close(&found, &expected, tolerance, &format!("/score of {:?}", self.overrides));
        }
    }
}

/// Returns the lines of validations, and then those of training steps.
fn split_off_validations(lines: &[Value]) -> (Vec<&Value>, Vec<&Value>) {
    lines.iter().partition(|line| line.get("split").is_some())
}

/// Returns the number at `pointer` in each of `lines`. It panics unless there are `count` lines that all have one.
fn values(lines: &[&Value], pointer: &str, count: usize) -> Vec<f32> {
    assert_eq!(lines.len(), count);
    let value = |line: &&Value| {
        line.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{pointer} is not in {line}")) as f32
    };
    lines.iter().map(value).collect()
}

#[test]
fn every_gradient_method_agrees_with_ndarray() {
    for run in [
        Run::language_model("llama", &["method.kind=reinforce", "method.kl=0.1"]),
        Run::language_model("llama", &["method.kind=supervised", "adapter.kind=lora"]),
        Run::language_model("olmoe", &["method.kind=supervised", "adapter.kind=experts"]),
        Run::language_model("llama", &["method.kind=ilql", "task.reward=rating", "method.head_size=8"]),
        Run::physics(),
    ] {
        run.assert_agrees_with_ndarray(GRADIENT_KEYS, F32_TOLERANCE);
    }
}

#[test]
fn dpo_distillation_and_clipped_updates_agree_with_ndarray() {
    let teacher = format!("method.teacher={}", model_dir("qwen3").display());
    for overrides in [
        &["task.kind=preference", "task.input=text", "task.target=label", "train.generate_rows=0"][..],
        &["method.kind=distill", &teacher, "task.input=text", "task.max_new_tokens=4"],
        &["method.kind=reinforce", "method.updates=2"],
    ] {
        Run::language_model("llama", overrides).assert_agrees_with_ndarray(GRADIENT_KEYS, F32_TOLERANCE);
    }
}

#[test]
fn every_search_agrees_with_ndarray() {
    for kind in ["method.kind=random_shooting", "method.kind=cem", "method.kind=es"] {
        let run = Run::language_model("llama", &[kind, "method.population=10", "method.fitness=likelihood"]);
        run.assert_agrees_with_ndarray(SEARCH_KEYS, F32_TOLERANCE);
    }
}

/// These runs are supervised and scored by their loss, since rounding could change a sampled or a greedy reply.
#[test]
fn training_in_bf16_agrees_with_ndarray() {
    for adapter in ["adapter.kind=svf", "adapter.kind=lora"] {
        let overrides = [adapter, "model.precision=bf16", "method.kind=supervised", "train.metric=loss"];
        Run::language_model("llama", &overrides).assert_agrees_with_ndarray(GRADIENT_KEYS, BF16_TOLERANCE);
    }
}
