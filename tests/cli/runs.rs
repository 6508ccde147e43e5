//! `train`: its folder, its result, and going on after a stop.

use std::process::{Child, Stdio};

use super::*;

/// Long enough that a run is still going when it is stopped.
const LONG: &str = "train task.toml --set train.steps=150 --set train.learning_rate=0.003 --set train.eval_every=25";

/// Everything in a run's folder that may not depend on threads, caches or stops.
#[derive(Debug, PartialEq)]
pub struct RunResults {
    tensors_hash: blake3::Hash,
    manifest_hash: blake3::Hash,
    metrics: String,
}

/// Returns the results of a finished run. It must have learned something, or its adapter would be that of any run.
pub fn results(dir: &TestDir, run: &str) -> RunResults {
    assert!(number(&dir.json(&format!("{run}/summary.json"))["best_step"]) > 0.0);
    RunResults {
        tensors_hash: blake3::hash(&dir.read(&format!("{run}/adapter/adapter.safetensors"))),
        manifest_hash: blake3::hash(&dir.read(&format!("{run}/adapter/adapter.json"))),
        metrics: dir.text(&format!("{run}/metrics.jsonl")),
    }
}

/// Starts a run in the folder `stopped`, and returns once it has logged `lines` lines.
pub fn start(dir: &TestDir, args: &str, lines: usize) -> Child {
    let mut child =
        dir.command(&format!("{args} --out stopped")).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    dir.wait_for_metrics(&mut child, "stopped", lines);
    child
}

#[test]
fn a_run_learns_and_its_expert_can_be_used() {
    let dir = TestDir::new();
    let output = dir.ok("train task.toml");
    let summary = dir.json("runs/task/summary.json");
    let [base, tuned] = ["base", "tuned"].map(|model| number(&summary[model]["score"]));
    let [low, mean, high] = ["low", "mean", "high"].map(|key| number(&summary["difference"][key]));
    assert!(tuned > 0.8, "{summary}");
    assert!(0.0 < low, "{summary}");
    assert!(low < mean, "{summary}");
    assert!(mean < high, "{summary}");
    assert!((mean - (tuned - base)).abs() < 1e-12, "{summary}");
    assert_eq!(summary["metric"], "accuracy");
    assert_eq!(summary["tuned"]["n"], 30);
    assert!(number(&summary["seconds"]) > 0.0);

    let metrics = dir.read_rows("runs/task/metrics.jsonl");
    let steps = |key| {
        metrics.iter().filter(|line| line[key].is_number()).map(|line| number(&line["step"]) as u32).collect::<Vec<_>>()
    };
    assert_eq!(steps("loss"), (1..=12).collect::<Vec<_>>());
    assert_eq!(steps("score"), [0, 4, 8, 12]);

    let evaluate = |flags: &str| dir.ok(&format!("eval task.toml --json {flags}")).json();
    assert_eq!(evaluate(""), json!({ "metric": "accuracy", "score": base, "n": 30 }));
    for flags in
        ["--adapter runs/task", "--adapter runs/task/adapter", "--predictions runs/task/outputs/test-tuned.jsonl"]
    {
        assert_eq!(evaluate(flags)["score"], tuned, "{flags}");
    }
    let (_, suggested) = output.stdout.split_once(" generate ").unwrap();
    assert_eq!(dir.ok(&format!("generate {suggested}")).stdout, "no\n");
    assert_eq!(dir.ok("inspect runs/task --json").json()["best_step"], summary["best_step"]);
    assert_eq!(dir.ok("inspect runs/task/adapter --json").json()["parameters"], 2 * 3 * 40);
}

#[test]
fn the_saved_config_repeats_the_run() {
    let dir = TestDir::new();
    dir.ok("train task.toml --set seed=7 --out first");
    dir.ok("train first/config.toml --out again");
    assert_eq!(results(&dir, "first"), results(&dir, "again"));
    dir.ok("train task.toml --out other");
    assert_ne!(results(&dir, "first"), results(&dir, "other"));
}

