//! A user's own reward, from a program or from Rust.

use temper::{Attempt, Config, Reward, RewardError, Split, Start};

use super::*;

/// A task whose grader is this shell script, which has each request in `$line`.
#[cfg(unix)]
pub fn graded_by(script: &str) -> TestDir {
    let desk = TestDir::new();
    desk.write("task/grade.sh", format!("while read -r line; do\n{script}\ndone"));
    let task = "kind = 'command'\ncommand = ['sh', 'grade.sh']\ntrain = '../train.jsonl'\ntest = '../test.jsonl'\nmax_new_tokens = 2";
    desk.write(
        "task/own.toml",
        format!("model.source = '../model'\n[train]\nsteps = 30\nlearning_rate = 0.1\n[task]\n{task}"),
    );
    desk
}

#[cfg(unix)]
#[test]
fn a_programs_reward_is_learned() {
    let desk =
        graded_by(r#"case "$line" in *'"reply":"'[a-z]*) echo '{"reward": 2.5}';; *) echo '{"reward": -1}';; esac"#);
    desk.ok("train task/own.toml --out run");
    let summary = desk.json("run/summary.json");
    assert!(
        summary["metric"] == "reward"
            && number(&summary["tuned"]["score"]) > 2.0
            && number(&summary["difference"]["low"]) > 0.0,
        "{summary}"
    );
    assert_eq!(desk.ok("eval run/config.toml --adapter run --json").json()["score"], summary["tuned"]["score"]);
}

#[cfg(unix)]
#[test]
fn a_reply_that_breaks_the_grader_counts_as_wrong() {
    let desk =
        graded_by(r#"case "$line" in *'1","target"'*) echo '{"error": "no judge"}';; *) echo '{"reward": 1}';; esac"#);
    let outcome = desk.ok("eval task/own.toml --json --outputs out.jsonl");
    assert!(outcome.json()["score"] == 0.9 && outcome.json()["n"] == 30 && outcome.json()["ungraded_replies"] == 3);
    outcome.assert_warns("failed on 3 of 30 replies");
    let row = &json_lines(&desk.text("out.jsonl"))[1];
    assert!(row["score"].is_null() && row["remark"] == "no judge");

    let first_step = |method: &str| {
        desk.ok(&format!("train task/own.toml --set method.kind={method} --set train.steps=1 --set train.batch_size=40 --out {method}"));
        json_lines(&desk.text(&format!("{method}/metrics.jsonl"))).remove(1)
    };
    let (reinforce, cem) = (first_step("reinforce"), first_step("cem"));
    // A step has 36 rows, with eight samples or 32 candidates each.
    let [of_reinforce, of_cem] =
        [(&reinforce, 8.0), (&cem, 32.0)].map(|(step, each)| number(&step["ungraded"]) / each / 36.0);
    assert!(of_reinforce > 0.0 && (number(&reinforce["reward"]) + of_reinforce - 1.0).abs() < 1e-9, "{reinforce}");
    assert!(of_cem > 0.0 && (number(&cem["fitness"]["max"]) + of_cem - 1.0).abs() < 1e-9, "{cem}");
}

#[cfg(unix)]
#[test]
fn breaking_the_grader_is_no_better_than_the_worst_negative_reward() {
    let desk = graded_by(
        r#"case "$line" in *'"reply":"x'*) echo '{"error": "no"}';; *'"reply":"a'*) echo -1;; *) echo -5;; esac"#,
    );
    for (name, reply) in [("poor", "b"), ("broken", "x")] {
        desk.write_rows(
            &format!("{name}.jsonl"),
            (0..30).map(|row| json!({ "text": if row < 3 { "a" } else { reply } })),
        );
    }
    desk.ok("eval task/own.toml --predictions poor.jsonl --outputs poor-out.jsonl");
    let judged = desk.ok("eval task/own.toml --predictions broken.jsonl --against poor-out.jsonl --json").json();
    assert!(judged["score"] == -4.6 && judged["difference"]["mean"] == 0.0, "{judged}");
}

#[cfg(unix)]
#[test]
fn a_grader_that_always_gives_the_same_is_named_as_the_cause() {
    let outcome = graded_by("echo 0").ok("train task/own.toml --set train.steps=2");
    outcome.assert_warns("the rewards never varied");
    assert!(!outcome.stderr.contains("learning_rate"), "{}", outcome.stderr);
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

    let desk = graded_by(
        r#"count=$((count + 1)); [ -e mended ] || [ $count -lt 500 ] || exit; echo "{\"reward\": ${#line}}""#,
    );
    desk.run("train task/own.toml --out run").assert_fails(1, &["ended without an answer"]);
    assert_eq!(desk.ok("inspect run --json").json()["step"], 3);
    desk.write("task/mended", "");
    desk.ok("train run/config.toml --resume");
    desk.ok("train task/own.toml --out unbroken");
    assert_eq!(desk.text("run/metrics.jsonl"), desk.text("unbroken/metrics.jsonl"));
}

struct Contrary;

impl Reward for Contrary {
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
    let desk = TestDir::new();
    let config = Config::load(desk.path("task.toml"), &["adapter.kind=lora", "train.learning_rate=0.02"])
        .unwrap()
        .with_reward(Contrary);
    let summary = temper::train(&config, desk.path("run"), Start::New, &()).unwrap();
    assert!(
        summary.metric == "reward" && summary.tuned.n == 30 && summary.tuned.score == 2.8 && summary.base.score < 1.0,
        "{summary:?}"
    );
    assert_eq!(temper::evaluate(&config, None, Split::Test, &()).unwrap().score, summary.base.score);
}
