//! `train`: its folder, its result, and going on after a stop.

use std::process::{Child, Stdio};
use std::time::Duration;

use super::*;

/// Long enough that a run is still going when it is stopped.
const LONG: &str = "train task.toml --set train.steps=150 --set train.learning_rate=0.003 --set train.eval_every=25";

/// Everything in a run's folder that may not depend on threads, caches or stops.
pub fn results(desk: &TestDir, run: &str) -> [String; 3] {
    let hash = |name: &str| blake3::hash(&desk.read(&format!("{run}/{name}"))).to_string();
    assert!(number(&desk.json(&format!("{run}/summary.json"))["best_step"]) > 0.0);
    [hash("adapter/adapter.safetensors"), hash("adapter/adapter.json"), desk.text(&format!("{run}/metrics.jsonl"))]
}

/// Starts a run in the folder `stopped`, and returns once it has logged `lines` lines.
pub fn start(desk: &TestDir, words: &str, lines: usize) -> Child {
    let mut child =
        desk.command(&format!("{words} --out stopped")).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while fs::read_to_string(desk.path("stopped/metrics.jsonl")).unwrap_or_default().lines().count() < lines {
        assert!(child.try_wait().unwrap().is_none(), "the run ended early");
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

#[test]
fn a_run_learns_and_its_expert_can_be_used() {
    let desk = TestDir::new();
    let outcome = desk.ok("train task.toml");
    let summary = desk.json("runs/task/summary.json");
    let [base, tuned] = ["base", "tuned"].map(|model| number(&summary[model]["score"]));
    let [low, mean, high] = ["low", "mean", "high"].map(|key| number(&summary["difference"][key]));
    assert!(
        tuned > 0.8 && 0.0 < low && low < mean && mean < high && (mean - (tuned - base)).abs() < 1e-12,
        "{summary}"
    );
    assert!(summary["metric"] == "accuracy" && summary["tuned"]["n"] == 30 && number(&summary["seconds"]) > 0.0);

    let metrics = json_lines(&desk.text("runs/task/metrics.jsonl"));
    let steps = |key| {
        Vec::from_iter(metrics.iter().filter(|line| line[key].is_number()).map(|line| number(&line["step"]) as u32))
    };
    assert_eq!((steps("loss"), steps("score")), (Vec::from_iter(1..=12), vec![0, 4, 8, 12]));

    let evaluate = |flags: &str| desk.ok(&format!("eval task.toml --json {flags}")).json();
    assert_eq!(evaluate(""), json!({ "metric": "accuracy", "score": base, "n": 30 }));
    for flags in
        ["--adapter runs/task", "--adapter runs/task/adapter", "--predictions runs/task/outputs/test-tuned.jsonl"]
    {
        assert_eq!(evaluate(flags)["score"], tuned, "{flags}");
    }
    let (_, suggested) = outcome.stdout.split_once(" generate ").unwrap();
    assert_eq!(desk.ok(&format!("generate {suggested}")).stdout, "no\n");
    assert_eq!(desk.ok("inspect runs/task --json").json()["best_step"], summary["best_step"]);
    assert_eq!(desk.ok("inspect runs/task/adapter --json").json()["parameters"], 2 * 3 * 40);
}

#[test]
fn the_saved_config_repeats_the_run() {
    let desk = TestDir::new();
    desk.ok("train task.toml --set seed=7 --out first");
    desk.ok("train first/config.toml --out again");
    assert_eq!(results(&desk, "first"), results(&desk, "again"));
    desk.ok("train task.toml --out other");
    assert_ne!(results(&desk, "first"), results(&desk, "other"));
}

#[test]
fn the_papers_recipe_and_chosen_matrices_train() {
    let desk = TestDir::new();
    let recipe =
        "--set method.samples=1 --set method.kl=0.1 --set method.normalize_rewards=true --set method.reward_clip=2";
    desk.ok(&format!("train task.toml {recipe} --set adapter.targets=attention --set adapter.layers=[1] --out run"));
    assert!(desk.text("run/config.toml").contains("temperature = 0.0\nbaseline = \"none\""));
    assert!(json_lines(&desk.text("run/metrics.jsonl")).iter().any(|line| line["kl"].as_f64() > Some(0.0)));
    assert_eq!(desk.ok("inspect run/adapter --json").json()["parts"], json!(["k_proj", "o_proj", "q_proj", "v_proj"]));
    assert_eq!(desk.ok("inspect run/adapter --json").json()["matrices"], 4);
}

#[test]
fn one_pass_draws_and_trains_as_separate_passes_do() {
    let desk = TestDir::new();
    let first_step = |tokens: usize| {
        let settings = format!("--set train.steps=1 --set method.kl=0.1 --set train.micro_batch_tokens={tokens}");
        desk.ok(&format!("train task.toml {settings} --out {tokens}"));
        json_lines(&desk.text(&format!("{tokens}/metrics.jsonl"))).remove(1)
    };
    let (joint, separate) = (first_step(1024), first_step(1));
    for key in ["reward", "length", "loss", "loss_format", "entropy", "kl", "grad_norm"] {
        assert!((number(&joint[key]) / number(&separate[key]) - 1.0).abs() < 1e-4, "{joint} against {separate}");
    }
}

#[test]
fn steps_too_small_for_bf16_still_move_the_logits() {
    let desk = TestDir::new();
    let settings =
        "--set model.precision=bf16 --set adapter.init_mean=1 --set adapter.init_std=0 --set train.learning_rate=1e-5";
    desk.ok(&format!("train task.toml {settings} --set train.steps=1 --out run"));
    let checkpoint = desk.read("run/checkpoint.safetensors");
    let logits = safetensors::SafeTensors::deserialize(&checkpoint).unwrap().tensor("parameters").unwrap();
    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(logits.data());
    assert!(logits.iter().all(|logit| (0.9e-5..1.1e-5).contains(&(logit - 1.0).abs())), "{logits:?}");
}

#[test]
fn threads_and_the_decomposition_cache_change_no_byte() {
    let desk = TestDir::new();
    desk.ok("train task.toml --threads 1 --out one");
    desk.ok("train task.toml --threads 2 --out cached");
    fs::remove_dir_all(desk.path("cache")).unwrap();
    desk.ok("train task.toml --threads 2 --out two");
    for entry in fs::read_dir(desk.path("cache/svd-1")).unwrap() {
        fs::write(entry.unwrap().path(), "damaged").unwrap();
    }
    desk.ok("train task.toml --threads 3 --out damaged");
    ["cached", "two", "damaged"].iter().for_each(|run| assert_eq!(results(&desk, run), results(&desk, "one"), "{run}"));
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes() {
    let desk = TestDir::new();
    desk.ok(&format!("{LONG} --out unbroken"));
    for (flag, lines) in [("", 4), ("--resume", 30)] {
        let mut child = start(&desk, &format!("{LONG} {flag}"), lines);
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success() && !desk.path("stopped/summary.json").exists());
    }
    desk.ok("train stopped/config.toml --resume");
    assert_eq!(results(&desk, "stopped"), results(&desk, "unbroken"));
}

#[cfg(unix)]
#[test]
fn ctrl_c_saves_the_latest_step() {
    let desk = TestDir::new();
    let words = format!("{LONG} --set train.checkpoint_every=1000");
    desk.ok(&format!("{words} --out unbroken"));
    let child = start(&desk, &words, 4);
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    let step = number(&desk.ok("inspect stopped --json").json()["step"]);
    assert!(output.status.code() == Some(1) && step >= 3.0);
    assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("stopped after step {step}")));
    desk.ok(&format!("{words} --out stopped --resume"));
    assert_eq!(results(&desk, "stopped"), results(&desk, "unbroken"));
}