#[test]
fn the_papers_recipe_and_chosen_matrices_train() {
    let dir = TestDir::new();
    let recipe =
        "--set method.samples=1 --set method.kl=0.1 --set method.normalize_rewards=true --set method.reward_clip=2";
    dir.ok(&format!("train task.toml {recipe} --set adapter.targets=attention --set adapter.layers=[1] --out run"));
    assert!(dir.text("run/config.toml").contains("temperature = 0.0\nbaseline = \"none\""));
    assert!(dir.read_rows("run/metrics.jsonl").iter().any(|line| line["kl"].as_f64() > Some(0.0)));
    assert_eq!(dir.ok("inspect run/adapter --json").json()["parts"], json!(["k_proj", "o_proj", "q_proj", "v_proj"]));
    assert_eq!(dir.ok("inspect run/adapter --json").json()["matrices"], 4);
}

#[test]
fn one_pass_draws_and_trains_as_separate_passes_do() {
    let dir = TestDir::new();
    let first_step = |tokens: usize| {
        let settings = format!("--set train.steps=1 --set method.kl=0.1 --set train.micro_batch_tokens={tokens}");
        dir.ok(&format!("train task.toml {settings} --out {tokens}"));
        dir.read_rows(&format!("{tokens}/metrics.jsonl")).remove(1)
    };
    let joint = first_step(1024);
    let separate = first_step(1);
    for key in ["reward", "length", "loss", "loss_format", "entropy", "kl", "grad_norm"] {
        assert!((number(&joint[key]) / number(&separate[key]) - 1.0).abs() < 1e-4, "{joint} against {separate}");
    }
}

#[test]
fn steps_too_small_for_bf16_still_move_the_logits() {
    let dir = TestDir::new();
    let settings =
        "--set model.precision=bf16 --set adapter.init_mean=1 --set adapter.init_std=0 --set train.learning_rate=1e-5";
    dir.ok(&format!("train task.toml {settings} --set train.steps=1 --out run"));
    let checkpoint = dir.read("run/checkpoint.safetensors");
    let logits = safetensors::SafeTensors::deserialize(&checkpoint).unwrap().tensor("parameters").unwrap();
    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(logits.data());
    assert!(logits.iter().all(|logit| (0.9e-5..1.1e-5).contains(&(logit - 1.0).abs())), "{logits:?}");
}

#[test]
fn threads_and_the_decomposition_cache_change_no_byte() {
    let dir = TestDir::new();
    dir.ok("train task.toml --threads 1 --out one");
    dir.ok("train task.toml --threads 2 --out cached");
    fs::remove_dir_all(dir.path("cache")).unwrap();
    dir.ok("train task.toml --threads 2 --out two");
    for entry in fs::read_dir(dir.path("cache/svd-1")).unwrap() {
        fs::write(entry.unwrap().path(), "damaged").unwrap();
    }
    dir.ok("train task.toml --threads 3 --out damaged");
    for run in ["cached", "two", "damaged"] {
        assert_eq!(results(&dir, run), results(&dir, "one"), "{run}");
    }
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes() {
    let dir = TestDir::new();
    dir.ok(&format!("{LONG} --out unbroken"));
    for (flag, lines) in [("", 4), ("--resume", 30)] {
        let mut child = start(&dir, &format!("{LONG} {flag}"), lines);
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success());
        assert!(!dir.path("stopped/summary.json").exists());
    }
    dir.ok("train stopped/config.toml --resume");
    assert_eq!(results(&dir, "stopped"), results(&dir, "unbroken"));
}

