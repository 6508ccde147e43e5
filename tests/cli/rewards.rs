//! A user's own reward, from a program or from Rust.

use temper::{Attempt, Config, Reward, RewardError, Split, Start};

use super::*;

/// Returns a directory with the task `task/own.toml`, whose grader is this shell script, which has each request in
/// `$line`.
#[cfg(unix)]
pub fn graded_by(script: &str) -> TestDir {
    let dir = TestDir::new();
    dir.write("task/grade.sh", format!("while read -r line; do\n{script}\ndone"));
    let task = "kind = 'command'\ncommand = ['sh', 'grade.sh']\ntrain = '../train.jsonl'\ntest = '../test.jsonl'\nmax_new_tokens = 2";
    dir.write(
        "task/own.toml",
        format!("model.source = '../model'\n[train]\nsteps = 30\nlearning_rate = 0.1\n[task]\n{task}"),
    );
    dir
}

#[cfg(unix)]
#[test]
fn a_programs_reward_is_learned() {
    let dir =
        graded_by(r#"case "$line" in *'"reply":"'[a-z]*) echo '{"reward": 2.5}';; *) echo '{"reward": -1}';; esac"#);
    dir.ok("train task/own.toml --out run");
    let summary = dir.json("run/summary.json");
    assert_eq!(summary["metric"], "reward", "{summary}");
    assert!(number(&summary["tuned"]["score"]) > 2.0, "{summary}");
    assert!(number(&summary["difference"]["low"]) > 0.0, "{summary}");
    assert_eq!(dir.ok("eval run/config.toml --adapter run --json").json()["score"], summary["tuned"]["score"]);
}

#[cfg(unix)]
#[test]
fn a_reply_that_breaks_the_grader_counts_as_wrong() {
    let dir =
        graded_by(r#"case "$line" in *'1","target"'*) echo '{"error": "no judge"}';; *) echo '{"reward": 1}';; esac"#);
    let output = dir.ok("eval task/own.toml --json --outputs out.jsonl");
    assert_eq!(output.json()["score"], 0.9);
    assert_eq!(output.json()["n"], 30);
    assert_eq!(output.json()["ungraded_replies"], 3);
    output.assert_warns("failed on 3 of 30 replies");
    let row = &dir.read_rows("out.jsonl")[1];
    assert!(row["score"].is_null());
    assert_eq!(row["remark"], "no judge");

    let first_step = |method: &str| {
        dir.ok(&format!("train task/own.toml --set method.kind={method} --set train.steps=1 --set train.batch_size=40 --out {method}"));
        dir.read_rows(&format!("{method}/metrics.jsonl")).remove(1)
    };
    let reinforce = first_step("reinforce");
    let cem = first_step("cem");
    // A step has 36 rows, with eight samples or 32 candidates each.
    let reinforce_ungraded = number(&reinforce["ungraded"]) / 8.0 / 36.0;
    let cem_ungraded = number(&cem["ungraded"]) / 32.0 / 36.0;
    assert!(reinforce_ungraded > 0.0, "{reinforce}");
    assert!((number(&reinforce["reward"]) + reinforce_ungraded - 1.0).abs() < 1e-9, "{reinforce}");
    assert!(cem_ungraded > 0.0, "{cem}");
    assert!((number(&cem["fitness"]["max"]) + cem_ungraded - 1.0).abs() < 1e-9, "{cem}");
}

#[cfg(unix)]
#[test]
fn breaking_the_grader_is_no_better_than_the_worst_negative_reward() {
    let dir = graded_by(
        r#"case "$line" in *'"reply":"x'*) echo '{"error": "no"}';; *'"reply":"a'*) echo -1;; *) echo -5;; esac"#,
    );
    for (name, reply) in [("poor", "b"), ("broken", "x")] {
        dir.write_rows(
            &format!("{name}.jsonl"),
            (0..30).map(|row| json!({ "text": if row < 3 { "a" } else { reply } })),
        );
    }
    dir.ok("eval task/own.toml --predictions poor.jsonl --outputs poor-out.jsonl");
    let evaluation = dir.ok("eval task/own.toml --predictions broken.jsonl --against poor-out.jsonl --json").json();
    assert_eq!(evaluation["score"], -4.6, "{evaluation}");
    assert_eq!(evaluation["difference"]["mean"], 0.0, "{evaluation}");
}

#[cfg(unix)]
#[test]
fn a_grader_that_always_gives_the_same_is_named_as_the_cause() {
    let output = graded_by("echo 0").ok("train task/own.toml --set train.steps=2");
    output.assert_warns("the rewards never varied");
    assert!(!output.stderr.contains("learning_rate"), "{}", output.stderr);
}

#[cfg(unix)]
#[test]
fn a_grader_that_breaks_down_stops_a_run_that_can_go_on() {
    for (script, problem) in [
        ("exit 3", "ended without an answer"),
        ("echo Loading", "answered \"Loading\""),
        (":", "no answer in time"),
        (r#"echo '{"error": "down"}'"#, "and on all the others"),
    ] {
        graded_by(script)
            .run("eval task/own.toml --set task.timeout=1")
            .assert_fails(1, &["test.jsonl, line 1", problem]);
    }
    graded_by("")
        .run("train task/own.toml --set 'task.command=[\"./absent\"]'")
        .assert_refused(&["task.command", "cannot be started"]);

    let dir = graded_by(
        r#"count=$((count + 1)); [ -e mended ] || [ $count -lt 500 ] || exit; echo "{\"reward\": ${#line}}""#,
    );
    dir.run("train task/own.toml --out run").assert_fails(1, &["ended without an answer"]);
    assert_eq!(dir.ok("inspect run --json").json()["step"], 3);
    dir.write("task/mended", "");
    dir.ok("train run/config.toml --resume");
    dir.ok("train task/own.toml --out unbroken");
    assert_eq!(dir.text("run/metrics.jsonl"), dir.text("unbroken/metrics.jsonl"));
}

/// Prefers the rarest label, and fails on two test rows.
struct PrefersMaybe;

impl Reward for PrefersMaybe {
    fn reward(&self, attempt: &Attempt) -> Result<f64, RewardError> {
        match attempt.column("text").as_deref() {
            Some("row 200") => Err("unreadable".into()),
            Some("row 201") => Ok(f64::NAN),
            _ => Ok(if attempt.reply == "maybe" { 3.0 } else { 0.5 }),
        }
    }
}

#[test]
fn a_reward_in_rust_replaces_the_tasks_grader() {
    let dir = TestDir::new();
    let config = Config::load(dir.path("task.toml"), &["adapter.kind=lora", "train.learning_rate=0.02"])
        .unwrap()
        .with_reward(PrefersMaybe);
    let summary = temper::train(&config, dir.path("run"), Start::New, &()).unwrap();
    assert_eq!(summary.metric, "reward", "{summary:?}");
    assert_eq!(summary.tuned.n, 30, "{summary:?}");
    assert_eq!(summary.tuned.score, 2.8, "{summary:?}");
    assert!(summary.base.score < 1.0, "{summary:?}");
    assert_eq!(temper::evaluate(&config, None, Split::Test, &()).unwrap().score, summary.base.score);
}