#[test]
fn a_finished_run_can_be_extended_but_not_altered() {
    let desk = TestDir::new();
    desk.ok("train task.toml --out whole");
    desk.ok("train task.toml --set train.steps=8 --out run");
    desk.ok("train task.toml --out run --resume");
    assert_eq!(results(&desk, "run"), results(&desk, "whole"));

    desk.run("train task.toml --out run").assert_refused(&["a run already exists here", "--resume"]);
    desk.run("train task.toml --out model").assert_refused(&["model", "--out"]);
    desk.run("train task.toml --out absent --resume").assert_refused(&["there is no run here to resume"]);
    desk.run("train task.toml --out run --resume --set seed=1").assert_refused(&["seed", "started with 0"]);
    desk.write("test.jsonl", desk.text("validation.jsonl"));
    desk.run("train task.toml --out run --resume").assert_refused(&["the rows are not those"]);
    assert_eq!(results(&desk, "run"), results(&desk, "whole"));
}

#[test]
fn rewards_that_never_vary_are_reported_at_once() {
    let outcome =
        TestDir::new().ok("train task.toml --set task.kind=exact --set task.max_new_tokens=3 --set train.steps=1");
    outcome.assert_warns("the rewards do not vary at step 1: every reply was wrong");
    outcome.assert_warns("task.prefill");
}

#[test]
fn a_run_that_only_gets_worse_keeps_the_base() {
    let desk = TestDir::new();
    desk.ok("eval task.toml --split validation --outputs base.jsonl");
    let agreeing = json_lines(&desk.text("base.jsonl")).into_iter();
    desk.write_rows("validation.jsonl", agreeing.map(|row| json!({ "text": row["input"], "label": row["text"] })));
    desk.ok("train task.toml --out run").assert_warns("training only made the model worse");

    let summary = desk.json("run/summary.json");
    assert!(summary["best_step"] == 0 && summary["base"] == summary["tuned"]);
    assert_eq!(desk.scores("--adapter run"), desk.scores(""));
}
