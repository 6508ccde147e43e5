//! Objectives and adapters that a program brings, through the public API alone.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use temper::burn::tensor::Tensor;
use temper::burn::tensor::backend::{AutodiffBackend, Backend};
use temper::{
    Adapter, AdapterParameter, AdapterWeights, Config, ErrorKind, Init, LinearAdapter, LossOutput, Model, Monitor,
    Objective, Policy, Precision, Sequence, Stage, Start, StepBatch, StepContext, TargetModule, Trainer,
};

use tempfile::TempDir;

use super::*;

pub const CUSTOM_ADAPTER: &str = "adapter.kind=custom";
pub const SUPERVISED: &str = "method.kind=supervised";

/// Multiplies each layer's output by `offset + scale`, so it starts as the base model only with an offset of 1.
pub struct Rescale {
    name: &'static str,
    offset: f32,
}

pub const RESCALE: Rescale = Rescale { name: "rescale", offset: 1.0 };

impl LinearAdapter for Rescale {
    fn name(&self) -> String {
        self.name.into()
    }

    fn parameters(&self, module: &TargetModule) -> Vec<AdapterParameter> {
        vec![AdapterParameter::new("scale", [1, module.out_features], Init::Constant(0.0))]
    }

    fn forward<B: Backend>(
        &self,
        x: Tensor<B, 2>,
        weights: &AdapterWeights<B>,
        base: impl Fn(Tensor<B, 2>) -> Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        base(x) * (weights.get("scale") + self.offset)
    }
}

/// The cross-entropy, or one of the mistakes that a user can make with it.
#[derive(Clone, Copy, PartialEq)]
pub enum CrossEntropy {
    Right,
    NotSummed,
    UnknownToken,
}

impl<B: AutodiffBackend> Objective<B> for CrossEntropy {
    type Item = Sequence;

    fn name(&self) -> String {
        "my cross-entropy".into()
    }

    fn batch(&self, step: &StepContext) -> temper::Result<StepBatch<Sequence>> {
        let mut sequences = step.references()?;
        if *self == Self::UnknownToken {
            sequences.push(Sequence::new(&[0], &[999_999]));
        }
        Ok(StepBatch::per_token(sequences))
    }

    fn loss(&self, policy: &Policy<B>, _: &[&Sequence]) -> LossOutput<B> {
        let losses = -policy.log_probs();
        LossOutput::new(if *self == Self::NotSummed { losses } else { losses.sum() })
    }
}

/// REINFORCE without a baseline, with one rollout or a whole group as its item.
struct RewardWeighted {
    groups_are_items: bool,
}

struct Rewarded {
    sequences: Vec<Sequence>,
    rewards: Vec<f32>,
}

impl AsRef<[Sequence]> for Rewarded {
    fn as_ref(&self) -> &[Sequence] {
        &self.sequences
    }
}

impl<B: AutodiffBackend> Objective<B> for RewardWeighted {
    type Item = Rewarded;

    fn name(&self) -> String {
        "reward-weighted".into()
    }

    fn batch(&self, step: &StepContext) -> temper::Result<StepBatch<Rewarded>> {
        let groups = step.rollouts()?;
        let item_size = if self.groups_are_items { groups[0].len() } else { 1 };
        let rollouts = groups.concat();
        let item = |rollouts: &[temper::Rollout]| Rewarded {
            sequences: rollouts.iter().map(|rollout| rollout.sequence.clone()).collect(),
            rewards: rollouts.iter().map(|rollout| rollout.reward as f32).collect(),
        };
        Ok(StepBatch::new(rollouts.chunks(item_size).map(item).collect(), rollouts.len()))
    }

    fn loss(&self, policy: &Policy<B>, items: &[&Rewarded]) -> LossOutput<B> {
        let rewards: Vec<f32> = items.iter().flat_map(|item| item.rewards.clone()).collect();
        LossOutput::new(-(policy.per_target(|target| rewards[target.sequence]) * policy.log_probs()).sum())
    }
}

#[derive(Default)]
struct Warnings(Mutex<Vec<String>>);