#[cfg(unix)]
#[test]
fn ctrl_c_saves_the_latest_step() {
    let dir = TestDir::new();
    let args = format!("{LONG} --set train.checkpoint_every=1000");
    dir.ok(&format!("{args} --out unbroken"));
    let child = start(&dir, &args, 4);
    send_signal("INT", &child);
    let output = child.wait_with_output().unwrap();
    let step = number(&dir.ok("inspect stopped --json").json()["step"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(step >= 3.0);
    assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("stopped after step {step}")));
    dir.ok(&format!("{args} --out stopped --resume"));
    assert_eq!(results(&dir, "stopped"), results(&dir, "unbroken"));
}

#[test]
fn a_finished_run_can_be_extended_but_not_altered() {
    let dir = TestDir::new();
    dir.ok("train task.toml --out whole");
    dir.ok("train task.toml --set train.steps=8 --out run");
    dir.ok("train task.toml --out run --resume");
    assert_eq!(results(&dir, "run"), results(&dir, "whole"));

    dir.run("train task.toml --out run").assert_refused(&["a run already exists here", "--resume"]);
    dir.run("train task.toml --out model").assert_refused(&["model", "--out"]);
    dir.run("train task.toml --out absent --resume").assert_refused(&["there is no run here to resume"]);
    dir.run("train task.toml --out run --resume --set seed=1").assert_refused(&["seed", "started with 0"]);
    dir.write("test.jsonl", dir.text("validation.jsonl"));
    dir.run("train task.toml --out run --resume").assert_refused(&["the rows are not those"]);
    assert_eq!(results(&dir, "run"), results(&dir, "whole"));
}

#[test]
fn rewards_that_never_vary_are_reported_at_once() {
    let output =
        TestDir::new().ok("train task.toml --set task.kind=exact --set task.max_new_tokens=3 --set train.steps=1");
    output.assert_warns("the rewards do not vary at step 1: every reply was wrong");
    output.assert_warns("task.prefill");
}

#[test]
fn a_run_that_only_gets_worse_keeps_the_base() {
    let dir = TestDir::new();
    dir.ok("eval task.toml --split validation --outputs base.jsonl");
    let agreeing = dir.read_rows("base.jsonl").into_iter();
    dir.write_rows("validation.jsonl", agreeing.map(|row| json!({ "text": row["input"], "label": row["text"] })));
    dir.ok("train task.toml --out run").assert_warns("training only made the model worse");

    let summary = dir.json("run/summary.json");
    assert_eq!(summary["best_step"], 0);
    assert!(summary["base"] == summary["tuned"]);
    assert_eq!(dir.scores("--adapter run"), dir.scores(""));
}

#[test]
fn the_limits_on_memory_change_no_result_and_a_resumed_run_keeps_them() {
    let dir = TestDir::with_chats();
    let train = "train chat.toml --set train.steps=2 --set adapter.kind=lora";
    dir.ok(&format!("{train} --out plain"));
    dir.ok(&format!("{train} --out small --set train.loss_chunk_tokens=5 --set model.kv_cache_gb=1e-6"));
    assert_eq!(dir.text("small/metrics.jsonl"), dir.text("plain/metrics.jsonl"));

    dir.ok(&format!("{train} --out small --resume --set train.steps=3 --set train.micro_batch_tokens=50"));
    let config = dir.text("small/config.toml");
    assert!(config.contains("loss_chunk_tokens = 5\n") && config.contains("micro_batch_tokens = 50\n"), "{config}");

    dir.run(&format!("{train} --set train.loss_chunk_tokens=0")).assert_refused(&["loss_chunk_tokens", "at least 1"]);
    dir.run(&format!("{train} --set model.kv_cache_gb=-1")).assert_refused(&["model.kv_cache_gb", "above 0"]);
    assert!(dir.run("generate --model model --kv-cache-gb 0 Hello").stderr.contains("write a number above 0"));
    let generate = "generate --model model --max-new-tokens 4 --input chat.jsonl";
    assert_eq!(dir.ok(&format!("{generate} --kv-cache-gb 1e-6")).stdout, dir.ok(generate).stdout);
}