impl Monitor for Warnings {
    fn warning(&self, text: &str) {
        self.0.lock().unwrap().push(text.to_owned());
    }
}

/// Stops a run once it has taken some steps.
struct StopAfter {
    steps: u64,
    steps_done: AtomicU64,
}

impl Monitor for StopAfter {
    fn progress(&self, stage: Stage, done: u64, _: u64) {
        if let Stage::Train(_) = stage {
            self.steps_done.store(done, Ordering::Relaxed);
        }
    }

    fn should_stop(&self) -> bool {
        self.steps_done.load(Ordering::Relaxed) >= self.steps
    }
}

fn config(dir: &TestDir, keys: &[&str]) -> Config {
    Config::load(dir.path("task.toml"), keys).unwrap()
}

fn adapter_bytes(dir: &TestDir, run: &str) -> Vec<u8> {
    fs::read(dir.path(&format!("{run}/adapter/adapter.safetensors"))).unwrap()
}

#[track_caller]
fn assert_input_error<T: std::fmt::Debug>(result: temper::Result<T>, phrases: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "`{phrase}` is not in: {error}");
    }
}

#[test]
fn a_users_objective_gives_the_bytes_of_the_built_in_one() {
    let dir = TestDir::new();
    let lora = "adapter.kind=lora";
    let supervised = config(&dir, &[lora, SUPERVISED, "method.labels_only=false", "train.learning_rate=0.02"]);
    let built_in = Trainer::new(&supervised).fit(dir.path("built-in"), Start::New, &()).unwrap();
    Trainer::new(&supervised).with_objective(CrossEntropy::Right).fit(dir.path("custom"), Start::New, &()).unwrap();
    assert!(built_in.best_step > 0);
    assert!(adapter_bytes(&dir, "custom") == adapter_bytes(&dir, "built-in"));

    let plain =
        [lora, "method.baseline=none", "method.entropy=0", "method.format_weight=0", "train.learning_rate=0.02"];
    let reinforce = config(&dir, &plain);
    let built_in = Trainer::new(&reinforce).fit(dir.path("reinforce"), Start::New, &()).unwrap();
    assert!(built_in.best_step > 0);
    for (run, groups_are_items) in [("single", false), ("groups", true)] {
        Trainer::new(&reinforce)
            .with_objective(RewardWeighted { groups_are_items })
            .fit(dir.path(run), Start::New, &())
            .unwrap();
        assert!(adapter_bytes(&dir, run) == adapter_bytes(&dir, "reinforce"), "{run}");
    }
}

#[test]
fn a_custom_run_resumes_to_the_same_bytes_and_only_with_its_own_code() {
    let dir = TestDir::new();
    let config = config(&dir, &[CUSTOM_ADAPTER, SUPERVISED]);
    let trainer = || Trainer::new(&config).with_objective(CrossEntropy::Right).with_adapter(RESCALE);
    let unbroken = trainer().fit(dir.path("unbroken"), Start::ResumeOrNew, &()).unwrap();
    assert!(unbroken.difference.low > 0.0, "{unbroken:?}");

    let stopped = trainer().fit(dir.path("run"), Start::New, &StopAfter { steps: 3, steps_done: 0.into() });
    assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Interrupted);
    let resume = |trainer: Trainer| trainer.fit(dir.path("run"), Start::ResumeOrNew, &());
    assert_input_error(
        resume(Trainer::new(&config).with_adapter(RESCALE)),
        &["`my cross-entropy`", "built-in objective"],
    );
    assert_input_error(resume(trainer().with_adapter(Rescale { name: "other", ..RESCALE })), &["`rescale`", "`other`"]);
    dir.run("train run/config.toml --out run --resume")
        .assert_refused(&["`my cross-entropy`", "the program that started it"]);

    assert_eq!(resume(trainer()).unwrap().difference, unbroken.difference);
    assert!(adapter_bytes(&dir, "run") == adapter_bytes(&dir, "unbroken"));
    assert_eq!(fs::read(dir.path("run/metrics.jsonl")).unwrap(), fs::read(dir.path("unbroken/metrics.jsonl")).unwrap());
}

#[test]
fn a_custom_adapter_is_loaded_and_continued_with_its_type_and_refused_without() {
    let dir = TestDir::new();
    let first = Trainer::new(&config(&dir, &[CUSTOM_ADAPTER]))
        .with_adapter(RESCALE)
        .fit(dir.path("run"), Start::New, &())
        .unwrap();
    assert!(first.best_step > 0);
    let adapter = Adapter::load(dir.path("run")).unwrap();
    let model = Model::load(dir.path("model").to_str().unwrap(), Precision::Auto, &()).unwrap();
    assert_input_error(model.score(&["row 1"], Some(&adapter), &()), &["`rescale`", "with_adapter_type"]);
    let model = model.with_adapter_type(RESCALE);
    assert_ne!(model.score(&["row 1"], Some(&adapter), &()).unwrap(), model.score(&["row 1"], None, &()).unwrap());

    let start = format!("adapter.start={}", dir.path("run").display());
    let continuing = config(&dir, &[CUSTOM_ADAPTER, &start, "train.steps=2"]);
    let second = Trainer::new(&continuing).with_adapter(RESCALE).fit(dir.path("second"), Start::New, &()).unwrap();
    assert_eq!(second.base, first.tuned);

    assert!(dir.ok("inspect run/adapter").stdout.contains("custom"));
    for command in [
        "generate --model model --adapter run Hello",
        "eval task.toml --adapter run",
        "export --model model --adapter run --format merged --out merged",
        "export --model model --adapter run --format peft --out peft",
        "transfer run --model model --out moved",
        "mix --model model run=0.5 --out mixed",
    ] {
        dir.run(command).assert_refused(&["custom adapter"]);
    }
}

#[test]
fn mistakes_in_custom_code_or_its_config_get_a_message() {
    let dir = TestDir::new();
    let fit = |trainer: Trainer| trainer.fit(TempDir::new().unwrap().path(), Start::New, &());
    let with_adapter = |keys: &[&str], adapter: Rescale| fit(Trainer::new(&config(&dir, keys)).with_adapter(adapter));
    assert_input_error(with_adapter(&[], RESCALE), &["adapter.kind", "\"custom\""]);
    assert_input_error(with_adapter(&[CUSTOM_ADAPTER], Rescale { offset: 0.5, ..RESCALE }), &["before any training"]);
    assert_input_error(with_adapter(&[CUSTOM_ADAPTER, "method.kind=es"], RESCALE), &["method.kind", "`rescale`"]);
    assert_input_error(with_adapter(&[CUSTOM_ADAPTER, "train.ep_size=2"], RESCALE), &["train.ep_size", "`rescale`"]);
    dir.run("train task.toml --set adapter.kind=custom").assert_refused(&["adapter.kind", "Trainer::with_adapter"]);

    let with_objective =
        |keys: &[&str], objective: CrossEntropy| fit(Trainer::new(&config(&dir, keys)).with_objective(objective));
    assert_input_error(with_objective(&[], CrossEntropy::Right), &["method.kind", "\"supervised\""]);
    assert_input_error(with_objective(&["method.kind=cem"], CrossEntropy::Right), &["method.kind", "no gradient"]);
    assert_input_error(with_objective(&[SUPERVISED], CrossEntropy::NotSummed), &["no scalar", "sum"]);
    assert_input_error(with_objective(&[SUPERVISED], CrossEntropy::UnknownToken), &["999999"]);
}

#[test]
fn a_key_of_the_loss_that_an_objective_replaces_is_named() {
    let dir = TestDir::new();
    let warnings = Warnings::default();
    let config = config(&dir, &["method.kl=0.1", "train.steps=1"]);
    let trainer = Trainer::new(&config).with_objective(RewardWeighted { groups_are_items: false });
    trainer.fit(dir.path("run"), Start::New, &warnings).unwrap();
    let mut warnings = warnings.0.into_inner().unwrap();
    warnings.retain(|warning| warning.contains("built-in loss"));
    assert!(matches!(&warnings[..], [only] if only.contains("`method.kl`")), "{warnings:?}");
}
